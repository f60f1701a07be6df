"""Mixed precision: float fallback for the few tensors that cause most error, found by sensitivity analysis."""

from dataclasses import replace
from itertools import takewhile

import numpy as np
import onnx_ir as ir

from bittrue._fitting.context import Context
from bittrue._graph.core.access import all_nodes, name_of
from bittrue._graph.core.traits import Trait, has
from bittrue._graph.patterns.activations import as_self_gate
from bittrue._guard.noise import NoiseMeter
from bittrue._guard.sensitivity import ROUNDING_GAIN_DB, Bisection, TensorGroup, tensor_groups, worst_sqnr
from bittrue._plan.plan import Fallback, Mode, Origin, Plan, Role, State
from bittrue._steps.equalization.groups import with_float_gates
from bittrue._steps.step import Step
from bittrue._support.arrays import Array

# Distances from the goal (the recipe's SQNR). Tried on the benchmark, where only GTCRN and Silero need this step.
_RUINOUS_DB = 5.0  # a tensor that alone leaves the model this far under the goal always goes float
_INACCURATE_DB = 10.0  # this far under the goal, a twentieth of the noise is enough for that
_SAFE_DB = 3.0  # this far above the goal, the step is skipped
# Added to the goal where the error comes in rare bursts, which the samples can miss. Without it, GTCRN, Silero and a
# small SegNet ended anywhere from 20 to 37 dB, by the seed. On 64 frames, GTCRN has 37 dB with it and 14 without.
_BURST_MARGIN_DB = 8.0
# A float operator keeps a file off integer-only accelerators, so by default their targets run this step only under
# this SQNR. It was set on MobileNetV1-0.25 alone, which has 20 dB at this point and should stay integer.
_DEVICE_DB = 17.0
# Shares of the noise, as 10 log10(1 / share). A quarter selects the first two activations of YOLOX-nano, which gains
# 4 dB at the same speed.
_HALF_DB, _QUARTER_DB, _TWENTIETH_DB = 3.0, 6.0, 13.0


def keep_sensitive_tensors_float(state: State, context: Context) -> State:
    scan = context.scan(state)
    if not scan.meter.has_signal:
        return state
    activations, weights = tensor_groups(state.plan)
    gates = _gated_activations(state, activations)
    activations += _fixed_scale_groups(state.plan, context)
    inside = {name for gate in gates.values() for name in gate}
    activations = [*(group for group in activations if group[0] not in inside), *gates.values()]
    order = {name_of(value): at for at, node in enumerate(all_nodes(state.model.graph)) for value in node.outputs}
    activations.sort(key=lambda group: order.get(group[0], -1) if gates else 0)
    among_weights, goal = Bisection(scan, weights, context.outputs, ROUNDING_GAIN_DB), _goal(state.model, context)

    def noise(groups: list[TensorGroup]) -> Array:
        return Bisection(scan, groups, context.outputs).remaining()

    leading: list[TensorGroup] = []
    for gate in takewhile(bool, (gates.get(name_of(layer.output), ()) for layer in state.quantized_layers())):
        whole = worst_sqnr(noise(activations) + among_weights.remaining())
        if whole >= goal or worst_sqnr(noise([gate])) > whole + _QUARTER_DB:
            break
        leading.append(gate)
        activations.remove(gate)
    searches, found = [Bisection(scan, activations, context.outputs), among_weights], True
    while found and (whole := worst_sqnr(searches[0].remaining() + searches[1].remaining())) < goal:
        found = sum(search.remove_below(_fallback_threshold(whole, goal)) for search in searches) > 0
    sensitive = [*leading, *searches[0].sensitive, *searches[1].sensitive]
    if not sensitive:
        return state
    fallbacks = {name: Fallback(_reason(state.plan, name)) for group in sensitive for name in group}
    plan = replace(state.plan, fallbacks={**state.plan.fallbacks, **fallbacks})
    return with_float_gates(replace(state, plan=plan), context)


def _goal(model: ir.Model, context: Context) -> float:
    """The SQNR to reach: higher where noise can make a stream's state diverge, or a MaxPool pick another index."""
    care = context.recipe.steps.care
    if "sqnr" in care.model_fields_set or not context.constraints.target.has_cheap_float:
        return care.sqnr
    indices = [value for node in all_nodes(model.graph) if has(node, Trait.POOLS) for value in node.outputs[1:]]
    return care.sqnr + _BURST_MARGIN_DB * (context.constraints.is_stream or any(value.uses() for value in indices))


def _fixed_scale_groups(plan: Plan, context: Context) -> list[TensorGroup]:
    """The tensors whose scale a kernel fixes, as TFLite's sigmoid does. They may use little of that range."""
    owners = [name for name, spec in plan.specs.items() if spec.origin is Origin.GIVEN and spec.role is Role.ACTIVATION]
    groups = {name: [name] for name in owners if name not in context.constraints.quantizers}
    for name in (name for name in plan.specs if name not in groups and plan.owner(name) in groups):
        groups[plan.owner(name)].append(name)
    return list(map(tuple, groups.values()))


def _gated_activations(state: State, groups: list[TensorGroup]) -> dict[str, TensorGroup]:
    """The tensors of each integer SiLU or hard-swish, by its input. They fall back to float together.

    Its integer kernels are no faster than the float one. So at the start of the graph, where float adds no conversions,
    a quarter of the noise is enough for that.
    """
    alone, found = {group[0] for group in groups if len(group) == 1}, {}
    for gated in filter(None, map(as_self_gate, all_nodes(state.model.graph))):
        if gated.argument.name in alone and state.plan.mode(name_of(gated.product)) is Mode.INTEGER:
            values = [gated.argument, *(node.outputs[0] for node in (*gated.gate, gated.product))]
            found[name_of(gated.argument)] = tuple(name for name in map(name_of, values) if name in alone)
            alone.difference_update(found[name_of(gated.argument)])
    return found


def _fallback_threshold(whole: float, goal: float) -> float:
    """A tensor falls back to float if it alone gives less than this SQNR, where all tensors together give `whole`.

    It must be ruinous or cause half of the noise. Smaller shares are not worth the lost speed, unless the model is far
    from the goal.
    """
    if whole < goal - _INACCURATE_DB:
        return max(whole + _TWENTIETH_DB, goal - _RUINOUS_DB)
    return max(whole + _HALF_DB, goal - _RUINOUS_DB)


def _reason(plan: Plan, name: str) -> str:
    spec = plan.specs[name]
    what = "its weights" if spec.role is Role.WEIGHT else "a tensor that it reads or writes"
    return f"{spec.format.bits} bits cannot hold {what}, by the error measured at the outputs"


def _enough_db(context: Context, meter: NoiseMeter) -> float:
    """The guard measures the mean of the watched tensors, and this step the worst output, so the parts are counted."""
    if not context.constraints.target.has_cheap_float and context.recipe.steps.care.enabled is None:
        return _DEVICE_DB
    if context.watched != context.outputs:
        return np.inf
    return float(_goal(meter.model, context) + _SAFE_DB + 10 * np.log10(len(meter.parts)))


STEP = Step(
    "care",
    "Choosing mixed precision",
    keep_sensitive_tensors_float,
    ("standard", "max"),
    applies=lambda model, context: context.constraints.target.allows_float(model),
    enough_db=_enough_db,
    scans=True,
)
