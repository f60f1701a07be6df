"""Recognise the outputs' tasks, and score the quantized model by them, batch by batch."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

import numpy as np
import onnx_ir as ir

from bittrue._data.samples.samples import Samples
from bittrue._tasks.common.choices import TaskChoices
from bittrue._tasks.registry import RECOGNITION_BATCHES, enough_evidence, recognise
from bittrue._tasks.task import Task
from bittrue._verification.max_drop import MaxDrop
from bittrue._verification.task_judge import Run, TaskJudge
from bittrue._verification.verdict import Finding, findings_of

_WORST_PICTURES = 4


@dataclass(frozen=True)
class TaskHints:
    """What is known of the outputs' tasks before any sample has run."""

    model: ir.Model  # the float one
    chosen: TaskChoices = field(default_factory=TaskChoices)  # by the user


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
    """The scores of all tasks over the verification samples. `further_samples` can add the others."""

    def __init__(self, hints: TaskHints, runs: Iterable[Run], samples: Samples, *, keep_worst: bool = False) -> None:
        """`runs` are those of `spread(samples)`. `keep_worst` keeps the worst of them, for pictures."""
        runs = iter(runs)
        self.first = first_runs(runs)
        tasks, self.preprocessing = tasks_of(hints, self.first, samples), samples.preprocessing
        self.judges = judges_for(tasks, self.first[0], frames=samples.is_stream)
        self.labelled = next((judge.labelled for judge in self.judges if judge.labelled), None)
        self.worst: list[tuple[Task[Any], list[tuple[float, Run]]]] = [(task, []) for task in tasks if keep_worst]
        for run in chain(self.first, runs):
            self._add(run)

    @property
    def tasks(self) -> list[Task[Any]]:
        return [judge.task for judge in self.judges]

    def findings(self, max_drop: MaxDrop) -> list[Finding]:
        return findings_of(self.judges, max_drop)

    def _add(self, run: Run) -> None:
        for at, judge in enumerate(self.judges):
            if (tally := judge.verify(run).tally) is not None and self.worst:
                kept = self.worst[at][1]
                more = [*kept, (judge.task.batch_error(tally), run._replace(actual=judge.usable(run)))]
                kept[:] = sorted(more, key=lambda item: -item[0])[:_WORST_PICTURES]


def judges_for(tasks: Sequence[Task[Any]], first: Run, *, frames: bool) -> list[TaskJudge]:
    """The labels go to the first task that they fit."""
    judges, are_free = [], first.batch.labels is not None
    for task in tasks:
        labelled = task.label_scorer(first.batch, first.wanted) if are_free else None
        judges.append(TaskJudge(task, labelled, frames=frames))
        are_free &= labelled is None
    return judges
