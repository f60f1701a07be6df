"""Score both models against the user's labels. Each task that can use labels has a subclass."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np

from bittrue._data.samples.samples import Batch
from bittrue._support.arrays import Array


@dataclass(frozen=True)
class Score:
    """Both models' values of a metric that needs labels."""

    name: str
    float_value: float
    quantized_value: float


class LabelledLoss(NamedTuple):
    share: float  # of the float model's score
    text: str


class LabelScorer(ABC):
    name: ClassVar[str]

    @abstractmethod
    def add(self, batch: Batch, wanted: Mapping[str, Array], actual: Mapping[str, Array]) -> None:
        """Take in one labelled batch, with the float model's outputs and the quantized model's."""

    @abstractmethod
    def score(self) -> Score | None: ...

    def significant_loss(self) -> LabelledLoss | None:
        """The loss of score, if a statistical test shows that chance does not explain it."""
        return None

    def confirms_preprocessing(self) -> bool:
        """Whether the float model scores so well that the samples must be preprocessed correctly."""
        return False


class SummedScorer(LabelScorer):
    """For a metric that follows from sums over the batches."""

    sums: Any = 0  # [(float, quantized), sum]

    def add(self, batch: Batch, wanted: Mapping[str, Array], actual: Mapping[str, Array]) -> None:
        self.sums = self.sums + np.array([self.tally(batch, outputs) for outputs in (wanted, actual)], np.float64)

    @abstractmethod
    def tally(self, batch: Batch, outputs: Mapping[str, Array]) -> Sequence[float]:
        """One model's sums for one batch."""

    def value(self, sums: Array) -> float:
        return float(sums[0] / (sums[1] or 1))

    def score(self) -> Score | None:
        return Score(self.name, *map(self.value, self.sums)) if np.ndim(self.sums) else None
