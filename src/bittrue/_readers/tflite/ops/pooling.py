"""Pooling, reductions and softmax."""

from functools import partial

import numpy as np

from bittrue._readers.tflite.builder import GraphBuilder, Operator
from bittrue._readers.tflite.ops.common import Converter, axis_in, finish, option, sizes, source_of, window_of

_REDUCTIONS = {"MEAN": "ReduceMean", "SUM": "ReduceSum", "REDUCE_MAX": "ReduceMax", "REDUCE_MIN": "ReduceMin"}
_REDUCTIONS |= {"REDUCE_PROD": "ReduceProd"}


def _pool(op_type: str, graph: GraphBuilder, op: Operator) -> None:
    window, pads = window_of(graph, op, op.inputs[0], op.outputs[0], (op.options.filterHeight, op.options.filterWidth))
    inputs = [graph.value(op.inputs[0], first=True)]
    finish(graph, op, op_type, inputs, True, kernel_shape=window.kernel, strides=window.strides, pads=pads)


def _reduce(graph: GraphBuilder, op: Operator) -> None:
    (source, first), (result,) = source_of(graph, op), op.outputs
    rank = len(graph.shape(op.inputs[0]))
    axes, keeps = set((graph.numbers(op, 1).ravel() % rank).tolist()), bool(option(op, "keepDims"))
    if first and not keeps and 3 not in axes and not axes >= {1, 2}:  # the axes that remain would be out of order
        source, first = graph.value(op.inputs[0], first=False), False
    numbers = sizes(graph, op, sorted(axis_in(axis, first) for axis in axes))
    graph.define(
        result, graph.node(_REDUCTIONS[op.kind], [source, numbers], result, keepdims=int(keeps)), first=first and keeps
    )


def _softmax(op_type: str, graph: GraphBuilder, op: Operator) -> None:
    (source, first), (result,) = source_of(graph, op), op.outputs
    if (beta := option(op, "beta", 1)) != 1:
        source = graph.node("Mul", [source, graph.constant(result, np.array(beta, np.float32))], result)
    finish(graph, op, op_type, [source], first, axis=1 if first else -1)


CONVERTERS: dict[str, Converter] = {
    **dict.fromkeys(_REDUCTIONS, _reduce),
    "AVERAGE_POOL_2D": partial(_pool, "AveragePool"),
    "MAX_POOL_2D": partial(_pool, "MaxPool"),
    "SOFTMAX": partial(_softmax, "Softmax"),
    "LOG_SOFTMAX": partial(_softmax, "LogSoftmax"),
}
