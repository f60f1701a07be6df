"""Check what the held-out metric can hide: loud samples, and single samples with a large error."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import zip_longest

from bittrue._data.samples.samples import Batch, Samples
from bittrue._data.samples.splits import Splits
from bittrue._execution.running import run_batch
from bittrue._execution.session import Runner
from bittrue._execution.streams import Stream
from bittrue._support.errors import counted, listing
from bittrue._support.process.progress import Progress
from bittrue._tasks.registry import task_outputs
from bittrue._verification.judging import Judgement
from bittrue._verification.scoring import Scored, Scorer, metric_text, score_batch
from bittrue._verification.verdict import Cause, Finding, findings_of, grade_of, outputs_text, single_sample_findings

_Score = Callable[[Samples, Sequence[Scorer]], Sequence[Scorer]]


def per_sample_findings(
    judgement: Judgement, splits: Splits, reference: Runner, written: Runner, progress: Progress
) -> list[Finding]:
    """Only bad findings are returned, since a good result on the calibration samples proves nothing."""

    def score(samples: Samples, scorers: Sequence[Scorer]) -> Sequence[Scorer]:
        stream = Stream(written.run, samples, replays=True)

        def run(batch: Batch) -> tuple[str, list[Scored]]:
            pair = [task_outputs(run_batch(one, batch), batch) for one in (reference.run, stream.runner(batch))]
            return batch.name, [score_batch(scorer.task, batch, *pair) for scorer in scorers]

        for name, results in samples.map(run, progress, "Checking further samples") if scorers and samples else ():
            for scorer, scored in zip(scorers, results, strict=True):
                scorer.add(name, scored)
        return scorers

    return [one for one in _findings(judgement, splits, score) if one.grade in ("degraded", "broken")]


def _findings(judgement: Judgement, splits: Splits, score: _Score) -> Iterator[Finding]:
    usual: Sequence[Scorer] = [one for one in judgement.scorers if one.batches and one.task.is_decoded]
    verification = splits.verification
    if splits.loud_verified and (ordinary := verification.without(splits.loud_verified.rows)):
        # The loud samples' energy would drown the error of all others.
        usual = score(ordinary, [Scorer(one.task, frames=ordinary.is_stream) for one in usual])
        yield from _ordinary_findings(usual, ordinary)
    own = splits.loud_verified if splits.has_own_evaluation else None
    own_cause = Cause.LOUD_AND_QUIET if splits.loud else Cause.LOUDER_THAN_CALIBRATION
    for loud, cause in ((splits.loud, Cause.LOUD_AND_QUIET), (own, own_cause)):
        if loud:
            yield from (replace(one, cause=cause) for one in _loud_findings(judgement, usual, loud, score))
    if splits.calibration is None or not splits.held_out or verification.is_stream:
        return
    rows = dict.fromkeys([*splits.calibration.rows, *(splits.guard.rows if splits.guard else ())])
    fitted = splits.calibration.select(list(rows)).without(splits.loud.rows if splits.loud else ())
    # Other metrics count each sample alike, so the held-out ones speak for all, unless ranges are stretched.
    usual = [one for one in usual if one.mean_signal or splits.loud]
    scorers = score(fitted, [Scorer(one.task) for one in usual])
    if splits.loud:
        yield from _ordinary_findings(scorers, fitted)
    for scorer, other in zip(scorers, usual, strict=True):
        yield from single_sample_findings(scorer, max(other.mean_signal, scorer.mean_signal))


def _ordinary_findings(scorers: Sequence[Scorer], samples: Samples) -> Iterator[Finding]:
    return (replace(one, text=f"without the loud samples, {one.text}") for one in findings_of(scorers, len(samples)))


def _loud_findings(judgement: Judgement, usual: Sequence[Scorer], loud: Samples, score: _Score) -> Iterator[Finding]:
    """A metric on loud samples gives at worst `degraded`. Only the ordinary samples can make it `broken`."""
    sizes = [Scorer(task) for one in usual for task in one.task.scale_checks(judgement.first[0].wanted)]
    scorers = [Scorer(one.task, threshold_db=one.task.good) for one in usual]
    score(loud, [*scorers, *sizes])
    for scorer, other in zip_longest(scorers + sizes, usual):
        task = scorer.task
        yield from single_sample_findings(scorer, other.mean_signal if other else 0.0, "loud sample")
        if scorer.batches and task.energy(scorer.sums) is None:
            value = float(task.value(scorer.sums))
            is_seen = scorer.sums[1] > 0 if task.counts_hits else task.why_uninformative(scorer.sums) is None
            if is_seen and grade_of(task, value) != "good":
                which = f"{counted(len(loud), 'loud sample')} ({listing([*map(loud.name, loud.rows)])})"
                figure = f"the {task.metric} of {outputs_text(task)} is {metric_text(task.metric, value)}"
                yield Finding("degraded", f"on {which}, {figure}")
