"""The fused LSTM, and the SVDF."""

import numpy as np
import onnx_ir as ir

from bittrue._readers.tflite.builder import GraphBuilder, Operator
from bittrue._readers.tflite.ops.common import Converter, activate, option, sizes
from bittrue._readers.tflite.ops.state import LSTM
from bittrue._support.arrays import Array
from bittrue._support.errors import InputError
from bittrue._tflite.fused_lstm import GATE_ORDER, FusedLstm, set_fused_lstm

_GATES = tuple(map(GATE_ORDER.index, range(4)))  # TFLite's index for each of ONNX's gates
_WEIGHTS, _RECURRENT_WEIGHTS, _BIASES, _HIDDEN, _CELL = 1, 5, 12, 18, 19  # positions among the inputs
_PLAIN_INPUTS = {*range(9), *range(_BIASES, _BIASES + 4), _HIDDEN, _CELL}


def _real(graph: GraphBuilder, op: Operator, position: int) -> Array:
    array = graph.real_numbers(op.inputs[position])
    return graph.numbers(op, position) if array is None else array  # which refuses it


def _gate_weights(graph: GraphBuilder, op: Operator, first: int) -> ir.Value:
    index, positions = op.inputs[first], [first + gate for gate in _GATES]
    if not graph.is_quantized(op.inputs[0]):
        return graph.constant(index, np.concatenate([_real(graph, op, at) for at in positions])[None])
    codes = np.concatenate([graph.numbers(op, at) for at in positions])[None]
    scales = np.repeat([graph.scale(op.inputs[at]) for at in positions], codes.shape[1] // 4)
    parts = [graph.constant(index, part) for part in (codes, scales, np.zeros(scales.shape, codes.dtype))]
    return graph.node("DequantizeLinear", parts, index, axis=1)


def _lstm(graph: GraphBuilder, op: Operator) -> None:
    """An LSTM of one step streams, and keeps its state between calls.

    With more steps, each call is a whole sequence.
    """
    (result,), time_major, source = op.outputs, option(op, "timeMajor"), graph.value(op.inputs[0], first=False)
    given = {position for position, index in enumerate(op.inputs) if index >= 0}
    if given != _PLAIN_INPUTS or graph.activations[option(op, "fusedActivationFunction")] != "TANH":
        raise InputError(
            f"The LSTM at {graph.name(result)!r} has peepholes, a projection, coupled gates, layer normalization or "
            "another activation than tanh, and Bittrue reads only the plain one. Convert it with unroll=True."
        )
    steps, batch = graph.shape(result)[:2][:: 1 if time_major else -1]
    units, clip, state = graph.shape(result)[2], float(option(op, "cellClip")), [op.inputs[_HIDDEN], op.inputs[_CELL]]
    biases = np.concatenate([*(_real(graph, op, _BIASES + gate) for gate in _GATES), np.zeros(4 * units, np.float32)])
    inputs = [
        source if time_major else graph.node("Transpose", [source], result, perm=(1, 0, 2)),
        *(_gate_weights(graph, op, first) for first in (_WEIGHTS, _RECURRENT_WEIGHTS)),
        graph.constant(op.inputs[_BIASES], biases[None]),
        None,
    ]
    if steps == 1:
        inputs += [graph.declare_variable(str(index), index, (1, batch, units)) for index in state]
    node = graph.node("LSTM", inputs, result, hidden_size=units).producer()
    assert node is not None
    set_fused_lstm(node, FusedLstm(clip, float(graph.scale(state[1])) if graph.is_quantized(state[1]) else None))
    sequence = graph.node("Squeeze", [node.outputs[0], sizes(graph, op, 1)], result)
    graph.define(
        result, sequence if time_major else graph.node("Transpose", [sequence], result, perm=(1, 0, 2)), first=False
    )
    for index, value in zip(state, graph.more_outputs(node, 2), strict=True) if steps == 1 else ():
        graph.define(index, value, first=False)
        if clip and index == state[1]:
            ends = [graph.constant(index, np.array(end, np.float32)) for end in (-clip, clip)]
            graph.define(index, graph.node("Clip", [graph.value(index, first=False), *ends], index), first=False)
        graph.variables[str(index)] = graph.value(index, first=False)


def _svdf(graph: GraphBuilder, op: Operator) -> None:
    """Convert to a dense layer whose past outputs fill a variable, and a depthwise convolution over that variable."""
    (result,), state, times = op.outputs, op.inputs[4], _real(graph, op, 2)
    (batch, units), (filters, length), name = graph.shape(result), times.shape, str(state)
    features = graph.node(
        "Gemm",
        [graph.value(op.inputs[0], first=False), graph.constant(op.inputs[1], _real(graph, op, 1))],
        result,
        transB=1,
    )
    memory = graph.reshape(features, (batch, filters, 1), result)
    if length > 1:
        past = graph.node(
            "Transpose", [graph.declare_variable(name, None, (batch, length - 1, filters))], state, perm=(0, 2, 1)
        )
        memory = graph.node("Concat", [past, memory], state, axis=2)
        kept = graph.node("Slice", [memory, *(sizes(graph, op, number) for number in (1, length, 2))], state)
        graph.variables[name] = graph.node("Transpose", [kept], state, perm=(0, 2, 1))
    biases = np.zeros((units, filters // units), np.float32)
    biases[:, 0] = _real(graph, op, 3) if op.inputs[3] >= 0 else 0
    parameters = [graph.constant(op.inputs[2], array) for array in (times[:, None], biases.ravel())]
    sums = graph.node("Conv", [memory, *parameters], result, group=filters)
    if filters > units:
        ranks = graph.reshape(sums, (batch, units, -1), result)
        sums = graph.node("ReduceSum", [ranks, sizes(graph, op, 2)], result)
    # The integer kernels ignore the activation, and leave it to the output's range.
    fused = "NONE" if graph.is_quantized(result) else graph.activations[option(op, "fusedActivationFunction")]
    graph.define(result, graph.reshape(activate(graph, sums, fused, result), (batch, units), result), first=False)


CONVERTERS: dict[str, Converter] = {LSTM: _lstm, "SVDF": _svdf}
