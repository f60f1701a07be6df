"""Keep outlier and ordinary samples accurate at once, with wider formats for the tensors that outliers inflate."""

from dataclasses import replace
from itertools import compress

import onnx_ir as ir

from bittrue._data.samples.samples import Samples
from bittrue._fitting.calibration.collector import Request, collect_statistics
from bittrue._fitting.calibration.outliers import sample_peaks
from bittrue._fitting.context import Context
from bittrue._fitting.plan import fit_plan
from bittrue._graph.core.access import name_of, reads
from bittrue._graph.patterns.clamps import clamps_after
from bittrue._plan.plan import Fallback, Mode, Origin, Plan, Role, State
from bittrue._steps.step import Step
from bittrue._support.errors import InputError

_STRETCHED = 2.0  # times the ordinary samples' peak, which costs them one bit
_SAMPLES = 32  # of each kind, on which peaks are measured
_ACCURATE_DB = 30.0  # above this SQNR the step is skipped; heuristic
_REASON = "one 8-bit range cannot hold both the ordinary samples and the loud ones"


def widen_stretched_tensors(state: State, context: Context) -> State:
    """Use dynamic ranges or float where the target has them, and 16 bits otherwise."""
    if context.calibration is None or context.loud is None:  # the step `outliers` has dropped them
        return state
    target, ordinary = context.constraints.target, context.calibration.without(context.loud.rows)
    has_float = target.allows_float(state.model)
    if not (has_float or target.widest_bits >= 16) or not (names := _stretched(state, ordinary, context.loud)):
        return state
    if has_float:
        fallback = Fallback(_REASON, dynamic=Mode.DYNAMIC in target.modes)
    else:
        names, fallback = _results_around(state.model, names), Fallback(_REASON, wide=True)
    plan = Plan(fallbacks=dict.fromkeys(sorted(names), fallback) | dict(state.plan.fallbacks))
    # A bias that is corrected for the loud samples' mean would shift all the others.
    request = Request([], [*state.statistics.patches])
    means = collect_statistics(state.model, request, ordinary, context.progress).patches
    try:
        widened = fit_plan(State(state.model, plan, replace(state.statistics, patches=means)), context)
        context.backend.lower(widened)
    except InputError:  # an operator has no such kernel, or a port's type is prescribed
        return state
    return widened


def _stretched(state: State, ordinary: Samples, loud: Samples) -> set[str]:
    """The 8-bit activations whose range the outlier samples inflate, and those that share their scale."""
    plan = state.plan
    names = [
        name
        for name, spec in plan.specs.items()
        if spec.role is Role.ACTIVATION and spec.format.bits <= 8
        if plan.specs[plan.owner(name)].origin is Origin.OBSERVED
    ]
    usual, peak = (sample_peaks(state.model, names, part.few(_SAMPLES)).max(axis=0) for part in (ordinary, loud))
    owners = set(map(plan.owner, compress(names, peak > _STRETCHED * usual)))
    return {name for name in names if plan.owner(name) in owners}


def _results_around(model: ir.Model, names: set[str]) -> set[str]:
    """An integer kernel's input and output have one width, so the readers of a wide tensor must be wide too."""
    found = set[str]()
    for node in model.graph:
        results = {
            name_of(value) for one in (node, *clamps_after(node.outputs[0])) for value in one.outputs if value.name
        }
        if not names.isdisjoint([*results, *map(name_of, reads(node))]):
            found |= results
    return found


STEP = Step(
    "wide_ranges",
    "Making room for loud samples",
    widen_stretched_tensors,
    ("fast", "standard", "max"),
    applies=lambda model, context: context.loud is not None,
    enough_db=lambda context, meter: _ACCURATE_DB,
    once_per_search=True,
)
