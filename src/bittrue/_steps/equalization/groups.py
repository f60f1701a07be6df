"""Which channels the equalizing steps may rescale and how far, and the plan that results."""

from collections.abc import Callable, Iterable, Mapping

import numpy as np
import onnx_ir as ir

from bittrue._fitting.context import Context
from bittrue._fitting.plan import fit_plan
from bittrue._fitting.tied_weights import tied_layers
from bittrue._graph.core.access import all_nodes, name_of
from bittrue._graph.core.traits import Trait, has
from bittrue._graph.patterns.activations import as_self_gate, gate_factors
from bittrue._graph.patterns.clamps import clamp_limits
from bittrue._graph.patterns.coupled_channels import EqualizationGroup, find_equalization_groups
from bittrue._graph.patterns.layers import all_layers
from bittrue._plan.placement import preset_qparams
from bittrue._plan.plan import Fallback, Mode, Plan, State
from bittrue._steps.equalization.channel_noise import channel_peaks, expected_peaks
from bittrue._steps.equalization.statistics import rescale_with_statistics
from bittrue._support.arrays import Array

_EQUALIZER = Fallback("it equalizes channels")


def rescaled(model: ir.Model, factors: Mapping[EqualizationGroup, Array], state: State, context: Context) -> State:
    """Apply the factors to `model`, a copy of the state's, and fit a plan to it."""
    added, statistics = rescale_with_statistics(model, factors, state.statistics)
    fallbacks = {**state.plan.fallbacks, **dict.fromkeys(added, _EQUALIZER)}
    return fit_plan(State(model, Plan(fallbacks=fallbacks), statistics), context)


def with_float_gates(state: State, context: Context) -> State:
    """Fit a state that has new fallbacks. Gates that are now float lose their factors, and with them a Mul."""
    model, fallbacks = state.model.clone(), state.plan.fallbacks
    floating = {
        node: inverse
        for node in all_nodes(model.graph)
        if (gated := as_self_gate(node)) and gated.argument.name in fallbacks
        if (inverse := gate_factors(gated)) is not None
    }
    factors = {}
    for group in adjustable_groups(model, state.plan, floating.__contains__) if floating else ():
        alone = len(group.gates) == 1 and not (group.open_sinks or group.open_sources or group.caps)
        if alone and floating[group.gates[0].product].size == group.channels:
            factors[group] = floating[group.gates[0].product].ravel()
    return rescaled(model, factors, state, context) if factors else fit_plan(state, context)


def adjustable_groups(
    model: ir.Model, plan: Plan, crosses: Callable[[ir.Node], bool] = lambda _: False
) -> list[EqualizationGroup]:
    tied = {layer.name for tied in tied_layers(all_layers(model), plan) for layer in tied}
    return find_equalization_groups(
        model, lambda layer: plan.chooses_weights(layer) and layer.name not in tied, crosses
    )


def bound_channels(group: EqualizationGroup, plan: Plan, context: Context) -> Array:
    """Mask the channels whose rescaling would break an integer path, a trained quantizer or a watched tensor."""
    open_sinks, watched = set(group.open_sinks), context.watched + context.outputs
    scaled = {node.outputs[0] for node, _ in group.scaled_up if plan.mode(name_of(node)) is Mode.INTEGER}
    offsets = {value for value in scaled if has(value.producer(), Trait.ADDS)} if group.gates else set()

    def is_bound(value: ir.Value) -> bool:
        if preset_qparams(value) or value.name in context.constraints.quantizers:
            return True
        if (value.name in watched and not value.is_graph_output()) or value in scaled - offsets:
            return True
        beyond = [node for node, _ in group.outer_uses(value)] if value in open_sinks else []
        beyond += filter(None, [value.producer()] if value in group.open_sources else [])
        is_open = value in open_sinks or value in group.open_sources
        if is_open and (context.constraints.target.quantizes_every_tensor or value in group.flattened):
            return True
        return any(plan.mode(name_of(node)) is Mode.INTEGER for node in beyond)

    return channels_of(group, filter(is_bound, group.axes)) | (group.channels < 2)


def channels_of(group: EqualizationGroup, values: Iterable[ir.Value]) -> Array:
    mask = np.zeros(group.channels, bool)
    for value in values:
        mask[group.places[value]] = True
    return mask


def factor_limits(group: EqualizationGroup, state: State) -> tuple[Array, Array]:
    """The least and greatest factor of each channel.

    Under a cap such as ReLU6, channels only grow, and only up to the cap, so that the quantizer's clipping still
    implements it. Per-tensor weights need more freedom than that, which costs a Min on the integers.
    """
    ends = [*group.sources, *group.sinks]
    low, high = np.zeros(group.channels), np.full(group.channels, np.inf)
    if any(state.plan.specs[name_of(layer.weight)].format.axis is None for layer in ends):
        return low, high
    for cap in group.caps:
        limits, seen = clamp_limits(cap), _peaks_after(cap.outputs[0], group, state)
        assert limits is not None
        places = group.places[cap.outputs[0]]
        room = 1 if seen is None else limits[1].min() / np.maximum(seen[places], 1e-30)
        low[places], high[places] = 1, np.maximum(np.minimum(high[places], room), 1)
    return low, high


def _peaks_after(value: ir.Value, group: EqualizationGroup, state: State) -> Array | None:
    """The expected peak of each channel of the group. A tensor without statistics takes those of its only reader."""
    if channel_peaks(value, group, state) is not None:
        peaks = np.full(group.channels, np.inf)
        peaks[group.places[value]] = expected_peaks(value, group, state)
        return peaks
    readers = [reader for reader in value.consumers() if reader.outputs[0] in group.axes]
    return _peaks_after(readers[0].outputs[0], group, state) if len(readers) == 1 else None
