"""Anomaly detection by an autoencoder's error. The metric is the SNR of that score's logarithm."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from statistics import NormalDist
from typing import Any, Self

import numpy as np

from bittrue._data.labels.classes import UNLABELLED, are_classes
from bittrue._data.samples.samples import Batch
from bittrue._graph.core.access import name_of
from bittrue._graph.patterns.reconstruction_error import error_tensors
from bittrue._support.arrays import Array
from bittrue._support.extras import require
from bittrue._tasks.common.evidence import Evidence, is_named
from bittrue._tasks.common.loss_scorer import LabelScorer, LossScorer, OutputPair, Score, SummedLoss
from bittrue._tasks.common.ratios import ratio
from bittrue._tasks.regression import ScoreRegression

_FALSE_ALARMS = 0.01  # at the threshold that the float model is taken to have
_THRESHOLD = NormalDist().inv_cdf(1 - _FALSE_ALARMS)  # in standard deviations
_MOST_RESIDUAL = 0.5  # of the input's variance, for an output to count as its reconstruction
_LINEAR_SHARE = 0.05  # of a typical score; under that the scale is linear, so that zero has a place on it
_NORMAL_CDF = np.vectorize(NormalDist().cdf)


@dataclass(frozen=True)
class Anomaly(ScoreRegression):
    name, metric, good, broken = "anomaly", "score_snr_db", 15.0, 0.0
    is_noise_ratio, needs_typical_samples = False, True

    rebuilt: str | None = None  # the input of which the output is a reconstruction; None if it is the score
    unit: float = 1.0

    @classmethod
    def recognise(cls, evidence: Evidence, name: str, *, forced: bool) -> Self | None:
        array, batch = evidence.first(name), evidence.batches[0]
        if not evidence.is_float(name) or not array.size:
            return None
        task = cls((name,), np.zeros(()), False)
        if array.size == len(batch.rows):
            is_one = is_named(name, "anomal") or any(tail[-1].name == name for tail in error_tensors(evidence.model))
        else:
            inputs = [key for key, feed in batch.feeds.items() if batch.trim(feed).shape == array.shape]
            if not inputs:
                return None
            task, is_one = replace(task, rebuilt=inputs[0]), _is_reconstruction(evidence, name, inputs[0])
        if not (forced or is_one):
            return None
        typical = np.median(np.abs(np.concatenate([*map(task.scores, evidence.outputs, evidence.batches)])))
        return replace(task, unit=_LINEAR_SHARE * float(typical) or 1.0).centred(evidence)

    def scores(self, outputs: Mapping[str, Array], batch: Batch) -> Array:
        """One for each sample: the output, or its mean squared error."""
        array = outputs[self.outputs[0]].astype(np.float64)
        if self.rebuilt is not None:
            array = np.square(array - batch.trim(batch.feeds[self.rebuilt]))
        return np.asarray(array.reshape(len(batch.rows), -1).mean(axis=1))

    def decode(self, outputs: Mapping[str, Array], batch: Batch) -> Array:
        return np.asarray(np.arcsinh(self.scores(outputs, batch) / self.unit)[:, None])

    def loss_estimator(self) -> LossScorer[Any]:
        return ExpectedAlarms(self)

    def label_scorer(self, batch: Batch, outputs: Mapping[str, Array]) -> LabelScorer[Any] | None:
        return AreaUnderCurve(self) if are_classes(batch.labels) else None


@dataclass
class ExpectedAlarms(SummedLoss):
    """The samples are taken to be normal ones, with log-normal scores, and the float model's AUC to be 0.99.

    A shift of the scores then gives false alarms or misses, and noise in them costs AUC.
    """

    name, title = "auc", "AUC and specificity"
    task: Anomaly

    def record(self, pair: OutputPair) -> Array:
        ours, theirs = (self.task.decode(one, pair.batch) for one in (pair.wanted, pair.actual))
        rows = np.hstack([np.ones_like(ours), ours, theirs])
        return np.asarray(rows.T @ rows)

    def loss(self, sums: Array) -> Array:
        means, spreads, correlation = _moments(sums)
        # Scores that fall hide as many anomalies as scores that rise add false alarms.
        passing = np.minimum(self._passing(means, spreads), self._passing(means[::-1], spreads[::-1]))
        kept = _NORMAL_CDF(_THRESHOLD * correlation) * passing / (1 - _FALSE_ALARMS) ** 2
        return np.asarray(np.maximum(1 - kept, 0))

    def further_figures(self) -> dict[str, float]:
        """Each model's threshold for the same false alarms, and the quantized model's at the float threshold."""
        if not self.units:
            return {}
        means, spreads, _ = _moments(self.sums.total[None])
        ours, theirs = (self.task.unit * np.sinh(means + _THRESHOLD * spreads)).ravel().tolist()
        return {"float_threshold": ours, "threshold": theirs, "false_alarms": 1 - self._passing(means, spreads).item()}

    @staticmethod
    def _passing(means: Array, spreads: Array) -> Array:
        """The share of the second model's scores under the first one's threshold."""
        return np.asarray(_NORMAL_CDF((means[0] + _THRESHOLD * spreads[0] - means[1]) / spreads[1]))


@dataclass
class AreaUnderCurve(LabelScorer[Array]):
    """The score is the AUC. The loss also counts the false alarms at the float model's threshold."""

    name, title, draws = "auc", "AUC and specificity", 200
    task: Anomaly

    def record(self, pair: OutputPair) -> Array:
        assert pair.batch.labels is not None
        rows = np.stack([pair.batch.labels, *(self.task.scores(one, pair.batch) for one in pair[1:3])], axis=1)
        return np.asarray(rows[pair.batch.labels != UNLABELLED])

    @property
    def units(self) -> int:
        rows = np.concatenate([np.zeros((0, 3)), *self.records])
        return len(rows) if len(np.unique(rows[:, 0])) > 1 else 0

    def losses(self, weights: Array) -> Array:
        is_anomaly, scores = self._table()
        passes = scores[:, ~is_anomaly] <= np.quantile(scores[0, ~is_anomaly], 1 - _FALSE_ALARMS)
        before, after = (_areas(is_anomaly, scores, weights) * (weights[:, ~is_anomaly] @ passes.T)).T
        return ratio(before - after, before)

    def score(self) -> Score | None:
        return Score(self.name, *_areas(*self._table(), np.ones((1, self.units)))[0].tolist()) if self.units else None

    def _table(self) -> tuple[Array, Array]:
        """The lowest label is the normal one, except in scikit-learn's convention of -1 for an outlier."""
        labels, *scores = np.concatenate(self.records).T
        return labels == -1 if labels.min() == -1 else labels > labels.min(), np.array(scores)


