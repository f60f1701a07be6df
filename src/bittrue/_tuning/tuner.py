"""The search loop: run and score the trials that a strategy asks for, record them, and keep the best."""

import math
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from bittrue._data.samples.splits import Splits
from bittrue._execution.running import open_user_model
from bittrue._execution.session import Runner
from bittrue._execution.timing import median_seconds
from bittrue._fitting.context import Context
from bittrue._pipeline.result import Result
from bittrue._pipeline.run import Job, split_job
from bittrue._pipeline.search.space import Space, extended, measure_space
from bittrue._plan.plan import State
from bittrue._reports.board import Board
from bittrue._reports.summary import Trial, Tuning, score_in_decibels
from bittrue._support.arrays import Array
from bittrue._support.errors import InputError
from bittrue._support.process.deadline import OutOfTimeError, check_time, until
from bittrue._tuning.goal import Goal
from bittrue._tuning.history.migration import ResumingSearch
from bittrue._tuning.history.schema import trial_role
from bittrue._tuning.history.settings import search_settings
from bittrue._tuning.history.workdir import Workdir, locked
from bittrue._tuning.metrics import TuningMetric
from bittrue._tuning.result import changed_layers, search_result
from bittrue._tuning.start import fresh_start, mixed_precision, stored_start
from bittrue._tuning.strategies import STRATEGIES, Candidate, Search
from bittrue._tuning.trials import BuiltTrial, TrialBuilder
from bittrue._verification.judging import TaskHints

_TIMING_SECONDS = 0.4
_NORMAL_95 = 1.96  # standard errors on each side of a 95% interval
_TIE_SAMPLES = 8  # for the SQNR that ranks trials with equal scores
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
    """A stored score no longer holds. The message names what changed."""


