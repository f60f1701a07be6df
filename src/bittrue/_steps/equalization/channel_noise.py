"""The quantization noise of an equalization group, as a function of its channels' factors."""

from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from bittrue._fitting.calibration.saturation import Saturation
from bittrue._fitting.weights import input_variances
from bittrue._graph.core.access import name_of
from bittrue._graph.patterns.coupled_channels import EqualizationGroup
from bittrue._graph.patterns.layers import Layer
from bittrue._plan.plan import Origin, State
from bittrue._steps.equalization.balance import NoiseSource
from bittrue._steps.equalization.importance import Importance
from bittrue._support.arrays import Array

_WEIGHT_NOISE_SHARE = 0.3  # what GPTQ later leaves of the weights' noise; see ROUNDING_GAIN_DB
# Both heuristic. A channel's peak gets a margin of _PEAK_MARGIN / sqrt(support), and the share of the median peak that
# is added to it decays over _FEW_VALUES of support.
_PEAK_MARGIN, _FEW_VALUES = 20.0, 4.0
# (above + below)**2 is at most 1.5 above**2 + 3 below**2, and equal where below is half of above.
_SIDE_WEIGHTS = np.array([[1.5, 3.0]])


def channel_peaks(value: ir.Value, group: EqualizationGroup, state: State) -> Array | None:
    seen, channels = state.statistics.tensors.get(name_of(value)), len(group.places[value])
    if seen is None or len(seen.high) % channels or not seen.finite:
        return None
    return np.asarray(np.maximum(seen.high, -seen.low).reshape(channels, -1).max(axis=1), np.float64)


def expected_peaks(value: ir.Value, group: EqualizationGroup, state: State) -> Array:
    """Estimate each channel's peak on new data.

    The fewer values carry a channel's energy (its support), the more margin it gets. A channel that was hardly ever
    active is assumed to reach the median peak.
    """
    peaks, moments = channel_peaks(value, group, state), state.statistics.moments.get(name_of(value))
    assert peaks is not None
    if moments is None or not peaks.any():
        return np.full(len(peaks), peaks.max())
    energy = moments.count * moments.value[1].reshape(len(peaks), -1).sum(axis=1)
    support = np.maximum(energy / np.maximum(peaks, 1e-30) ** 2, 1)
    guess = peaks * (1 + _PEAK_MARGIN / np.sqrt(support)) + np.median(peaks[peaks > 0]) * np.exp(
        (1 - support) / _FEW_VALUES
    )
    return np.asarray(np.minimum(guess, peaks.max()))


@dataclass(frozen=True)
class ChosenFactors:
    """The factors chosen so far, by the name of the layer whose outputs or inputs they scale."""

    outputs: dict[str, Array] = field(default_factory=dict)
    inputs: dict[str, Array] = field(default_factory=dict)

    def note(self, group: EqualizationGroup, factors: Array) -> None:
        self.outputs.update({layer.name: factors[group.places[layer.output]] for layer in group.sources})
        self.inputs.update({layer.name: factors[group.places[layer.input]] for layer in group.sinks})


