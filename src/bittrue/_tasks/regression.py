"""Regression, and any output that no other task claims. The metric is the SNR against the variance between samples."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np

from bittrue._data.samples.samples import Batch
from bittrue._numerics.metrics import Energy
from bittrue._support.arrays import Array
from bittrue._tasks.common.evidence import Evidence
from bittrue._tasks.common.loss_scorer import LabelScorer, LossScorer, OutputPair, SummedLoss, SummedScorer
from bittrue._tasks.common.ratios import decibels, ratio
from bittrue._tasks.task import Task

# `offset` is the mean of only the first samples. Its small error is estimated from this many values of the output.
_TRACKED_VALUES = 64
_TALLY_SIZE = 3 + _TRACKED_VALUES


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
        return cls((name,), np.zeros(()), has_offset=False).centred(evidence)

    def centred(self, evidence: Evidence) -> Self:
        """With the offset of the float model's outputs."""
        rows = [row for decoded in map(self.decode, evidence.outputs, evidence.batches) for row in decoded]
        count, values = sum(row.size for row in rows), map(_finite, rows)
        is_fixed = len({row.shape for row in rows}) == 1 and len(rows) > 1
        offset = np.asarray(sum(values) / len(rows) if is_fixed else sum(map(np.sum, values)) / max(count, 1))
        power = sum(np.square(_finite(row)).sum() for row in rows)
        return replace(self, offset=offset, has_offset=bool(count and 2 * count * np.square(offset).mean() > power))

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

    def energy(self, tally: Array) -> Energy | None:
        return Energy(float(tally[1]), float(tally[0]))

    def mean_signal(self, sums: Array, batches: int) -> float:
        return max(float(_variation(sums)), 0.0) / batches

    @property
    def is_plain_sqnr(self) -> bool:
        return not self.has_offset

    def noise(self, pair: OutputPair) -> float:
        """Not relative to the sample's own output, which can be near zero."""
        return Energy.between(*(_finite(one[self.outputs[0]]) for one in (pair.wanted, pair.actual))).noise

    def loss_estimator(self) -> LossScorer[Any] | None:
        return UnexplainedVariance()

    def label_scorer(self, batch: Batch, outputs: Mapping[str, Array]) -> LabelScorer[Any] | None:
        labels = batch.labels
        fits = labels is not None and labels.dtype.kind == "f" and labels.size == self.decode(outputs, batch).size
        return RSquared(self) if fits else None


class ScoreRegression(Regression):
    """A score that is only compared with those of other samples. Its own size, and single errors, say little."""

    checks_weak_channels = False

    def energy(self, tally: Array) -> None:
        return None

    def mean_signal(self, sums: Array, batches: int) -> float:
        return 0.0

    @property
    def is_plain_sqnr(self) -> bool:
        return False


class UnexplainedVariance(SummedLoss):
    """Noise that is independent of the model's own error takes its share of the output's variance from the R²."""

    name, title, broken_ratio = "r2", "R²", 25

    def record(self, pair: OutputPair) -> Array:
        return pair.tally

    def loss(self, sums: Array) -> Array:
        return np.asarray(10 ** (-decibels(_variation(sums), sums[:, 0]) / 10))


@dataclass
class RSquared(SummedScorer):
    name, title, broken_ratio = "r2", "R²", 25
    task: Regression

    def tally(self, batch: Batch, outputs: Mapping[str, Array]) -> Sequence[float]:
        assert batch.labels is not None
        found = self.task.decode(outputs, batch)
        is_known = found.size == batch.labels.size and np.isfinite(batch.labels).all()
        return list(self.task.tally(batch.labels.reshape(found.shape), found) if is_known else np.zeros(_TALLY_SIZE))

    def value(self, sums: Array) -> Array:
        return 1 - ratio(sums[..., 0], _variation(sums))

    @property
    def units(self) -> int:
        """Targets that the float model does not explain are in other units, or of another output."""
        return super().units if len(self.sums) and 0 < self.value(self.sums.total)[0] < 1 else 0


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
