"""Cross-layer equalization: rescale channels between layers so that shared steps fit them all."""

from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from bittrue._fitting.context import Context
from bittrue._fitting.plan import fit_plan
from bittrue._fitting.tying import twin_layers
from bittrue._fitting.wide_layers import wide_layers
from bittrue._graph.core.access import all_nodes, name_of
from bittrue._graph.core.traits import Trait, has
from bittrue._graph.patterns.activations import as_self_gate, gate_factors
from bittrue._graph.patterns.clamps import clamp_limits
from bittrue._graph.patterns.coupled_channels import EqualizationGroup, find_equalization_groups
from bittrue._graph.patterns.layers import all_layers
from bittrue._guard.noise import NoiseMeter
from bittrue._guard.sensitivity import WEIGHT_RELIEF_DB
from bittrue._plan.placement import preset_qparams
from bittrue._plan.plan import Fallback, Mode, Plan, Role, State
from bittrue._steps import rounding
from bittrue._steps.equalization.balance import NoiseSource, balance, total_noise
from bittrue._steps.equalization.channel_noise import ChannelNoise, ChosenFactors, channel_peaks, expected_peaks
from bittrue._steps.equalization.importance import Importance
from bittrue._steps.equalization.statistics import rescale_with_statistics
from bittrue._steps.step import SecondChance, Step
from bittrue._support.arrays import Array
from bittrue._support.files.mapping import release
from bittrue._writers.onnx.probe import probe

_LEAST_GAIN = 1.05
_LEAST_OPEN_GAIN = 4.0  # an open end costs a float Mul on every run
# What equalizing gates on all activations would have to gain; a group pays its share of that. On YOLOX-nano, about 9 of
# 85 groups then give all but 0.5 dB of the gain, for a fifth of the cost.
_GATE_PRICE_DB = 6.0
_EQUALIZER = Fallback("it equalizes channels")


class _Choice(NamedTuple):
    factors: Array
    noise: float


def equalize(state: State, context: Context) -> State:
    model, plan = state.model.clone(), state.plan
    # Beside a float operator, two open ends do better than one set of factors for both sides.
    groups = adjustable_groups(model, plan, lambda node: plan.mode(name_of(node)) is Mode.INTEGER)
    wide = {layer.name for layer in wide_layers(state.model, context)}
    bound = {
        group: _bound_channels(group, plan, context) for group in groups if not _is_for_smoothing(group, plan, wide)
    }
    bound = {group: mask for group, mask in bound.items() if not mask.all()}
    if not bound:
        return state
    noise, chosen = ChannelNoise(state, Importance(model, groups, state.statistics)), ChosenFactors()
    # With one scale for a whole weight, neighbouring groups pull at each other, and settle in a few sweeps.
    coupled = any(spec.format.axis is None for spec in plan.specs.values() if spec.codes is not None)
    free: dict[EqualizationGroup, _Choice] = {}  # the best that leaves all gates alone
    gated: dict[EqualizationGroup, _Choice] = {}
    for _ in range(context.recipe.steps.equalization.iterations if coupled else 1):
        for group, mask in bound.items():
            sources = noise.sources(group, chosen)
            release(*(layer.weights for layer in (*group.sinks, *group.sources)))
            if not sources:
                continue
            before_gates = _channels_of(group, (one.argument for one in group.gates))
            best = free[group] = _choose(group, sources, mask | before_gates, state)
            if group.gates:
                best = gated[group] = _choose(group, sources, mask, state)
            chosen.note(group, best.factors)
    paying = _worth_their_gates(free, gated, state)
    factors = {group: (gated if group in paying else free)[group].factors for group in free}
    changed = {group: found for group, found in factors.items() if (found != 1).any()}
    return rescaled(model, changed, state, context) if changed else state


def _choose(group: EqualizationGroup, sources: list[NoiseSource], bound: Array, state: State) -> _Choice:
    """`bound` marks the channels that keep a factor of one."""
    best = _Choice(np.ones(group.channels), total_noise(sources, np.ones(group.channels)))
    at_ends = _channels_of(group, [*group.open_sinks, *group.open_sources]) & ~bound
    options = [(bound | at_ends, _LEAST_GAIN), *([(bound, _LEAST_OPEN_GAIN)] if at_ends.any() else [])]
    for mask, least in [option for option in options if not option[0].all()]:
        low, high = factor_limits(group, state)
        low, high = np.where(mask, 1, low), np.where(mask, 1, high)
        factors = balance(sources, group.channels, low, high)
        if group.gates:
            factors = _fit_for_gates(group, factors if low.any() else factors / factors.min(), state.plan)
        if least * (noise := total_noise(sources, factors)) < best.noise:
            best = _Choice(factors, noise)
    return best


def _fit_for_gates(group: EqualizationGroup, factors: Array, plan: Plan) -> Array:
    """A gate undoes the factors with a quantized constant, so their inverses must be whole numbers of one step."""
    form = min((plan.specs[name_of(one.argument)].format for one in group.gates), key=lambda form: form.bits)
    codes = form.highest - (form.middle if form.symmetric else form.lowest)
    gating = _channels_of(group, (one.argument for one in group.gates))
    inverse = np.minimum(1 / factors, codes)
    steps_in_one = max(int(codes / max(inverse[gating].max(), 1)), 1)
    if form.power_of_two:
        steps_in_one = 1 << (steps_in_one.bit_length() - 1)
    return np.where(gating, steps_in_one / np.ceil(inverse * steps_in_one), factors)


