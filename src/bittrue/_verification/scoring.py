"""Add up a task's tallies over samples, and give its metric with a 95% interval."""

import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from bittrue._data.samples.samples import Batch
from bittrue._numerics.block_sums import BlockSums
from bittrue._support.arrays import Array
from bittrue._tasks.registry import has_nan
from bittrue._tasks.task import Task
from bittrue._verification.sample_errors import SampleErrors

CONFIDENCE = 0.975  # at each end of a 95% interval
_DRAWS = 1000  # of the bootstrap, so that each 2.5% tail has 25
_MOST_RECORDS = 512  # for `Task.extra_metrics`, whose cost may be quadratic in them
FRAMES_PER_BLOCK = 8  # neighbouring frames of a stream are alike, and are resampled together


@dataclass(frozen=True)
class Metric:
    """A task's metric against the float model. `low` and `high` bound a 95% interval."""

    name: str
    value: float
    low: float
    high: float
    beside: dict[str, float] = field(default_factory=dict)

    def text(self) -> str:
        value, low, high = (metric_text(self.name, one) for one in (self.value, self.low, self.high))
        beside = "".join(
            f", {name.replace('_', ' ')} {figure:{'.3g' if 0 < abs(figure) < 0.1 else '.3f'}}"
            for name, figure in self.beside.items()
        )
        return f"{self.name} {value} ({low} to {high}){beside}"


def metric_text(name: str, value: float) -> str:
    return f"{value:.1f}" if name.endswith("_db") else f"{value:.4f}" if name == "cosine" else f"{value:.3f}"


@dataclass(frozen=True)
class Scored:
    """The result of scoring one batch. It has no tally if the float model's own outputs are not finite."""

    tally: Array | None
    fingerprint: int  # of the float outputs
    fault: str | None = None  # what is wrong with the other model's outputs, whatever the metric says
    record: Array | None = None
    is_exact: bool = False


def score_batch(task: Task[Any], batch: Batch, wanted: Mapping[str, Array], actual: Mapping[str, Array]) -> Scored:
    """Score one batch of outputs from `task_outputs`. This is thread-safe."""
    fingerprint = 0
    for name in task.outputs:
        fingerprint = zlib.crc32(np.ascontiguousarray(wanted[name]).data, fingerprint)
    if any(has_nan(wanted[name]) for name in task.outputs):
        return Scored(None, fingerprint)
    usable, fault = sanitized_outputs(task, {name: wanted[name].shape for name in task.outputs}, actual)
    with np.errstate(all="ignore"):
        pair = task.decode(wanted, batch), task.decode(usable, batch)
        is_exact = all(np.array_equal(wanted[name], usable[name]) for name in task.outputs)
        return Scored(
            np.nan_to_num(task.tally(*pair), posinf=1e200), fingerprint, fault, task.batch_record(*pair), is_exact
        )


def sanitized_outputs(
    task: Task[Any], shapes: Mapping[str, tuple[int, ...]], actual: Mapping[str, Array]
) -> tuple[dict[str, Array], str | None]:
    """Replace outputs that are not finite, or have the wrong shape, with zeros. Also returns the fault, if any."""
    usable, fault = {}, None
    for name, shape in shapes.items():
        array = actual.get(name)
        if array is None or (array.shape != shape and not (task.shapes_may_differ and array.ndim == len(shape))):
            array = np.zeros(shape, np.float32 if array is None else array.dtype)
        elif has_nan(array):
            array, fault = np.zeros_like(array), "NaN or infinity"
        usable[name] = array
    return usable, fault


class Scorer:
    """Accumulates one task's scored batches."""

    def __init__(self, task: Task[Any], *, frames: bool = False, threshold_db: float | None = None) -> None:
        """Set `frames` for a stream. Single batches are reported under `threshold_db`, by default `task.broken`."""
        self.task = task
        self.single = SampleErrors(task, task.broken if threshold_db is None else threshold_db)
        self.not_finite: str | None = None  # the first sample on which the float model gave NaN or infinity
        self.faults: dict[str, str] = {}  # the first sample with each
        self.is_exact = True
        self._fingerprints: set[int] = set()
        self._tallies = BlockSums(FRAMES_PER_BLOCK if frames else 1)
        self._records: list[Array] = []

    def add(self, sample: str, scored: Scored) -> None:
        if scored.tally is None:
            self.not_finite = self.not_finite or sample
            return
        self._tallies.add(scored.tally)
        self.single.add(sample, scored.tally)
        self.is_exact &= scored.is_exact
        if len(self._fingerprints) < 2:
            self._fingerprints.add(scored.fingerprint)
        if scored.fault is not None:
            self.faults.setdefault(scored.fault, sample)
        if scored.record is not None and len(self._records) < _MOST_RECORDS:
            self._records.append(scored.record)

    @property
    def batches(self) -> int:
        """How many could be scored."""
        return self._tallies.count

    @property
    def sums(self) -> Array:
        return self._tallies.total

    @property
    def mean_signal(self) -> float:
        return self.task.mean_signal(self.sums, self.batches) if self.batches else 0.0

    @property
    def is_constant(self) -> bool:
        """Whether the float model gave the same for every batch."""
        return len(self._fingerprints) < 2

    def metric(self, *, with_extras: bool = True) -> Metric | None:
        if not self.batches:
            return None
        task, sums = self.task, self.sums
        value = float(task.value(sums))
        low, high = np.quantile(resampled(task, self._tallies.blocks), [1 - CONFIDENCE, CONFIDENCE])
        extras = task.extra_metrics(sums, self._records) if with_extras else {}
        return Metric(task.metric, value, min(float(low), value), max(float(high), value), extras)


def resampled(task: Task[Any], tallies: Array) -> Array:
    """Draws of the metric by Rubin's Bayesian bootstrap over the tallies, which are [batch, sum].

    Counts of hits get a prior of half a hit and half a miss. That gives Jeffreys' interval, which has a width even if
    all samples agree.
    """
    rng = np.random.default_rng(0)
    sums = rng.exponential(size=(_DRAWS, len(tallies))) @ tallies
    if task.counts_hits:
        hit, miss = rng.gamma(0.5, size=(2, _DRAWS))
        sums[:, 0] += hit
        sums[:, 1] += hit + miss
    return task.value(sums)


def probability_of_less_error(task: Task[Any], before: Array, after: Array, tolerance: float) -> float:
    """The probability that `after` has less error than `before` by the factor `tolerance`, by a paired bootstrap.

    Counts of hits get half a sample in favour of each model, or a single flip would seem certain.
    """
    rng = np.random.default_rng(0)
    weights = rng.exponential(size=(_DRAWS, len(before)))
    sums = [weights @ before, weights @ after]
    if task.counts_hits:
        flips = rng.gamma(0.5, size=(2, _DRAWS))
        for side, flip in zip(sums, flips, strict=True):
            side[:, 0] += flip
            side[:, 1] += flips.sum(axis=0)
    old, new = (task.error(task.value(side)) for side in sums)
    return float(np.mean(tolerance * new < old) + np.mean(tolerance * new == old) / 2)


def score(task: Task[Any], runs: Sequence[tuple[Batch, Mapping[str, Array], Mapping[str, Array]]]) -> Metric | None:
    """The metric of a few batches, each with the float model's outputs and the other's."""
    scorer = Scorer(task)
    for batch, wanted, actual in runs:
        scorer.add(batch.name, score_batch(task, batch, wanted, actual))
    return scorer.metric()
