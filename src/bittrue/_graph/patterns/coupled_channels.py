"""The groups of cross-layer equalization, where each channel can be scaled up on one side and down on the other.

A group is a set of tensors linked by operators that commute with a positive factor on each channel. The layers
that write into it and read from it absorb the factors. An end that cannot is open, and costs a Mul. So does
the gate of a self-gated activation such as SiLU, which must get its argument back unscaled.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from bittrue._graph.core.access import all_nodes, attribute, constant, input_at, name_of, rank_of
from bittrue._graph.core.traits import Channelwise, Kind, Trait, has, kind_of, traits_of
from bittrue._graph.patterns.activations import SelfGate, as_self_gate
from bittrue._graph.patterns.channel_routes import Route, channel_routes, size_along
from bittrue._graph.patterns.clamps import clamp_limits
from bittrue._graph.patterns.layers import Layer, all_layers
from bittrue._support.arrays import Array

Use = tuple[ir.Node, int]


@dataclass(eq=False)
class EqualizationGroup:
    channels: int
    axes: dict[ir.Value, int] = field(default_factory=dict)  # each tensor's channel axis, from the end
    places: dict[ir.Value, Array] = field(default_factory=dict)  # which of the group's channels each tensor has
    flattened: set[ir.Value] = field(default_factory=set)  # tensors with a run of columns for each channel
    sources: list[Layer] = field(default_factory=list)
    sinks: list[Layer] = field(default_factory=list)
    scaled_up: list[Use] = field(default_factory=list)  # constants that take the factors: gains, offsets
    caps: list[ir.Node] = field(default_factory=list)
    gates: list[SelfGate] = field(default_factory=list)
    open_sources: list[ir.Value] = field(default_factory=list)
    inner_uses: set[Use] = field(default_factory=set)

    def outer_uses(self, value: ir.Value) -> list[Use]:
        uses = [(node, index) for node, index in value.uses() if (node, index) not in self.inner_uses]
        return [use for use in uses if kind_of(use[0]) is not Kind.SHAPE]

    @property
    def open_sinks(self) -> list[ir.Value]:
        leaving = [value for value in self.axes if value.is_graph_output() or self.outer_uses(value)]
        return [value for value in leaving if value not in self.open_sources]


def find_equalization_groups(
    model: ir.Model,
    adjustable: Callable[[Layer], bool] = lambda _: True,
    crosses: Callable[[ir.Node], bool] = lambda _: False,
) -> list[EqualizationGroup]:
    """`crosses` picks the joins, splits and self-gated activations to go through. The others are open ends."""
    layers = [layer for layer in all_layers(model) if adjustable(layer)]
    crossed = set(filter(crosses, all_nodes(model.graph)))
    gates = {node: gated for node in crossed if (gated := as_self_gate(node)) is not None}
    scope = _Scope(
        {layer.output: layer for layer in layers if layer.bias is not None or has(layer.node, Trait.NO_BIAS_INPUT)},
        {layer.node: layer for layer in layers},
        gates,
        {node for gated in gates.values() for node in gated.gate},
        crossed,
    )
    seeds = [(layer.output, layer, layer.output_channels) for layer in layers]
    seeds += [(layer.input, layer, layer.input_channels) for layer in layers]
    return [
        _grow(scope, seed, layer.channel_axis, channels) for seed, layer, channels in seeds if seed not in scope.taken
    ]


def channel_axes(model: ir.Model) -> dict[str, int]:
    """The channel axis, counted from the end, of every tensor in an equalization group."""
    groups = find_equalization_groups(model, crosses=lambda _: True)
    return {name_of(value): axis for group in groups for value, axis in group.axes.items()}


@dataclass(frozen=True)
class _Scope:
    writers: dict[ir.Value, Layer]
    readers: dict[ir.Node, Layer]
    gates: dict[ir.Node, SelfGate]
    inside_gates: set[ir.Node]
    crossed: set[ir.Node]
    taken: set[ir.Value] = field(default_factory=set)
    finished: set[ir.Value] = field(default_factory=set)  # those of `taken` whose group is complete


def _grow(scope: _Scope, seed: ir.Value, axis: int, channels: int) -> EqualizationGroup:
    """Collect the group around `seed`: first its parts of equal channel count, then the channels that they share."""
    parts, routes, waiting = list[EqualizationGroup](), dict[ir.Node, list[Route]](), [(seed, channels)]
    while waiting:
        seed, channels = waiting.pop()
        if seed not in scope.taken:
            search = _GroupSearch(scope, channels)
            parts.append(search.run(seed, axis))
            scope.taken.update(parts[-1].axes)
            routes |= search.routes
            ends = [end for found in search.routes.values() for route in found for end in (route.part, route.whole)]
            waiting += [(end, size_along(end, axis) or 0) for end in ends]
    scope.finished.update(value for part in parts for value in part.axes)
    return _merged(parts, [route for found in routes.values() for route in found])


def _merged(parts: list[EqualizationGroup], routes: list[Route]) -> EqualizationGroup:
    starts = np.cumsum([0, *(part.channels for part in parts)])
    own = {value: np.arange(starts[at], starts[at + 1]) for at, part in enumerate(parts) for value in part.axes}
    labels, settled = np.arange(starts[-1]), False
    while not settled:  # tied channels end with the lowest label among them
        settled = True
        for route in routes:
            ours, theirs = own[route.part], own[route.whole][route.channels]
            if (labels[ours] != labels[theirs]).any():
                labels[ours] = labels[theirs] = np.minimum(labels[ours], labels[theirs])
                settled = False
    distinct, places = np.unique(labels, return_inverse=True)
    group = EqualizationGroup(len(distinct), places={value: places[channels] for value, channels in own.items()})
    for part in parts:
        group.axes |= part.axes
        group.flattened |= part.flattened
        group.sources += part.sources
        group.sinks += part.sinks
        group.scaled_up += part.scaled_up
        group.caps += part.caps
        group.gates += part.gates
        group.open_sources += part.open_sources
        group.inner_uses |= part.inner_uses
    return group


class _GroupSearch:
    def __init__(self, scope: _Scope, channels: int) -> None:
        self._scope, self._writers, self._readers, self._taken = scope, scope.writers, scope.readers, scope.taken
        self._group = EqualizationGroup(channels)
        self._waiting: list[ir.Value] = []
        self._crossed: set[ir.Node] = set()
        self.routes: dict[ir.Node, list[Route]] = {}

    def run(self, seed: ir.Value, axis: int) -> EqualizationGroup:
        group = self._group
        self._add(seed, axis)
        while self._waiting:
            value = self._waiting.pop()
            axis = group.axes[value]
            if not self._follow_producer(value, axis):
                group.open_sources.append(value)
            for reader, index in value.uses():
                layer = self._readers.get(reader)
                if layer is not None and index == 0 and layer.channel_axis == axis:
                    group.sinks.append(layer)
                    group.inner_uses.add((reader, 0))
                elif value not in group.flattened and (reader, index) in self._carried(reader, axis):
                    self._cross(reader, axis)
                elif index == 0 and self._flattens(reader, value, axis):
                    self._crossed.add(reader)
                    group.inner_uses.add((reader, 0))
                    group.flattened.add(reader.outputs[0])
                    self._add(reader.outputs[0], -1)
                elif self._is_routed(reader, value, axis):
                    group.inner_uses.add((reader, index))
        return group

    def _is_routed(self, node: ir.Node, value: ir.Value, axis: int) -> bool:
        routes = channel_routes(node, axis) if node in self._scope.crossed else []
        ends = {end for route in routes for end in (route.part, route.whole)}
        if value not in ends or ends & self._scope.finished or ends & self._group.flattened:
            return False
        self.routes[node] = routes
        return True

    def _add(self, value: ir.Value, axis: int) -> None:
        if value not in self._group.axes:
            self._group.axes[value] = axis
            self._waiting.append(value)

    def _follow_producer(self, value: ir.Value, axis: int) -> bool:
        group, node, layer = self._group, value.producer(), self._writers.get(value)
        if node is None or node in self._crossed:
            return node is not None
        if layer is not None:
            fits = layer.channel_axis == axis and layer.output_channels == group.channels
            group.sources += [layer] if fits else []
            return fits
        if gains := self._gains(node, value, axis):
            group.scaled_up += gains
        elif self._carried(node, axis):
            self._cross(node, axis)
        else:
            return self._is_routed(node, value, axis)
        return True

    def _cross(self, node: ir.Node, axis: int) -> None:
        if node in self._crossed:
            return
        group, carried = self._group, self._carried(node, axis)
        self._crossed.add(node)
        group.inner_uses.update(carried)
        if (gated := self._scope.gates.get(node)) is not None:
            group.gates.append(gated)
            group.inner_uses.add(gated.entry)
        elif has(node, Trait.ADDS):
            group.scaled_up += [(node, index) for index in (0, 1) if (node, index) not in carried]
        elif has(node, Trait.CAPS):
            group.caps.append(node)
        for value in (node.outputs[0], *(node.inputs[index] for _, index in carried)):
            assert value is not None
            self._add(value, axis)

    def _gains(self, node: ir.Node, value: ir.Value, axis: int) -> list[Use]:
        """The constants through which a node can scale its output's channels."""
        if has(node, Trait.MULTIPLIES):
            return [(node, index) for index in (0, 1) if constant(node.inputs[index]) is not None][:1]
        if value is not node.outputs[0] or not _on_axis(traits_of(node).gain, axis, rank_of(value)):
            return []
        vectors = {index: constant(source) for index in (1, 2) if (source := input_at(node, index)) is not None}
        fits = all(vector is not None and vector.shape == (self._group.channels,) for vector in vectors.values())
        return [(node, index) for index in vectors] if fits else []

    def _carried(self, node: ir.Node, axis: int) -> list[Use]:
        """The inputs whose per-channel factors pass through the node to its output. Empty if they do not."""
        variable = [(node, index) for index, value in enumerate(node.inputs[:2]) if constant(value) is None]
        if (gated := self._scope.gates.get(node)) is not None:
            uses = [(node, node.inputs.index(gated.argument))]
        elif node in self._scope.inside_gates:
            uses = []
        elif has(node, Trait.ADDS):
            uses = variable if node.outputs[0] not in self._writers else []
        elif has(node, Trait.MULTIPLIES):
            uses = [use for use in variable if _is_gated(node, use[1])][:1] if len(variable) == 2 else []
        elif has(node, Trait.TAKES_SHAPE):
            uses = [(node, 0)] if axis == -1 and self._keeps_rows(node) else []
        elif (limits := clamp_limits(node)) is not None:
            uses = [(node, 0)] if limits[0] in (0, -np.inf) else []
        else:
            uses = [(node, 0)] if _on_axis(traits_of(node).channelwise, axis, rank_of(input_at(node, 0))) else []
        if not uses:
            return []
        values = [node.outputs[0], *(node.inputs[index] for _, index in uses)]
        sizes = [size_along(value, axis) for value in values]
        # Broadcasting and resizing can change the number of channels, so there it must be known.
        certain = gated is None and (
            len(uses) == 2 or has(node, Trait.MULTIPLIES | Trait.RESIZES) or (has(node, Trait.ADDS) and _widens(node))
        )
        fits = all(size == self._group.channels or (size is None and not certain) for size in sizes)
        free = not any(
            value in self._taken or value in self._group.flattened or constant(value) is not None for value in values
        )
        return uses if fits and free else []

    def _keeps_rows(self, node: ir.Node) -> bool:
        """Whether a Reshape keeps the last axis, as when a transformer merges batch and tokens for a Gemm."""
        source, result = node.inputs[0], node.outputs[0]
        readers = [self._readers[user] for user in result.consumers() if user in self._readers]
        widths = [size_along(result, -1), *(layer.input_channels for layer in readers if not layer.is_convolution)]
        return size_along(source, -1) == self._group.channels in widths

    def _flattens(self, node: ir.Node, value: ir.Value, axis: int) -> bool:
        if axis == -1 or rank_of(value) not in (None, 1 - axis) or not node.outputs or node.outputs[0] in self._taken:
            return False
        if has(node, Trait.FLATTENS):
            return bool(attribute(node, "axis", 1) == 1)
        result = node.outputs[0]
        if not has(node, Trait.RESHAPES) or rank_of(result) != 2:
            return False
        sizes = [size_along(value, at) for at in range(axis, 0)]
        widths = [
            size_along(result, -1),
            *(self._readers[user].input_channels for user in result.consumers() if user in self._readers),
        ]
        return None not in sizes and math.prod(size or 0 for size in sizes) in widths


def _on_axis(place: Channelwise | None, axis: int, rank: int | None) -> bool:
    if place is Channelwise.SECOND_AXIS:
        return axis < -1 if rank is None else axis == 1 - rank
    return place is Channelwise.ANYWHERE or (place is Channelwise.LAST_AXIS and axis == -1)


def _widens(node: ir.Node) -> bool:
    return any(array is not None and array.size > 1 for array in map(constant, node.inputs))


def _is_gated(node: ir.Node, index: int) -> bool:
    """Whether the other factor is a gate that is not computed straight from this one, as it is in swish."""
    gate = node.inputs[1 - index]
    producer = gate.producer() if gate is not None else None
    return producer is not None and traits_of(producer).gate and producer.inputs[0] is not node.inputs[index]