class Tuner:
    def __init__(self, job: Job, options: SearchOptions) -> None:
        # The search decides which layers to raise, so the mixed-precision step is off unless the user asked for it.
        recipe = job.recipe if job.recipe.steps.care.enabled else extended(job.recipe, mixed_precision(enabled=False))
        self._given, self._job, self._calls = job, replace(job, recipe=recipe), 0
        self._deadline = None if options.time_budget is None else job.started + options.time_budget
        self._reference = job.backend.open_reference(job.source) or open_user_model(
            job.source.loadable, job.source.name
        )
        if job.evaluation is not None:
            samples = job.evaluation.without(job.evaluation.non_finite_rows()) or job.evaluation
            hints = TaskHints(job.source.model, job.tasks)
            metric = options.metric.for_model(hints, self._reference, samples, has_goal=options.goal.is_stated)
            options = replace(options, metric=metric)
        self._options = options

    def run(self) -> Result:
        job, options = self._job, self._options

        def verification_rows() -> Sequence[int]:
            splits = split_job(job, lambda: self._reference)
            return splits.verification.rows if splits else ()

        with locked(options.folder):
            settings = search_settings(job, options.metric)
            search = ResumingSearch(options.folder, settings, job.data, job.evaluation, verification_rows)
            self._workdir = Workdir(search, options.time_budget)
            try:
                return self._attempt()
            except _StaleHistoryError as changed:
                self._workdir.begin_afresh([str(changed)])
                return self._attempt()

    def _attempt(self) -> Result:
        self._prepare()
        assert self._history.start is not None
        if self._history.trials:
            self._revalidated_state(self._best())
        # What `quantize` gives is the first trial, so no search ends with less.
        started = time.perf_counter()
        self._trials([{} if self._history.start.fallback_stages is None else mixed_precision(enabled=True)])
        # The chosen model is still to be verified, which takes about as long as scoring two.
        deadline = self._deadline and self._deadline - _TRIALS_TO_CONCLUDE * (time.perf_counter() - started)
        with suppress(OutOfTimeError, _BudgetSpentError), until(deadline):
            self._search()
        best = self._best()
        return self._result(best, self._revalidated_state(best))

    def _prepare(self) -> None:
        job, options = self._job, self._options
        self._history = self._workdir.history
        self._from_earlier_runs = {trial.number for trial in self._history.trials}
        start = stored_start(job, self._workdir, self._reference)
        start = start or fresh_start(self._given, job, self._workdir, options.time_budget)
        self._outcome = replace(start, tasks=job.tasks, max_drop=job.max_drop)
        assert self._outcome.splits is not None
        self._splits: Splits = self._outcome.splits
        self._samples = self._splits.verification
        self._context = Context(
            self._outcome.constraints, self._splits.calibration, job.progress, job.seed, thorough=True, tasks=job.tasks
        )
        self._builder = TrialBuilder(job, self._outcome, self._splits, self._context, options.metric, self._workdir)
        self._baseline = self._float_scores()
        self._allowed = options.goal.allowed_drop(float(self._baseline.mean()), options.metric)

    def _search(self) -> None:
        goal, (first,) = self._options.goal, self._trials([{}])
        sized = goal.objective == "size" or (goal.max_bytes or math.inf) < first.bytes
        # Every change makes the model slower, so a first trial that meets the goal is the fastest.
        if (sized and self._job.backend.target.narrow_weights_save_bytes) or not goal.judged(
            first, self._allowed
        ).meets_goal:
            space = self._space(may_lower=sized)

            def run(candidates: Sequence[Candidate]) -> list[Trial]:
                return self._trials([space.tables(*candidate) for candidate in candidates])

            search = Search(space, goal, self._allowed, first, run, self._options.width, self._job.seed)
            STRATEGIES[self._options.strategy](search)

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

    def _revalidated_state(self, trial: Trial) -> State:
        """Load or rebuild the trial's model. If an earlier run scored it, check that it still scores the same.

        No digest can cover all that a user's metric depends on, such as its closure or the files that it reads. So it
        is called again, here and for the float model.
        """
        metric, state = self._options.metric, self._workdir.load(trial_role(trial.number))
        state = state or next(self._builder.build([trial.recipe])).state
        if trial.number in self._from_earlier_runs:
            with self._job.output.file_format.build(state) as written:
                runner = written.deploy().runner
                if trial.sqnr_db is not None and abs(self._sqnr(runner) - trial.sqnr_db) > _SAME_DB:
                    raise _StaleHistoryError("best trial's model")
                if metric.function is not None:
                    self._calls += 1
                    found = self._score_and_interval(metric.scores(runner, self._reference, self._samples))
                    if not np.allclose([found[0], found[1] or 0], [trial.score, trial.interval or 0], _SAME_SCORE, 0):
                        raise _StaleHistoryError("metric")
            self._from_earlier_runs.remove(trial.number)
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
                self._job.progress.track(self._builder.build(fresh), title, len(fresh)), fresh, strict=True
            ):
                self._record(tables, built)
        found = [trial for trial in map(known, recipes) if trial is not None]
        if len(found) < len(recipes):
            raise _BudgetSpentError
        return found

    def _record(self, tables: dict[str, Any], built: BuiltTrial) -> None:
        """Score a trial and add it to the history. Latency is always measured in this process, so trials compare."""
        metric, history, feeds = self._options.metric, self._history, next(self._samples.batches()).feeds
        self._calls += 1
        with self._job.output.file_format.build(built.state) as written:
            deployed = written.deploy()
            scores = (
                metric.scores(deployed.runner, self._reference, self._samples) if built.scores is None else built.scores
            )
            sqnr = self._sqnr(deployed.runner)
            seconds = median_seconds([deployed.timed(feeds)], _TIMING_SECONDS)[0] if deployed.timed else None
        score, interval = self._score_and_interval(scores)
        drop = metric.sign * (float(self._baseline.mean()) - score) + 0.0
        latency_ms = seconds and 1000 * seconds
        trial = Trial(len(history.trials) + 1, tables, score, drop, interval, written.bytes, latency_ms, sqnr_db=sqnr)
        history.trials.append(trial)
        history.stages[trial.number] = built.stages
        if self._best().number != trial.number:
            self._workdir.save()
        else:
            if tables:
                self._workdir.store(trial_role(trial.number), built.state)
            self._workdir.remove_trials(but=trial_role(trial.number))
        if self._options.board is not None:
            self._options.board.add_run(trial.number, score, built.state, self._samples, self._job.backend)

    def _score_and_interval(self, scores: Array) -> tuple[float, float | None]:
        worst = -self._options.metric.sign * float(np.finfo(np.float32).max)
        score = float(np.nan_to_num(scores.mean(), nan=worst))
        if not (scores.size == self._baseline.size > 1 and np.isfinite(scores).all()):
            return score, None
        return score, float(_NORMAL_95 * np.std(scores - self._baseline, ddof=1) / math.sqrt(scores.size))

    def _sqnr(self, model: Runner) -> float:
        score = TuningMetric("sqnr").scores(model, self._reference, self._samples.few(_TIE_SAMPLES))
        return score_in_decibels(float(score))

    def _judged(self) -> list[Trial]:
        return [self._options.goal.judged(trial, self._allowed) for trial in self._history.trials]

    def _best(self) -> Trial:
        return min(self._judged(), key=lambda trial: self._options.goal.rank(trial, self._allowed))

    def _result(self, best: Trial, state: State) -> Result:
        options, metric, baseline = self._options, self._options.metric, float(self._baseline.mean())
        tuning = Tuning(
            metric.name,
            options.goal.objective,
            options.strategy,
            baseline,
            None if self._allowed is None else baseline - metric.sign * self._allowed,
            options.goal.max_bytes,
            best.meets_goal,
            best.number,
            self._calls,
            *changed_layers(self._outcome.state, state),
            self._judged(),
        )
        chosen = BuiltTrial(state, self._history.stages[best.number])
        return search_result(
            self._job,
            self._outcome,
            chosen,
            tuning,
            self._reference,
            notice=self._workdir.notice,
            time_budget=options.time_budget,
            held_out=metric.function is not None,
        )
