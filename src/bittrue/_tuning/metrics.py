"""Score a model, with a built-in metric or the user's own."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from bittrue._data.labels.classes import UNLABELLED, are_classes
from bittrue._data.samples.samples import Batch, Samples, open_samples
from bittrue._data.sources.reader import SourceReader
from bittrue._execution.outputs import collect_outputs, comparable
from bittrue._execution.running import run_batch
from bittrue._execution.session import Runner
from bittrue._execution.streams import Stream
from bittrue._numerics.metrics import Energy
from bittrue._support.arrays import Array, Tensors
from bittrue._support.errors import InputError, suggest
from bittrue._support.process.progress import Progress
from bittrue._tasks.common.top1 import top1_agreement
from bittrue._tasks.registry import TASKS, task_outputs
from bittrue._tasks.task import Task
from bittrue._tuning.code_digest import code_digest
from bittrue._verification.judging import TaskHints, first_runs, judges_for, spread, tasks_of
from bittrue._verification.max_drop import MaxDrop
from bittrue._verification.readings import read_loss
from bittrue._verification.scoring import Scorer, score_batch
from bittrue._verification.task_judge import Run
from bittrue._verification.verdict import outputs_text

MetricFunction = Callable[[Callable[[Any], Any]], ArrayLike]
_TASK_METRIC, LOSS = "task", "loss"
_WORST_LOSS = 1e6  # of a model that gives NaN
_BUILT_IN = tuple(
    dict.fromkeys(["top1", "top5", "agreement", "sqnr", _TASK_METRIC, LOSS, *(task.metric for task in TASKS.values())])
)


@dataclass(frozen=True)
class TuningMetric:
    name: str
    higher_is_better: bool = True
    function: MetricFunction | None = None
    tasks: tuple[Task[Any], ...] = ()  # by which the outputs are decoded, if plain class scores will not do
    max_drop: MaxDrop = field(default_factory=MaxDrop)  # the unit of the metric `loss`

    @classmethod
    def parse(
        cls,
        given: str | MetricFunction | None,
        samples: Samples | None,
        drop: MaxDrop | None,
        *,
        higher_is_better: bool,
    ) -> Self:
        """`drop` is None unless the user stated one."""
        given = given or {"level": "sqnr", "db": LOSS}.get(drop.form if drop else "")
        if callable(given):
            return cls(getattr(given, "__name__", type(given).__name__), higher_is_better, given)._fit_for(drop)
        if samples is None:
            raise InputError("The built-in metrics need samples to judge on. Give some with --eval.")
        usual = "top1" if are_classes(samples.labels) else _TASK_METRIC if drop else LOSS
        name = (given or usual).lower().replace("-", "")
        if name not in _BUILT_IN and not re.fullmatch("top[1-9][0-9]*", name):
            raise InputError(f"There is no metric {given!r}. {suggest(name, _BUILT_IN)}")
        if name.startswith("top") and not are_classes(samples.labels):
            raise InputError(
                f"The metric {name} needs labels, and --eval has none. Add them, or choose agreement or sqnr."
            )
        return cls(name, max_drop=drop or MaxDrop())._fit_for(drop)

    def _fit_for(self, drop: MaxDrop | None) -> Self:
        if drop and drop.form == "level" and (self.function or not self.name.endswith(("sqnr", "_db"))):
            raise InputError("A goal in decibels is for the metric sqnr. Choose that, or give a drop such as 1%.")
        if drop and drop.form == "db" and (self.function or self.name != LOSS):
            raise InputError("A drop of under 6 dB is one of a picture's PSNR. Drop --metric, or give one such as 1%.")
        return self

    def for_model(self, hints: TaskHints, reference: Runner, samples: Samples, *, has_goal: bool) -> Self:
        """Recognise the tasks that the metric needs. `has_goal` says whether the user stated a drop."""
        if self.function is not None or self.name == "sqnr":
            return self
        runs = (
            Run(batch, task_outputs(run_batch(reference.run, batch), batch), {}) for batch in spread(samples).batches()
        )
        first = first_runs(runs)
        tasks = tasks_of(hints, first, samples)
        if self.name.startswith("top") or self.name == "agreement":
            classifier = next((task for task in tasks if task.class_form), None)
            is_plain = classifier is None or classifier.class_form == "scores" or self.name not in ("top1", "agreement")
            return self if is_plain or classifier is None else replace(self, tasks=(classifier,))
        tasks = [task for task in tasks if self.name in (_TASK_METRIC, LOSS, task.metric)]
        if not tasks:
            raise InputError(
                f"No output's task has the metric {self.name}. Name the task with --task, or drop --metric."
            )
        if undecoded := [task for task in tasks if not task.is_decoded]:
            raise InputError(
                f"The {outputs_text(undecoded[0])} cannot be decoded as a detector's. Name another task with --task, "
                "choose --metric sqnr, or give your own metric."
            )
        # Without an offset, a regression's metric is the SQNR, whose trials a later goal in decibels can reuse.
        is_sqnr = has_goal and all(task.is_plain_sqnr for task in tasks)
        is_blind = self.name in (_TASK_METRIC, LOSS) and all(_is_uninformative(task, first) for task in tasks)
        if is_blind or (is_sqnr and self.name == _TASK_METRIC):
            return replace(self, name="sqnr")
        if self.name == LOSS:
            return replace(self, higher_is_better=False, tasks=tuple(tasks))
        return replace(self, name=tasks[0].metric, higher_is_better=tasks[0].sign > 0, tasks=tuple(tasks))

    @property
    def sign(self) -> int:
        return 1 if self.higher_is_better else -1

    @property
    def good_drop(self) -> float | None:
        """The drop to the threshold of the tasks' own metric, if this is that."""
        return self.tasks[0].error(self.tasks[0].good) if self.tasks and self.name != "top1" else None

    @property
    def identity(self) -> str:
        """A text that changes with the metric, its function's code or its tasks."""
        tasks = "".join(f" {task.name}{task.outputs}" for task in self.tasks)
        tasks += f" {self.max_drop}" * (self.name == LOSS)
        return f"{self.name} {self.higher_is_better} {code_digest(self.function) if self.function else ''}{tasks}"

    def scores(self, model: Runner, reference: Runner, samples: Samples) -> Array:
        """Score the model: one number, or one for each sample."""
        if self.function is not None:
            return _checked(self.function(_plain_runner(model, samples)), self.name)
        stream, needs_reference = Stream(model.run, samples), not self.name.startswith("top") and model is not reference
        convert = task_outputs if self.tasks else comparable

        def both(batch: Batch) -> tuple[Batch, Tensors, Tensors]:
            actual = convert(run_batch(stream.runner(batch), batch), batch)
            return batch, convert(reference.run(batch.feeds), batch) if needs_reference else actual, actual

        results = samples.map(both, Progress(), "")
        if self.name == LOSS:
            return self._loss(map(Run._make, results), frames=samples.is_stream)
        if self.tasks:
            return self._task_scores(results)
        if self.name != "sqnr":
            return np.concatenate([self._hits(*result) for result in results])
        energies: dict[str, Energy] = {}
        for _, wanted, actual in results:
            for name in wanted.keys() - samples.state_outputs:
                energies[name] = energies.get(name, Energy()) + Energy.between(wanted[name], actual[name])
        return np.asarray(1 - 10 ** (-min(energy.sqnr_db for energy in energies.values() or [Energy()]) / 10))

    def _loss(self, runs: Iterator[Run], *, frames: bool) -> Array:
        """The verdict's own loss, in multiples of the allowed one."""
        judges = judges_for(self.tasks, first := next(runs), frames=frames)
        for run in chain([first], runs):
            for judge in judges:
                judge.verify(run)
        if any(judge.pooled.faults for judge in judges):
            return np.asarray(_WORST_LOSS)
        readings = [read_loss(judge, self.max_drop) for judge in judges]
        return np.asarray(max((one.value for one in readings if one is not None), default=0.0))

    def _task_scores(self, results: Iterator[tuple[Batch, Tensors, Tensors]]) -> Array:
        """Of several tasks, the one that is furthest from good counts, on the scale of the first."""
        if self.name == "top1":
            right = np.concatenate([self.tasks[0].correct(batch, actual).ravel() for batch, _, actual in results])
            if not right.size:
                raise InputError("The labels do not fit the model's classes. Check them, or choose --metric task.")
            return right.astype(float)
        scorers = [Scorer(task) for task in self.tasks]
        for run in results:
            for scorer in scorers:
                scorer.add(run[0].name, score_batch(scorer.task, *run))
        shares = [
            one.task.error(float(one.task.value(one.sums))) / one.task.error(one.task.good)
            for one in scorers
            if one.batches and not one.is_exact
        ]
        error = max(shares, default=0.0) * (self.good_drop or 0)
        return np.asarray(1 - error if self.higher_is_better else error)

    def _hits(self, batch: Batch, wanted: Tensors, actual: Tensors) -> Array:
        for name, scores in actual.items():
            if (agreeing := top1_agreement(wanted[name], scores)) is None:
                continue
            if self.name == "agreement":
                return np.asarray(
                    agreeing.reshape(len(batch.rows) if len(agreeing) % len(batch.rows) == 0 else 1, -1).mean(axis=1)
                )
            if batch.labels is not None and len(agreeing) == len(batch.labels):
                best = np.argsort(-scores.reshape(len(agreeing), -1), axis=1, kind="stable")[:, : int(self.name[3:])]
                return np.asarray((best == batch.labels[:, None]).any(axis=1)[batch.labels != UNLABELLED], float)
        raise InputError(
            f"The metric {self.name} needs an output of class scores, and the model has none. Choose sqnr."
        )


def _is_uninformative(task: Task[Any], runs: Sequence[Run]) -> bool:
    """Whether the float model decides nothing on these samples, so that every trial would tie."""
    scorer = Scorer(task)
    for batch, wanted, _ in runs:
        scorer.add(batch.name, score_batch(task, batch, wanted, wanted))
    return not scorer.batches or task.why_uninformative(scorer.sums) is not None


def _plain_runner(model: Runner, like: Samples) -> Callable[[Any], Any]:
    def run(data: Any) -> Any:
        samples = open_samples(data, SourceReader(like.inputs, state_map=like.state_map), "the metric's data")
        outputs = collect_outputs(model.run, samples, Progress())
        return next(iter(outputs.values())) if len(outputs) == 1 else outputs

    return run


def _checked(result: Any, name: str) -> Array:
    try:
        scores = np.asarray(result, float)
    except (TypeError, ValueError):
        scores = np.zeros(0)
    if not scores.size or result is None:
        raise InputError(
            f"The metric {name} returned {type(result).__name__}. Return a number, or a score for each sample."
        )
    return scores.reshape(-1) if scores.size > 1 else scores.reshape(())
