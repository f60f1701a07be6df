"""The layers of a TFLite model and their multiply-accumulates, with those in loops and branches."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from bittrue._support.extras import tflite_schema
from bittrue._tflite.objects import called_subgraphs, indices, operator_kind

_FILTERS_LAST = ("DEPTHWISE_CONV_2D", "CONV_3D")
_FILTERS_FIRST = ("CONV_2D", "FULLY_CONNECTED")
_TRANSPOSED = ("TRANSPOSE_CONV", "CONV_3D_TRANSPOSE")
_RECURRENT = ("LSTM", "RNN", "SVDF")  # the ends of their names


@dataclass(frozen=True)
class TfliteLayer:
    kind: str
    macs: int  # in one run of the model
    is_float: bool  # false with integer weights, whatever the input's type
    is_exact: bool = True  # false in a data-dependent loop, where `macs` is for one iteration


def tflite_layers(model: Any, subgraph: int = 0) -> Iterator[TfliteLayer]:
    graph, types = model.subgraphs[subgraph], tflite_schema().TensorType
    for operator in graph.operators or ():
        kind = operator_kind(model, operator)
        if macs := _macs(model, graph, operator, kind):
            weights = next(graph.tensors[index] for index in indices(operator.inputs)[1:] if index >= 0)
            yield TfliteLayer(kind, macs, weights.type in (types.FLOAT32, types.FLOAT16))
        for options, field in called_subgraphs(operator):
            rounds = while_rounds(model, graph, operator) if kind == "WHILE" else 1
            for layer in tflite_layers(model, getattr(options, field)):
                yield replace(layer, macs=layer.macs * (rounds or 1), is_exact=layer.is_exact and rounds is not None)


def _macs(model: Any, graph: Any, operator: Any, kind: str) -> int:
    """The multiply-accumulates of one call, or zero if the operator is no layer."""
    inputs = [index for index in indices(operator.inputs) if index >= 0]
    shapes = [indices(graph.tensors[index].shape) for index in inputs]
    results = sum(math.prod(indices(graph.tensors[index].shape)) for index in indices(operator.outputs))
    if kind in _FILTERS_FIRST:
        return results * math.prod(shapes[1][1:])
    if kind in _FILTERS_LAST:
        return results * math.prod(shapes[1][:-1])
    if kind in _TRANSPOSED:
        return math.prod(shapes[2][:-1]) * math.prod(shapes[1])
    if kind == "BATCH_MATMUL" and len(shapes[0]) > 1:
        return results * shapes[0][-2 if operator.builtinOptions and operator.builtinOptions.adjX else -1]
    if kind.endswith(_RECURRENT):
        matrices = [shape for index, shape in zip(inputs, shapes, strict=True) if _is_stored(model, graph, index)]
        return math.prod(shapes[0][:-1]) * sum(math.prod(shape) for shape in matrices if len(shape) == 2)
    return 0


def while_rounds(model: Any, graph: Any, loop: Any) -> int | None:
    """The iteration count of a WHILE whose condition compares constant-step counters with constants, or else None."""
    options = loop.builtinOptions
    test, body = model.subgraphs[options.condSubgraphIndex], model.subgraphs[options.bodySubgraphIndex]

    def operands(part: Any, index: int, kind: str) -> list[int]:
        makers = (one for one in part.operators or () if index in indices(one.outputs))
        return next((indices(one.inputs) for one in makers if operator_kind(model, one) == kind), [])

    def value(part: Any, index: int) -> int | None:
        """A constant, or a value of the loop that starts as one and never changes."""
        if index in (carried := indices(part.inputs)) and part is not graph:
            at = carried.index(index)
            return value(graph, loop.inputs[at]) if body.outputs[at] == body.inputs[at] else None
        tensor = part.tensors[index]
        is_number = tensor.type == tflite_schema().TensorType.INT32 and math.prod(indices(tensor.shape)) == 1
        if not (is_number and _is_stored(model, part, index)):
            return None
        return int(np.frombuffer(bytes(model.buffers[tensor.buffer].data), np.int32)[0])

    def while_true(index: int) -> int | None:
        if both := operands(test, index, "LOGICAL_AND"):
            counts = [count for count in map(while_true, both) if count is not None]
            return min(counts) if len(counts) == len(both) else None
        if not (less := operands(test, index, "LESS")) or less[0] not in indices(test.inputs):
            return None
        at = indices(test.inputs).index(less[0])
        added = [one for one in operands(body, body.outputs[at], "ADD") if one != body.inputs[at]]
        step = value(body, added[0]) if len(added) == 1 else None
        start, limit = value(graph, loop.inputs[at]), value(test, less[1])
        return None if start is None or limit is None or not step else len(range(start, limit, step))

    return while_true(test.outputs[0])


def _is_stored(model: Any, graph: Any, index: int) -> bool:
    data = model.buffers[graph.tensors[index].buffer].data
    return data is not None and len(data) > 0
