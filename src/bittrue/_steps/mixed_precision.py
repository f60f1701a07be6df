"""Mixed precision: float fallback for the few tensors that their format cannot hold, found by sensitivity analysis."""

from dataclasses import replace

import numpy as np

from bittrue._evaluation.noise import NoiseMeter
from bittrue._evaluation.sensitivity import WEIGHT_RELIEF_DB, Bisection, decibels, tensor_groups
from bittrue._graph.device_options import DeviceOptions
from bittrue._plan.plan import Fallback, Plan, Role, State
from bittrue._steps.context import Context
from bittrue._steps.fitting import fit_plan
from bittrue._steps.step import Step

# Distances from the recipe's goal. Tried on the benchmark, where GTCRN and Silero need this step and no other does.
_RUINOUS_DB = 5.0
_INACCURATE_DB = 10.0
_SAFE_DB = 3.0
# A float operator keeps a file off integer-only accelerators, so on a device only a ruined model gets one unasked.
# The benchmark's classifiers are above this before rounding, and stay in integer.
_DEVICE_DB = 12.0
_HALF_DB, _TWENTIETH_DB = 3.0, 13.0


def keep_sensitive_tensors_float(state: State, context: Context) -> State:
    scan = context.scan(state)
    if not scan.meter.has_signal:
        return state
    activations, weights = tensor_groups(state.plan)
    searches = [
        Bisection(scan, activations, context.outputs),
        Bisection(scan, weights, context.outputs, WEIGHT_RELIEF_DB),
    ]
    goal, found = context.recipe.steps.care.sqnr, True
    while found and (whole := decibels(searches[0].remaining() + searches[1].remaining())) < goal:
        found = sum(search.remove_below(_bar(whole, goal)) for search in searches) > 0
    fallbacks = {
        name: Fallback(_reason(state.plan, name)) for search in searches for group in search.sensitive for name in group
    }
    return (
        fit_plan(replace(state, plan=Plan(fallbacks={**state.plan.fallbacks, **fallbacks})), context)
        if fallbacks
        else state
    )


def _bar(whole: float, goal: float) -> float:
    """The SQNR under which one tensor goes float.

    That is where it alone is ruinous, or causes half of all noise. Noise that is spread thinly is not worth the
    speed, unless the model is plainly inaccurate; then a twentieth is enough.
    """
    if whole < goal - _INACCURATE_DB:
        return max(whole + _TWENTIETH_DB, goal - _RUINOUS_DB)
    return max(whole + _HALF_DB, goal - _RUINOUS_DB)


def _reason(plan: Plan, name: str) -> str:
    spec = plan.specs[name]
    what = "its weights" if spec.role is Role.WEIGHT else "a tensor that it reads or writes"
    return f"{spec.format.bits} bits cannot hold {what}, by the error measured at the outputs"


def _enough_db(context: Context, meter: NoiseMeter) -> float:
    """This step judges by the worst output, and the guard by the mean of the watched tensors."""
    if context.terms.target.integer_only and context.recipe.steps.care.enabled is None:
        return _DEVICE_DB
    if context.watched != context.outputs:
        return np.inf
    return float(context.recipe.steps.care.sqnr + _SAFE_DB + 10 * np.log10(len(meter.parts)))


STEP = Step(
    "care",
    "Looking for sensitive layers",
    keep_sensitive_tensors_float,
    ("standard", "max"),
    applies=lambda model, context: not context.terms.target.integer_only or DeviceOptions.of(model).float_fallback,
    enough_db=_enough_db,
)
