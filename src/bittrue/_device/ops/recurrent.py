"""LSTM, GRU and RNN. Where TFLite's fused LSTM does not fit, a step is spelt out in 16-bit operations."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import onnx_ir as ir

from bittrue._device.ops import elementwise
from bittrue._device.ops.activations import Lookup, WideSigmoid, activation
from bittrue._device.ops.linear import LinearOp, largest_sum, product_scaling
from bittrue._device.ops.lstm import Lstm, cell_scale, fixed_qparams, lower_fused
from bittrue._device.ops.movement import Concat, Slice
from bittrue._device.program.arithmetic import Arithmetic, Tflite
from bittrue._device.program.builder import OpLowering, ProgramBuilder
from bittrue._device.program.layout import View, plain
from bittrue._device.program.operation import OpHeader, Shape, Tensor
from bittrue._device.program.recurrence import Recurrence
from bittrue._graph.core.access import attribute, constant, input_at, name_of, static_shape
from bittrue._graph.patterns.windows import Window
from bittrue._numerics.formats import QParams
from bittrue._support.arrays import Array
from bittrue._tflite.fused_lstm import fused_lstm

_FRACTION, _SUM = fixed_qparams(2.0**-15), fixed_qparams(2.0**-10)  # to 1, and to 32
_BIAS_LIMIT = 2**30
_MAX_UNROLLED_STEPS = 256  # each takes about 15 operations
_USUAL_ACTIVATIONS = {"LSTM": ["sigmoid", "tanh", "tanh"], "GRU": ["sigmoid", "tanh"], "RNN": ["tanh"]}

_Step = Callable[[Tensor, list[Tensor]], list[Tensor]]


class _Steps:
    """Emits the operations of one direction, on matrices of [batch, unit]."""

    def __init__(self, builder: ProgramBuilder, node: ir.Node, direction: int) -> None:
        self._builder, self._node, self._direction = builder, node, direction
        self.units = static_shape(node.inputs[2])[2]
        biases = constant(input_at(node, 3))
        rows = static_shape(node.inputs[2])[1]
        self.biases = np.zeros((2, rows)) if biases is None else biases[direction].reshape(2, rows)

    def _head(self, inputs: Sequence[Tensor], shape: Shape, qparams: QParams) -> OpHeader:
        name = name_of(self._node)
        result = self._builder.memory.tensor(name[-16:], shape, qparams)  # there are many, and the file stores names
        return OpHeader(name, tuple(inputs), (result,), (qparams.format.lowest, qparams.format.highest))

    def dense(self, index: int, source: QParams, bias: Array, rows: slice = slice(None)) -> Callable[[Tensor], Tensor]:
        """A layer that all steps share, from rows of the node's input `index`."""
        planned, memory = self._builder.constant(self._node.inputs[index]), self._builder.memory
        codes, scale, shift = planned.values[self._direction, rows, None, None], planned.qparams.scale, 0
        qparams = fixed_qparams(scale[rows] if scale.ndim else scale, planned.qparams.format.bits)
        least = np.abs(bias[rows]) / (source.scale * _BIAS_LIMIT)
        if (excess := float((least / qparams.scale).max())) > 1 and qparams.format.bits > 8:
            shift = math.ceil(math.log2(excess))
        elif excess > 1:  # the weights are too small beside the bias to matter
            coarser = fixed_qparams(np.maximum(qparams.scale, least if scale.ndim else least.max()), 8)
            codes, qparams = coarser.quantize(qparams.dequantize(codes)), coarser
        weights = replace(memory.tensor(planned.name, codes.shape, qparams), codes=codes)
        stored = fixed_qparams(source.scale * qparams.scale * 2.0**shift, 32)
        start = replace(
            memory.tensor(f"{planned.name}_bias", codes.shape[:1], stored), codes=stored.quantize(bias[rows])
        )

        def apply(values: Tensor) -> Tensor:
            head, window = self._head([values], (values.shape[0], len(codes)), _SUM), Window((1, 1), (1, 1), (1, 1))
            scaling = product_scaling(self._builder.arithmetic, values, weights, head.output)
            return memory.emit(
                LinearOp(
                    *head, "Dense", window, weights, start, shift, largest_sum(values, weights, start, shift), scaling
                )
            )

        return apply

    def add(self, first: Tensor, second: Tensor, result: QParams = _SUM, *, subtract: bool = False) -> Tensor:
        head = self._head([first, second], first.shape, result)
        return self._builder.memory.emit(elementwise.addition(self._builder.arithmetic, head, subtract=subtract))

    def multiply(self, first: Tensor, second: Tensor, result: QParams) -> Tensor:
        head = self._head([first, second], first.shape, result)
        scaling = self._builder.arithmetic.scaling(first.scale * second.scale / head.output.scale)
        return self._builder.memory.emit(elementwise.Mul(*head, scaling))

    def activate(self, function: str, values: Tensor) -> Tensor:
        head = self._head([values], values.shape, _FRACTION)
        return self._builder.memory.emit(activation(self._builder.arithmetic, function, head))

    def part(self, values: Tensor, axis: int, start: int, size: int, step: int = 1) -> Tensor:
        shape = tuple(size if at == axis else length for at, length in enumerate(values.shape))
        if shape == values.shape and (step == 1 or size == 1):
            return values
        starts, steps = np.where(np.arange(len(shape)) == axis, [[start], [step]], [[0], [1]]).tolist()
        head = self._head([values], shape, values.qparams)
        return self._builder.memory.emit(Slice(head.name, head.inputs, head.outputs, tuple(starts), tuple(steps)))

    def gates(self, values: Tensor, first: int, count: int = 1) -> Tensor:
        return self.part(values, 1, first * self.units, count * self.units)

    def join(self, parts: Sequence[Tensor], axis: int) -> Tensor:
        if len(parts) == 1:
            return parts[0]
        shape = tuple(size * (len(parts) if at == axis else 1) for at, size in enumerate(parts[0].shape))
        head = self._head(parts, shape, parts[0].qparams)
        return self._builder.memory.emit(Concat(head.name, head.inputs, head.outputs, axis))


