"""Grade a task by its loss: good, degraded, broken, or unknown where the samples cannot tell."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, Literal

from bittrue._support.errors import counted, listing
from bittrue._tasks.task import Task
from bittrue._verification.loss import Loss
from bittrue._verification.max_drop import MaxDrop
from bittrue._verification.readings import Reading, read_loss
from bittrue._verification.scoring import Scorer, metric_text
from bittrue._verification.task_judge import TaskJudge

Grade = Literal["good", "unknown", "degraded", "broken"]
GRADES: tuple[Grade, ...] = ("good", "unknown", "degraded", "broken")  # best first

FEWEST_SAMPLES = 4  # under which an interval over samples means nothing
_USUAL_SAMPLES = 100
_MOST_DOUBT = 3.0  # a result is good only if its interval ends under so many times the allowed loss
_EXCESS = {"good": 0.0, "unknown": 0.0, "degraded": 3.0, "broken": 30.0}  # of a finding that has no figure for it


class Cause(Enum):
    """A known cause of a bad grade. The report turns it into advice."""

    LOUD_AND_QUIET = auto()  # one set of ranges cannot serve both kinds of sample
    LOUDER_THAN_CALIBRATION = auto()


@dataclass(frozen=True)
class Finding:
    grade: Grade
    text: str  # without a full stop; for `unknown`, it ends with what to try
    task: Task[Any] | None = None
    needs_samples: bool = False
    cause: Cause | None = None
    threshold: str = ""  # the end of `text`, if that says where `good` starts
    reading: Reading | None = None

    @property
    def excess(self) -> float:
        """The loss in multiples of the allowed one. Over one, more precision is needed."""
        return self.reading.value if self.reading else _EXCESS[self.grade]

    @property
    def loss(self) -> Loss | None:
        return self.reading.loss if self.reading else None

    @property
    def sufficient_drop(self) -> str | None:
        """A `--max-drop` under which this would be good."""
        if (loss := self.loss) is None:
            return None
        least = max(loss.value, loss.high / _MOST_DOUBT)
        if loss.unit == "db":
            return f"{math.floor(10 * least + 1) / 10:g}dB"
        return f"{math.floor(100 * least + 1)}%"


def worst(findings: Iterable[Finding]) -> Finding:
    """The finding with the worst grade. One with a cause goes before one that only lacks samples."""
    return max(findings, key=lambda one: (GRADES.index(one.grade), not one.needs_samples, bool(one.cause), one.excess))


def grade_of(task: Task[Any], value: float) -> Grade:
    """By the thresholds of the task's metric, for samples that are too few for a loss."""
    if task.sign * value >= task.sign * task.good:
        return "good"
    return "degraded" if task.sign * value >= task.sign * task.broken else "broken"


def outputs_text(task: Task[Any]) -> str:
    return f"output{'s' * (len(task.outputs) > 1)} {listing([*map(repr, task.outputs)])}"


def findings_of(judges: Sequence[TaskJudge], max_drop: MaxDrop) -> list[Finding]:
    """Grade each task. An output that is constant and exact, such as a length, is ignored if others vary."""
    informative = [one for one in judges if not (one.pooled.batches and one.pooled.is_constant and one.pooled.is_exact)]
    findings = [_finding(judge, max_drop) for judge in informative or judges]
    for judge in informative:
        if judge.pooled.batches and (defect := judge.task.defect(judge.pooled.sums)):
            findings.append(Finding("degraded", f"{outputs_text(judge.task)} has {defect}"))
    judged = [one.held_out for one in informative if one.held_out.batches >= FEWEST_SAMPLES]
    singles = (single_sample_findings(one, one.mean_signal) for one in judged if not one.is_constant)
    return [*findings, *(finding for some in singles for finding in some)]


def single_sample_findings(scorer: Scorer, mean_signal: float, noun: str = "sample") -> Iterator[Finding]:
    """Findings about single samples, which the pooled metric may hide."""
    task, where = scorer.task, outputs_text(scorer.task)
    yield from _faults(scorer)
    if ruined := scorer.single.under_threshold(mean_signal):
        which = f"{counted(len(ruined), noun)} ({listing([one.sample for one in ruined])})"
        least = metric_text(task.metric, ruined[0].energy.sqnr_db)
        yield Finding("degraded", f"on {which}, the {task.metric} of {where} falls to {least}")


def _faults(scorer: Scorer) -> Iterator[Finding]:
    for fault, sample in scorer.faults.items():
        text = f"there is {fault} in {outputs_text(scorer.task)} for {sample}, where the float model has none"
        yield Finding("broken", text, scorer.task)


def _finding(judge: TaskJudge, max_drop: MaxDrop) -> Finding:
    task, scorer, samples, where = judge.task, judge.pooled, judge.samples, outputs_text(judge.task)

    def unknown(cause: str) -> Finding:
        return Finding("unknown", cause, task)

    for finding in _faults(scorer):
        return finding
    not_finite = unknown(
        f"the float model itself gives NaN or infinity in {where}, as for {scorer.not_finite}. "
        "Check the samples and their preprocessing"
    )
    if (reading := read_loss(judge, max_drop)) is None:
        return not_finite
    if scorer.is_constant and scorer.batches > 1:
        return unknown(
            f"the float model gives every sample the same {where}. Give samples that differ, and check the "
            "preprocessing"
        )
    words = {"s": "s", "has": "has"} if len(task.outputs) == 1 else {"s": "", "has": "have"}
    figure = f"{where} {reading.text.format(**words)}"
    why_uninformative = task.why_uninformative(scorer.sums)
    # Uninformative samples can hide an error, but one that shows even on them is real.
    is_surely_bad = reading.low > 1 and scorer.batches > 1 and (not why_uninformative or task.bad_score_is_conclusive)
    if not is_surely_bad:
        if scorer.not_finite is not None:
            return not_finite
        if why_uninformative is not None and (samples >= FEWEST_SAMPLES or not task.is_decoded):
            return unknown(f"{where} cannot be judged: {why_uninformative}")
        if (needed := _samples_needed(reading, samples)) is not None:
            cause = f"{figure}, but {counted(samples, 'sample')} {'is' if samples == 1 else 'are'} too few to tell"
            return Finding("unknown", f"{cause}. About {needed:,} would do", task, True, reading=reading)
    grade: Grade = "good" if reading.value <= 1 else "degraded" if reading.value <= reading.broken_from else "broken"
    threshold = f" (good: {reading.limit})"
    return Finding(grade, figure + threshold, task, threshold=threshold, reading=reading)


def _samples_needed(reading: Reading, samples: int) -> int | None:
    """None if these are enough. An interval narrows with the square root of their number."""
    if samples < FEWEST_SAMPLES:
        return _USUAL_SAMPLES
    if reading.value <= 1 and reading.high > _MOST_DOUBT:
        too_wide = (reading.high - reading.value) / (_MOST_DOUBT - reading.value)
    elif reading.value > 1 >= reading.low and reading.high > reading.broken_from and samples < _USUAL_SAMPLES // 2:
        too_wide = 1.0
    else:
        return None
    needed = max(samples * too_wide**2, 2 * samples, _USUAL_SAMPLES)
    step = 10 ** int(math.log10(needed))
    return int(math.ceil(needed / step) * step)
