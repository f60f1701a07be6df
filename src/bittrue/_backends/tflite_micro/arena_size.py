"""How large an arena TFLite Micro's interpreter needs for a file."""

import functools
import math
import re
import subprocess
import sys
from itertools import accumulate
from typing import Any

from bittrue._backends.tflite_micro.cmsis_buffers import cmsis_bytes
from bittrue._support.extras import has_module, tflite_schema
from bittrue._tflite.objects import indices, operator_kind, unpack
from bittrue._writers.tflite.firmware import ArenaSize

_ALIGNMENT = 16
# The interpreter only prints what it allocated. Some kernels report an unsupported type only when they run.
_SCRIPT = """
import sys
from tflite_micro.python.tflite_micro import runtime
interpreter = runtime.Interpreter.from_bytes(sys.stdin.buffer.read(), arena_size=int(sys.argv[1]))
interpreter.print_allocations()
if sys.argv[2] == "True":
    interpreter.invoke()
"""
_REFUSAL = re.compile(rb".*(not supported|failed to prepare|didn't find op).*", re.IGNORECASE)
# For the estimate: the planner's gaps, and what stays allocated. They cover the host build on the benchmark's models.
_PLANNING_SLACK = 1.35
_BYTES_PER_OPERATOR, _BYTES_PER_TENSOR, _BYTES_PER_CHANNEL = 256, 32, 8
# What the interpreter holds only while it prepares its kernels, and cannot put where the tensors will be.
_WORKING_BYTES, _WORKING_BYTES_PER_TENSOR = 2048, 64


@functools.lru_cache(maxsize=1)
def arena_size(content: bytes) -> ArenaSize:
    model = unpack(content)
    estimate, used, refusal = _estimate(model), None, ""
    if has_module("tflite_micro"):
        command = [sys.executable, "-P", "-c", _SCRIPT, str(4 * estimate + (1 << 20)), str(_needs_a_trial(model))]
        done = subprocess.run(command, input=content, capture_output=True)
        used = re.search(rb"Arena allocation total (\d+)", done.stderr + done.stdout)
        if done.returncode and (failure := _REFUSAL.search(done.stderr)):
            refusal = failure[0].decode(errors="replace").strip().rstrip(".")
    tensors = sum(len(graph.tensors) for graph in model.subgraphs)
    working = _WORKING_BYTES + max(0, _WORKING_BYTES_PER_TENSOR * tensors - _peak(model.subgraphs[0]))
    total = (int(used[1]) if used else estimate) + working + cmsis_bytes(model)
    return ArenaSize(-(-total // _ALIGNMENT) * _ALIGNMENT, used is not None, refusal)


def _needs_a_trial(model: Any) -> bool:
    """Whether the model computes unquantized values, and has no loop that might never end on a dummy input."""
    graph = model.subgraphs[0]
    results = [graph.tensors[index] for operator in graph.operators for index in indices(operator.outputs)]
    has_loop = any(operator_kind(model, one) == "WHILE" for part in model.subgraphs for one in part.operators or ())
    return not has_loop and any(one.quantization is None or one.quantization.scale is None for one in results)


def _bytes(tensor: Any) -> int:
    types = tflite_schema().TensorType
    width = {types.INT4: 1, types.INT8: 1, types.UINT8: 1, types.BOOL: 1, types.INT16: 2, types.INT64: 8}
    return width.get(tensor.type, 4) * math.prod(indices(tensor.shape)) + _ALIGNMENT


def _peak(graph: Any) -> int:
    """The peak bytes of live computed tensors."""
    operators = graph.operators or ()
    first = {index: at for at, operator in enumerate(operators) for index in indices(operator.outputs)}
    first |= dict.fromkeys(indices(graph.inputs), 0)
    last = first | {index: at for at, operator in enumerate(operators) for index in indices(operator.inputs)}
    last |= dict.fromkeys(indices(graph.outputs), len(operators))
    changes = [0] * (len(operators) + 2)
    for index, start in first.items():
        changes[start] += _bytes(graph.tensors[index])
        changes[last[index] + 1] -= _bytes(graph.tensors[index])
    return max(accumulate(changes))


def _estimate(model: Any) -> int:
    """Estimate the arena without the interpreter. A subgraph's tensors are live together with its caller's."""
    return sum(_subgraph_estimate(model, graph) for graph in model.subgraphs)


def _subgraph_estimate(model: Any, graph: Any) -> int:
    held, scratch, channels = [tensor for tensor in graph.tensors if tensor.isVariable], [0], 0
    for operator in graph.operators or ():
        kind = operator_kind(model, operator)
        inputs, outputs = ([graph.tensors[at] for at in indices(side)] for side in (operator.inputs, operator.outputs))
        if kind in ("CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED", "TRANSPOSE_CONV"):
            channels += int(outputs[0].shape[-1])
            scratch.append(_bytes(inputs[1]) * (inputs[1].type == tflite_schema().TensorType.INT4))
        if kind in ("TRANSPOSE_CONV", "MEAN", "SUM"):  # they sum in a wider copy
            scratch.append(4 * _bytes(outputs[0]))
        elif kind == "UNIDIRECTIONAL_SEQUENCE_LSTM":  # a buffer for each gate, and their scales
            scratch.append(4 * max(map(_bytes, held), default=0) + 4 * _BYTES_PER_OPERATOR)
        elif kind == "READ_VARIABLE":
            held.append(outputs[0])
        elif kind == "BATCH_MATMUL":  # it keeps a transposed copy of an operand that is not in its own order
            options = operator.builtinOptions
            held += inputs[:1] * bool(options and options.adjX) + inputs[1:] * (not (options and options.adjY))
    fixed = _BYTES_PER_OPERATOR * len(graph.operators or ()) + _BYTES_PER_TENSOR * len(graph.tensors)
    fixed += sum(map(_bytes, held)) + _BYTES_PER_CHANNEL * channels
    return int(_PLANNING_SLACK * _peak(graph) + max(scratch) + fixed)
