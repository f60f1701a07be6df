"""Run trials as a strategy asks for them, remember them, and keep the best."""

import math
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from bittrue._data.samples.packing import PackedSamples
from bittrue._data.samples.splits import Splits
from bittrue._execution.running import open_user_model
from bittrue._execution.session import Runner
from bittrue._execution.timing import median_seconds
from bittrue._fitting.context import Context
from bittrue._graph.core.access import name_of
from bittrue._numerics.metrics import Energy
from bittrue._pipeline.result import Result
from bittrue._pipeline.run import Job, conclude, run_steps, split_job, starting_point
from bittrue._plan.plan import Mode, State
from bittrue._reports.board import Board
from bittrue._reports.outcome import Outcome
from bittrue._reports.summary import Trial, Tuning
from bittrue._steps.mixed_precision import STEP as _FALLBACK
from bittrue._support.arrays import Array
from bittrue._support.errors import InputError
from bittrue._support.process.deadline import OutOfTimeError, check_time, until
from bittrue._support.process.workers import remote_map
from bittrue._tuning.goal import Goal
from bittrue._tuning.history import TIME_BUDGET, Start
from bittrue._tuning.metrics import TuningMetric
from bittrue._tuning.settings import search_settings
from bittrue._tuning.space import Space, extended, measure_space
from bittrue._tuning.strategies import STRATEGIES, Candidate, Search
from bittrue._tuning.trials import Built, Order, build, fill, packed, unpacked
from bittrue._tuning.workdir import QUANTIZED, START, Workdir, locked
from bittrue._verification.judging import TaskHints

_TIMING_SECONDS = 0.4
_NORMAL_95 = 1.96
_TIE_SAMPLES = 8
_TRIALS_TO_CONCLUDE = 2
_SAME_SCORE = 1e-9  # relative
_SAME_DB = 1.0  # the same model's SQNR differs a little between processors


@dataclass(frozen=True)
class SearchOptions:
    goal: Goal
    metric: TuningMetric
    strategy: str
    max_trials: int
    time_budget: float | None
    folder: Path
    board: Board | None
    width: int


class _BudgetSpentError(Exception):
    pass


class _StaleHistoryError(Exception):
    """Its text names what changed."""


