"""Activation functions, arithmetic with broadcasting, and conversions."""

import onnx_ir as ir

from bittrue._readers.tflite.builder import GraphBuilder, Operator
from bittrue._readers.tflite.ops.common import CLAMPS, UNARY, Converter, activate, finish, option, source_of

_BINARY = {"ADD": "Add", "SUB": "Sub", "MUL": "Mul", "DIV": "Div", "PRELU": "PRelu", "MINIMUM": "Min", "MAXIMUM": "Max"}
_BINARY |= {"POW": "Pow"}


def _unary(graph: GraphBuilder, op: Operator) -> None:
    (source, first), (result,) = source_of(graph, op), op.outputs
    if op.kind == "LEAKY_RELU":
        finish(graph, op, "LeakyRelu", [source], first, alpha=float(op.options.alpha))
    elif op.kind == "GELU":
        finish(graph, op, "Gelu", [source], first, approximate="tanh" if option(op, "approximate") else "none")
    elif op.kind == "RSQRT":
        finish(graph, op, "Reciprocal", [graph.node("Sqrt", [source], result)], first)
    elif op.kind == "SQUARE":
        finish(graph, op, "Mul", [source, source], first)
    else:
        graph.define(result, activate(graph, source, op.kind, result), first=first)


def _binary(graph: GraphBuilder, op: Operator) -> None:
    first = any(map(graph.is_first, op.inputs)) and len(graph.shape(op.outputs[0])) == 4
    operands: list[ir.Value | None] = [graph.value(index, first=first) for index in op.inputs]
    limit = graph.stored(op.inputs[1])
    if op.kind == "SQUARED_DIFFERENCE":
        finish(graph, op, "Mul", [graph.node("Sub", operands, op.outputs[0])] * 2, first)
    elif op.kind in ("MINIMUM", "MAXIMUM") and limit is not None and limit.size == 1:
        end = graph.parameter(op.inputs[1], limit.reshape(()), None, keep_integers=False)
        finish(graph, op, "Clip", [operands[0], *([end] if op.kind == "MAXIMUM" else [None, end])], first)
    else:
        finish(graph, op, _BINARY[op.kind], operands, first)


def _convert(graph: GraphBuilder, op: Operator) -> None:
    if graph.stored(op.inputs[0]) is not None:
        graph.aliases[op.outputs[0]] = graph.aliases.get(op.inputs[0], op.inputs[0])
    else:
        source, first = source_of(graph, op)
        graph.define(op.outputs[0], source, first=first)


def _l2_norm(graph: GraphBuilder, op: Operator) -> None:
    source, first = source_of(graph, op)
    finish(graph, op, "LpNormalization", [source], first, axis=1 if first else -1)


CONVERTERS: dict[str, Converter] = {
    **dict.fromkeys((*UNARY, *CLAMPS, "LEAKY_RELU", "GELU", "RSQRT", "SQUARE"), _unary),
    **dict.fromkeys((*_BINARY, "SQUARED_DIFFERENCE"), _binary),
    **dict.fromkeys(("QUANTIZE", "DEQUANTIZE", "DENSIFY"), _convert),
    "L2_NORMALIZATION": _l2_norm,
}