def _areas(is_anomaly: Array, scores: Array, weights: Array) -> Array:
    """[draw, model]"""
    area = require("sklearn.metrics", "metrics", "Scoring anomalies against labels").roc_auc_score
    return np.array([[area(is_anomaly, one, sample_weight=row) for one in scores] for row in weights])


def _moments(sums: Array) -> tuple[Array, Array, Array]:
    """The means and the standard deviations as [model, draw], and the correlation."""
    products = sums / sums[:, :1, :1]
    means = products[:, 0, 1:].T
    spreads = np.sqrt(np.maximum(products[:, [1, 2], [1, 2]].T - np.square(means), 1e-12))
    return means, spreads, ((products[:, 1, 2] - means.prod(axis=0)) / spreads.prod(axis=0)).clip(-1, 1)


def _is_reconstruction(evidence: Evidence, name: str, source: str) -> bool:
    """An input that is read twice can bypass the bottleneck, as in a denoiser or a forecast of changes."""
    if any(name_of(value) == source and len(value.uses()) > 1 for value in evidence.model.graph.inputs):
        return False
    inputs = [batch.trim(batch.feeds[source]) for batch in evidence.batches]
    if inputs[0].dtype.kind != "f" or len({one.shape[1:] for one in (*inputs, *evidence.arrays(name))}) > 1:
        return False
    before, after = np.concatenate(inputs), np.concatenate(evidence.arrays(name))
    return bool(0 < np.square(after - before).mean() < _MOST_RESIDUAL * before.var())
