"""Cross-layer equalization: rescale channels between layers so that shared steps fit them all."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from bittrue._calibration.rescaled import rescale_with_statistics
from bittrue._evaluation.noise import NoiseMeter
from bittrue._evaluation.sensitivity import WEIGHT_RELIEF_DB
from bittrue._graph.access import name_of
from bittrue._graph.clamps import clamp_limits
from bittrue._graph.equalization_groups import EqualizationGroup, find_equalization_groups
from bittrue._graph.layers import Layer, all_layers
from bittrue._numerics.balance import NoiseSource, balance, total_noise
from bittrue._plan.placement import preset_qparams
from bittrue._plan.plan import Fallback, Mode, Origin, Plan, Role, State
from bittrue._steps import rounding
from bittrue._steps.context import Context
from bittrue._steps.fitting import fit_plan
from bittrue._steps.importance import Importance
from bittrue._steps.step import SecondChance, Step
from bittrue._steps.tying import twin_layers
from bittrue._steps.weights import input_variances
from bittrue._support.arrays import Array
from bittrue._support.mapping import release
from bittrue._writers.probe import probe

_LEAST_GAIN = 1.05
_LEAST_OPEN_GAIN = 4.0  # an open end costs a float Mul on every run
# Compensated rounding later removes much of the weights' noise, so it counts for less here.
_WEIGHT_NOISE_SHARE = 0.3
_PEAK_MARGIN = 20.0
_SPEAKING_VALUES = 4.0
_EQUALIZER = Fallback("it equalizes channels")


def equalize(state: State, context: Context) -> State:
    model, plan = state.model.clone(), state.plan
    groups = adjustable_groups(model, plan)
    usable = [one for one in groups if is_usable(one, plan, context) and not _is_for_smoothing(one, plan)]
    if not usable:
        return state
    importance = Importance(model, groups, state.statistics)
    observed = {source for spec in plan.specs.values() if spec.origin is Origin.OBSERVED for source in spec.sources}
    models = [_NoiseModel(group, state, importance, observed) for group in usable]
    factors = {noise.group: np.ones(noise.group.channels) for noise in models}
    # With one scale for a whole weight, neighbouring groups pull at each other, and settle in a few sweeps.
    coupled = any(spec.format.axis is None for spec in plan.specs.values() if spec.codes is not None)
    scales = _Scales({}, {})
    for _ in range(context.recipe.steps.equalization.iterations if coupled else 1):
        for noise in models:
            group = noise.group
            sources = noise.sources(scales)
            release(*(layer.weights for layer in (*group.sinks, *group.sources)))
            if not sources:
                continue
            best = balance(sources, group.channels, *factor_limits(group, state))
            least = _LEAST_OPEN_GAIN if group.open_sinks or group.open_sources else _LEAST_GAIN
            if total_noise(sources, np.ones(group.channels)) > least * total_noise(sources, best):
                factors[group] = best
                scales.outputs.update(dict.fromkeys((layer.name for layer in group.sources), best))
                scales.inputs.update(dict.fromkeys((layer.name for layer in group.sinks), best))

    changed = {group: found for group, found in factors.items() if (found != 1).any()}
    return rescaled(model, changed, state, context) if changed else state


def rescaled(model: ir.Model, factors: Mapping[EqualizationGroup, Array], state: State, context: Context) -> State:
    """`model` is a copy of the state's, and is changed."""
    added, statistics = rescale_with_statistics(model, factors, state.statistics)
    fallbacks = {**state.plan.fallbacks, **dict.fromkeys(added, _EQUALIZER)}
    return fit_plan(State(model, Plan(fallbacks=fallbacks), statistics), context)


def _gains_after_rounding(present: tuple[State, float], equalized: tuple[State, float], meter: NoiseMeter) -> bool:
    """Equalization moves noise from activations to weights, and so can look worse until that is compensated."""
    share = 10 ** (-WEIGHT_RELIEF_DB / 10)

    def outlook(state: State, error: float) -> float:
        activations = [name for name, spec in state.plan.specs.items() if spec.role is Role.ACTIVATION]
        return share * error + (1 - share) * float(meter.measure(probe(state, activations), "float").mean())

    return share * equalized[1] < present[1] and outlook(*equalized) < outlook(*present)


