"""Pad the channels of a quantized depthwise convolution with zeros, or remove that padding again.

The convolutions before it write them and those after it ignore them, so no operator is added and no result changes.
"""

from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from bittrue._graph.core.access import all_nodes, attribute, constant, input_at, name_of, sole_reader
from bittrue._graph.core.editing import Editor
from bittrue._graph.core.traits import Kind, Trait, has, kind_of
from bittrue._support.arrays import Array

# Metadata rather than an annotation, because `bittrue compare` reads it from the written file.
_CHANNELS_KEY = "bittrue.unpadded_channels"


@dataclass
class ChannelSpan:
    """The tensors and constants that share a depthwise convolution's channels, up to the nearest full convolutions."""

    channels: int
    rank: int
    values: set[ir.Value] = field(default_factory=set)
    depthwise: list[ir.Node] = field(default_factory=list)
    constants: set[tuple[ir.Node, int, int]] = field(default_factory=set)  # the reader, its input, and the axis

    def weight_counts(self) -> tuple[int, int]:
        """The number of weights in the depthwise convolutions, and in the others."""
        counts = [0, 0]
        for node, index, _ in self.constants:
            if has(node, Trait.CONVOLVES) and index == 1 and (codes := _stored(node.inputs[1])) is not None:
                counts[node not in self.depthwise] += codes.size
        return counts[0], counts[1]


def channel_spans(model: ir.Model) -> list[ChannelSpan]:
    spans, seen = [], set[ir.Value]()
    for node in all_nodes(model.graph):
        weights = _symmetric_weights(node) if attribute(node, "group", 1) > 1 else None
        if weights is not None and node.outputs[0] not in seen:
            span = ChannelSpan(len(weights), weights.ndim)
            spans += [span] * _spread(span, node.outputs[0])
            seen |= span.values
    return spans


def pad_channels(editor: Editor, span: ChannelSpan, channels: int) -> None:
    span.depthwise[0].metadata_props[_CHANNELS_KEY] = str(span.channels)
    _resize(editor, span, channels)


def without_padded_channels(model: ir.Model) -> ir.Model:
    if not any(_CHANNELS_KEY in node.metadata_props for node in all_nodes(model.graph)):
        return model
    editor = Editor(model.clone())
    for span in channel_spans(editor.model):
        for count in filter(None, [node.metadata_props.pop(_CHANNELS_KEY, "") for node in span.depthwise]):
            _resize(editor, span, int(count))
    return editor.model


def _spread(span: ChannelSpan, start: ir.Value) -> bool:
    """Grow the span from `start`.

    False if it reaches an operator or an output that depends on the number of channels.
    """
    waiting = [start]
    while waiting:
        if (value := waiting.pop()) in span.values:
            continue
        span.values.add(value)
        if (writer := value.producer()) is None or value.is_graph_output():
            return False
        for node, reads in [(writer, False), *((reader, True) for reader in value.consumers())]:
            onward = _convolution(span, node, reads=reads) if has(node, Trait.CONVOLVES) else _elementwise(span, node)
            if onward is None:
                return False
            waiting += onward
    return True


def _convolution(span: ChannelSpan, node: ir.Node, *, reads: bool) -> list[ir.Value] | None:
    weights, groups, source = _symmetric_weights(node), attribute(node, "group", 1), node.inputs[0]
    if weights is None or source is None or weights.ndim != span.rank:
        return None
    if groups == 1 and reads:
        span.constants.add((node, 1, 1))
        # Kernels take weights in pairs, which an odd number of channels would shift from one position to the next.
        keeps_pairs = span.channels % 2 == 0 or weights[0, 0].size == 1
        return [] if weights.shape[1] == span.channels and keeps_pairs else None
    bias = input_at(node, 2)
    if len(weights) != span.channels or groups not in (1, span.channels) or (bias and _stored(bias) is None):
        return None
    span.constants.update((node, index, 0) for index in ((1, 2) if bias else (1,)))
    if groups == 1:
        return []
    span.depthwise += [node] * (node not in span.depthwise)
    return [source, node.outputs[0]] if weights.shape[1] == 1 else None


def _elementwise(span: ChannelSpan, node: ir.Node) -> list[ir.Value] | None:
    kind = kind_of(node)
    if len(node.outputs) > 1 or not (kind in (Kind.CONVERSION, Kind.CLAMP, Kind.ARITHMETIC) or has(node, Trait.POOLS)):
        return None
    onward = [node.outputs[0]]
    for index, value in enumerate(node.inputs):
        array = _stored(value)
        if array is None:
            onward += filter(None, [value])
        elif array.ndim > span.rank or (kind is Kind.CONVERSION and array.size > 1):
            return None
        elif array.ndim >= span.rank - 1 and array.shape[1 - span.rank] == span.channels:
            span.constants.add((node, index, array.ndim + 1 - span.rank))
    return onward


def _symmetric_weights(node: ir.Node) -> Array | None:
    restore = node.inputs[1].producer() if has(node, Trait.CONVOLVES) and node.inputs[1] is not None else None
    if restore is None or has(node, Trait.TRANSPOSED) or not has(restore, Trait.DEQUANTIZES):
        return None
    zero_point = constant(input_at(restore, 2))
    return None if zero_point is None or zero_point.any() else _stored(node.inputs[1])


def _stored(value: ir.Value | None) -> Array | None:
    """A constant, or the integers behind a DequantizeLinear or Cast if they are a scalar or have no other consumer."""
    node = value.producer() if value is not None else None
    if value is None or node is None or not has(node, Trait.DEQUANTIZES | Trait.CASTS):
        return constant(value)
    array = _stored(node.inputs[0])
    return array if array is not None and (array.size == 1 or sole_reader(value)) else None


def _resize(editor: Editor, span: ChannelSpan, channels: int) -> None:
    def fit(node: ir.Node, index: int, axis: int, *, repeats: bool = False) -> None:
        value = node.inputs[index]
        assert value is not None
        if (array := constant(value)) is not None:
            fitted = array.take(np.arange(channels), axis, mode="clip")
            if not repeats:
                np.moveaxis(fitted, axis, 0)[span.channels :] = 0
            editor.set_input(node, index, fitted, name_of(value))
            return
        maker, value.shape = value.producer(), None
        assert maker is not None
        fit(maker, 0, axis)
        for at in range(1, len(maker.inputs)):
            parameter = constant(maker.inputs[at])
            if parameter is not None and parameter.size > 1 and attribute(maker, "axis", 1) == axis:
                fit(maker, at, 0, repeats=True)

    # In a fixed order, because shared constants are copied under numbered names.
    for node, index, axis in sorted(span.constants, key=lambda place: (name_of(place[0]), *place[1:])):
        fit(node, index, axis)
    for node in span.depthwise:
        node.attributes.add(ir.AttrInt64("group", channels))
    for value in span.values:
        value.shape = None
