"""Find samples that are far louder than all the rest, such as a glitch or an image that missed its normalization."""

import math
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from bittrue._data.samples import Batch, Samples
from bittrue._execution.running import run_batch
from bittrue._execution.taps import Taps
from bittrue._support.arrays import Array
from bittrue._support.progress import Progress

# More loud samples than this are a part of the data, and the ranges must hold them.
_LARGEST_SHARE = 0.15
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


def ordinary_limits(peaks: Array, ratio: float) -> Array:
    """For each tensor, the largest peak below a gap of `ratio` that sets a few samples apart; else the largest."""
    limits = []
    for column in peaks.T:
        live = np.sort(column[column > 0])
        loudest = live[max(len(live) - math.ceil(_LARGEST_SHARE * len(live)), _FEWEST_ORDINARY) - 1 :]
        gaps = np.flatnonzero(loudest[1:] >= ratio * loudest[:-1])
        limits.append(loudest[gaps[0]] if len(gaps) else live[-1] if len(live) else np.inf)
    return np.array(limits)


def outlier_rows(samples: Samples, peaks: Array, limits: Array, ratio: float) -> list[int]:
    loud = np.asarray((peaks >= ratio * limits).any(axis=1))
    if loud.sum() > math.ceil(_LARGEST_SHARE * len(loud)) or loud.all():
        return []
    return [row for row, is_loud in zip(samples.rows, loud, strict=True) if is_loud]
