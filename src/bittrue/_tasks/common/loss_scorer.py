"""What quantization costs a task's own score: estimated from the float model's outputs, or measured on labels."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar, Generic, Literal, NamedTuple, TypeVar

import numpy as np

from bittrue._data.samples.samples import Batch
from bittrue._numerics.block_sums import BlockSums
from bittrue._support.arrays import Array
from bittrue._tasks.common.ratios import ratio

LossUnit = Literal["share", "db"]
Record = TypeVar("Record")


class OutputPair(NamedTuple):
    """One batch with both models' outputs, which are finite."""

    batch: Batch
    wanted: Mapping[str, Array]  # the float model's
    actual: Mapping[str, Array]
    tally: Array  # from `Task.tally`


@dataclass(frozen=True)
class Score:
    """Both models' values of a metric that needs labels."""

    name: str
    float_value: float
    quantized_value: float


class LossScorer(ABC, Generic[Record]):
    """Keeps a small record of each batch. The interval comes from `losses` under random weights."""

    name: ClassVar[str]  # of the score that is lost, as a key
    title: ClassVar[str]  # the same, in a sentence
    unit: ClassVar[LossUnit] = "share"
    draws: ClassVar[int] = 1000  # of the bootstrap
    broken_ratio: ClassVar[float] = 10  # a loss of so many times the default --max-drop is `broken`

    @abstractmethod
    def record(self, pair: OutputPair) -> Record:
        """What `losses` needs of one batch. It is called from several threads."""

    @cached_property
    def records(self) -> list[Record]:
        return []

    def add(self, record: Record) -> None:
        self.records.append(record)

    @property
    def units(self) -> int:
        """How many parts are resampled independently. Zero if the samples give no loss."""
        return len(self.records)

    @abstractmethod
    def losses(self, weights: Array) -> Array:
        """The loss for each row of `weights`, which is [draw, unit]. Weights of one give the loss itself."""

    def unseen_loss(self) -> float:
        """What one more bad sample would add to the loss. It gives the interval a width where no sample went wrong."""
        return 0.0

    def further_figures(self) -> dict[str, float]:
        """For the summary, beside the task's metric."""
        return {}


class SummedLoss(LossScorer[Array]):
    """For a loss that follows from sums over the batches. A record is an array of the same shape for each."""

    @abstractmethod
    def loss(self, sums: Array) -> Array:
        """`sums` is [draw, ...]."""

    @cached_property
    def sums(self) -> BlockSums:
        return BlockSums()

    def add(self, record: Array) -> None:
        self.sums.add(np.asarray(record, np.float64))

    @property
    def units(self) -> int:
        return len(self.sums)

    def losses(self, weights: Array) -> Array:
        return self.loss(np.tensordot(weights, self.sums.blocks, 1))


class LabelScorer(LossScorer[Record]):
    @abstractmethod
    def score(self) -> Score | None: ...

    def confirms_preprocessing(self) -> bool:
        """Whether the float model scores so well that the samples must be preprocessed correctly."""
        return False


class SummedScorer(SummedLoss, LabelScorer[Array]):
    """For a labelled score that follows from sums over the batches."""

    @abstractmethod
    def tally(self, batch: Batch, outputs: Mapping[str, Array]) -> Sequence[float]:
        """One model's sums for one batch."""

    def value(self, sums: Array) -> Array:
        """The score, from added tallies along the last axis."""
        return ratio(sums[..., 0], sums[..., 1])

    def lost(self, before: Array, after: Array) -> Array:
        return ratio(before - after, before) if self.unit == "share" else np.asarray(before - after)

    def record(self, pair: OutputPair) -> Array:
        return np.array([self.tally(pair.batch, outputs) for outputs in (pair.wanted, pair.actual)], np.float64)

    def loss(self, sums: Array) -> Array:
        return self.lost(self.value(sums[:, 0]), self.value(sums[:, 1]))

    def score(self) -> Score | None:
        return Score(self.name, *map(float, self.value(self.sums.total))) if self.units else None
