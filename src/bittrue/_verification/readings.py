"""Set a task's loss against `--max-drop`: by labels, by the estimate, or by a threshold where there is no estimate."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from bittrue._tasks.common.loss_scorer import LabelScorer, LossScorer
from bittrue._verification.loss import Loss, loss_of
from bittrue._verification.max_drop import DEFAULT_LOSS, MaxDrop
from bittrue._verification.scoring import metric_text
from bittrue._verification.task_judge import TaskJudge

_INTERVAL_WIDTH = 3.92  # of a 95% interval, in standard errors
_ESTIMATE_ERROR = 0.5  # of its value: how far an estimate is from the labelled loss, in docs/benchmarks/verdicts.md
_TINY = 1e-12  # keeps ratios finite where no loss is allowed
_LEAST_BROKEN = 3.0  # times the allowed loss, so that a generous --max-drop leaves room for `degraded`


@dataclass(frozen=True)
class Reading:
    """A loss and its interval, in multiples of the allowed loss."""

    value: float
    low: float
    high: float
    broken_from: float
    text: str  # follows the outputs' names; with {s} and {has}, for one output or several
    limit: str
    loss: Loss | None = None

    def standard_errors_from_line(self, bias: float = 0.0) -> float:
        return float(abs(self.value - 1) / (np.hypot((self.high - self.low) / _INTERVAL_WIDTH, bias) + _TINY))


def read_loss(judge: TaskJudge, max_drop: MaxDrop) -> Reading | None:
    """Labels decide, unless they are so few that the estimate is surer of the opposite."""
    is_level = max_drop.form == "level" and judge.task.metric.endswith("_db")
    estimated = None if is_level else _of_scorer(judge.estimator, judge, max_drop)
    if estimated is None:
        estimated = _of_metric(judge, max_drop, is_level=is_level)
    elif _is_far_from_float(judge, estimated) and (by_metric := _of_metric(judge, max_drop, is_level=False)):
        estimated = replace(by_metric, broken_from=np.inf)
    measured = None if is_level else _of_scorer(judge.labelled, judge, max_drop)
    if measured is None or estimated is None:
        return measured or estimated
    if (measured.value <= 1) == (estimated.value <= 1):
        return replace(measured, low=max(measured.low, estimated.low), high=min(measured.high, estimated.high))
    is_conclusive = not measured.low <= 1 < measured.high
    rival = estimated.standard_errors_from_line(_ESTIMATE_ERROR * max(estimated.value, 1))
    if is_conclusive or measured.standard_errors_from_line() >= rival:
        return replace(measured, high=min(measured.high, max(estimated.high, measured.value)))
    return estimated


def _is_far_from_float(judge: TaskJudge, estimated: Reading) -> bool:
    """No estimate was tested on a model that seems to lose little while its outputs differ this much."""
    task, loss = judge.task, estimated.loss
    if loss is None or loss.value > DEFAULT_LOSS[loss.unit] or judge.pooled.is_exact:
        return False
    return task.error(float(task.value(judge.pooled.sums))) > task.error(task.broken)


def _of_scorer(scorer: LossScorer[Any] | None, judge: TaskJudge, max_drop: MaxDrop) -> Reading | None:
    if scorer is None or (loss := loss_of(scorer, judge.optimism.correction)) is None:
        return None
    if judge.pooled.is_exact:
        loss = replace(loss, value=0.0, low=0.0, high=0.0)
    score = judge.labelled.score() if judge.labelled and max_drop.form == "absolute" else None
    allowed = max_drop.allowed(loss.unit, score.float_value if score else None)
    value, low, high = (one / (allowed + _TINY) for one in (loss.value, loss.low, loss.high))
    broken = max(scorer.broken_ratio * DEFAULT_LOSS[loss.unit] / (allowed + _TINY), _LEAST_BROKEN)
    how = "by labels" if isinstance(scorer, LabelScorer) else "by estimate"
    limit = f"at most {allowed:.3g} dB" if loss.unit == "db" else f"at most {100 * allowed:.3g}%"
    return Reading(value, low, high, broken, f"lose{{s}} {loss.text()} of {scorer.title} {how}", limit, loss)


def _of_metric(judge: TaskJudge, max_drop: MaxDrop, *, is_level: bool) -> Reading | None:
    """The task's threshold stands for the default drop, and its error is taken to grow in step with the loss."""
    task, correction = judge.task, judge.optimism.correction
    if (metric := judge.pooled.metric(with_extras=False)) is None:
        return None
    allowed = max_drop.number if is_level else task.error(task.good) * max_drop.allowed("share") / DEFAULT_LOSS["share"]
    value, *ends = (correction * task.error(one) / (allowed + _TINY) for one in (metric.value, metric.low, metric.high))
    if judge.pooled.is_exact:
        value, ends = 0.0, [0.0]
    shown = metric_text(metric.name, task.metric_of(correction * task.error(metric.value)))
    limit = f"{'at least' if task.sign > 0 else 'at most'} {task.metric_of(allowed):.4g}"
    broken = max(task.error(task.broken) / (allowed + _TINY), _LEAST_BROKEN)
    return Reading(value, min(ends), max(ends), broken, f"{{has}} {metric.name} {shown}", limit)
