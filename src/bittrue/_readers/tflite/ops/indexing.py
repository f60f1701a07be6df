"""Casts, argmax and embedding lookups."""

from functools import partial

import onnx_ir as ir

from bittrue._readers.tflite.builder import GraphBuilder, Operator
from bittrue._readers.tflite.ops.common import Converter, finish, source_of
from bittrue._support.errors import InputError


def _cast(graph: GraphBuilder, op: Operator) -> None:
    if any(graph.is_quantized(one) or "COMPLEX" in graph.type_name(one) for one in (*op.inputs, *op.outputs)):
        raise InputError(f"CAST at {graph.name(op.outputs[0])!r} converts codes or complex numbers.")
    source, first = source_of(graph, op)
    finish(graph, op, "Cast", [source], first, to=graph.data_type(op.outputs[0]))


def _position(op_type: str, graph: GraphBuilder, op: Operator) -> None:
    (result,), axis = op.outputs, graph.numbers(op, 1).item()
    places = graph.node(op_type, [graph.value(op.inputs[0], first=False)], result, axis=axis, keepdims=0)
    if graph.data_type(result) != ir.DataType.INT64:
        places = graph.node("Cast", [places], result, to=graph.data_type(result))
    graph.define(result, places, first=False)


def _embedding(graph: GraphBuilder, op: Operator) -> None:
    finish(graph, op, "Gather", [graph.value(index, first=False) for index in op.inputs[::-1]], False)


CONVERTERS: dict[str, Converter] = {
    "CAST": _cast,
    "ARG_MAX": partial(_position, "ArgMax"),
    "ARG_MIN": partial(_position, "ArgMin"),
    "EMBEDDING_LOOKUP": _embedding,
}
