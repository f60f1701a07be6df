"""Embeddings. The metric is the mean cosine similarity between the two models' vectors."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from bittrue._data.samples.samples import Batch
from bittrue._support.arrays import Array
from bittrue._tasks.common.evidence import Evidence, is_named
from bittrue._tasks.common.ratios import ratio
from bittrue._tasks.task import Task

_NAMES = "emb|feat|pool|hidden|descriptor|vector"
_NARROWEST = 8
_USUAL_STEP, _NARROWEST_UNNAMED = 64, 128  # widths are multiples of this, and numbers of classes seldom are
_FEWEST_FOR_NEIGHBOURS = 3  # with two, each is always the other's neighbour


@dataclass(frozen=True)
class Embedding(Task[Array]):
    name, metric, good, broken = "embedding", "cosine", 0.99, 0.90

    width: int

    @classmethod
    def recognise(cls, evidence: Evidence, name: str, *, forced: bool) -> Self | None:
        array = evidence.first(name)
        if not evidence.is_float(name) or not array.ndim or not array.size:
            return None
        is_flat = array.ndim > 1 and array[0].size == array.shape[1]
        width = array.shape[1 if is_flat else -1]
        if any(other.size % width for other in evidence.arrays(name)):
            return None
        if forced:
            return cls((name,), width)
        if width < _NARROWEST or not (is_flat or array.ndim == 3):
            return None
        is_normalized = np.abs(np.linalg.norm(array.reshape(-1, width), axis=1) - 1).max() < 0.01
        is_hidden_state = evidence.reads_tokens and width in [size for _, size in evidence.embedding_tables()]
        is_usual = (
            is_flat and width % _USUAL_STEP == 0 and width >= _NARROWEST_UNNAMED and not evidence.has_class_labels
        )
        is_other = (
            is_named(name, "logit|score|prob|class")
            or evidence.is_unit(name)
            or any(feed.shape == array.shape and feed.dtype.kind == "f" for feed in evidence.feeds)
        )
        if evidence.is_distribution(name, 1 if is_flat else -1):
            return None
        is_one = is_normalized or is_named(name, _NAMES) or ((is_hidden_state or is_usual) and not is_other)
        return cls((name,), width) if is_one else None

    def decode(self, outputs: Mapping[str, Array], batch: Batch) -> Array:
        """[vector, value], each of length one."""
        rows = batch.unpadded(outputs[self.outputs[0]]).reshape(-1, self.width).astype(np.float32)
        return ratio(rows, np.linalg.norm(rows, axis=1, keepdims=True))

    def tally(self, wanted: Array, actual: Array) -> Array:
        return np.array([np.sum(wanted * actual, dtype=np.float64), np.count_nonzero(wanted.any(axis=1))])

    def value(self, sums: Array) -> Array:
        return np.asarray(np.minimum(super().value(sums), 1))

    def batch_record(self, wanted: Array, actual: Array) -> Array | None:
        return np.stack([wanted.mean(axis=0), actual.mean(axis=0)]) if len(wanted) else None

    def extra_metrics(self, sums: Array, records: Sequence[Array]) -> dict[str, float]:
        """The share of samples whose nearest neighbour is the same in both models."""
        if len(records) < _FEWEST_FOR_NEIGHBOURS:
            return {}
        vectors = np.stack(records, axis=1)
        vectors = ratio(vectors, np.linalg.norm(vectors, axis=2, keepdims=True))
        nearest = (vectors @ vectors.transpose(0, 2, 1) - 3 * np.eye(len(records))).argmax(axis=2)
        return {"same_neighbour": float(np.mean(nearest[0] == nearest[1]))}
