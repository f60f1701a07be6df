"""Comparisons, masks and repetition."""

import numpy as np
import onnx_ir as ir

from bittrue._readers.tflite.builder import GraphBuilder, Operator
from bittrue._readers.tflite.ops.common import Converter, finish, sizes
from bittrue._support.errors import InputError

_SAME = {"LESS": "Less", "LESS_EQUAL": "LessOrEqual", "GREATER": "Greater", "GREATER_EQUAL": "GreaterOrEqual"}
_SAME |= {"EQUAL": "Equal", "LOGICAL_AND": "And", "LOGICAL_OR": "Or", "LOGICAL_NOT": "Not"}
_SAME |= {"SELECT": "Where", "SELECT_V2": "Where"}


def as_int64(graph: GraphBuilder, index: int) -> ir.Value:
    return graph.node("Cast", [graph.value(index, first=False)], index, to=ir.DataType.INT64)


def _shape(graph: GraphBuilder, op: Operator) -> None:
    (result,) = op.outputs
    found = graph.node("Shape", [graph.value(op.inputs[0], first=False)], result)
    graph.define(result, graph.node("Cast", [found], result, to=graph.data_type(result)), first=False)


def _elementwise(graph: GraphBuilder, op: Operator) -> None:
    types = {graph.data_type(index).name for index in op.inputs[op.kind.startswith("SELECT") :]}
    by_rows = op.kind == "SELECT" and len(graph.shape(op.inputs[0])) not in (0, len(graph.shape(op.inputs[1])))
    if by_rows or not types <= ({"BOOL"} if "LOGICAL" in op.kind else {"FLOAT", "INT32", "INT64"}):
        raise InputError("ONNX Runtime has no kernel for these operands.")
    operands = [graph.value(index, first=False) for index in op.inputs]
    if op.kind == "NOT_EQUAL":
        finish(graph, op, "Not", [graph.node("Equal", operands, op.outputs[0])], False)
    else:
        finish(graph, op, _SAME[op.kind], operands, False)


def _repeat(graph: GraphBuilder, op: Operator) -> None:
    data, counts = op.inputs[:: -1 if op.kind == "FILL" else 1]
    finish(
        graph,
        op,
        "Tile" if op.kind == "TILE" else "Expand",
        [graph.value(data, first=False), as_int64(graph, counts)],
        False,
    )


def _reverse(graph: GraphBuilder, op: Operator) -> None:
    axes = np.ravel(graph.numbers(op, 1))
    bounds = [sizes(graph, op, one) for one in (axes * 0 - 1, axes * 0 + np.iinfo(np.int32).min, axes, axes * 0 - 1)]
    finish(graph, op, "Slice", [graph.value(op.inputs[0], first=False), *bounds], False)


CONVERTERS: dict[str, Converter] = {
    **dict.fromkeys((*_SAME, "NOT_EQUAL"), _elementwise),
    **dict.fromkeys(("FILL", "BROADCAST_TO", "TILE"), _repeat),
    "SHAPE": _shape,
    "REVERSE_V2": _reverse,
}
