"""Token classification, as for named entities. The metric is their F1 score against the float model's."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np

from bittrue._data.labels.classes import UNLABELLED
from bittrue._data.labels.tags import TagLabel
from bittrue._data.samples.samples import Batch
from bittrue._support.arrays import Array
from bittrue._support.errors import InputError
from bittrue._tasks.common.confidence import TYPICAL_GAP, Confidence, chosen
from bittrue._tasks.common.evidence import Evidence, is_named, sums_to_one
from bittrue._tasks.common.loss_scorer import LabelScorer, LossScorer, OutputPair, SummedLoss, SummedScorer
from bittrue._tasks.common.ratios import ratio
from bittrue._tasks.task import Task

Span = tuple[int, int, str]  # the first token, the one after the last, and the type

_OUTSIDE = "O"
_MOST_TAGS = 64  # of an output whose name does not say that it holds scores


@dataclass(frozen=True)
class Entities(Task[list[set[Span]]]):
    name, metric, good, broken, counts_hits = "entities", "entity_f1", 0.97, 0.80, True
    needs_class_names = True

    tags: tuple[str, ...] = field(repr=False)
    confidence: Confidence

    @classmethod
    def recognise(cls, evidence: Evidence, name: str, *, forced: bool) -> Self | None:
        shape = evidence.first(name).shape
        if not evidence.is_float(name) or len(shape) != 3 or shape[2] < 2 or not all(shape):
            return None
        is_per_token = any(feed.dtype.kind == "i" and feed.shape[1:] == shape[1:2] for feed in evidence.feeds)
        is_scores = is_named(name, "logit|tag|label|emission") or evidence.is_distribution(name)
        is_scores |= shape[2] <= _MOST_TAGS and evidence.last_layer(name) is not None
        if not (forced or (evidence.reads_tokens and is_per_token and is_scores)):
            return None
        pairs = zip(evidence.batches, evidence.arrays(name), strict=True)
        rows = np.concatenate([batch.unpadded(array).reshape(-1, array.shape[2]) for batch, array in pairs])
        tags = evidence.choices.class_names
        if len(tags) != shape[2] or _OUTSIDE not in tags:
            tags = _guessed_tags(np.bincount(rows.argmax(axis=1), minlength=shape[2]))
        return cls((name,), tags, Confidence.of(rows, are_probabilities=sums_to_one(rows)))

    @classmethod
    def matches_config(cls, config: Mapping[str, Any]) -> bool:
        return "ForTokenClassification" in str(config.get("architectures"))

    def scores(self, outputs: Mapping[str, Array], batch: Batch) -> list[Array]:
        """[token, tag] of each text."""
        array = outputs[self.outputs[0]]
        if batch.mask is None or batch.mask.shape[1] != array.shape[1]:
            return list(array)
        return [rows[mask] for rows, mask in zip(array, batch.mask, strict=False)]

    def spans(self, classes: Array) -> set[Span]:
        """Tags may be in IO, IOB2, IOBES or BILOU. As in CoNLL's script, an I also begins an entity."""
        found, is_open = list[Span](), False
        for at, tag in enumerate(self.tags[number] for number in classes):
            mark, kind = (tag[0], tag[2:]) if tag[1:2] in ("-", "_") else ("I", tag)
            if tag != _OUTSIDE:
                goes_on = is_open and mark in "IEL" and found[-1][2] == kind
                found.append((found.pop()[0] if goes_on else at, at + 1, kind))
            is_open = tag != _OUTSIDE and mark in "BI"
        return set(found)

    def decode(self, outputs: Mapping[str, Array], batch: Batch) -> list[set[Span]]:
        return [self.spans(rows.argmax(axis=1)) for rows in self.scores(outputs, batch)]

    def tally(self, wanted: list[set[Span]], actual: list[set[Span]]) -> Array:
        """The entities that both find, the mean of their counts, and the float model's count."""
        both, before, after = (sum(map(len, one)) for one in (map(set.intersection, wanted, actual), wanted, actual))
        return np.array([both, (before + after) / 2, before], np.float64)

    def why_uninformative(self, sums: Array) -> str | None:
        return None if sums[2] else "the float model finds no entities. Check the tokenizer, and give texts with some"

    def loss_estimator(self) -> LossScorer[Any]:
        return ExpectedF1(self)

    def label_scorer(self, batch: Batch, outputs: Mapping[str, Array]) -> LabelScorer[Any] | None:
        assert batch.labels is not None
        is_tagged = batch.labels.dtype.kind in "ib" and batch.labels.shape == outputs[self.outputs[0]].shape[:2]
        return EntityF1(self) if is_tagged or isinstance(batch.labels[0], TagLabel) else None


@dataclass
class ExpectedF1(SummedLoss):
    """An entity is right with the float model's probability of its least likely tag, the next token's included."""

    name, title = "entity_f1", "entity F1"
    task: Entities

    def record(self, pair: OutputPair) -> Array:
        """[model, right or found]"""
        sums = np.zeros((2, 2))
        for texts in zip(*(self.task.scores(one, pair.batch) for one in (pair.wanted, pair.actual)), strict=True):
            truth = self.task.confidence.probabilities(texts[0])
            for own, scores in zip(sums, texts, strict=True):
                spans, likelihoods = self.task.spans(scores.argmax(axis=1)), chosen(truth, scores)
                own += sum(likelihoods[start : end + 1].min() for start, end, _ in sorted(spans)), len(spans)
        return sums

    def loss(self, sums: Array) -> Array:
        before, after = ratio(sums[..., 0], sums[..., 1] + sums[:, :1, 1]).T
        return ratio(before - after, before)

    def unseen_loss(self) -> float:
        return TYPICAL_GAP / max(float(self.sums.total[0, 0]), 1)


@dataclass
class EntityF1(SummedScorer):
    """Over the tokens that have a tag, which are the words' first ones."""

    name, title = "entity_f1", "entity F1"
    task: Entities

    def tally(self, batch: Batch, outputs: Mapping[str, Array]) -> Sequence[float]:
        assert batch.labels is not None
        truth, found = [], []
        for label, scores in zip(batch.labels, outputs[self.task.outputs[0]], strict=True):
            tags = (label.tags if isinstance(label, TagLabel) else label.astype(int))[: len(scores)]
            if tags.max(initial=0) >= len(self.task.tags):
                raise InputError(
                    f"{batch.name} has the tag {tags.max()}, but the model has {len(self.task.tags)} tags. "
                    "Number them in the order of the model's outputs, or name them with --classes."
                )
            words = np.flatnonzero(tags != UNLABELLED)
            truth.append(self.task.spans(tags[words]))
            found.append(self.task.spans(scores[words].argmax(axis=1)))
        return list(self.task.tally(truth, found))

    def unseen_loss(self) -> float:
        return 1 / max(float(self.sums.total[0, 0]), 1)


def _guessed_tags(counts: Array) -> tuple[str, ...]:
    """A tag that most tokens get is the O. If it is the first, the others are taken for pairs of B and I."""
    outside = int(counts.argmax()) if 2 * counts.max() > counts.sum() else None
    if outside == 0 and len(counts) % 2:
        return (_OUTSIDE, *(f"{mark}-{kind}" for kind in range(len(counts) // 2) for mark in "BI"))
    return tuple(_OUTSIDE if at == outside else f"{'S' if outside is None else 'I'}-{at}" for at in range(len(counts)))