def _is_for_smoothing(group: EqualizationGroup, plan: Plan) -> bool:
    """The noise model knows neither dynamic ranges nor blocks."""
    ends = [*group.sources, *group.sinks]
    return not any(
        layer.is_convolution
        or plan.mode(layer.name) is Mode.INTEGER
        or plan.specs[name_of(layer.weight)].format.axis is None
        for layer in ends
    )


def adjustable_groups(model: ir.Model, plan: Plan) -> list[EqualizationGroup]:
    tied = {layer.name for twins in twin_layers(all_layers(model), plan) for layer in twins}
    return find_equalization_groups(model, lambda layer: plan.chooses_weights(layer) and layer.name not in tied)


def is_usable(group: EqualizationGroup, plan: Plan, context: Context) -> bool:
    """Not where the factors would break an integer path, disturb a trained quantizer or move a watched tensor."""
    inside = [value for value in group.axes if not value.is_graph_output()]
    trained = [value for value in group.axes if preset_qparams(value) or value.name in context.terms.quantizers]
    if group.channels < 2 or any(value.name in context.watched + context.outputs for value in inside) or trained:
        return False
    if context.terms.target.integer_only and (group.open_sinks or group.open_sources):
        return False
    if not group.flattened.isdisjoint(group.open_sinks):
        return False
    touched = [node for value in group.open_sinks for node, _ in group.outer_uses(value)]
    touched += [node for node, _ in group.scaled_up]
    touched += [node for value in group.open_sources if (node := value.producer()) is not None]
    return not any(plan.mode(name_of(node)) is Mode.INTEGER for node in touched)


def factor_limits(group: EqualizationGroup, state: State) -> tuple[Array | float, Array | float]:
    """Under a cap, channels only grow, and only up to the cap. The quantizer then implies every cap for free.

    Weights with a single scale need more freedom than that, and pay for it with a Min on the integers.
    """
    ends = [*group.sources, *group.sinks]
    if not group.caps or any(state.plan.specs[name_of(layer.weight)].format.axis is None for layer in ends):
        return 0.0, np.inf
    room = np.full(group.channels, np.inf)
    for cap in group.caps:
        limits, seen = clamp_limits(cap), _peaks_after(cap.outputs[0], group, state)
        assert limits is not None
        room = np.minimum(room, 1 if seen is None else limits[1].min() / np.maximum(seen, 1e-30))
    return 1.0, np.maximum(room, 1)


def _peaks_after(value: ir.Value, group: EqualizationGroup, state: State) -> Array | None:
    """A tensor that is only passed on has no statistics of its own, but the next one has."""
    if channel_peaks(value, group, state) is not None:
        return expected_peaks(value, group, state)
    readers = [reader for reader in value.consumers() if reader.outputs[0] in group.axes]
    return _peaks_after(readers[0].outputs[0], group, state) if len(readers) == 1 else None


def channel_peaks(value: ir.Value, group: EqualizationGroup, state: State) -> Array | None:
    seen = state.statistics.tensors.get(name_of(value))
    if seen is None or len(seen.high) % group.channels or not seen.finite:
        return None
    return np.asarray(np.maximum(seen.high, -seen.low).reshape(group.channels, -1).max(axis=1), np.float64)


def expected_peaks(value: ir.Value, group: EqualizationGroup, state: State) -> Array:
    """How far each channel may reach on fresh data.

    One channel's peak rests on far fewer values than the tensor's. The fewer values carry a channel's energy, the
    more margin it gets, and a channel that hardly spoke is taken to be as loud as a typical one.
    """
    peaks, moments = channel_peaks(value, group, state), state.statistics.moments.get(name_of(value))
    assert peaks is not None
    if moments is None or not peaks.any():
        return np.full(group.channels, peaks.max())
    energy = moments.count * moments.value[1].reshape(group.channels, -1).sum(axis=1)
    support = np.maximum(energy / np.maximum(peaks, 1e-30) ** 2, 1)
    guess = peaks * (1 + _PEAK_MARGIN / np.sqrt(support)) + np.median(peaks[peaks > 0]) * np.exp(
        (1 - support) / _SPEAKING_VALUES
    )
    return np.asarray(np.minimum(guess, peaks.max()))


