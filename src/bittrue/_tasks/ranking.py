"""Rerankers, which score a passage for a query. The metric is the SNR of that score."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np

from bittrue._data.labels.classes import are_classes
from bittrue._data.samples.samples import Batch
from bittrue._support.arrays import Array
from bittrue._tasks.common.confidence import Confidence
from bittrue._tasks.common.evidence import Evidence, is_named
from bittrue._tasks.common.loss_scorer import LabelScorer, LossScorer, OutputPair, Score
from bittrue._tasks.common.ratios import ratio
from bittrue._tasks.common.top1_loss import top1_sums
from bittrue._tasks.regression import ScoreRegression

_RIVALS = 5  # passages whose queries have no other are ranked against each other, in lists of this length
_RANK_SHARE = 0.5  # of the reciprocal rank, which an answer loses if it falls from the first place to the second


class _Pair(NamedTuple):
    query: bytes
    wanted: float
    actual: float
    relevance: int


@dataclass(frozen=True)
class Ranking(ScoreRegression):
    name = "ranking"

    are_probabilities: bool = False

    @classmethod
    def recognise(cls, evidence: Evidence, name: str, *, forced: bool) -> Self | None:
        batch = evidence.batches[0]
        if not evidence.is_float(name) or evidence.first(name).size != len(batch.rows):
            return None
        if not forced and not (evidence.reads_tokens and all(all(_queries(one)) for one in evidence.batches)):
            return None
        return cls((name,), np.zeros(()), False, evidence.is_unit(name)).centred(evidence)

    def pairs(self, pair: OutputPair) -> list[_Pair]:
        scores = (one[self.outputs[0]].ravel().tolist() for one in (pair.wanted, pair.actual))
        labels = pair.batch.labels if pair.batch.labels is not None and are_classes(pair.batch.labels) else None
        return [*map(_Pair, _queries(pair.batch), *scores, [0] * len(pair.batch.rows) if labels is None else labels)]

    def loss_estimator(self) -> LossScorer[Any]:
        return ExpectedRank(self)

    def label_scorer(self, batch: Batch, outputs: Mapping[str, Array]) -> LabelScorer[Any] | None:
        return ReciprocalRank(self) if are_classes(batch.labels) else None


@dataclass
class ExpectedRank(LossScorer[list[_Pair]]):
    """Each query's list is a choice among its passages, whose loss is estimated as a classifier's."""

    name, title = "mrr", "MRR"
    task: Ranking

    def record(self, pair: OutputPair) -> list[_Pair]:
        return self.task.pairs(pair)

    @property
    def units(self) -> int:
        return len(self._lists())

    def losses(self, weights: Array) -> Array:
        sums = weights @ np.array([top1_sums(one[:1], one[1:]) for one in self._lists()])
        return _RANK_SHARE * ratio(sums[:, 0], sums[:, 1])

    def further_figures(self) -> dict[str, float]:
        same = [wanted.argmax() == actual.argmax() for wanted, actual in self._lists()]
        return {"same_best": float(np.mean(same))} if same else {}

    def _lists(self) -> list[Array]:
        """Logits, each as [model, passage]."""
        lists = _by_query(self.records)
        alone = np.concatenate([np.zeros((3, 0)), *(one for one in lists if one.shape[1] == 1)], axis=1)
        lists += np.array_split(alone, max(alone.shape[1] // _RIVALS, 1), axis=1)
        odds = Confidence(self.task.are_probabilities)
        lists = [np.diff(odds.logits(one[:2].reshape(-1, 1))).reshape(2, -1) for one in lists if one.shape[1] > 1]
        rivals = np.reshape([np.sort(one[0])[[0, -1]] for one in lists], (-1, 2))
        return [Confidence.of(rivals, are_probabilities=False).sharpness * one for one in lists]


@dataclass
class ReciprocalRank(LabelScorer[list[_Pair]]):
    """The mean over the queries that have both relevant passages and others. A tie gets its mean rank."""

    name, title = "mrr", "MRR"
    task: Ranking

    def record(self, pair: OutputPair) -> list[_Pair]:
        return self.task.pairs(pair)

    @property
    def units(self) -> int:
        return len(self._ranks())

    def losses(self, weights: Array) -> Array:
        before, after = (weights @ self._ranks()).T
        return ratio(before - after, before)

    def unseen_loss(self) -> float:
        return _RANK_SHARE / float(self._ranks()[:, 0].sum())

    def score(self) -> Score | None:
        return Score(self.name, *self._ranks().mean(axis=0).tolist()) if self.units else None

    def _ranks(self) -> Array:
        """Reciprocal ranks, as [query, model]."""
        found = []
        for table in _by_query(self.records):
            relevant, others = table[:2, table[2] > 0], table[:2, table[2] == 0]
            if relevant.size and others.size:
                best = relevant.max(axis=1, keepdims=True)
                found.append(1 / (1 + (np.sum(others > best, axis=1) + np.sum(others >= best, axis=1)) / 2))
        return np.reshape(found, (-1, 2))


def _by_query(records: list[list[_Pair]]) -> list[Array]:
    """For each query, [float score or other score or relevance, passage]."""
    found: dict[bytes | int, list[Any]] = defaultdict(list)
    for number, one in enumerate(one for pairs in records for one in pairs):
        found[one.query or number].append(one[1:])
    return [np.transpose(rows) for rows in found.values()]


def _queries(batch: Batch) -> list[bytes]:
    """The tokens of each pair's first text, which ends with the same separator as the second. Empty for one text."""
    texts = [
        feed
        for name, feed in batch.feeds.items()
        if feed.dtype.kind == "i" and feed.ndim == 2 and not is_named(name, "mask|pos|type|segment")
    ]
    found = [b""] * len(batch.rows)
    for at, tokens in enumerate(texts[0][: len(found)] if texts else ()):
        has_mask = batch.mask is not None and batch.mask.shape[1] == len(tokens)
        real = tokens[batch.mask[at]] if has_mask and batch.mask is not None else tokens
        # Padding without a mask repeats the last token too, but nothing else comes between.
        if len(real) and np.any(real[(end := int(np.argmax(real == real[-1]))) :] != real[-1]):
            found[at] = real[:end].tobytes()
    return found