def _lstm_step(
    steps: _Steps, recurrent: Callable[[Tensor], Tensor], ahead: Tensor, state: list[Tensor]
) -> list[Tensor]:
    (hidden, cell), sums = state, steps.add(ahead, recurrent(state[0]))
    opened = steps.activate("Sigmoid", steps.gates(sums, 0, 3))
    added = steps.multiply(steps.gates(opened, 0), steps.activate("Tanh", steps.gates(sums, 3)), _FRACTION)
    cell = steps.add(steps.multiply(steps.gates(opened, 2), cell, cell.qparams), added, cell.qparams)
    return [steps.multiply(steps.gates(opened, 1), steps.activate("Tanh", cell), hidden.qparams), cell]


def _gru_step(steps: _Steps, node: ir.Node) -> _Step:
    gating = steps.dense(2, _FRACTION, steps.biases[1], slice(2 * steps.units))
    proposing = steps.dense(2, _FRACTION, steps.biases[1], slice(2 * steps.units, None))

    def step(ahead: Tensor, state: list[Tensor]) -> list[Tensor]:
        (hidden,) = state
        opened = steps.activate("Sigmoid", steps.add(steps.gates(ahead, 0, 2), gating(hidden)))
        if attribute(node, "linear_before_reset"):
            recalled = steps.multiply(steps.gates(opened, 1), proposing(hidden), _SUM)
        else:
            recalled = proposing(steps.multiply(steps.gates(opened, 1), hidden, _FRACTION))
        candidate = steps.activate("Tanh", steps.add(steps.gates(ahead, 2), recalled))
        change = steps.add(hidden, candidate, fixed_qparams(2.0**-14), subtract=True)
        return [steps.add(candidate, steps.multiply(steps.gates(opened, 0), change, change.qparams), _FRACTION)]

    return step


def _step_of(steps: _Steps, node: ir.Node) -> _Step:
    if node.op_type == "GRU":
        return _gru_step(steps, node)
    recurrent = steps.dense(2, _FRACTION, steps.biases[1])
    if node.op_type == "LSTM":
        return partial(_lstm_step, steps, recurrent)
    return lambda ahead, state: [steps.activate("Tanh", steps.add(ahead, recurrent(state[0])))]


def _first_state(builder: ProgramBuilder, node: ir.Node, steps: _Steps, direction: int) -> list[Tensor]:
    (length, batch, _), state = static_shape(node.inputs[0]), []
    cell = fixed_qparams(cell_scale(length if _starts_from_zeros(node) else np.inf))
    for index, qparams in ((5, _FRACTION), (6, cell))[: 1 + (node.op_type == "LSTM")]:
        value, shape = input_at(node, index), (batch, steps.units)
        if value in builder.views:
            whole = builder.memory.arranged(builder.requantized(builder.views[value], qparams, node), plain(3))
            state.append(builder.memory.shaped(steps.part(whole, 0, direction, 1), shape))
        else:
            real = np.zeros(shape) if (given := constant(value)) is None else given[direction]
            state.append(replace(builder.memory.tensor("first_state", shape, qparams), codes=qparams.quantize(real)))
    return state