@dataclass(frozen=True)
class _Scales:
    """The factors chosen so far, by the name of the layer whose outputs or inputs they scale."""

    outputs: dict[str, Array]
    inputs: dict[str, Array]


class _NoiseModel:
    def __init__(self, group: EqualizationGroup, state: State, importance: Importance, observed: set[str]) -> None:
        self.group, self._state, self._importance, self._observed = group, state, importance, observed

    def sources(self, scales: _Scales) -> list[NoiseSource]:
        found = [
            *self._activations(),
            *(self._reading(layer, scales) for layer in self.group.sinks),
            *(self._writing(layer, scales) for layer in self.group.sources),
        ]
        return [source for source in found if source is not None]

    def _activations(self) -> list[NoiseSource | None]:
        specs, found = self._state.plan.specs, []
        for value in self.group.axes:
            peaks = channel_peaks(value, self.group, self._state)
            if value.name in self._observed and peaks is not None and peaks.any():
                spec, (low, high) = specs[name_of(value)], self._state.statistics.tensors[name_of(value)].extremes
                span = 2 if spec.format.symmetric else (max(high, 0) - min(low, 0)) / peaks.max()
                weight = np.full((1, 1), (span / 2**spec.format.bits) ** 2)
                loads = self._importance.of(value, len(peaks))
                found.append(
                    NoiseSource(1, expected_peaks(value, self.group, self._state)[None, None], weight, loads[None])
                )
        return list(found)

    def _step_weight(self, layer: Layer) -> float:
        return _WEIGHT_NOISE_SHARE * 4.0 ** (1 - self._state.plan.specs[name_of(layer.weight)].format.bits)

    def _reading(self, layer: Layer, scales: _Scales) -> NoiseSource | None:
        variances = input_variances(layer, self._state.statistics)
        if variances is None:
            return None
        channels, weights = self.group.channels, layer.by_channel(np.abs(layer.weights))
        peaks = weights.max(axis=2).reshape(*weights.shape[:2], channels // layer.groups, -1).max(axis=3)
        loads = weights.shape[2] * variances.reshape(channels, -1).sum(axis=1).reshape(layer.groups, -1)
        rows = self._step_weight(layer) * self._importance.of(layer.output, layer.output_channels).reshape(
            layer.groups, -1
        )
        if self._state.plan.specs[name_of(layer.weight)].format.axis is not None:
            return NoiseSource(-1, peaks, rows, loads)
        outputs = scales.outputs.get(layer.name, np.ones(layer.output_channels)).reshape(layer.groups, -1)
        loads = loads * (rows / outputs**2).sum(axis=1, keepdims=True)
        return NoiseSource(
            -1, (peaks * outputs[..., None]).max(axis=1).reshape(1, 1, -1), np.ones((1, 1)), loads.reshape(1, -1)
        )

    def _writing(self, layer: Layer, scales: _Scales) -> NoiseSource | None:
        """With a scale for each output channel, the factors make no difference to the layer that writes."""
        variances = input_variances(layer, self._state.statistics)
        if variances is None or self._state.plan.specs[name_of(layer.weight)].format.axis is not None:
            return None
        inputs = scales.inputs.get(layer.name, np.ones(1))
        inputs = np.repeat(inputs, layer.input_channels // len(inputs)).reshape(layer.groups, -1)
        weights = layer.by_channel(np.abs(layer.weights))
        peaks = (weights.max(axis=2) / inputs[:, None]).max(axis=2)
        energy = weights.shape[2] * (variances.reshape(layer.groups, -1) * inputs**2).sum(axis=1, keepdims=True)
        loads = energy * self._importance.of(layer.output, layer.output_channels).reshape(layer.groups, -1)
        return NoiseSource(1, peaks.reshape(1, 1, -1), np.full((1, 1), self._step_weight(layer)), loads.reshape(1, -1))


STEP = Step(
    "equalization",
    "Equalizing channels",
    equalize,
    ("standard", "max"),
    second_chance=SecondChance("equalized_rounding", rounding.STEP, _gains_after_rounding),
    once_per_search=True,
)
