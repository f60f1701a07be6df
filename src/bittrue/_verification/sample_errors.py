"""Track the samples with the largest errors, which a metric pooled over all samples can hide."""

from typing import Any, NamedTuple

from bittrue._numerics.metrics import Energy
from bittrue._support.arrays import Array
from bittrue._tasks.task import Task

_MOST_KEPT = 256  # so that memory does not grow with the samples


class SampleError(NamedTuple):
    sample: str
    energy: Energy


class SampleErrors:
    """The largest errors of single batches, for a task whose metric pools their energies."""

    def __init__(self, task: Task[Any], threshold_db: float) -> None:
        self._task, self._threshold_db, self._kept = task, threshold_db, list[SampleError]()

    def add(self, sample: str, tally: Array) -> None:
        if (energy := self._task.energy(tally)) is not None and energy.sqnr_db < self._threshold_db:
            self._kept.append(SampleError(sample, energy))
        if len(self._kept) > 2 * _MOST_KEPT:
            self._kept = sorted(self._kept, key=lambda one: -one.energy.noise)[:_MOST_KEPT]

    def under_threshold(self, mean_signal: float) -> list[SampleError]:
        """Worst first. A quiet sample is measured against the mean signal, so that silence does not count."""
        found = (SampleError(name, Energy(max(one.signal, mean_signal), one.noise)) for name, one in self._kept)
        return sorted(
            (one for one in found if one.energy.sqnr_db < self._threshold_db), key=lambda one: one.energy.sqnr_db
        )
