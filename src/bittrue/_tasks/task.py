"""What every task offers to the summary, the guard and `tune`."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar, Generic, Self, TypeVar

import numpy as np

from bittrue._data.samples.samples import Batch
from bittrue._numerics.metrics import SQNR_LIMIT_DB, Energy
from bittrue._support.arrays import Array
from bittrue._tasks.evidence import Evidence

Decoded = TypeVar("Decoded")
_Values = TypeVar("_Values", float, Array)


@dataclass(frozen=True)
class Task(ABC, Generic[Decoded]):
    """One use of one or more outputs. A batch is scored by a tally, and tallies add up over batches."""

    name: ClassVar[str]
    metric: ClassVar[str]
    # Where `good` starts and where `broken` does. docs/reference/verdict.md has the evidence for them.
    good: ClassVar[float]
    broken: ClassVar[float]
    counts_hits: ClassVar[bool] = False  # whether a tally starts with the hits and the attempts
    is_noise_ratio: ClassVar[bool] = False  # whether the metric ranks models as the SQNR does
    shapes_may_differ: ClassVar[bool] = False  # between the two models, on one sample

    outputs: tuple[str, ...]

    @classmethod
    @abstractmethod
    def recognise(cls, evidence: Evidence, name: str, *, forced: bool) -> Self | None:
        """The task of this output, which may take others of `evidence.names` with it.

        If `forced`, the user named this task, and any output that can be read that way will do.
        """

    @abstractmethod
    def decode(self, outputs: Mapping[str, Array], batch: Batch) -> Decoded:
        """What an application would take from one batch's outputs: classes, boxes, a mask or a text."""

    @abstractmethod
    def tally(self, wanted: Decoded, actual: Decoded) -> Array:
        """Sums for one batch, against the float model. Every batch gives as many."""

    def value(self, sums: Array) -> Array:
        """The metric, from added tallies along the last axis."""
        return ratio(sums[..., 0], sums[..., 1])

    def energy(self, tally: Array) -> Energy | None:
        """One batch's signal and noise, if the metric pools those, so that some batches can drown others."""
        return None

    def usual_signal(self, sums: Array, batches: int) -> float:
        """The mean signal of a batch, as `energy` counts it."""
        return 0.0

    def blind_spot(self, sums: Array) -> str | None:
        """Why these samples cannot show an error, and what to do about it."""
        return None

    def note(self, wanted: Decoded, actual: Decoded) -> Array | None:
        """What `beside` needs of a batch that does not add up."""
        return None

    def beside(self, sums: Array, notes: Sequence[Array]) -> dict[str, float]:
        """Further figures, which decide nothing."""
        return {}

    def thinned(self) -> Self:
        """The same task with a smaller decoded form, for those who keep that of many samples."""
        return self

    def harm(self, value: _Values) -> _Values:
        """A value of the metric as a loss: zero if nothing differs, and about proportional to the error."""
        if self.metric.endswith("_db"):
            return 10 ** (-value / 10)
        return 1 - value if self.sign > 0 else value

    def sample_harm(self, tally: Array) -> float:
        """By which the worst samples are picked. Of hits, it is the number of errors."""
        return self.harm(float(self.value(tally))) * (float(tally[1]) if self.counts_hits else 1)

    @property
    def is_decoded(self) -> bool:
        """False if the outputs are known to be for this task, but cannot be read."""
        return True

    @property
    def shows_errors_blindly(self) -> bool:
        """Whether a bad metric still means something where `blind_spot` gives a reason."""
        return False

    @property
    def sign(self) -> int:
        """1 if a higher metric is better, and else -1."""
        return 1 if self.good > self.broken else -1


def ratio(part: Array, whole: Array) -> Array:
    return np.asarray(part / np.where(whole > 0, whole, 1))


def decibels(signal: Array, noise: Array) -> Array:
    with np.errstate(all="ignore"):
        found = np.where(noise > 0, 10 * np.log10(np.maximum(signal, 0) / noise), SQNR_LIMIT_DB)
    return np.asarray(np.clip(found, -SQNR_LIMIT_DB, SQNR_LIMIT_DB))
