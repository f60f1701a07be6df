"""Run an effort's steps in order, under the guard."""

import time
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from bittrue._data.samples.splits import Splits, draw_guard_samples
from bittrue._fitting.context import Context
from bittrue._fitting.plan import fit_plan
from bittrue._fitting.sample_budget import can_scan, limit_large_samples
from bittrue._fitting.tied_weights import tie_weights
from bittrue._graph.patterns.watched_tensors import before_softmax, smooth_outputs
from bittrue._guard.guard import CandidateEvaluator, Guard, error_of
from bittrue._guard.noise import NoiseMeter, Stage
from bittrue._numerics.metrics import noise_ratio
from bittrue._plan.plan import State
from bittrue._plan.rules import named_tensors
from bittrue._steps.custom import UserStep, apply_user_step
from bittrue._steps.outliers import find_loud_samples
from bittrue._steps.registry import chosen_steps
from bittrue._steps.step import SecondChance, Step
from bittrue._support.process.deadline import OutOfTimeError, check_time, until
from bittrue._verification.judging import TaskHints

_DRAFT_SAMPLES = 16  # for `Draft.error`, which a user's step may call many times
_FITTING = "Choosing ranges"
_MOST_LOUD = 32  # outlier samples on which the guard measures each step
_OUTLIER = "values far beyond those of all other samples"


def run_effort(
    state: State, splits: Splits | None, context: Context, effort: str, own_steps: Sequence[UserStep]
) -> tuple[State, Splits | None, list[Stage]]:
    """Returns the final state, the splits as they were finally used, and the guard's record of each step."""
    model, recipe = state.model, context.recipe
    if splits is not None:
        splits = find_loud_samples(model, splits, context)
        context = replace(context, calibration=splits.calibration, loud=splits.loud)
    target = context.constraints.target
    steps = [step for step in chosen_steps(target, recipe, effort) if step.applies(model, context)]
    for step in steps:
        step.check(context)
    watched = named_tensors(model, recipe.guard.watch)
    if splits is None or splits.calibration is None or not (steps or own_steps):
        splits = splits and limit_large_samples(model, splits)
        with context.progress.stage(_FITTING):
            return fit_plan(state, replace(context, calibration=splits.calibration if splits else None)), splits, []
    outputs = watched or smooth_outputs(model, splits.calibration.state_outputs)
    watched = watched or before_softmax(model, outputs)
    loud = splits.loud.rows if splits.loud else ()
    guarded = splits if splits.guard is not None else draw_guard_samples(splits, context.seed)
    guarded = limit_large_samples(model, guarded)
    for step in steps:
        state, guarded = step.start(state, guarded, context)
    calibration = guarded.calibration
    assert calibration is not None
    if lost := sorted(set(loud).difference(calibration.rows)):  # a step's `start` may have cut the samples
        guarded = replace(guarded, calibration=(calibration := calibration.select([*calibration.rows, *lost])))
    assert guarded.guard is not None
    measuring = time.perf_counter()
    with context.progress.stage("Running the float model"):
        hints = TaskHints(model, context.tasks)
        evaluator = CandidateEvaluator(hints, watched, guarded.guard, context.seed, () if recipe.guard.watch else None)
        meter = evaluator.meter
    if not meter.has_signal:
        return fit_plan(state, context), splits, []

    context = replace(context, calibration=calibration, watched=tuple(watched), outputs=tuple(outputs))
    context = replace(context, affordable=guarded.affordable, thorough=target.only_steps is None)
    spare = calibration.without([*loud, *guarded.guard.rows])
    can_add = bool(spare) and not spare.is_stream and (guarded.affordable or np.inf) >= len(calibration)

    def more(count: int) -> CandidateEvaluator:
        """Takes the last spare samples, since some steps are fitted to the first few."""
        return CandidateEvaluator(hints, watched, spare.select(spare.rows[-count:]), context.seed, evaluator.tasks)

    with context.progress.stage(_FITTING):
        state = fit_plan(state, context)
        guard = Guard(state, evaluator, context.backend, recipe.guard.tolerance, more if can_add else None)
        if splits.loud and not recipe.steps.outliers.enabled:  # a recipe that enables that step drops them
            guard.protect(NoiseMeter(model, watched, splits.loud.select(loud[:_MOST_LOUD]), context.seed))
    runner = _StepRunner(guard, meter, context, guarded)
    # Writing and verifying come last, and take about as long as running the float model and fitting did.
    deadline = None if context.deadline is None else context.deadline - (time.perf_counter() - measuring)
    deadline = None if any(step.keeps_time_budget for step in steps) else deadline
    for number, step in enumerate(steps, start=1):
        with context.progress.stage(f"{step.title} (step {number} of {len(steps)})"):
            runner.run_until(deadline, step)
    if own_steps:
        samples = calibration.without(loud).few(_DRAFT_SAMPLES)
        measure = partial(error_of, NoiseMeter(model, watched, samples, context.seed), context.backend)
        for own in own_steps:
            name = getattr(own, "__name__", type(own).__name__)
            with context.progress.stage(f"Running {name}"):
                guard.attempt(name, partial(apply_user_step, own, measure=measure))
    statistics = replace(guard.state.statistics, subsamples={})  # which frees their file
    return replace(guard.state, statistics=statistics), runner.splits, guard.stages


