"""Convolutions and matrix products."""

import math

import onnx_ir as ir

from bittrue._readers.tflite.builder import TO_FIRST, GraphBuilder, Operator
from bittrue._readers.tflite.ops.common import Converter, activate, finish, option, window_of
from bittrue._support.errors import InputError


def _bias(graph: GraphBuilder, op: Operator, position: int, source: int) -> ir.Value | None:
    if len(op.inputs) <= position or op.inputs[position] < 0:
        return None
    return graph.parameter(
        op.inputs[position], graph.numbers(op, position), 0, keep_integers=graph.is_quantized(source)
    )


def _convolution(graph: GraphBuilder, op: Operator) -> None:
    source, stored = op.inputs[0], graph.numbers(op, 1)
    kernel = stored.transpose((3, 0, 1, 2) if op.kind == "DEPTHWISE_CONV_2D" else TO_FIRST)
    weights = graph.parameter(op.inputs[1], kernel, 0, keep_integers=graph.is_quantized(source))
    window, pads = window_of(graph, op, source, op.outputs[0], kernel.shape[2:])
    inputs = [graph.value(source, first=True), weights, _bias(graph, op, 2, source)]
    groups = graph.shape(source)[3] // kernel.shape[1]
    finish(graph, op, "Conv", inputs, True, strides=window.strides, dilations=window.dilations, pads=pads, group=groups)


def _transposed_convolution(graph: GraphBuilder, op: Operator) -> None:
    source, kernel = op.inputs[2], graph.numbers(op, 1).transpose(3, 0, 1, 2)
    weights = graph.parameter(op.inputs[1], kernel, 1, keep_integers=graph.is_quantized(source))
    window, pads = window_of(graph, op, op.outputs[0], source, kernel.shape[2:])
    beyond = [max(0, area - span) for area, span in zip(window.area, window.span, strict=True)]
    inputs = [graph.value(source, first=True), weights, _bias(graph, op, 3, source)]
    finish(graph, op, "ConvTranspose", inputs, True, strides=window.strides, pads=pads, output_padding=beyond)


def _dense(graph: GraphBuilder, op: Operator) -> None:
    """The weights are reordered to suit an image that is flattened with channels first."""
    source, (result,), matrix = op.inputs[0], op.outputs, graph.numbers(op, 1)
    if option(op, "weightsFormat"):
        raise InputError(f"The weights at {graph.name(result)!r} are stored shuffled. Convert the model again.")
    image = graph.flattened.get(source, source)
    if graph.is_first(image) and math.prod(graph.shape(image)[1:]) == matrix.shape[1]:
        matrix = matrix.reshape(-1, *graph.shape(image)[1:]).transpose(TO_FIRST).reshape(matrix.shape)
        rows = graph.node("Flatten", [graph.value(image, first=True)], source)
    else:
        rows = graph.value(source, first=False)
        rows = (
            rows if graph.shape(source)[1:] == matrix.shape[1:] else graph.reshape(rows, (-1, matrix.shape[1]), source)
        )
    weights = graph.parameter(op.inputs[1], matrix, 0, keep_integers=graph.is_quantized(source))
    product = graph.node("Gemm", [rows, weights, _bias(graph, op, 2, source)], result, transB=1)
    graph.define(
        result, activate(graph, product, graph.activations[option(op, "fusedActivationFunction")], result), first=False
    )
    if len(graph.shape(result)) != 2:
        graph.define(
            result, graph.reshape(graph.value(result, first=False), graph.open_shape(result), result), first=False
        )


def _batch_product(graph: GraphBuilder, op: Operator) -> None:
    operands = [graph.value(index, first=False) for index in op.inputs]
    for at, flag in enumerate(("adjX", "adjY")):
        if option(op, flag):
            *outer, rows, columns = range(len(graph.shape(op.inputs[at])))
            operands[at] = graph.node("Transpose", [operands[at]], op.inputs[at], perm=[*outer, columns, rows])
    finish(graph, op, "MatMul", operands, False)


CONVERTERS: dict[str, Converter] = {
    **dict.fromkeys(("CONV_2D", "DEPTHWISE_CONV_2D"), _convolution),
    "TRANSPOSE_CONV": _transposed_convolution,
    "FULLY_CONNECTED": _dense,
    "BATCH_MATMUL": _batch_product,
}
