"""Leave in float the few tensors that their format cannot hold, found by measuring what each alone costs."""

from dataclasses import replace

from bittrue._evaluation.noise import NoiseMeter
from bittrue._evaluation.sensitivity import WEIGHT_RELIEF_DB, Search, decibels, suspects_of
from bittrue._plan.plan import Fallback, Plan, Role, State
from bittrue._steps.context import Context
from bittrue._steps.fitting import fit_plan

_SAMPLES = 12
_STRETCHES = 24  # a stream's error comes in rare bursts, such as the first sound after silence
_RUINOUS_DB = 5.0
_INACCURATE_DB = 10.0


def spare_fragile_tensors(state: State, context: Context) -> State:
    assert context.calibration is not None
    samples = context.calibration.few(_STRETCHES if context.calibration.links else _SAMPLES)
    meter = NoiseMeter(state.model, context.outputs, samples, context.seed)
    if not meter.has_signal:
        return state
    activations, weights = suspects_of(state.plan)
    searches = [Search(state, meter, activations, 0), Search(state, meter, weights, WEIGHT_RELIEF_DB)]
    goal, found = context.recipe.steps.care.sqnr, True
    while found and (whole := decibels(searches[0].remaining() + searches[1].remaining())) < goal:
        found = sum(search.remove_below(_bar(whole, goal)) for search in searches) > 0
    fallbacks = {
        name: Fallback(_reason(state.plan, name))
        for search in searches
        for suspect in search.fragile
        for name in suspect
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
        return max(whole + 13, goal - _RUINOUS_DB)
    return max(whole + 3, goal - _RUINOUS_DB)


def _reason(plan: Plan, name: str) -> str:
    spec = plan.specs[name]
    what = "its weights" if spec.role is Role.WEIGHT else "a tensor that it reads or writes"
    return f"{spec.format.bits} bits cannot hold {what}, by the error measured at the outputs"
