"""Score the samples that were not held out too, since an eighth of them cannot tell a loss of 1% from one of 6%."""

from bittrue._data.samples.samples import Batch
from bittrue._data.samples.splits import Splits
from bittrue._execution.running import run_batch
from bittrue._execution.session import Runner
from bittrue._support.process.progress import Progress
from bittrue._tasks.registry import task_outputs
from bittrue._verification.judging import Judgement
from bittrue._verification.max_drop import MaxDrop
from bittrue._verification.readings import read_loss
from bittrue._verification.task_judge import BatchScores, Run, TaskJudge
from bittrue._verification.verdict import FEWEST_SAMPLES

_ENOUGH_OF_EVAL = 64  # so many samples of --eval stand alone
_MOST_POOLED = 512
_ROUND, _SMALLEST_ROUND = 32, 8  # batches, after each of which the scoring may end
_SETTLED_WIDTH = 0.5  # of the allowed loss; more samples would not move a loss whose interval is narrower
_SLIGHT_LOSS, _SLIGHT_DOUBT = 0.2, 2.0  # likewise; they would hardly take such a value and upper end over the line


def score_further_samples(
    judgement: Judgement, splits: Splits, reference: Runner, written: Runner, max_drop: MaxDrop, progress: Progress
) -> None:
    if (rest := splits.not_verified) is None:
        return
    judges = [judge for judge in judgement.judges if judge.held_out.batches and judge.task.is_decoded]
    if splits.has_own_evaluation:  # other samples must not hide that those of --eval are all the same
        judges = [one for one in judges if not one.held_out.is_constant or one.held_out.batches < FEWEST_SAMPLES]
    # Where loud samples can drown the error of others, each sample is checked.
    checked = [judge for judge in judges if judge.held_out.mean_signal or splits.loud]
    is_pooling = not splits.has_own_evaluation or (len(splits.verification) < _ENOUGH_OF_EVAL and not splits.shared)
    fitted, with_labels = set(splits.calibration.rows if splits.calibration else ()), not splits.has_own_evaluation

    for judge in (typical := [one for one in judges if one.task.needs_typical_samples]):
        if splits.has_own_evaluation:
            judge.start_pool()
    is_pooling |= bool(typical)

    def score(batch: Batch) -> tuple[bool, list[BatchScores]]:
        run = Run(batch, *(task_outputs(run_batch(one.run, batch), batch) for one in (reference, written)))
        return batch.rows[0] in fitted, [judge.score(run, with_labels=with_labels) for judge in judges]

    with progress.stage("Scoring the other samples"):
        for part in rest.shards(min(_ROUND, max(splits.affordable or _ROUND, _SMALLEST_ROUND))):
            is_pooling &= any(judge.samples < _MOST_POOLED for judge in judges)
            if not (is_pooling or checked):
                return
            for is_fitted, results in part.map(score, Progress(), ""):
                for judge, scores in zip(judges, results, strict=True):
                    judge.further.add(scores.sample, scores.scored)
                    if is_pooling:
                        judge.pool(scores, is_fitted=is_fitted)
            is_pooling &= bool(checked or typical) or not all(_is_settled(judge, max_drop) for judge in judges)


def _is_settled(judge: TaskJudge, max_drop: MaxDrop) -> bool:
    reading = None if judge.labelled else read_loss(judge, max_drop)
    if reading is None:
        return False
    is_narrow = reading.high <= 1 and reading.high - reading.low <= _SETTLED_WIDTH
    return is_narrow or (reading.value <= _SLIGHT_LOSS and reading.high <= _SLIGHT_DOUBT)
