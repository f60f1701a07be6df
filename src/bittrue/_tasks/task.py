"""What every task offers to the summary, the guard and `tune`."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, Literal, Self, TypeVar

import numpy as np

from bittrue._data.samples.samples import Batch
from bittrue._numerics.metrics import Energy
from bittrue._support.arrays import Array, Tensors
from bittrue._tasks.common.choices import Decoding
from bittrue._tasks.common.drawing import Panel
from bittrue._tasks.common.evidence import Evidence
from bittrue._tasks.common.loss_scorer import LabelScorer, LossScorer, OutputPair
from bittrue._tasks.common.ratios import ratio

Decoded = TypeVar("Decoded")
_Values = TypeVar("_Values", float, Array)


@dataclass(frozen=True)
class Task(ABC, Generic[Decoded]):
    """One use of one or more outputs, such as classification.

    A batch is scored by a tally: a vector of sums that add up over batches, and from which `value` gives the metric.
    Only the abstract methods are required.
    """

    name: ClassVar[str]
    metric: ClassVar[str]  # the name of the metric against the float model
    # The metric's thresholds, for where there is no loss: no estimate, or only a few samples, as the guard has.
    good: ClassVar[float]
    broken: ClassVar[float]
    counts_hits: ClassVar[bool] = False  # whether a tally starts with the hits and the attempts
    is_noise_ratio: ClassVar[bool] = False  # whether the metric ranks models as the SQNR does
    shapes_may_differ: ClassVar[bool] = False  # between the two models, on one sample
    checks_weak_channels: ClassVar[bool] = False  # whether small-magnitude channels must be accurate on their own
    shares_summary_row: ClassVar[bool] = False  # whether outputs with the same metric are printed in one row
    needs_typical_samples: ClassVar[bool] = False  # its loss is then estimated on --data, and not on --eval
    needs_class_names: ClassVar[bool] = False  # which a folder's configuration then gives
    spans_models: ClassVar[bool] = False  # in a folder, it is the task of all models together
    legend: ClassVar[str] = ""  # for the report's pictures; empty if there is no `draw`

    outputs: tuple[str, ...]

    # Recognising and decoding

    @classmethod
    @abstractmethod
    def recognise(cls, evidence: Evidence, name: str, *, forced: bool) -> Self | None:
        """Claim the output `name`, and any others of `evidence.names` that belong with it, or return None.

        If `forced`, the user named this task, and any output that can be read that way will do.
        """

    @classmethod
    def matches_config(cls, config: Mapping[str, Any]) -> bool:
        """Whether a Hugging Face config.json implies this task for the output `logits`."""
        return False

    @abstractmethod
    def decode(self, outputs: Mapping[str, Array], batch: Batch) -> Decoded:
        """What an application would take from one batch's outputs: classes, boxes, a mask or a text."""

    @property
    def is_decoded(self) -> bool:
        """False if the outputs are known to be for this task, but their format is not."""
        return True

    @property
    def decoding(self) -> Decoding | None:
        """For a detector, how its outputs were read."""
        return None

    def subsampled(self) -> Self:
        """The same task with a smaller decoded form, for callers that keep it for many samples."""
        return self

    # Scoring against the float model

    @abstractmethod
    def tally(self, wanted: Decoded, actual: Decoded) -> Array:
        """Compare one batch with the float model's. Every batch gives a vector of the same length."""

    def value(self, sums: Array) -> Array:
        """The metric, from added tallies along the last axis."""
        return ratio(sums[..., 0], sums[..., 1])

    @property
    def sign(self) -> int:
        """1 if a higher metric is better, and else -1."""
        return 1 if self.good > self.broken else -1

    def error(self, value: _Values) -> _Values:
        """Turn a value of the metric into an error: zero if nothing differs, and larger for a worse model."""
        if self.metric.endswith("_db"):
            return 10 ** (-value / 10)
        return 1 - value if self.sign > 0 else value

    def metric_of(self, error: float) -> float:
        """The inverse of `error`."""
        if self.metric.endswith("_db"):
            return Energy(1, error).sqnr_db
        return max(1 - error, 0) if self.sign > 0 else error

    def batch_error(self, tally: Array) -> float:
        """The key by which the worst samples are picked. With `counts_hits`, it is the number of errors."""
        return self.error(float(self.value(tally))) * (float(tally[1]) if self.counts_hits else 1)

    def energy(self, tally: Array) -> Energy | None:
        """One batch's signal and noise, if the metric pools them, so that loud batches can hide errors in others."""
        return None

    def mean_signal(self, sums: Array, batches: int) -> float:
        """The mean signal of a batch, as `energy` counts it."""
        return 0.0

    @property
    def is_plain_sqnr(self) -> bool:
        """Whether the metric is in effect the SQNR of the raw output."""
        return False

    def scale_checks(self, outputs: Tensors) -> list["Task[Any]"]:
        """Further tasks to score loud samples by, if the metric would not notice that the outputs are clipped."""
        return []

    def defect(self, sums: Array) -> str | None:
        """What the output has that a user would notice, though the metric hardly counts it."""
        return None

    def why_uninformative(self, sums: Array) -> str | None:
        """Why these samples cannot show an error, and what to do about it. None if they can."""
        return None

    @property
    def bad_score_is_conclusive(self) -> bool:
        """Whether a bad metric counts even where `why_uninformative` gives a reason."""
        return False

    def batch_record(self, wanted: Decoded, actual: Decoded) -> Array | None:
        """What `extra_metrics` needs of a batch and cannot get from sums."""
        return None

    def extra_metrics(self, sums: Array, records: Sequence[Array]) -> dict[str, float]:
        """Further figures for the summary. They do not affect the verdict."""
        return {}

    # The loss of the task's own score

    def loss_estimator(self) -> LossScorer[Any] | None:
        """A new scorer that needs no labels. None if no estimate has held against labelled runs."""
        return None

    def noise(self, pair: OutputPair) -> float:
        """A smooth error of one batch, which shows how much better the model is on samples that it was fitted on."""
        names = [name for name in self.outputs if pair.wanted[name].dtype.kind == "f"]
        names = [name for name in names if pair.wanted[name].shape == pair.actual[name].shape]
        total = sum((Energy.between(pair.wanted[name], pair.actual[name]) for name in names), Energy())
        return total.noise / total.signal if total.signal else 0.0

    def label_scorer(self, batch: Batch, outputs: Mapping[str, Array]) -> LabelScorer[Any] | None:
        """A scorer for the labels of `batch`, if they fit this task. `outputs` are the float model's."""
        return None

    @property
    def class_form(self) -> Literal["scores", "decisions"] | None:
        """For a classifier, whether its classes are the argmax of the raw output, or need `decode`."""
        return None

    def correct(self, batch: Batch, outputs: Mapping[str, Array]) -> Array:
        """For a classifier, whether each labelled decision is right. Empty if the labels do not fit."""
        return np.zeros(0, bool)

    # Reporting

    def float_model_warning(
        self, batch: Batch, outputs: Sequence[Tensors], labelled: LabelScorer[Any] | None
    ) -> str | None:
        """A warning if the float model's `outputs`, of `batch` and the next ones, suggest wrong samples or labels."""
        return None

    @classmethod
    def has_meaningful_sqnr(cls, *, holds_class_scores: bool) -> bool:
        """Whether the summary should print the raw output's SQNR beside the metric."""
        return True

    @property
    def is_drawable(self) -> bool:
        return bool(self.legend)

    def sound(self, outputs: Mapping[str, Array]) -> tuple[Array, int] | None:
        """The waveform of the batch's first sample and its rate, for the report to play."""
        return None

    def draw(self, batch: Batch, own: Decoded, other: Decoded, wanted: Decoded) -> Panel:
        """Draw one model's result for the batch's first sample. `wanted` is whichever of the two is the float one."""
        raise NotImplementedError