def _worth_their_gates(
    free: Mapping[EqualizationGroup, _Choice], gated: Mapping[EqualizationGroup, _Choice], state: State
) -> set[EqualizationGroup]:
    """Each gate costs one more pass over its tensor. The groups that remove most noise for that go first."""
    seen = state.statistics.moments
    sizes = {name: moments.count * moments.value.shape[1] for name, moments in seen.items()}
    whole = sum(sizes.get(name_of(layer.output), 0) for layer in state.quantized_layers())
    costs = {group: sum(sizes.get(name_of(one.argument), 0) for one in group.gates) / (whole or 1) for group in gated}
    gains = {group: free[group].noise - gated[group].noise for group in gated if costs[group]}
    remaining, paying = sum(choice.noise for choice in free.values()), set()
    for group in sorted(gains, key=lambda group: -gains[group] / costs[group]):
        if remaining - gains[group] < remaining * 10 ** (-_GATE_PRICE_DB * costs[group] / 10):
            remaining -= gains[group]
            paying.add(group)
    return paying


def rescaled(model: ir.Model, factors: Mapping[EqualizationGroup, Array], state: State, context: Context) -> State:
    """`model` is a copy of the state's, and is changed."""
    added, statistics = rescale_with_statistics(model, factors, state.statistics)
    fallbacks = {**state.plan.fallbacks, **dict.fromkeys(added, _EQUALIZER)}
    return fit_plan(State(model, Plan(fallbacks=fallbacks), statistics), context)


def with_float_gates(state: State, context: Context) -> State:
    """Fit a state that has new fallbacks. A gate that they leave in float is faster without its factors."""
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


def _gains_after_rounding(present: tuple[State, float], equalized: tuple[State, float], meter: NoiseMeter) -> bool:
    """Equalization moves noise from activations to weights, and so can look worse until that is compensated."""
    share = 10 ** (-WEIGHT_RELIEF_DB / 10)

    def outlook(state: State, error: float) -> float:
        activations = [name for name, spec in state.plan.specs.items() if spec.role is Role.ACTIVATION]
        return share * error + (1 - share) * float(meter.measure(probe(state, activations), "float").mean())

    return share * equalized[1] < present[1] and outlook(*equalized) < outlook(*present)


def _is_for_smoothing(group: EqualizationGroup, plan: Plan, wide: set[str]) -> bool:
    """The noise model knows neither dynamic ranges nor blocks, and `wide` layers would pay for two Mul nodes."""
    ends = [*group.sources, *group.sinks]
    return wide.issuperset(layer.name for layer in ends) or not any(
        layer.is_convolution
        or plan.mode(layer.name) is Mode.INTEGER
        or plan.specs[name_of(layer.weight)].format.axis is None
        for layer in ends
    )


def adjustable_groups(
    model: ir.Model, plan: Plan, crosses: Callable[[ir.Node], bool] = lambda _: False
) -> list[EqualizationGroup]:
    tied = {layer.name for twins in twin_layers(all_layers(model), plan) for layer in twins}
    return find_equalization_groups(
        model, lambda layer: plan.chooses_weights(layer) and layer.name not in tied, crosses
    )


def is_usable(group: EqualizationGroup, plan: Plan, context: Context) -> bool:
    return not _bound_channels(group, plan, context).any()


def _bound_channels(group: EqualizationGroup, plan: Plan, context: Context) -> Array:
    """Those whose factors would break an integer path, disturb a trained quantizer or move a watched tensor."""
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
        if is_open and (context.constraints.target.integer_only or value in group.flattened):
            return True
        return any(plan.mode(name_of(node)) is Mode.INTEGER for node in beyond)

    return _channels_of(group, filter(is_bound, group.axes)) | (group.channels < 2)


def _channels_of(group: EqualizationGroup, values: Iterable[ir.Value]) -> Array:
    mask = np.zeros(group.channels, bool)
    for value in values:
        mask[group.places[value]] = True
    return mask


def factor_limits(group: EqualizationGroup, state: State) -> tuple[Array, Array]:
    """Under a cap, channels only grow, and only up to the cap. The quantizer then implies every cap for free.

    Weights with a single scale need more freedom than that, and pay for it with a Min on the integers.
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
    """By channel of the group. A tensor that is only passed on has no statistics of its own, but the next one has."""
    if channel_peaks(value, group, state) is not None:
        peaks = np.full(group.channels, np.inf)
        peaks[group.places[value]] = expected_peaks(value, group, state)
        return peaks
    readers = [reader for reader in value.consumers() if reader.outputs[0] in group.axes]
    return _peaks_after(readers[0].outputs[0], group, state) if len(readers) == 1 else None


STEP = Step(
    "equalization",
    "Equalizing channels",
    equalize,
    ("standard", "max"),
    second_chance=SecondChance("equalized_rounding", rounding.STEP, _gains_after_rounding),
    once_per_search=True,
)