def _apply(step: Step, state: State, context: Context) -> State:
    changed = step.run(state, context)
    return state if changed is state else tie_weights(changed, context)


def _without_loud(splits: Splits, *, for_good: bool) -> Splits:
    """Remove the outlier samples from calibration and, if `for_good`, from verification too."""
    calibration, loud = splits.calibration, splits.loud
    assert calibration is not None
    assert loud is not None
    splits = replace(splits, calibration=calibration.without(loud.rows))
    if not for_good:
        return splits
    if not splits.held_out:
        splits = replace(splits, verification=splits.verification.without(loud.rows), loud_verified=None)
    data = splits.data and splits.data.without(loud.rows)
    return replace(
        splits, data=data, loud=None, left_out=splits.left_out | dict.fromkeys(map(loud.name, loud.rows), _OUTLIER)
    )


class _StepRunner:
    def __init__(self, guard: Guard, meter: NoiseMeter, context: Context, splits: Splits) -> None:
        self._guard, self._meter, self._context, self.splits = guard, meter, context, splits
        self._waiting: tuple[SecondChance, tuple[State, float]] | None = None

    def run_until(self, deadline: float | None, step: Step) -> None:
        """States are immutable, so a step can be abandoned at any point."""
        started = time.perf_counter()
        try:
            with until(deadline):
                check_time()
                self._run(step)
        except OutOfTimeError:
            check_time()  # a search's own deadline gives up the whole trial
            seconds = time.perf_counter() - started
            self._guard.stages.append(Stage(step.name, self._guard.error, None, False, seconds, out_of_time=True))

    def _run(self, step: Step) -> None:
        guard, context, splits = self._guard, self._context, self.splits
        has_no_work = step.drops_loud_samples and splits.loud is None
        if step.drops_loud_samples and not has_no_work:
            splits = _without_loud(splits, for_good=bool(context.recipe.steps.outliers.enabled))
            context = replace(context, calibration=splits.calibration, loud=None)
        is_accurate = guard.error < noise_ratio(step.enough_db(context, self._meter)) and not guard.fails_a_task
        is_optional = step.switch(getattr(context.recipe.steps, step.name)) is None
        is_too_dear = step.scans and is_optional and not can_scan(context.affordable) and not guard.fails_a_task
        idle = has_no_work or is_accurate or is_too_dear or self._wins_second_chance(step)
        if guard.attempt(step.name, lambda state: state if idle else _apply(step, state, context)):
            self._context, self.splits, self._waiting = context, splits, None
        elif step.second_chance is not None and guard.rejected is not None:
            self._waiting = step.second_chance, guard.rejected

    def _wins_second_chance(self, step: Step) -> bool:
        """Whether `step`, run on a result that was rolled back, has beaten the present state."""
        if self._waiting is None or self._waiting[0].partner is not step:
            return False
        guard, (chance, rejected), self._waiting = self._guard, self._waiting, None
        return chance.is_promising((guard.state, guard.error), rejected, self._meter) and guard.attempt(
            chance.name, lambda _: step.run(rejected[0], self._context)
        )