class ChannelNoise:
    def __init__(self, state: State, importance: Importance) -> None:
        self._state, self._importance, self._saturation = state, importance, Saturation(state)
        specs = state.plan.specs.values()
        self._observed = {source for spec in specs if spec.origin is Origin.OBSERVED for source in spec.sources}

    def sources(self, group: EqualizationGroup, chosen: ChosenFactors) -> list[NoiseSource]:
        found = [
            *(self._activation(value, group) for value in group.axes if value.name in self._observed),
            *(self._sink_weights(layer, group.places[layer.input], chosen) for layer in group.sinks),
            *(self._source_weights(layer, group.places[layer.output], chosen) for layer in group.sources),
        ]
        return [source for source in found if source is not None]

    def _activation(self, value: ir.Value, group: EqualizationGroup) -> NoiseSource | None:
        state, places = self._state, group.places[value]
        if (peaks := channel_peaks(value, group, state)) is None or not peaks.any():
            return None
        form, seen = state.plan.specs[name_of(value)].format, self._saturation.statistics(name_of(value))
        loads, expected = self._importance.of(value, len(peaks))[None], expected_peaks(value, group, state)
        if seen is state.statistics.tensors[name_of(value)] and not group.gates:
            low, high = seen.extremes
            span = 2 if form.symmetric else (max(high, 0) - min(low, 0)) / peaks.max()
            return NoiseSource(1, expected[None, None], np.full((1, 1), (span / 2**form.bits) ** 2), loads, places)
        # Around an activation with a floor, the channels that reach lowest are not those that reach highest.
        margin = np.divide(expected, peaks, out=np.ones(len(peaks)), where=peaks > 0)
        above, below = (np.maximum(end, 0).reshape(len(peaks), -1).max(axis=1) for end in (seen.high, -seen.low))
        above, below = np.minimum(above * margin, above.max()), np.minimum(below * margin, below.max())
        for gated in group.gates:
            if gated.argument is value and channel_peaks(gated.product.outputs[0], group, state) is not None:
                above = np.maximum(above, expected_peaks(gated.product.outputs[0], group, state))
        if form.symmetric:
            rows, weights = np.maximum(above, below)[None], np.full((1, 1), 4.0)
        else:
            rows, weights = np.stack([above, below]), _SIDE_WEIGHTS
        return NoiseSource(1, rows[None], weights / 4**form.bits, loads, places)

    def _step_weight(self, layer: Layer) -> float:
        return _WEIGHT_NOISE_SHARE * 4.0 ** (1 - self._state.plan.specs[name_of(layer.weight)].format.bits)

    def _sink_weights(self, layer: Layer, places: Array, chosen: ChosenFactors) -> NoiseSource | None:
        variances = input_variances(layer, self._state.statistics)
        if variances is None:
            return None
        channels, weights = len(places), layer.by_channel(np.abs(layer.weights))
        peaks = weights.max(axis=2).reshape(*weights.shape[:2], channels // layer.groups, -1).max(axis=3)
        loads = weights.shape[2] * variances.reshape(channels, -1).sum(axis=1).reshape(layer.groups, -1)
        importance = self._importance.of(layer.output, layer.output_channels).reshape(layer.groups, -1)
        rows = self._step_weight(layer) * importance
        if self._state.plan.specs[name_of(layer.weight)].format.axis is not None:
            return NoiseSource(-1, peaks, rows, loads, places)
        outputs = chosen.outputs.get(layer.name, np.ones(layer.output_channels)).reshape(layer.groups, -1)
        loads = loads * (rows / outputs**2).sum(axis=1, keepdims=True)
        shared = (peaks * outputs[..., None]).max(axis=1).reshape(1, 1, -1)
        return NoiseSource(-1, shared, np.ones((1, 1)), loads.reshape(1, -1), places)

    def _source_weights(self, layer: Layer, places: Array, chosen: ChosenFactors) -> NoiseSource | None:
        """With a scale for each output channel, the factors make no difference to the layer that writes."""
        variances = input_variances(layer, self._state.statistics)
        if variances is None or self._state.plan.specs[name_of(layer.weight)].format.axis is not None:
            return None
        inputs = chosen.inputs.get(layer.name, np.ones(1))
        inputs = np.repeat(inputs, layer.input_channels // len(inputs)).reshape(layer.groups, -1)
        weights = layer.by_channel(np.abs(layer.weights))
        peaks = (weights.max(axis=2) / inputs[:, None]).max(axis=2)
        energy = weights.shape[2] * (variances.reshape(layer.groups, -1) * inputs**2).sum(axis=1, keepdims=True)
        loads = energy * self._importance.of(layer.output, layer.output_channels).reshape(layer.groups, -1)
        return NoiseSource(
            1, peaks.reshape(1, 1, -1), np.full((1, 1), self._step_weight(layer)), loads.reshape(1, -1), places
        )
