"""Check what a loss over all samples can hide: loud samples, and single samples with a large error."""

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
from bittrue._verification.max_drop import MaxDrop
from bittrue._verification.scoring import Scorer, metric_text, score_batch
from bittrue._verification.task_judge import Run, TaskJudge
from bittrue._verification.verdict import Cause, Finding, findings_of, grade_of, outputs_text, single_sample_findings

_RunAll = Callable[[Samples], Iterator[Run]]


def per_sample_findings(
    judgement: Judgement, splits: Splits, reference: Runner, written: Runner, max_drop: MaxDrop, progress: Progress
) -> list[Finding]:
    """Only bad findings are returned. The further samples must have been scored."""

    def run_all(samples: Samples) -> Iterator[Run]:
        stream = Stream(written.run, samples, replays=True)

        def run(batch: Batch) -> Run:
            runners = reference.run, stream.runner(batch)
            return Run(batch, *(task_outputs(run_batch(one, batch), batch) for one in runners))

        return samples.map(run, progress, "Checking further samples")

    return [one for one in _findings(judgement, splits, run_all, max_drop) if one.grade in ("degraded", "broken")]


def _findings(judgement: Judgement, splits: Splits, run_all: _RunAll, max_drop: MaxDrop) -> Iterator[Finding]:
    judges = [one for one in judgement.judges if one.held_out.batches and one.task.is_decoded]
    judges = [one for one in judges if not one.task.needs_typical_samples]  # to which a loud sample is an anomaly
    usual, verification = judges, splits.verification
    if judges and splits.loud_verified and (ordinary := verification.without(splits.loud_verified.rows)):
        # The loud samples' energy would drown the error of all others.
        usual = [TaskJudge(one.task, frames=ordinary.is_stream) for one in judges]
        for run in run_all(ordinary):
            for judge in usual:
                judge.verify(run)
        yield from (replace(one, text=f"without the loud samples, {one.text}") for one in findings_of(usual, max_drop))
    own = splits.loud_verified if splits.has_own_evaluation else None
    own_cause = Cause.LOUD_AND_QUIET if splits.loud else Cause.LOUDER_THAN_CALIBRATION
    for loud, cause in ((splits.loud, Cause.LOUD_AND_QUIET), (own, own_cause)):
        if loud and usual:
            found = _loud_findings(judgement, [one.held_out for one in usual], loud, run_all)
            yield from (replace(one, cause=cause) for one in found)
    for judge, other in zip(judges, usual, strict=True):
        yield from single_sample_findings(judge.further, max(other.held_out.mean_signal, judge.further.mean_signal))


def _loud_findings(judgement: Judgement, usual: Sequence[Scorer], loud: Samples, run_all: _RunAll) -> Iterator[Finding]:
    """A metric on loud samples gives at worst `degraded`. Only the ordinary samples can make it `broken`."""
    sizes = [Scorer(task) for one in usual for task in one.task.scale_checks(judgement.first[0].wanted)]
    scorers = [Scorer(one.task, threshold_db=one.task.good) for one in usual]
    for run in run_all(loud):
        for scorer in scorers + sizes:
            scorer.add(run.batch.name, score_batch(scorer.task, *run))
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
