"""Cross-layer equalization (CLE): rescale channels between layers, so that one scale suits all of a tensor."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from bittrue._fitting.context import Context
from bittrue._fitting.wide_layers import wide_layers
from bittrue._graph.core.access import name_of
from bittrue._graph.patterns.coupled_channels import EqualizationGroup
from bittrue._guard.noise import NoiseMeter
from bittrue._guard.sensitivity import ROUNDING_GAIN_DB
from bittrue._numerics.metrics import noise_ratio
from bittrue._plan.plan import Mode, Plan, Role, State
from bittrue._steps import rounding
from bittrue._steps.equalization.balance import NoiseSource, balance, total_noise
from bittrue._steps.equalization.channel_noise import ChannelNoise, ChosenFactors
from bittrue._steps.equalization.groups import adjustable_groups, bound_channels, channels_of, factor_limits, rescaled
from bittrue._steps.equalization.importance import Importance
from bittrue._steps.step import SecondChance, Step
from bittrue._support.arrays import Array
from bittrue._support.files.mapping import release
from bittrue._writers.onnx.probe import probe

# By how much the factors must divide a group's noise. An open end, where no layer absorbs them, costs a float Mul on
# every run, and so must gain more. Both are heuristic.
_LEAST_GAIN, _LEAST_OPEN_GAIN = 1.05, 4.0
# Equalizing through a gate (SiLU, hard-swish) costs an integer Mul, so a group must gain this much times its share of
# all activations. On YOLOX-nano, about 9 of 85 groups then give all but 0.5 dB of the gain, for a fifth of the cost.
# On 12 COCO pictures, it adds 6 Mul nodes where a price of zero adds 88, and ends 0.6 dB lower.
_GATE_PRICE_DB = 6.0


class _Choice(NamedTuple):
    factors: Array
    noise: float


def equalize(state: State, context: Context) -> State:
    model, plan = state.model.clone(), state.plan
    # Beside a float operator, two open ends do better than one set of factors for both sides.
    groups = adjustable_groups(model, plan, lambda node: plan.mode(name_of(node)) is Mode.INTEGER)
    wide = {layer.name for layer in wide_layers(state.model, context)}
    bound = {
        group: bound_channels(group, plan, context) for group in groups if not _is_for_smoothing(group, plan, wide)
    }
    bound = {group: mask for group, mask in bound.items() if not mask.all()}
    if not bound:
        return state
    noise, chosen = ChannelNoise(state, Importance(model, groups, state.statistics)), ChosenFactors()
    # With one scale for a whole weight, neighbouring groups depend on each other, and converge in a few sweeps.
    coupled = any(spec.format.axis is None for spec in plan.specs.values() if spec.codes is not None)
    free: dict[EqualizationGroup, _Choice] = {}  # the best that leaves all gates alone
    gated: dict[EqualizationGroup, _Choice] = {}
    for _ in range(context.recipe.steps.equalization.iterations if coupled else 1):
        for group, mask in bound.items():
            sources = noise.sources(group, chosen)
            release(*(layer.weights for layer in (*group.sinks, *group.sources)))
            if not sources:
                continue
            before_gates = channels_of(group, (one.argument for one in group.gates))
            best = free[group] = _choose(group, sources, mask | before_gates, state)
            if group.gates:
                best = gated[group] = _choose(group, sources, mask, state)
            chosen.note(group, best.factors)
    paying = _groups_worth_gating(free, gated, state)
    factors = {group: (gated if group in paying else free)[group].factors for group in free}
    changed = {group: found for group, found in factors.items() if (found != 1).any()}
    return rescaled(model, changed, state, context) if changed else state


def _choose(group: EqualizationGroup, sources: list[NoiseSource], bound: Array, state: State) -> _Choice:
    """The factors with the least predicted noise. Channels in `bound` keep a factor of one."""
    best = _Choice(np.ones(group.channels), total_noise(sources, np.ones(group.channels)))
    at_ends = channels_of(group, [*group.open_sinks, *group.open_sources]) & ~bound
    options = [(bound | at_ends, _LEAST_GAIN), *([(bound, _LEAST_OPEN_GAIN)] if at_ends.any() else [])]
    for mask, least in [option for option in options if not option[0].all()]:
        low, high = factor_limits(group, state)
        low, high = np.where(mask, 1, low), np.where(mask, 1, high)
        factors = balance(sources, group.channels, low, high)
        if group.gates:
            factors = _round_for_gates(group, factors if low.any() else factors / factors.min(), state.plan)
        if least * (noise := total_noise(sources, factors)) < best.noise:
            best = _Choice(factors, noise)
    return best


def _round_for_gates(group: EqualizationGroup, factors: Array, plan: Plan) -> Array:
    """Round the factors so that their inverses, which a gate's Mul stores, are exact in the quantized format."""
    form = min((plan.specs[name_of(one.argument)].format for one in group.gates), key=lambda form: form.bits)
    codes = form.highest - (form.middle if form.symmetric else form.lowest)
    gating = channels_of(group, (one.argument for one in group.gates))
    inverse = np.minimum(1 / factors, codes)
    steps_in_one = max(int(codes / max(inverse[gating].max(), 1)), 1)
    if form.power_of_two:
        steps_in_one = 1 << (steps_in_one.bit_length() - 1)
    return np.where(gating, steps_in_one / np.ceil(inverse * steps_in_one), factors)