class Tuner:
    def __init__(self, job: Job, options: SearchOptions) -> None:
        # Which layers to raise is for the metric to say.
        recipe = job.recipe if job.recipe.steps.care.enabled else extended(job.recipe, _fallback(False))
        self._given, self._job, self._calls = job, replace(job, recipe=recipe), 0
        self._deadline = None if options.time_budget is None else job.started + options.time_budget
        self._reference = job.backend.open_reference(job.source) or open_user_model(
            job.source.loadable, job.source.name
        )
        if job.evaluation is not None:
            hints, samples = (
                TaskHints(job.source.model, job.tasks),
                job.evaluation.without(job.evaluation.non_finite_rows()),
            )
            options = replace(
                options,
                metric=options.metric.for_model(
                    hints, self._reference, samples or job.evaluation, has_goal=options.goal.is_stated
                ),
            )
        self._options = options

    def run(self) -> Result:
        options = self._options
        with locked(options.folder):
            self._workdir = Workdir(options.folder, search_settings(self._job, options.metric), options.time_budget)
            try:
                return self._attempt()
            except _StaleHistoryError as changed:
                self._workdir.begin_afresh([str(changed)])
                return self._attempt()

    def _attempt(self) -> Result:
        self._prepare()
        assert self._history.start is not None
        if self._history.trials:
            self._confirmed(self._best())
        # What `quantize` gives is the first trial, so no search ends with less.
        started = time.perf_counter()
        self._trials([{} if self._history.start.fallback_stages is None else _fallback(True)])
        # The chosen model is still to be verified, which takes about as long as scoring two.
        deadline = self._deadline and self._deadline - _TRIALS_TO_CONCLUDE * (time.perf_counter() - started)
        with suppress(OutOfTimeError, _BudgetSpentError), until(deadline):
            self._search()
        best = self._best()
        return self._result(best, self._confirmed(best))

    def _prepare(self) -> None:
        job, options = self._job, self._options
        self._history = self._workdir.history
        self._unconfirmed = {trial.number for trial in self._history.trials}
        vars(self).pop("_order", None)
        self._outcome = replace(self._start(), tasks=job.tasks)
        assert self._outcome.splits is not None
        self._splits: Splits = self._outcome.splits
        self._samples = self._splits.verification
        self._context = Context(
            self._outcome.constraints, self._splits.calibration, job.progress, job.seed, thorough=True, tasks=job.tasks
        )
        self._baseline = self._float_scores()
        self._allowed = options.goal.allowed_drop(float(self._baseline.mean()), options.metric.good_drop)

    def _search(self) -> None:
        goal, (first,) = self._options.goal, self._trials([{}])
        sized = goal.objective == "size" or (goal.max_bytes or math.inf) < first.bytes
        # Every change makes the model slower, so a first trial that meets the goal is the fastest.
        if (sized and not self._job.backend.target.integer_only) or not self._judged(first).meets_goal:
            space = self._space(may_lower=sized)

            def run(candidates: Sequence[Candidate]) -> list[Trial]:
                return self._trials([space.tables(*candidate) for candidate in candidates])

            search = Search(space, goal, self._allowed, first, run, self._options.width, self._job.seed)
            STRATEGIES[self._options.strategy](search)

    def _start(self) -> Outcome:
        job, known = self._job, self._history.start
        state = self._workdir.load(START)
        if known is None or state is None or (known.fallback_stages is not None and not self._workdir.has(QUANTIZED)):
            return self._fresh_start()
        splits = split_job(job, lambda: self._reference)
        assert splits is not None
        assert job.data is not None
        constraints = starting_point(job.source, job.recipe, job.backend, splits.calibration)[1]
        splits = known.restore(splits)
        self._history.start = Start.of(splits, job.data, known.stages, known.fallback_stages)
        return Outcome(job.source, constraints, job.effort, splits, state, known.stages, {})

    def _fresh_start(self) -> Outcome:
        job, given = self._job, self._given
        outcome, fallback_stages = run_steps(replace(given, deadline=self._deadline))[0], None
        if any(stage.out_of_time for stage in outcome.stages):
            self._history.settings[TIME_BUDGET] = str(self._options.time_budget)
        if given.recipe != job.recipe and any(one.kept and one.name == _FALLBACK.name for one in outcome.stages):
            self._workdir.store(QUANTIZED, outcome.state)
            # If time ends first, that result is the start, and the only trial.
            with suppress(OutOfTimeError), until(self._deadline):
                outcome, fallback_stages = run_steps(job)[0], outcome.stages
        assert outcome.splits is not None
        assert job.data is not None
        self._history.start = Start.of(outcome.splits, job.data, outcome.stages, fallback_stages)
        self._workdir.store(START, outcome.state)
        return replace(outcome, constraints=replace(outcome.constraints, recipe=job.recipe))

    def _float_scores(self) -> Array:
        metric, known = self._options.metric, self._history.baseline
        if known is not None and metric.function is None:
            return np.array(known)
        self._calls += 1
        scores = metric.scores(self._reference, self._reference, self._samples).ravel()
        if not np.isfinite(scores).all():
            raise InputError(f"The metric {metric.name} gives NaN or infinity for the float model. Check it.")
        if known is None:
            self._history.baseline = scores.tolist()
            self._workdir.save()
            if self._options.board is not None:
                self._options.board.add_run(
                    0, float(scores.mean()), State(self._outcome.state.model), self._samples, self._job.backend
                )
        elif len(known) != len(scores) or not np.allclose(scores, known, rtol=_SAME_SCORE, atol=0):
            raise _StaleHistoryError("metric")
        return scores

    def _confirmed(self, trial: Trial) -> State:
        """The trial's model. If an earlier run scored it, it must still measure the same.

        No digest can cover all that a user's metric depends on, such as its closure or the files that it reads. So it
        is called again, here and for the float model.
        """
        metric, state = self._options.metric, self._workdir.load(_role(trial))
        state = state or next(self._build([trial.recipe])).state
        if trial.number in self._unconfirmed:
            with self._job.backend.build(state) as written:
                runner = written.deploy().runner
                if trial.sqnr_db is not None and abs(self._sqnr(runner) - trial.sqnr_db) > _SAME_DB:
                    raise _StaleHistoryError("best trial's model")
                if metric.function is not None:
                    self._calls += 1
                    found = self._score_and_interval(metric.scores(runner, self._reference, self._samples))
                    if not np.allclose([found[0], found[1] or 0], [trial.score, trial.interval or 0], _SAME_SCORE, 0):
                        raise _StaleHistoryError("metric")
            self._unconfirmed.remove(trial.number)
        return state

    def _space(self, *, may_lower: bool) -> Space:
        if (key := "lowering" if may_lower else "raising") not in self._history.spaces:
            self._check_budget()
            self._history.spaces[key] = measure_space(self._outcome.state, self._context, may_lower=may_lower)
            self._workdir.save()
        return self._history.spaces[key]

    def _check_budget(self) -> None:
        check_time()
        if len(self._history.trials) >= self._options.max_trials:
            raise _BudgetSpentError

    def _trials(self, recipes: Sequence[dict[str, Any]]) -> list[Trial]:
        def known(tables: dict[str, Any]) -> Trial | None:
            return next((trial for trial in self._history.trials if trial.recipe == tables), None)

        fresh = [tables for at, tables in enumerate(recipes) if known(tables) is None and tables not in recipes[:at]]
        if fresh:
            self._check_budget()
            fresh = fresh[: self._options.max_trials - len(self._history.trials)]
            title = f"Trial {len(self._history.trials) + 1}"
            for built, tables in zip(
                self._job.progress.track(self._build(fresh), title, len(fresh)), fresh, strict=True
            ):
                self._record(tables, built)
        found = [trial for trial in map(known, recipes) if trial is not None]
        if len(found) < len(recipes):
            raise _BudgetSpentError
        return found

    def _build(self, recipes: Sequence[dict[str, Any]]) -> Iterator[Built]:
        job, start = self._job, self._outcome
        assert self._history.start is not None
        if recipes == [_fallback(True)] and (quantized := self._workdir.load(QUANTIZED)) is not None:
            yield Built(quantized, self._history.start.fallback_stages or [])
        elif recipes == [{}]:
            yield Built(start.state, [])
        elif job.executor is None:
            yield from (build(start.state, self._splits, self._context, job.effort, tables) for tables in recipes)
        else:
            for state, stages, scores in remote_map(
                job.executor, fill, (replace(self._order, tables=tables) for tables in recipes)
            ):
                yield Built(unpacked(state), stages, scores)

    @cached_property
    def _order(self) -> Order:
        job, splits, metric = self._job, self._splits, self._options.metric
        assert splits.calibration is not None
        samples = PackedSamples.of(splits.calibration), PackedSamples.of(splits.guard or splits.calibration)
        evaluation = PackedSamples.of(self._samples) if metric.function is None else None
        quantizers = dict(self._outcome.constraints.quantizers)
        return Order(
            packed(self._outcome.state),
            *samples,
            evaluation,
            metric if evaluation else None,
            job.recipe.to_dict(),
            job.backend.target.name,
            quantizers,
            job.effort,
            job.seed,
            {},
            dict(job.tasks),
        )

    def _record(self, tables: dict[str, Any], built: Built) -> None:
        """Latency is always taken here, so that trials compare."""
        metric, history, feeds = self._options.metric, self._history, next(self._samples.batches()).feeds
        self._calls += 1
        with self._job.backend.build(built.state) as written:
            deployed = written.deploy()
            scores = (
                metric.scores(deployed.runner, self._reference, self._samples) if built.scores is None else built.scores
            )
            sqnr = self._sqnr(deployed.runner)
            seconds = median_seconds([deployed.timed(feeds)], _TIMING_SECONDS)[0] if deployed.timed else None
        score, interval = self._score_and_interval(scores)
        drop = (1 if metric.higher_is_better else -1) * (float(self._baseline.mean()) - score) + 0.0
        trial = Trial(
            len(history.trials) + 1,
            tables,
            score,
            drop,
            interval,
            written.bytes,
            seconds and 1000 * seconds,
            sqnr_db=sqnr,
        )
        history.trials.append(trial)
        history.stages[trial.number] = built.stages
        if self._best().number != trial.number:
            self._workdir.save()
        else:
            if tables:
                self._workdir.store(_role(trial), built.state)
            self._workdir.remove_trials(but=_role(trial))
        if self._options.board is not None:
            self._options.board.add_run(trial.number, score, built.state, self._samples, self._job.backend)

    def _score_and_interval(self, scores: Array) -> tuple[float, float | None]:
        worst = (-1 if self._options.metric.higher_is_better else 1) * float(np.finfo(np.float32).max)
        score = float(np.nan_to_num(scores.mean(), nan=worst))
        if not (scores.size == self._baseline.size > 1 and np.isfinite(scores).all()):
            return score, None
        return score, float(_NORMAL_95 * np.std(scores - self._baseline, ddof=1) / math.sqrt(scores.size))

    def _sqnr(self, model: Runner) -> float:
        scores = TuningMetric("sqnr").scores(model, self._reference, self._samples.few(_TIE_SAMPLES))
        return Energy(1, max(1 - float(scores), 0)).sqnr_db

    def _judged(self, trial: Trial) -> Trial:
        accurate = self._allowed is None or trial.drop <= self._allowed
        return replace(trial, meets_goal=accurate and trial.bytes <= (self._options.goal.max_bytes or math.inf))

    def _best(self) -> Trial:
        goal = self._options.goal

        def rank(trial: Trial) -> tuple[float, ...]:
            if not trial.meets_goal or self._allowed is None:
                excess = max(trial.bytes - (goal.max_bytes or math.inf), 0)
                return not trial.meets_goal, excess, trial.drop, -(trial.sqnr_db or 0)
            # A simulated device has no latency, but it grows with the number of changes.
            changes = len(trial.recipe.get("rule", ())) + ("steps" in trial.recipe)
            cost = trial.bytes if goal.objective == "size" else trial.latency_ms or changes
            return 0, cost, trial.drop, -(trial.sqnr_db or 0)

        return min(map(self._judged, self._history.trials), key=rank)

    def _result(self, best: Trial, state: State) -> Result:
        job, options, start = self._job, self._options, self._outcome
        constraints = replace(start.constraints, recipe=extended(job.recipe, best.recipe))
        later = self._history.stages[best.number]
        stages = [stage for stage in start.stages if stage.name not in {one.name for one in later}] + later
        outcome = replace(start, constraints=constraints, state=state, stages=stages)
        summary = conclude(outcome, self._reference, job.progress, job.started, advise=False)
        baseline = float(self._baseline.mean())
        target = (
            None if self._allowed is None else baseline - self._allowed * (1 if options.metric.higher_is_better else -1)
        )
        trials = list(map(self._judged, self._history.trials))
        tuning = Tuning(
            options.metric.name,
            options.goal.objective,
            options.strategy,
            baseline,
            target,
            options.goal.max_bytes,
            best.meets_goal,
            best.number,
            self._calls,
            *_changed_layers(start.state, state),
            trials,
        )
        overrun = _OVERRUN.format(summary.seconds) if summary.seconds > (options.time_budget or math.inf) else None
        warnings = [
            *filter(None, (self._workdir.notice, None if best.meets_goal else _MISSED, overrun)),
            *summary.warnings,
        ]
        samples = replace(summary.samples, held_out=summary.samples.held_out and options.metric.function is not None)
        return Result(
            state,
            constraints.recipe,
            replace(summary, tuning=tuning, warnings=warnings, samples=samples),
            job.source.files,
        )


_MISSED = "No trial met the goal, so this is the nearest one. Allow more trials or time, or a larger drop or size."
_OVERRUN = "The run took {:.1f} s, over its time budget, since calibration and verification always finish."


def _role(trial: Trial) -> str:
    return f"trial-{trial.number}"


def _fallback(enabled: bool) -> dict[str, Any]:
    return {"steps": {_FALLBACK.name: enabled}}


def _changed_layers(before: State, after: State) -> tuple[list[str], list[str]]:
    """The raised and the lowered."""

    def widths(state: State) -> dict[str, tuple[float, float]]:
        plan = state.plan
        return {
            layer.name: (
                plan.specs[name_of(layer.weight)].format.bits,
                plan.reading(name_of(layer.input), layer.name).format.bits
                if plan.mode(layer.name) is Mode.INTEGER
                else math.inf,
            )
            for layer in state.quantized_layers()
        }

    old, new = widths(before), widths(after)
    return [name for name in new if new[name] > old.get(name, new[name])], [
        name for name in new if new[name] < old.get(name, new[name])
    ]
