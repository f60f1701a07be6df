"""Class scores, one sigmoid, several labels, class numbers or names: how often both models decide alike."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Literal, Self

import numpy as np

from bittrue._data.labels.classes import UNLABELLED
from bittrue._data.samples.samples import Batch
from bittrue._graph.core.traits import Kind, kind_of, traits_of
from bittrue._support.arrays import Array
from bittrue._tasks.evidence import Evidence, is_named
from bittrue._tasks.task import Task

_NAMES = "logit|score|prob|class|label"
# The columns of a regression have their own units. Those of the benchmark's classifiers vary within 6 times.
_UNLIKE_SPREAD = 20
_FEWEST_ROWS_FOR_SPREAD = 8


@dataclass(frozen=True)
class Classification(Task[Array]):
    name, metric, good, broken, counts_hits = "classification", "agreement", 0.95, 0.80, True

    form: Literal["scores", "threshold", "classes", "ranking"]
    threshold: float = 0.0
    commonest: bytes = b""  # the float model's most frequent decision

    @classmethod
    def recognise(cls, evidence: Evidence, name: str, *, forced: bool) -> Self | None:
        task = cls._of_ranking(evidence, name) or cls._of_one_output(evidence, name, forced=forced)
        if task is None:
            return None
        decided = [
            task.decode(outputs, batch) for outputs, batch in zip(evidence.outputs, evidence.batches, strict=True)
        ]
        counts = Counter(_key(row) for rows in decided for row in rows)
        return replace(task, commonest=max(counts, key=counts.__getitem__, default=b""))

    @classmethod
    def _of_ranking(cls, evidence: Evidence, name: str) -> Self | None:
        """The best few classes beside their scores. All but the first change places at the slightest noise."""
        shape = evidence.first(name).shape
        alike = [other for other in evidence.names if evidence.first(other).shape == shape]
        if len(shape) != 2 or shape[1] < 2 or len(alike) != 2 or not all(map(evidence.is_number, alike)):
            return None
        classes, scores = sorted(alike, key=evidence.is_float)
        falling = evidence.is_float(scores) and (np.diff(evidence.rows(scores)) <= 0).all()
        return cls((classes, scores), "ranking") if falling and not evidence.is_float(classes) else None

    @classmethod
    def _of_one_output(cls, evidence: Evidence, name: str, *, forced: bool) -> Self | None:
        array = _squeezed(evidence.first(name))
        has_columns = evidence.has_labels and array.ndim == 2 and array.shape[1] > 1  # scores can happen to be whole
        if not evidence.is_float(name) or (evidence.is_whole(name) and not has_columns):
            return cls((name,), "classes") if forced or array.ndim <= 2 else None
        rebuilds_input = array.size > 1 and any(feed.shape == array.shape for feed in evidence.feeds)
        is_told = forced or is_named(name, _NAMES)
        if not array.size or (array.ndim > 3 and not forced):
            return None
        if array.ndim > 1 and evidence.is_distribution(name, array.ndim - 1):
            return cls((name,), "scores")
        is_single = array.ndim < 2 or array.shape[-1] == 1
        makers = evidence.makers(name)
        is_gated = all(traits_of(node).gate for node in makers) and bool(makers)
        is_gated |= is_single and any(
            kind_of(node) is Kind.CONTROL for node in makers
        )  # whose branches hide their ends
        if evidence.is_unit(name) and (is_told or (is_gated and not rebuilds_input and array.ndim <= 2)):
            return cls((name,), "threshold", 0.5)
        if is_single:
            labels = {label for batch in evidence.batches if batch.labels is not None for label in batch.labels.flat}
            is_logit = forced or is_named(name, "logit") or labels - {UNLABELLED} == {0, 1}
            return cls((name,), "threshold") if is_logit else None
        if is_told or (evidence.has_labels and array.ndim == 2):
            return cls((name,), "scores")
        could_be = not rebuilds_input and (array.ndim == 2 or evidence.reads_tokens) and evidence.last_layer(name)
        return cls((name,), "scores") if could_be and _compete(evidence, name) else None

    def decode(self, outputs: Mapping[str, Array], batch: Batch) -> Array:
        """[decision, label]: one column of classes, or one of yes and no for each label."""
        array = _squeezed(batch.unpadded(outputs[self.outputs[0]]))
        if self.form == "ranking":
            return array[:, :1]
        if self.form == "classes":
            return (array[batch.mask] if batch.mask is not None and array.shape == batch.mask.shape else array).reshape(
                -1, 1
            )
        rows = array.reshape(-1, array.shape[-1] if array.ndim > 1 or self.form == "scores" else 1)
        return np.asarray(rows > self.threshold if self.form == "threshold" else rows.argmax(axis=1)[:, None])

    def tally(self, wanted: Array, actual: Array) -> Array:
        """Of several labels, only those count that either model sets, or the many absent ones would always agree."""
        attempts = np.maximum((wanted | actual).sum(axis=1), 1).sum() if wanted.shape[1] > 1 else len(wanted)
        uncommon = sum(_key(row) != self.commonest for row in wanted)
        return np.array([attempts - np.sum(wanted != actual), attempts, uncommon], np.float64)

    @property
    def shows_errors_blindly(self) -> bool:
        return True

    def blind_spot(self, sums: Array) -> str | None:
        if sums[2]:
            return None
        return "the float model gives every sample the same class. Check the preprocessing, and give samples of several"


def _squeezed(array: Array) -> Array:
    """Without the trailing axes that a convolution leaves on its scores."""
    return array.reshape(array.shape[:2]) if array.ndim > 2 and np.prod(array.shape[2:]) == 1 else array


def _key(decision: Array) -> bytes:
    return str(decision.tolist()).encode()


def _compete(evidence: Evidence, name: str) -> bool:
    """Whether bare numbers behave as logits do: the columns are alike in scale, and the best one changes."""
    arrays = [_squeezed(array) for array in evidence.arrays(name)]
    if len({array.shape[-1] for array in arrays}) > 1:
        return False
    rows = np.concatenate([array.reshape(-1, array.shape[-1]) for array in arrays])
    spreads = np.percentile(rows.std(axis=0), [10, 90], method="nearest")
    unlike = len(rows) >= _FEWEST_ROWS_FOR_SPREAD and spreads[1] > _UNLIKE_SPREAD * spreads[0]
    return not unlike and len(set(rows.argmax(axis=1).tolist())) > 1
