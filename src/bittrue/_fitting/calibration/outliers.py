"""Find samples that are far louder than the rest: a sensor's events, a glitch, an image that was not normalized."""

import math
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from bittrue._data.samples.samples import Batch, Samples
from bittrue._execution.running import run_batch
from bittrue._execution.taps import Taps
from bittrue._support.arrays import Array
from bittrue._support.process.progress import Progress

_FEWEST_ORDINARY = 4


def sample_peaks(model: ir.Model, tensors: Sequence[str], samples: Samples) -> Array:
    """[sample, tensor]: the largest finite magnitude."""
    taps = Taps(model, tensors)

    def peaks(batch: Batch) -> Array:
        tapped, found = run_batch(taps.run, batch), np.zeros((len(batch.rows), len(tensors)))
        for at, name in enumerate(tensors):
            for array in map(batch.trim, tapped[name]):
                rows = array.reshape(len(found) if array.size and array.shape[:1] == (len(found),) else 1, -1)
                found[:, at] = np.maximum(found[:, at], np.abs(rows).max(axis=1, initial=0, where=np.isfinite(rows)))
        return found

    return np.concatenate(list(samples.map(peaks, Progress(), "")))


def above_a_gap(peaks: Array, ratio: float, share: float) -> Array:
    """For each sample, whether some tensor has it above a gap of `ratio` that sets at most this share apart."""
    loud = np.zeros(len(peaks), bool)
    for column in peaks.T:
        live = np.sort(column[column > 0])
        loudest = live[max(len(live) - math.ceil(share * len(live)), _FEWEST_ORDINARY) - 1 :]
        if len(gaps := np.flatnonzero(loudest[1:] >= ratio * loudest[:-1])):
            loud |= column > loudest[gaps[0]]
    return loud if loud.sum() <= math.ceil(share * len(loud)) else np.zeros_like(loud)


def far_out(peaks: Array, ratio: float, share: float) -> Array:
    """For each sample, whether it is `ratio` times louder than all but this share. Events of all sizes leave no gap."""
    loud = np.zeros(len(peaks), bool)
    for column in peaks.T:
        if len(live := column[column > 0]) > _FEWEST_ORDINARY:
            loud |= column >= ratio * np.quantile(live, 1 - share, method="lower")
    return loud if 2 * loud.sum() < len(loud) else np.zeros_like(loud)
