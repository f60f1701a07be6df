"""Classification, from scores, sigmoids, class numbers or names. The metric is top-1 agreement with the float model."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, Self

import numpy as np

from bittrue._data.labels.annotations import TextLabel
from bittrue._data.labels.classes import UNLABELLED, name_classes
from bittrue._data.samples.samples import Batch
from bittrue._graph.core.traits import Kind, kind_of, traits_of
from bittrue._support.arrays import Array, Tensors
from bittrue._tasks.common.confidence import Confidence
from bittrue._tasks.common.drawing import Panel, symbols_panel
from bittrue._tasks.common.evidence import Evidence, is_named, sums_to_one
from bittrue._tasks.common.loss_scorer import LabelScorer, LossScorer, OutputPair, SummedScorer
from bittrue._tasks.common.maps import softmax
from bittrue._tasks.common.top1 import squeezed, top_classes
from bittrue._tasks.common.top1_loss import Top1Loss, top1_sums
from bittrue._tasks.regression import Regression
from bittrue._tasks.task import Task

_NAMES = "logit|score|prob|class|label"
# The columns of a regression have their own units. Those of the benchmark's classifiers vary within 6 times.
_UNLIKE_SPREAD = 20
_FEWEST_ROWS_FOR_SPREAD = 8
# ImageNet models give their best class over a half on the right pictures.
_UNSURE, _FEWEST_CLASSES_TO_DOUBT = 0.15, 50
_PROVEN_ACCURACY = 0.8  # a float model does not reach this on wrongly preprocessed samples


@dataclass(frozen=True)
class Classification(Task[Array]):
    name, metric, good, broken, counts_hits = "classification", "agreement", 0.97, 0.80, True
    legend = "Samples on which the two models choose different classes."

    form: Literal["scores", "threshold", "classes", "ranking"]
    threshold: float = 0.0
    most_common: bytes = b""  # the float model's most frequent decision
    confidence: Confidence | None = None  # None if the outputs are decisions already

    @classmethod
    def recognise(cls, evidence: Evidence, name: str, *, forced: bool) -> Self | None:
        task = cls._of_ranking(evidence, name) or cls._of_one_output(evidence, name, forced=forced)
        if task is None:
            return None
        decided = [
            task.decode(outputs, batch) for outputs, batch in zip(evidence.outputs, evidence.batches, strict=True)
        ]
        counts = Counter(_key(row) for rows in decided for row in rows)
        if task.form in ("scores", "threshold"):
            rows = [*map(task._scores, evidence.outputs, evidence.batches)]
            alike = np.concatenate([one for one in rows if one.shape[1] == rows[0].shape[1]])
            are_probabilities = sums_to_one(alike) if task.form == "scores" else task.threshold > 0
            task = replace(task, confidence=Confidence.of(alike, are_probabilities=are_probabilities))
        return replace(task, most_common=max(counts, key=counts.__getitem__, default=b""))

    @classmethod
    def _of_ranking(cls, evidence: Evidence, name: str) -> Self | None:
        """Recognise top-k classes beside their scores. Only the first counts, since slight noise reorders the rest."""
        shape = evidence.first(name).shape
        alike = [other for other in evidence.names if evidence.first(other).shape == shape]
        if len(shape) != 2 or shape[1] < 2 or len(alike) != 2 or not all(map(evidence.is_number, alike)):
            return None
        classes, scores = sorted(alike, key=evidence.is_float)
        falling = evidence.is_float(scores) and (np.diff(evidence.rows(scores)) <= 0).all()
        return cls((classes, scores), "ranking") if falling and not evidence.is_float(classes) else None

    @classmethod
    def _of_one_output(cls, evidence: Evidence, name: str, *, forced: bool) -> Self | None:
        array = squeezed(evidence.first(name))
        has_columns = (
            evidence.has_class_labels and array.ndim == 2 and array.shape[1] > 1
        )  # scores can happen to be whole
        if not evidence.is_float(name) or (evidence.is_whole(name) and not has_columns):
            return cls((name,), "classes") if forced or array.ndim <= 2 else None
        rebuilds_input = array.size > 1 and any(feed.shape == array.shape for feed in evidence.feeds)
        is_hinted = forced or is_named(name, _NAMES)
        if not array.size or (array.ndim > 3 and not forced):
            return None
        if array.ndim > 1 and evidence.is_distribution(name, array.ndim - 1):
            return cls((name,), "scores")
        is_single = array.ndim < 2 or array.shape[-1] == 1
        producers = evidence.producers(name)
        is_gated = all(traits_of(node).gate for node in producers) and bool(producers)
        # An If or a Loop may hide a sigmoid.
        is_gated |= is_single and any(kind_of(node) is Kind.CONTROL for node in producers)
        if evidence.is_unit(name) and (is_hinted or (is_gated and not rebuilds_input and array.ndim <= 2)):
            return cls((name,), "threshold", 0.5)
        if is_single:
            given = [batch.labels for batch in evidence.batches if evidence.has_class_labels]
            labels = {label for some in given if some is not None for label in some.flat}
            is_logit = forced or is_named(name, "logit") or labels - {UNLABELLED} == {0, 1}
            return cls((name,), "threshold") if is_logit else None
        if is_hinted or (evidence.has_class_labels and array.ndim == 2):
            return cls((name,), "scores")
        could_be = not rebuilds_input and (array.ndim == 2 or evidence.reads_tokens) and evidence.last_layer(name)
        return cls((name,), "scores") if could_be and _look_like_logits(evidence, name) else None

    @classmethod
    def matches_config(cls, config: Mapping[str, Any]) -> bool:
        architecture = str(config.get("architectures"))
        classifies = "ForSequenceClassification" in architecture or "ForImageClassification" in architecture
        is_single_label = config.get("problem_type") in (None, "single_label_classification")
        return classifies and is_single_label and len(config.get("id2label") or ()) != 1

    def decode(self, outputs: Mapping[str, Array], batch: Batch) -> Array:
        """[decision, label]: one column of classes, or one of yes and no for each label."""
        array = squeezed(batch.unpadded(outputs[self.outputs[0]]))
        if self.form == "ranking":
            return array[:, :1]
        if self.form == "classes":
            return (array[batch.mask] if batch.mask is not None and array.shape == batch.mask.shape else array).reshape(
                -1, 1
            )
        if self.form == "scores":
            return top_classes(array)[:, None]
        return np.asarray(array.reshape(-1, array.shape[-1] if array.ndim > 1 else 1) > self.threshold)

    def _scores(self, outputs: Mapping[str, Array], batch: Batch) -> Array:
        """[decision, class], with one column for a decision between yes and no."""
        array = squeezed(batch.unpadded(outputs[self.outputs[0]]))
        return array.reshape(-1, array.shape[-1] if self.form == "scores" else 1)

    def logits(self, pair: OutputPair) -> tuple[Array, Array]:
        assert self.confidence is not None
        wanted, actual = (self.confidence.logits(self._scores(one, pair.batch)) for one in (pair.wanted, pair.actual))
        return wanted, actual

    def loss_estimator(self) -> LossScorer[Any] | None:
        return None if self.confidence is None else ExpectedAccuracy(self)

    def noise(self, pair: OutputPair) -> float:
        """That of the logits, since the noise of probabilities lies all in a few unsure samples."""
        if self.confidence is None:
            return super().noise(pair)
        errors = np.subtract(*self.logits(pair))
        return float(errors.var(axis=1).sum() / max(len(errors), 1))

    def tally(self, wanted: Array, actual: Array) -> Array:
        """Agreements, decisions, and the float model's decisions that are not its most common one.

        In multi-label outputs only labels that either model sets count, since the many absent ones would always agree.
        """
        attempts = np.maximum((wanted | actual).sum(axis=1), 1).sum() if wanted.shape[1] > 1 else len(wanted)
        uncommon = sum(_key(row) != self.most_common for row in wanted)
        return np.array([attempts - np.sum(wanted != actual), attempts, uncommon], np.float64)

    @property
    def bad_score_is_conclusive(self) -> bool:
        return True

    def why_uninformative(self, sums: Array) -> str | None:
        if sums[2]:
            return None
        return "the float model gives every sample the same class. Check the preprocessing, and give samples of several"

    def scale_checks(self, outputs: Tensors) -> list[Task[Any]]:
        """Plain numbers can be mistaken for class scores, whose largest stays the largest while all of them shrink."""
        names = [name for name in self.outputs if outputs[name].dtype.kind == "f"]
        return [Regression((name,), np.zeros(()), has_offset=False) for name in names]

    def label_scorer(self, batch: Batch, outputs: Mapping[str, Array]) -> LabelScorer[Any] | None:
        assert batch.labels is not None
        is_class = isinstance(batch.labels[0], TextLabel) or name_classes(batch.labels)
        return AccuracyScorer(self) if is_class and self._equals_labels(batch, outputs).size else None

    @property
    def class_form(self) -> Literal["scores", "decisions"]:
        return "scores" if self.form == "scores" else "decisions"

    def correct(self, batch: Batch, outputs: Mapping[str, Array]) -> Array:
        assert batch.labels is not None
        right = self._equals_labels(batch, outputs)
        return right[batch.labels != UNLABELLED] if right.size and batch.labels.ndim == 1 else right

    def _equals_labels(self, batch: Batch, outputs: Mapping[str, Array]) -> Array:
        """Empty if the labels do not fit the decisions."""
        assert batch.labels is not None
        decided, labels = self.decode(outputs, batch), batch.labels.reshape(len(batch.labels), -1)
        if labels.dtype.hasobject:
            labels = np.array([[label.text] for label in labels[:, 0]])
        if labels.shape[1] == 1 < decided.shape[1]:  # a sigmoid for each class, of which one is right
            decided = replace(self, form="scores").decode(outputs, batch)
        if decided.shape != labels.shape or (decided.dtype.kind == "U") != (labels.dtype.kind == "U"):
            return np.zeros(0, bool)
        return np.asarray(decided == labels)

    def float_model_warning(
        self, batch: Batch, outputs: Sequence[Tensors], labelled: LabelScorer[Any] | None
    ) -> str | None:
        if self.form != "scores":
            return None
        arrays = [found[self.outputs[0]] for found in outputs]
        classes = arrays[0].size // max(len(self.decode(outputs[0], batch)), 1)
        if isinstance(labelled, AccuracyScorer) and (score := labelled.score()):
            chance = 1 / classes
            standard_error = math.sqrt(chance * (1 - chance) / labelled.sums.total[0, 1])
            if score.float_value <= min(chance + max(2 * standard_error, 0.05), (1 + 2 * chance) / 3):
                return (
                    f"The float model scores {score.float_value:.1%}, which is near chance. "
                    "Check the labels, their order (--classes) and the preprocessing."
                )
        elif classes >= _FEWEST_CLASSES_TO_DOUBT and (confidence := _median_confidence(arrays, classes)) < _UNSURE:
            return (
                f"The float model is unsure of every sample: its best class typically gets {confidence:.1%}. "
                "Check the preprocessing, such as --divisor, --mean and --std."
            )
        return None

    @classmethod
    def has_meaningful_sqnr(cls, *, holds_class_scores: bool) -> bool:
        return holds_class_scores  # class numbers are no quantities

    def draw(self, batch: Batch, own: Array, other: Array, wanted: Array) -> Panel:
        return symbols_panel(batch, np.flatnonzero(own[0]) if own.dtype == bool and len(own[0]) > 1 else own[0])


@dataclass
class ExpectedAccuracy(Top1Loss):
    task: Classification

    def record(self, pair: OutputPair) -> Array:
        wanted, actual = self.task.logits(pair)
        sums = top1_sums(wanted, actual)
        if self.task.form == "threshold" and len(wanted) > (samples := len(pair.batch.rows)):
            # Of several labels, the F1 score is lost: the many that are rightly absent do not count.
            sums[1] = min(sums[1], max(2 * softmax(wanted)[:, 1] @ wanted.argmax(axis=1), samples))
        return sums


@dataclass
class AccuracyScorer(SummedScorer):
    """Top-1 accuracy. For multi-label outputs, it is the share of all answers that are right."""

    name = title = "accuracy"
    task: Classification

    def tally(self, batch: Batch, outputs: Mapping[str, Array]) -> Sequence[float]:
        right = self.task.correct(batch, outputs)
        return right.sum(), right.size

    def unseen_loss(self) -> float:
        return 1 / max(float(self.sums.total[0, 0]), 1)

    def confirms_preprocessing(self) -> bool:
        return (score := self.score()) is not None and score.float_value >= _PROVEN_ACCURACY


def _median_confidence(arrays: Sequence[Array], classes: int) -> float:
    rows = np.concatenate([array.reshape(-1, classes) for array in arrays if array.size % classes == 0])
    with np.errstate(all="ignore"):
        return float(np.median((rows if sums_to_one(rows) else softmax(rows)).max(axis=1)))


def _key(decision: Array) -> bytes:
    return str(decision.tolist()).encode()


def _look_like_logits(evidence: Evidence, name: str) -> bool:
    """Whether the columns are alike in scale, and the largest is not always the same one."""
    arrays = [squeezed(array) for array in evidence.arrays(name)]
    if len({array.shape[-1] for array in arrays}) > 1:
        return False
    rows = np.concatenate([array.reshape(-1, array.shape[-1]) for array in arrays])
    spreads = np.percentile(rows.std(axis=0), [10, 90], method="nearest")
    unlike = len(rows) >= _FEWEST_ROWS_FOR_SPREAD and spreads[1] > _UNLIKE_SPREAD * spreads[0]
    return not unlike and len(set(rows.argmax(axis=1).tolist())) > 1
