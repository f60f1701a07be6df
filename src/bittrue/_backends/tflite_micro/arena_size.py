"""How large an arena TFLite Micro's interpreter needs for a file."""

import functools
import math
import re
import subprocess
import sys
from itertools import accumulate
from typing import Any

from bittrue._graph.tflite_objects import indices, unpack
from bittrue._support.extras import has_module, tflite_schema
from bittrue._writers.tflite.firmware import ArenaSize

_ALIGNMENT = 16
# The interpreter only prints what it allocated.
_SCRIPT = """
import sys
from tflite_micro.python.tflite_micro import runtime
runtime.Interpreter.from_bytes(sys.stdin.buffer.read(), arena_size=int(sys.argv[1])).print_allocations()
"""
# For the estimate: the planner's gaps, and what stays allocated. They cover the host build on the benchmark's models.
_PLANNING_SLACK = 1.35
_BYTES_PER_OPERATOR, _BYTES_PER_TENSOR, _BYTES_PER_CHANNEL = 256, 32, 8
# What the interpreter holds only while it prepares its kernels, and cannot put where the tensors will be.
_WORKING_BYTES, _WORKING_BYTES_PER_TENSOR = 2048, 64


@functools.lru_cache(maxsize=1)
def arena_size(content: bytes) -> ArenaSize:
    model = unpack(content)
    estimate, used = _estimate(model), None
    if has_module("tflite_micro"):
        command = [sys.executable, "-P", "-c", _SCRIPT, str(4 * estimate + (1 << 20))]
        done = subprocess.run(command, input=content, capture_output=True)
        used = re.search(rb"Arena allocation total (\d+)", done.stderr + done.stdout)
    tensors = sum(len(graph.tensors) for graph in model.subgraphs)
    working = _WORKING_BYTES + max(0, _WORKING_BYTES_PER_TENSOR * tensors - _peak(model))
    total = (int(used[1]) if used else estimate) + working + _vendor_bytes(model)
    return ArenaSize(-(-total // _ALIGNMENT) * _ALIGNMENT, used is not None)


def _bytes(tensor: Any) -> int:
    types = tflite_schema().TensorType
    width = {types.INT4: 1, types.INT8: 1, types.UINT8: 1, types.BOOL: 1, types.INT16: 2, types.INT64: 8}
    return width.get(tensor.type, 4) * math.prod(indices(tensor.shape)) + _ALIGNMENT


def _peak(model: Any) -> int:
    """The most bytes of computed tensors that are needed at once."""
    graph = model.subgraphs[0]
    first = {index: at for at, operator in enumerate(graph.operators) for index in indices(operator.outputs)}
    first |= dict.fromkeys(indices(graph.inputs), 0)
    last = first | {index: at for at, operator in enumerate(graph.operators) for index in indices(operator.inputs)}
    last |= dict.fromkeys(indices(graph.outputs), len(graph.operators))
    changes = [0] * (len(graph.operators) + 2)
    for index, start in first.items():
        changes[start] += _bytes(graph.tensors[index])
        changes[last[index] + 1] -= _bytes(graph.tensors[index])
    return max(accumulate(changes))


def _layers(model: Any) -> list[tuple[Any, Any]]:
    """The weights and the output of each."""
    schema, graph = tflite_schema().BuiltinOperator, model.subgraphs[0]
    kinds = (schema.CONV_2D, schema.DEPTHWISE_CONV_2D, schema.FULLY_CONNECTED, schema.TRANSPOSE_CONV)
    layers = [one for one in graph.operators if model.operatorCodes[one.opcodeIndex].builtinCode in kinds]
    return [(graph.tensors[one.inputs[1]], graph.tensors[one.outputs[0]]) for one in layers]


def _estimate(model: Any) -> int:
    schema, graph = tflite_schema(), model.subgraphs[0]
    scratch = [_bytes(weights) for weights, _ in _layers(model) if weights.type == schema.TensorType.INT4]
    held = [tensor for tensor in graph.tensors if tensor.isVariable]
    for operator in graph.operators:
        kind = model.operatorCodes[operator.opcodeIndex].builtinCode
        if kind in (schema.BuiltinOperator.TRANSPOSE_CONV, schema.BuiltinOperator.MEAN):  # they sum in a wider copy
            scratch.append(4 * _bytes(graph.tensors[operator.outputs[0]]))
        elif kind == schema.BuiltinOperator.UNIDIRECTIONAL_SEQUENCE_LSTM:  # a buffer for each gate, and their scales
            scratch.append(4 * max(map(_bytes, held), default=0) + 4 * _BYTES_PER_OPERATOR)
        elif kind == schema.BuiltinOperator.READ_VARIABLE:
            held.append(graph.tensors[operator.outputs[0]])
    fixed = sum(
        _BYTES_PER_OPERATOR * len(one.operators) + _BYTES_PER_TENSOR * len(one.tensors) for one in model.subgraphs
    )
    fixed += sum(map(_bytes, held)) + _BYTES_PER_CHANNEL * sum(int(result.shape[-1]) for _, result in _layers(model))
    return int(_PLANNING_SLACK * _peak(model) + max(scratch, default=0) + fixed)


def _vendor_bytes(model: Any) -> int:
    """CMSIS-NN widens two patches of a convolution to 16 bits, and keeps a sum for each output of a dense layer."""
    shapes = [indices(weights.shape) for weights, _ in _layers(model)]
    patches = [4 * math.prod(shape[1:]) for shape in shapes if len(shape) == 4]
    return max(patches, default=0) + sum(4 * shape[0] for shape in shapes if len(shape) == 2)
