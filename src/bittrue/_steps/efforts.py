"""Which steps an effort runs, and in what order."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from bittrue._data.splits import Splits, draw_guard_samples
from bittrue._evaluation.noise import NoiseMeter, Stage
from bittrue._evaluation.sensitivity import WEIGHT_RELIEF_DB
from bittrue._graph.layers import all_layers
from bittrue._graph.watching import before_softmax, smooth_outputs
from bittrue._plan.plan import Mode, Role, State
from bittrue._plan.recipe import Recipe
from bittrue._plan.rules import named_tensors
from bittrue._steps.bias_correction import measure_biases
from bittrue._steps.clipping import clip_by_output_error
from bittrue._steps.context import Context
from bittrue._steps.draft import UserStep, apply_user_step
from bittrue._steps.dynamic import loosen_ranges
from bittrue._steps.equalization import equalize
from bittrue._steps.fitting import fit_plan
from bittrue._steps.guard import Guard, error_of
from bittrue._steps.mixed_precision import spare_fragile_tensors
from bittrue._steps.outliers import OUTLIER, find_outliers
from bittrue._steps.rounding import compensate_rounding
from bittrue._steps.smoothing import smooth_inputs
from bittrue._steps.ssd import equalize_pairs
from bittrue._support.extras import require_torch
from bittrue._writers.probe import probe

_STANDARD = ("outliers", "equalization", "dynamic", "smoothing", "care", "clipping", "rounding", "bias_correction")
EFFORTS = {"fast": (), "standard": _STANDARD, "max": (*_STANDARD, "reconstruction")}


def _reconstruct(state: State, context: Context) -> State:
    from bittrue._steps.reconstruction import reconstruct_blocks

    return reconstruct_blocks(state, context)


# Steps that change the graph or the placement come first, because the plan is fitted anew after them.
_STEPS: dict[str, Callable[[State, Context], State]] = {
    "equalization": equalize,
    "ssd": equalize_pairs,
    "dynamic": loosen_ranges,
    "smoothing": smooth_inputs,
    "care": spare_fragile_tensors,
    "clipping": clip_by_output_error,
    "rounding": compensate_rounding,
    "bias_correction": measure_biases,
    "reconstruction": _reconstruct,
}
_DRAFT_SAMPLES = 16
_ACCURATE_DB = 30.0
_CARE_MARGIN_DB = 3.0


def run_effort(
    state: State, splits: Splits | None, context: Context, effort: str, own_steps: Sequence[UserStep]
) -> tuple[State, Splits | None, list[Stage]]:
    """The splits come back as they were finally used."""
    chosen, recipe = _chosen_steps(context.recipe, effort), context.recipe
    if not any(layer.works_on_rows for layer in all_layers(state.model)) and recipe.widest_activations:
        chosen -= {"dynamic", "smoothing"}
    if Mode.DYNAMIC not in context.terms.target.modes or not recipe.widest_activations:
        chosen.discard("dynamic")
    if context.terms.target.integer_only:
        chosen.discard("care")  # nothing can stay float
    if "reconstruction" in chosen:
        require_torch("Block reconstruction, as in the effort max,")
        from bittrue._differentiable.training import find_device

        find_device(recipe.steps.reconstruction.device or "cpu")
    watched = named_tensors(state.model, recipe.guard.watch)
    if splits is None or splits.calibration is None or not (chosen or own_steps):
        return fit_plan(state, context), splits, []
    outputs = watched or smooth_outputs(state.model, splits.calibration.links)
    watched = watched or before_softmax(state.model, outputs)
    outliers: list[int] = []
    if "outliers" in chosen:
        outliers, splits = find_outliers(state.model, splits, context)
    guarded = splits if splits.guard is not None else draw_guard_samples(splits, outliers, context.seed)
    assert guarded.calibration is not None
    assert guarded.guard is not None
    meter = NoiseMeter(state.model, watched, guarded.guard, context.seed)
    if not meter.has_signal:
        return fit_plan(state, context), splits, []

    splits, ordinary = guarded, guarded.calibration.without(outliers)
    context = replace(
        context, calibration=guarded.calibration, watched=tuple(watched), outputs=tuple(outputs), thorough=True
    )
    guard = Guard(fit_plan(state, context), functools.partial(error_of, meter, context.backend), recipe.guard.tolerance)
    if "outliers" in chosen:
        cleaner = replace(context, calibration=ordinary)
        if guard.attempt("outliers", lambda current: fit_plan(state, cleaner) if outliers else current):
            names = dict.fromkeys(map(ordinary.name, outliers), OUTLIER)
            context, splits = cleaner, replace(splits, calibration=ordinary, left_out=splits.left_out | names)
    _run_stages(guard, meter, chosen, context)
    if own_steps:
        measure = functools.partial(
            error_of, NoiseMeter(state.model, watched, ordinary.few(_DRAFT_SAMPLES), context.seed), context.backend
        )
        for own in own_steps:
            name = getattr(own, "__name__", type(own).__name__)
            guard.attempt(name, functools.partial(apply_user_step, own, measure=measure))
    return guard.state, splits, guard.stages


def _run_stages(guard: Guard, meter: NoiseMeter, chosen: set[str], context: Context) -> None:
    enough, equalized = _enough_decibels(context, meter), None
    for name, step in ((name, step) for name, step in _STEPS.items() if name in chosen):
        idle = guard.error < 10 ** (-enough.get(name, np.inf) / 10)
        if name == "rounding" and equalized and _gains_after_rounding(guard, *equalized, meter):
            idle = guard.attempt("equalized_rounding", functools.partial(_round_instead, equalized[0], context))
        kept = guard.attempt(name, (lambda current: current) if idle else functools.partial(_run_step, step, context))
        equalized = guard.rejected if name == "equalization" else None if kept or name == "rounding" else equalized
        guard.rejected = None


def _gains_after_rounding(guard: Guard, candidate: State, error: float, meter: NoiseMeter) -> bool:
    """Equalization moves noise from activations to weights, and so can look worse until that is compensated."""
    share = 10 ** (-WEIGHT_RELIEF_DB / 10)

    def outlook(state: State, whole: float) -> float:
        activations = [name for name, spec in state.plan.specs.items() if spec.role is Role.ACTIVATION]
        return share * whole + (1 - share) * float(meter.measure(probe(state, activations), "float").mean())

    return share * error < guard.error and outlook(candidate, error) < outlook(guard.state, guard.error)


def _enough_decibels(context: Context, meter: NoiseMeter) -> dict[str, float]:
    """Some steps take passes that a model this accurate need not pay for."""
    steps = context.recipe.steps
    enough = {"clipping": steps.clipping.sqnr or (np.inf if context.terms.target.integer_only else _ACCURATE_DB)}
    if context.watched == context.outputs:  # care judges by the worst output, and the guard by their mean
        enough["care"] = steps.care.sqnr + _CARE_MARGIN_DB + 10 * np.log10(meter.parts)
    return enough


def _round_instead(equalized: State, context: Context, _: State) -> State:
    return compensate_rounding(equalized, context)


def _run_step(step: Callable[[State, Context], State], context: Context, state: State) -> State:
    return step(state, context)


def _chosen_steps(recipe: Recipe, effort: str) -> set[str]:
    stated = {name: step.enabled for name, step in recipe.steps}
    # Every effort estimates biases, which needs no guard. Only measuring them is a stage.
    if stated["bias_correction"] is not False:
        stated["bias_correction"] = recipe.steps.bias_correction.measured
    return {name for name, search in stated.items() if (name in EFFORTS[effort] if search is None else search)}
