"""Regression, and any output that no other task claims. The metric is the SNR against the variance between samples."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Self

import numpy as np

from bittrue._data.samples.samples import Batch
from bittrue._numerics.metrics import Energy
from bittrue._support.arrays import Array
from bittrue._tasks.common.evidence import Evidence
from bittrue._tasks.common.ratios import decibels, ratio
from bittrue._tasks.task import Task

# `offset` is the mean of only the first samples. Its small error is estimated from this many values of the output.
_TRACKED_VALUES = 64


@dataclass(frozen=True)
class Regression(Task[Array]):
    name, metric, good, broken = "regression", "snr_db", 20.0, 6.0
    is_noise_ratio = checks_weak_channels = True

    offset: Array = field(compare=False)  # of each value; one number if the output's shape varies
    has_offset: bool  # whether that holds more energy than the variation

    @classmethod
    def recognise(cls, evidence: Evidence, name: str, *, forced: bool) -> Self | None:
        if not evidence.is_number(name):
            return None
        rows = [
            row
            for array, batch in zip(evidence.arrays(name), evidence.batches, strict=True)
            for row in _rows(array, batch)
        ]
        count, values = sum(row.size for row in rows), map(_finite, rows)
        is_fixed = len({row.shape for row in rows}) == 1 and len(rows) > 1
        offset = np.asarray(sum(values) / len(rows) if is_fixed else sum(map(np.sum, values)) / max(count, 1))
        power = sum(np.square(_finite(row)).sum() for row in rows)
        return cls((name,), offset, bool(count and 2 * count * np.square(offset).mean() > power))

    def decode(self, outputs: Mapping[str, Array], batch: Batch) -> Array:
        return _rows(outputs[self.outputs[0]], batch)

    def tally(self, wanted: Array, actual: Array) -> Array:
        """The noise, the signal about `offset`, the number of samples, and sums that correct `offset`."""
        noise = np.square(_finite(wanted) - _finite(actual)).sum()
        aligned = self.offset.shape == wanted.shape[1:]
        moved = _finite(wanted) - (self.offset if aligned else self.offset.mean())
        drift = np.zeros(_TRACKED_VALUES)
        if aligned and (size := self.offset.size):
            tracked = np.linspace(0, size - 1, min(size, _TRACKED_VALUES)).astype(int)
            drift[: len(tracked)] = moved[:, tracked].sum(axis=0) * np.sqrt(size / len(tracked))
        return np.array([noise, np.square(moved).sum(), len(wanted), *drift])

    def value(self, sums: Array) -> Array:
        return decibels(_variation(sums), sums[..., 0])

    def energy(self, tally: Array) -> Energy:
        return Energy(float(tally[1]), float(tally[0]))

    def mean_signal(self, sums: Array, batches: int) -> float:
        return max(float(_variation(sums)), 0.0) / batches

    @property
    def is_plain_sqnr(self) -> bool:
        return not self.has_offset


def _variation(sums: Array) -> Array:
    return np.asarray(sums[..., 1] - ratio(np.square(sums[..., 3:]).sum(axis=-1), sums[..., 2]))


def _rows(array: Array, batch: Batch) -> Array:
    """[sample, value]."""
    array = batch.unpadded(array)
    count = len(batch.rows) if array.shape[:1] == (len(batch.rows),) else 1
    return array.reshape(count, array.size // count)


def _finite(array: Array) -> Array:
    """Replace NaN and infinity, such as an attention mask's, with zero."""
    return np.where(np.isfinite(array), array, 0).astype(np.float64)
