"""Language models' next-token scores. The metric is the KL divergence from the float model, in nats per token."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np

from bittrue._data.samples.samples import Batch
from bittrue._graph.patterns.watched_tensors import cache_outputs
from bittrue._support.arrays import Array
from bittrue._tasks.common.evidence import Evidence, is_named
from bittrue._tasks.common.loss_scorer import LossScorer, OutputPair, SummedLoss
from bittrue._tasks.common.ratios import ratio
from bittrue._tasks.task import Task

_SMALLEST_VOCABULARY = 16
_VOCABULARY_PADDING = 512  # by which the last layer may be wider than the table of words
_MOST_SCORES, _MOST_SCORES_THINNED = 1 << 23, 1 << 19  # of one batch; longer texts are judged on some of their tokens
_LOWEST_LOG = -60.0  # stands for a token that is ruled out


class Predictions(NamedTuple):
    log_probabilities: Array  # [token, word]
    next_tokens: Array  # the text's next token, or -1 where there is none


@dataclass(frozen=True)
class Language(Task[Predictions]):
    name, metric, good, broken = "language", "kl", 0.01, 0.4

    are_probabilities: bool
    most_scores: int = _MOST_SCORES

    @classmethod
    def recognise(cls, evidence: Evidence, name: str, *, forced: bool) -> Self | None:
        array = evidence.first(name)
        if not evidence.is_float(name) or not array.ndim or not array.size:
            return None
        words, tables = array.shape[-1], evidence.embedding_tables()
        # Token types and positions have tables too, and a classifier can have as many classes by chance.
        lengths = [rows for rows, _ in (tables if array.ndim == 3 else sorted(tables)[-1:])]
        is_vocabulary = any(
            rows == words or rows < words < rows + min(_VOCABULARY_PADDING, rows / 50) for rows in lengths
        )
        is_decoder = is_named(name, "logit") and bool(cache_outputs(evidence.model))
        is_hidden_state = words in [width for _, width in tables] and not is_named(name, "logit")
        fits = (
            array.ndim in (2, 3)
            and words >= _SMALLEST_VOCABULARY
            and not is_hidden_state
            and (is_vocabulary or is_decoder)
        )
        return cls((name,), evidence.is_unit(name) and evidence.is_distribution(name)) if forced or fits else None

    def decode(self, outputs: Mapping[str, Array], batch: Batch) -> Predictions:
        array = outputs[self.outputs[0]]
        rows, next_tokens = array.reshape(-1, array.shape[-1]), _next_tokens(array, batch)
        kept = np.arange(len(rows))
        if batch.mask is not None and batch.mask[: len(array)].shape == array.shape[:-1]:
            kept = kept[batch.mask[: len(array)].ravel()]
        kept = kept[:: max(1, -(-len(kept) * rows.shape[1] // self.most_scores))]
        scores = rows[kept].astype(np.float32, copy=False)
        if self.are_probabilities:
            scores = np.log(np.maximum(scores, np.exp(_LOWEST_LOG), dtype=np.float32))
        scores -= scores.max(axis=1, keepdims=True)
        np.maximum(scores, _LOWEST_LOG, out=scores)
        scores -= np.log(np.exp(scores).sum(axis=1, keepdims=True))
        return Predictions(scores, next_tokens[kept])

    def tally(self, wanted: Predictions, actual: Predictions) -> Array:
        lost = wanted.log_probabilities - actual.log_probabilities
        divergence = np.einsum("tw,tw->t", np.exp(wanted.log_probabilities), lost).clip(0).sum(dtype=np.float64)
        known = np.flatnonzero(wanted.next_tokens >= 0)
        return np.array([divergence, len(lost), lost[known, wanted.next_tokens[known]].sum(), len(known)])

    def extra_metrics(self, sums: Array, records: Sequence[Array]) -> dict[str, float]:
        return {"perplexity_ratio": float(np.exp(sums[2] / sums[3]))} if sums[3] else {}

    def loss_estimator(self) -> LossScorer[Any]:
        return PerplexityGain()

    def noise(self, pair: OutputPair) -> float:
        return float(self.value(pair.tally))

    def subsampled(self) -> Self:
        return replace(self, most_scores=_MOST_SCORES_THINNED)


class PerplexityGain(SummedLoss):
    """If the text follows the float model's probabilities, its loss in nats grows by the KL divergence."""

    name, title, broken_ratio = "perplexity", "perplexity", 50

    def record(self, pair: OutputPair) -> Array:
        return pair.tally

    def loss(self, sums: Array) -> Array:
        return np.asarray(np.expm1(ratio(sums[:, 0], sums[:, 1])))


def _next_tokens(scores: Array, batch: Batch) -> Array:
    """The next token at each position of the input text, or -1."""
    next_tokens = np.full(scores.shape[:-1], -1)
    texts = {
        name: feed[: len(scores)] for name, feed in batch.feeds.items() if feed.dtype.kind == "i" and feed.ndim == 2
    }
    names = [name for name in texts if texts[name].shape == next_tokens.shape and not is_named(name, "mask|pos|type")]
    if names:
        tokens = texts[max(names, key=lambda name: is_named(name, "decoder"))]
        is_real = (tokens < scores.shape[-1]) & (
            batch.mask[: len(scores)] if batch.mask is not None and batch.mask.shape[1:] == tokens.shape[1:] else True
        )
        next_tokens[:, :-1] = np.where(is_real, tokens, -1)[:, 1:]
    return next_tokens.ravel()