def _groups_worth_gating(
    free: Mapping[EqualizationGroup, _Choice], gated: Mapping[EqualizationGroup, _Choice], state: State
) -> set[EqualizationGroup]:
    """Select the groups whose gain pays for a Mul on each gate's input, in order of gain per cost."""
    seen = state.statistics.moments
    sizes = {name: moments.count * moments.value.shape[1] for name, moments in seen.items()}
    whole = sum(sizes.get(name_of(layer.output), 0) for layer in state.quantized_layers())
    costs = {group: sum(sizes.get(name_of(one.argument), 0) for one in group.gates) / (whole or 1) for group in gated}
    gains = {group: free[group].noise - gated[group].noise for group in gated if costs[group]}
    remaining, paying = sum(choice.noise for choice in free.values()), set()
    for group in sorted(gains, key=lambda group: -gains[group] / costs[group]):
        if remaining - gains[group] < remaining * noise_ratio(_GATE_PRICE_DB * costs[group]):
            remaining -= gains[group]
            paying.add(group)
    return paying


def _gains_after_rounding(present: tuple[State, float], equalized: tuple[State, float], meter: NoiseMeter) -> bool:
    """Predict whether a rejected equalization wins once GPTQ has removed the noise that it moved to the weights."""
    share = noise_ratio(ROUNDING_GAIN_DB)

    def predicted(state: State, error: float) -> float:
        activations = [name for name, spec in state.plan.specs.items() if spec.role is Role.ACTIVATION]
        return share * error + (1 - share) * float(meter.measure(probe(state, activations), "float").mean())

    return share * equalized[1] < present[1] and predicted(*equalized) < predicted(*present)


def _is_for_smoothing(group: EqualizationGroup, plan: Plan, wide: set[str]) -> bool:
    """Dynamic ranges and blocks are not in the noise model, and `wide` layers would need two float Mul nodes."""
    ends = [*group.sources, *group.sinks]
    return wide.issuperset(layer.name for layer in ends) or not any(
        layer.is_convolution
        or plan.mode(layer.name) is Mode.INTEGER
        or plan.specs[name_of(layer.weight)].format.axis is None
        for layer in ends
    )


STEP = Step(
    "equalization",
    "Equalizing channels",
    equalize,
    ("standard", "max"),
    second_chance=SecondChance("equalized_rounding", rounding.STEP, _gains_after_rounding),
    once_per_search=True,
)
