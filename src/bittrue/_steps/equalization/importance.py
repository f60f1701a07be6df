"""Estimate how much noise in each channel reaches the outputs, by propagating backwards through the weights."""

import numpy as np
import onnx_ir as ir

from bittrue._graph.core.access import all_nodes, name_of
from bittrue._graph.core.traits import Kind, kind_of
from bittrue._graph.patterns.channel_routes import Route, channel_routes
from bittrue._graph.patterns.clamps import is_rectifier
from bittrue._graph.patterns.coupled_channels import EqualizationGroup
from bittrue._graph.patterns.layers import Layer
from bittrue._numerics.statistics import Statistics
from bittrue._support.arrays import Array
from bittrue._support.files.mapping import release

_LEAST_SLOPE = 0.02  # squared; SiLU and hard-swish still have about this much just under zero


class Importance:
    """Output noise per unit of noise variance in a channel, assuming independent channels.

    Beyond an open end nothing is known, so all channels count equally there.
    """

    def __init__(self, model: ir.Model, groups: list[EqualizationGroup], statistics: Statistics) -> None:
        self._of: dict[ir.Value, Array] = {}
        homes = {value: group for group in groups for value in group.axes}
        sinks = {layer.node: layer for group in groups for layer in group.sinks}
        gates = {gated.product for group in groups for gated in group.gates}
        leaving = {value for group in groups for value in group.open_sinks}
        inputs = [value for graph in model.graphs() for value in graph.inputs]
        for value in reversed([*inputs, *(value for node in all_nodes(model.graph) for value in node.outputs)]):
            if (group := homes.get(value)) is None:
                continue
            places = group.places[value]
            total = np.zeros(len(places))
            for reader, index in value.uses():
                if (reader, index) not in group.inner_uses:
                    continue
                if reader in sinks:
                    total += self.through(sinks[reader]).reshape(len(places), -1).sum(axis=1)
                elif routes := channel_routes(reader, group.axes[value]):
                    total += self._routed(routes, index if kind_of(reader) is Kind.JOIN else None, len(places))
                elif reader in gates:
                    total += self._of[reader.outputs[0]] * _positive_share(value, statistics)
                elif (result := reader.outputs[0]) in self._of:
                    total += self._of[result] * (_activity(result, statistics) if is_rectifier(reader) else 1)
            if value in leaving:
                total += total.mean() or 1.0
            self._of[value] = total

    def _routed(self, routes: list[Route], operand: int | None, channels: int) -> Array:
        """The importance of an operand of a Concat, or else of a tensor that is split."""
        if operand is not None:
            return np.asarray(self._of[routes[operand].whole][routes[operand].channels])
        return np.asarray(sum(np.bincount(route.channels, self._of[route.part], channels) for route in routes))

    def of(self, value: ir.Value, channels: int) -> Array:
        found = self._of.get(value)
        return found if found is not None and len(found) == channels else np.ones(channels)

    def through(self, layer: Layer) -> Array:
        """The importance of a layer's input channels that is due to this layer."""
        gains = np.square(layer.by_channel(layer.weights)).sum(axis=2, dtype=np.float64)
        release(layer.weights)
        outputs = self.of(layer.output, layer.output_channels).reshape(layer.groups, 1, -1)
        return np.asarray(outputs @ gains).ravel()


def _activity(value: ir.Value, statistics: Statistics) -> Array | float:
    """Estimate the share of values that a ReLU passes, from its output's moments. Exact for a centred Gaussian."""
    if (moments := statistics.moments.get(name_of(value))) is None:
        return 1.0
    mean, square = moments.value
    return np.asarray(np.clip(np.pi / 2 * mean**2 / np.maximum(square, 1e-60), 1e-3, 1))


def _positive_share(value: ir.Value, statistics: Statistics) -> Array | float:
    """The share of positive values if they were Gaussian: about the mean squared slope of a SiLU or hard-swish."""
    if (moments := statistics.moments.get(name_of(value))) is None:
        return 1.0
    mean, square = moments.value
    deviations = mean / np.sqrt(np.maximum(square - mean**2, 1e-60))
    return np.asarray(np.maximum((1 + np.tanh(0.85 * deviations)) / 2, _LEAST_SLOPE))  # the normal CDF, within 0.01
