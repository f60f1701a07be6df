"""Recognise the outputs' tasks, and score the quantized model by them, batch by batch."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from bittrue._data.samples.samples import Batch, Samples
from bittrue._support.arrays import Tensors
from bittrue._tasks.common.label_scorer import LabelScorer
from bittrue._tasks.registry import RECOGNITION_BATCHES, enough_evidence, recognise
from bittrue._tasks.task import Task
from bittrue._verification.scoring import Scorer, sanitized_outputs, score_batch
from bittrue._verification.verdict import Finding, findings_of

_WORST_PICTURES = 4


class Run(NamedTuple):
    """One batch, with both models' outputs."""

    batch: Batch
    wanted: Tensors  # the float model's outputs, from `task_outputs`
    actual: Tensors


@dataclass(frozen=True)
class TaskHints:
    """What is known of the outputs' tasks before any sample has run."""

    model: ir.Model  # the float one
    chosen: Mapping[str, str] = field(default_factory=dict)  # by the user


def spread(samples: Samples) -> Samples:
    """Reorder the samples so that the first few come from all over, since folders are sorted by class."""
    if samples.is_stream or len(samples) <= RECOGNITION_BATCHES:
        return samples
    first = [samples.rows[at] for at in np.linspace(0, len(samples) - 1, RECOGNITION_BATCHES).astype(int)]
    return samples.select([*first, *samples.without(first).rows])


def first_runs(runs: Iterator[Run]) -> list[Run]:
    """Take as many runs as task recognition needs."""
    first: list[Run] = []
    for run in runs:
        first.append(run)
        if enough_evidence((one.wanted for one in first), len(first)):
            break
    return first


def tasks_of(hints: TaskHints, first: Sequence[Run], samples: Samples) -> list[Task[Any]]:
    return recognise(
        hints.model, [run.batch for run in first], [run.wanted for run in first], hints.chosen, samples.state_outputs
    )


class Judgement:
    """The scores of all tasks over all verification samples."""

    def __init__(self, hints: TaskHints, runs: Iterable[Run], samples: Samples, *, keep_worst: bool = False) -> None:
        """`runs` are those of `spread(samples)`. `keep_worst` keeps the worst of them, for pictures."""
        runs = iter(runs)
        self.first = first_runs(runs)
        self._count, tasks = len(samples), tasks_of(hints, self.first, samples)
        self.preprocessing = samples.preprocessing
        self.scorers = [Scorer(task, frames=samples.is_stream) for task in tasks]
        self.labelled_task, self.labelled = _label_scorer(tasks, hints.model, self.first[0])
        self.worst: list[tuple[Task[Any], list[tuple[float, Run]]]] = [(task, []) for task in tasks if keep_worst]
        for run in chain(self.first, runs):
            self._add(run)

    def findings(self) -> list[Finding]:
        return findings_of(self.scorers, self._count)

    def _add(self, run: Run) -> None:
        for at, scorer in enumerate(self.scorers):
            task = scorer.task
            scorer.add(run.batch.name, scored := score_batch(task, *run))
            if scored.tally is None:
                continue
            shapes = {name: run.wanted[name].shape for name in task.outputs}
            if self.labelled is not None and self.labelled_task is task:
                self.labelled.add(run.batch, run.wanted, sanitized_outputs(task, shapes, run.actual)[0])
            if self.worst:
                usable = run._replace(actual=sanitized_outputs(task, shapes, run.actual)[0])
                kept = self.worst[at][1]
                more = [*kept, (task.batch_error(scored.tally), usable)]
                kept[:] = sorted(more, key=lambda item: -item[0])[:_WORST_PICTURES]


def _label_scorer(tasks: Sequence[Task[Any]], model: ir.Model, run: Run) -> tuple[Task[Any] | None, LabelScorer | None]:
    """The first task that the labels fit, and its scorer."""
    for task in tasks if run.batch.labels is not None else ():
        if (scorer := task.label_scorer(model, run.batch, run.wanted)) is not None:
            return task, scorer
    return None, None
