"""All the scores of one task: its metric, its estimated loss, and its loss against labels."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from bittrue._data.samples.samples import Batch
from bittrue._support.arrays import Tensors
from bittrue._tasks.common.loss_scorer import LabelScorer, OutputPair
from bittrue._tasks.task import Task
from bittrue._verification.loss import Optimism
from bittrue._verification.scoring import Scored, Scorer, sanitized_outputs, score_batch


class Run(NamedTuple):
    """One batch, with both models' outputs."""

    batch: Batch
    wanted: Tensors  # the float model's outputs, from `task_outputs`
    actual: Tensors


@dataclass(frozen=True)
class BatchScores:
    sample: str
    count: int
    scored: Scored
    noise: float = 0.0
    estimated: Any = None  # the records of the two loss scorers
    labelled: Any = None


class TaskJudge:
    def __init__(self, task: Task[Any], labelled: LabelScorer[Any] | None = None, *, frames: bool = False) -> None:
        self.task, self.labelled, self._frames = task, labelled, frames
        self.held_out = Scorer(task, frames=frames)  # on the verification samples
        self.further = Scorer(task)  # on the other samples of --data
        self.start_pool()

    def start_pool(self) -> None:
        """Forget what has counted for the verdict so far, except against labels."""
        self.pooled, self.samples = Scorer(self.task, frames=self._frames), 0
        self.estimator, self.optimism = self.task.loss_estimator(), Optimism()

    def score(self, run: Run, *, with_labels: bool = True) -> BatchScores:
        """This is thread-safe."""
        task, (batch, wanted, _) = self.task, run
        scored = score_batch(task, *run)
        if scored.tally is None or not task.is_decoded:
            return BatchScores(batch.name, len(batch.rows), scored)
        pair = OutputPair(batch, wanted, self.usable(run), scored.tally)
        with np.errstate(all="ignore"):
            estimated = self.estimator.record(pair) if self.estimator else None
            labelled = self.labelled.record(pair) if self.labelled and with_labels else None
            return BatchScores(batch.name, len(batch.rows), scored, task.noise(pair), estimated, labelled)

    def usable(self, run: Run) -> Tensors:
        shapes = {name: run.wanted[name].shape for name in self.task.outputs}
        return run.actual | sanitized_outputs(self.task, shapes, run.actual)[0]

    def verify(self, run: Run) -> Scored:
        """Take in a batch of the verification samples."""
        self.pool(scores := self.score(run), is_fitted=False)
        self.held_out.add(scores.sample, scores.scored)
        return scores.scored

    def pool(self, scores: BatchScores, *, is_fitted: bool) -> None:
        """Let a batch count for the verdict."""
        self.pooled.add(scores.sample, scores.scored)
        self.samples += scores.count
        self.optimism.add(scores.noise, is_fitted=is_fitted)
        for scorer, record in ((self.estimator, scores.estimated), (self.labelled, scores.labelled)):
            if scorer is not None and record is not None:
                scorer.add(record)