def _unrolled(builder: ProgramBuilder, node: ir.Node, view: View, direction: int, *, backwards: bool) -> list[Tensor]:
    """The hidden states as [step, batch, unit], and the last state."""
    memory, steps, (length, batch, width) = builder.memory, _Steps(builder, node, direction), view.shape
    if view.tensor.dtype.itemsize == 1:
        view = builder.requantized(view, fixed_qparams(view.tensor.scale / 128), node)
    rows = memory.shaped(memory.arranged(view, plain(3)), (length * batch, width))
    project, step = steps.dense(1, rows.qparams, steps.biases[0]), _step_of(steps, node)
    if builder.keeps_loops and length > 1:
        state, start = _first_state(builder, node, steps, direction), len(memory.ops)
        row = memory.tensor("row", (batch, width), rows.qparams)
        before, last = ([memory.tensor("state", one.shape, one.qparams) for one in state] for _ in range(2))
        after, body = step(project(row), before), tuple(memory.ops[start:])
        del memory.ops[start:]
        results = [memory.tensor("sequence", (length * batch, steps.units), state[0].qparams), *last]
        ends = name_of(node), (rows, *state), tuple(results)
        memory.emit(Recurrence(*ends, node.op_type, body, row, tuple(before), tuple(after), backwards))
        return results
    ahead, state, hidden = project(rows), _first_state(builder, node, steps, direction), {}
    for at in reversed(range(length)) if backwards else range(length):
        state = step(steps.part(ahead, 0, at * batch, batch), state)
        hidden[at] = state[0]
    return [steps.join([hidden[at] for at in range(length)], 0), *state]


def _fused(builder: ProgramBuilder, node: ir.Node, view: View, direction: int, *, backwards: bool) -> list[Tensor]:
    memory, steps, length = builder.memory, _Steps(builder, node, direction), view.shape[0]

    def reordered(values: View) -> View:
        tensor = memory.arranged(values, plain(3))
        return View(steps.part(tensor, 0, length - 1, length, -1), values.shape, plain(3)) if backwards else values

    result = builder.qparams(node.outputs[0]) if node.outputs[0].name else fixed_qparams(2.0**-7, 8)
    sequence = lower_fused(builder, node, reordered(view), direction, result)
    last = steps.part(memory.arranged(sequence, sequence.order), 1, length - 1, 1)
    # The cell stays inside the operator. This stands in for it, and nothing that is kept reads it.
    return [memory.arranged(reordered(sequence), plain(3)), last, last]


def _starts_from_zeros(node: ir.Node) -> bool:
    given = [constant(value) for value in node.inputs[5:7] if value is not None]
    return all(array is not None and not array.any() for array in given)


def _can_fuse(node: ir.Node, arithmetic: Arithmetic) -> bool:
    if node.op_type != "LSTM" or not isinstance(arithmetic, Tflite):
        return False
    shows_cell = any(value.uses() or value.is_graph_output() for value in node.outputs[2:])
    is_sequence = static_shape(node.inputs[0])[0] > 1 and _starts_from_zeros(node)
    return fused_lstm(node) is not None or (is_sequence and not shows_cell)


def _lower_recurrent(builder: ProgramBuilder, node: ir.Node) -> list[View]:
    memory, view = builder.memory, builder.read(node)
    formats = [view.tensor.qparams, *(builder.qparams(value) for value in node.outputs[:1] if value.name)]
    fuses = _can_fuse(node, builder.arithmetic) and all(one.format.bits == 8 for one in formats)
    backwards = {"forward": [False], "reverse": [True]}.get(attribute(node, "direction", "forward"), [False, True])
    lower = _fused if fuses else _unrolled
    results = [lower(builder, node, view, direction, backwards=flag) for direction, flag in enumerate(backwards)]
    views, steps = [], _Steps(builder, node, 0)
    for at, (value, parts) in enumerate(zip(node.outputs, zip(*results, strict=True), strict=False)):
        if value.name:
            shape, axis = static_shape(value), int(at == 0)  # of the directions
            each = (*shape[:axis], 1, *shape[axis + 1 :])
            views.append(
                View(steps.join([memory.shaped(part, each) for part in parts], axis), shape, plain(len(shape)))
            )
    return views


def _refusal(node: ir.Node, arithmetic: Arithmetic) -> str | None:
    length, lengths = static_shape(node.inputs[0])[0], constant(input_at(node, 4))
    usual = _USUAL_ACTIVATIONS[node.op_type]
    if [name.lower() for name in attribute(node, "activations", usual)] not in (usual, usual * 2):
        return "with other activations than sigmoid and tanh"
    if input_at(node, 7) is not None or any(attribute(node, name) for name in ("clip", "input_forget", "layout")):
        return "with peepholes, clipping, coupled gates or the batch first"
    if lengths is not None and (lengths != length).any():
        return "on sequences of several lengths"
    too_long = length > _MAX_UNROLLED_STEPS and not _can_fuse(node, arithmetic)
    return f"over more than {_MAX_UNROLLED_STEPS} steps" if too_long else None


_EMITTED = (Lstm, LinearOp, elementwise.Add, elementwise.Mul, Lookup, WideSigmoid, Slice, Concat)
LOWERINGS = dict.fromkeys(
    _USUAL_ACTIVATIONS, OpLowering(_lower_recurrent, _EMITTED, _refusal, keeps_scale=True, moves_axes=True)
)
