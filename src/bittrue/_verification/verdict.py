"""Grade a task's metric: good, degraded, broken, or unknown where the samples cannot tell."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, Literal

from bittrue._support.errors import counted, listing
from bittrue._tasks.task import Task
from bittrue._verification.scoring import Metric, Scorer, metric_text

Grade = Literal["good", "unknown", "degraded", "broken"]
GRADES: tuple[Grade, ...] = ("good", "unknown", "degraded", "broken")  # best first

FEWEST_SAMPLES = 4  # under which an interval over samples means nothing
_MORE_SAMPLES = "Give more with --eval"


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


def worst(findings: Iterable[Finding]) -> Finding:
    """The first finding with the worst grade. One with a cause goes before one that only lacks samples."""
    return max(findings, key=lambda finding: (GRADES.index(finding.grade), not finding.needs_samples))


def grade_of(task: Task[Any], value: float) -> Grade:
    if task.sign * value >= task.sign * task.good:
        return "good"
    return "degraded" if task.sign * value >= task.sign * task.broken else "broken"


def outputs_text(task: Task[Any]) -> str:
    return f"output{'s' * (len(task.outputs) > 1)} {listing([*map(repr, task.outputs)])}"


def findings_of(scorers: Sequence[Scorer], samples: int) -> list[Finding]:
    """Grade each task. An output that is constant and exact, such as a length, is ignored if others vary."""
    informative = [one for one in scorers if not (one.batches and one.is_constant and one.is_exact)]
    findings = [_finding(scorer, scorer.metric(), samples) for scorer in informative or scorers]
    judged = [one for one in informative if one.batches >= FEWEST_SAMPLES and not one.is_constant]
    return [*findings, *(finding for one in judged for finding in single_sample_findings(one, one.mean_signal))]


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


def _finding(scorer: Scorer, metric: Metric | None, samples: int) -> Finding:
    task, where = scorer.task, outputs_text(scorer.task)

    def unknown(cause: str, *, needs_samples: bool = False) -> Finding:
        return Finding("unknown", cause, task, needs_samples)

    for finding in _faults(scorer):
        return finding
    not_finite = unknown(
        f"the float model itself gives NaN or infinity in {where}, as for {scorer.not_finite}. "
        "Check the samples and their preprocessing"
    )
    if metric is None:
        return not_finite
    if scorer.is_constant and scorer.batches > 1:
        return unknown(
            f"the float model gives every sample the same {where}. Give samples that differ, and check the "
            "preprocessing"
        )
    grade, ends = grade_of(task, metric.value), {grade_of(task, metric.low), grade_of(task, metric.high)}
    figure = (
        f"{where} {'has' if len(task.outputs) == 1 else 'have'} {metric.name} {metric_text(metric.name, metric.value)}"
    )
    why_uninformative = task.why_uninformative(scorer.sums)
    # Uninformative samples can hide an error, but one that shows even on them is real.
    is_surely_bad = (
        "good" not in ends and scorer.batches > 1 and (why_uninformative is None or task.bad_score_is_conclusive)
    )
    if not is_surely_bad:
        if scorer.not_finite is not None:
            return not_finite
        if why_uninformative is not None and (samples >= FEWEST_SAMPLES or not task.is_decoded):
            return unknown(f"{where} cannot be judged: {why_uninformative}")
        if samples < FEWEST_SAMPLES or ends == {"good", "broken"}:
            cause = f"{figure}, but {counted(samples, 'sample')} {'is' if samples == 1 else 'are'} too few to tell"
            return unknown(f"{cause}. {_MORE_SAMPLES}", needs_samples=True)
    threshold = f" (good: {'at least' if task.sign > 0 else 'at most'} {task.good:g})"
    return Finding(grade, figure + threshold, task, threshold=threshold)
