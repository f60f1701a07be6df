"""Converters for tensors with dynamic axes besides the batch, whose stored shapes are only placeholders."""

import numpy as np
import onnx_ir as ir

from bittrue._graph.core.access import attribute
from bittrue._readers.tflite.builder import GraphBuilder, Operator
from bittrue._readers.tflite.ops import CONVERTERS
from bittrue._readers.tflite.ops.common import Converter, activate, finish, option, sizes
from bittrue._readers.tflite.ops.logic import as_int64
from bittrue._readers.tflite.ops.resampling import RESIZES
from bittrue._support.errors import InputError

_END = np.iinfo(np.int32).max


def _made_by(graph: GraphBuilder, op: Operator, attribute_name: str) -> ir.Node:
    """Run the static converter, and return the node that it made with this attribute."""
    CONVERTERS[op.kind](graph, op)
    return next(node for node in reversed(graph.nodes) if attribute(node, attribute_name) is not None)


def _windowed(graph: GraphBuilder, op: Operator) -> None:
    node = _made_by(graph, op, "pads")
    del node.attributes["pads"]
    node.attributes.add(ir.AttrString("auto_pad", ("SAME_UPPER", "VALID")[op.options.padding]))


def _resize(graph: GraphBuilder, op: Operator) -> None:
    kept = graph.node("Shape", [graph.value(op.inputs[0], first=True)], op.outputs[0], end=2)
    wanted = graph.node("Concat", [kept, as_int64(graph, op.inputs[1])], op.outputs[0], axis=0)
    node = _made_by(graph, op, "coordinate_transformation_mode")
    node.resize_inputs(4)
    node.replace_input_with(2, None)
    node.replace_input_with(3, wanted)
    node.attributes.pop("axes", None)


def _dense(graph: GraphBuilder, op: Operator) -> None:
    (result,), matrix, rows = op.outputs, graph.numbers(op, 1), graph.value(op.inputs[0], first=False)
    rows = rows if option(op, "keepNumDims") else graph.reshape(rows, (-1, matrix.shape[1]), result)
    weights = graph.parameter(op.inputs[1], matrix.T, 1, keep_integers=graph.is_quantized(op.inputs[0]))
    value = graph.node("MatMul", [rows, weights], result)
    if len(op.inputs) > 2 and op.inputs[2] >= 0:
        bias = graph.parameter(op.inputs[2], graph.numbers(op, 2), 0, keep_integers=False)
        value = graph.node("Add", [value, bias], result)
    fused = graph.activations[option(op, "fusedActivationFunction")]
    graph.define(result, activate(graph, value, fused, result), first=False)


def _reshape(graph: GraphBuilder, op: Operator) -> None:
    shape = as_int64(graph, op.inputs[1]) if len(op.inputs) > 1 else sizes(graph, op, op.options.newShape)
    finish(graph, op, "Reshape", [graph.value(op.inputs[0], first=False), shape], False)


def _expand(graph: GraphBuilder, op: Operator) -> None:
    axes = sizes(graph, op, graph.numbers(op, 1))
    finish(graph, op, "Unsqueeze", [graph.value(op.inputs[0], first=False), axes], False)


def _squeeze(graph: GraphBuilder, op: Operator) -> None:
    axes = option(op, "squeezeDims", None)
    if axes is None or not len(axes):
        axes = np.flatnonzero(np.equal(graph.open_shape(op.inputs[0]), 1))
    finish(graph, op, "Squeeze", [graph.value(op.inputs[0], first=False), sizes(graph, op, axes)], False)


def _slice(graph: GraphBuilder, op: Operator) -> None:
    (result,), starts, lengths = op.outputs, as_int64(graph, op.inputs[1]), as_int64(graph, op.inputs[2])
    to_end = graph.node("Less", [lengths, sizes(graph, op, 0)], result)
    ends = graph.node("Where", [to_end, sizes(graph, op, _END), graph.node("Add", [starts, lengths], result)], result)
    finish(graph, op, "Slice", [graph.value(op.inputs[0], first=False), starts, ends], False)


def _strided_slice(graph: GraphBuilder, op: Operator) -> None:
    (result,), steps = op.outputs, graph.numbers(op, 3)
    if option(op, "ellipsisMask") or option(op, "newAxisMask") or option(op, "offset"):
        raise InputError("It has an ellipsis, a new axis or an offset.")
    begin, end, shrink = (
        option(op, f"{name}Mask") >> np.arange(len(steps)) & 1 > 0 for name in ("begin", "end", "shrinkAxis")
    )

    def bound(position: int, mask: np.ndarray, unbounded: np.ndarray) -> ir.Value:
        choices = [graph.constant(result, mask), sizes(graph, op, unbounded), as_int64(graph, op.inputs[position])]
        return graph.node("Where", choices, result)

    starts = bound(1, begin & ~shrink, np.where(steps > 0, 0, _END))
    ends = bound(2, end | shrink, np.where(steps > 0, _END, -_END))
    axes, strides = sizes(graph, op, range(len(steps))), sizes(graph, op, np.where(shrink, _END, steps))
    part = graph.node("Slice", [graph.value(op.inputs[0], first=False), starts, ends, axes, strides], result)
    part = graph.node("Squeeze", [part, sizes(graph, op, np.flatnonzero(shrink))], result) if shrink.any() else part
    graph.define(result, part, first=False)


def _split(graph: GraphBuilder, op: Operator) -> None:
    if any(
        graph.open_shape(op.outputs[0])[axis] < 0 for axis in graph.numbers(op, 0 if op.kind == "SPLIT" else 2).flat
    ):
        raise InputError("It splits a dynamic axis.")
    CONVERTERS[op.kind](graph, op)


# A converter that raises InputError leaves its operator to pass through.
DYNAMIC_CONVERTERS: dict[str, Converter] = {
    **dict.fromkeys(("CONV_2D", "DEPTHWISE_CONV_2D", "AVERAGE_POOL_2D", "MAX_POOL_2D"), _windowed),
    **dict.fromkeys(RESIZES, _resize),
    **dict.fromkeys(("SPLIT", "SPLIT_V"), _split),
    "FULLY_CONNECTED": _dense,
    "RESHAPE": _reshape,
    "EXPAND_DIMS": _expand,
    "SQUEEZE": _squeeze,
    "SLICE": _slice,
    "STRIDED_SLICE": _strided_slice,
}
