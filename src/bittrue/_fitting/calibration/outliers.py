"""Detect outlier (loud) samples by their peaks: a sensor's events, a glitch, an image that was not normalized."""

import math
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from bittrue._data.samples.samples import Batch, Samples
from bittrue._execution.running import run_batch
from bittrue._execution.taps import Taps
from bittrue._support.arrays import Array
from bittrue._support.process.progress import Progress

_FEWEST_ORDINARY = 4  # samples, without which none can be called an outlier; heuristic


def sample_peaks(model: ir.Model, tensors: Sequence[str], samples: Samples) -> Array:
    """The largest finite magnitudes, as [sample, tensor]."""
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
    """Mask the samples whose peak in some tensor is above a gap of `ratio`, if they are at most `share` of all."""
    loud = np.zeros(len(peaks), bool)
    for column in peaks.T:
        live = np.sort(column[column > 0])
        loudest = live[max(len(live) - math.ceil(share * len(live)), _FEWEST_ORDINARY) - 1 :]
        if len(gaps := np.flatnonzero(loudest[1:] >= ratio * loudest[:-1])):
            loud |= column > loudest[gaps[0]]
    return loud if loud.sum() <= math.ceil(share * len(loud)) else np.zeros_like(loud)


def above_a_quantile(peaks: Array, ratio: float, share: float) -> Array:
    """Mask the samples whose peak is `ratio` times the quantile 1 - `share`, for outliers that leave no gap."""
    loud = np.zeros(len(peaks), bool)
    for column in peaks.T:
        if len(live := column[column > 0]) > _FEWEST_ORDINARY:
            loud |= column >= ratio * np.quantile(live, 1 - share, method="lower")
    return loud if 2 * loud.sum() < len(loud) else np.zeros_like(loud)
