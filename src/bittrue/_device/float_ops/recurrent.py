"""Recurrent layers in float, unrolled over time. All steps read one copy of the weights."""

from collections.abc import Callable
from operator import itemgetter

import numpy as np
import onnx_ir as ir

from bittrue._device.float_ops.builder import FloatBuilder, FloatLowering, NoKernelError, as_view
from bittrue._device.float_ops.linear import dense
from bittrue._device.program.layout import View
from bittrue._graph.core.access import attribute, constant, input_at

_MAX_STEPS = 1024
_USUAL_FUNCTIONS = {"LSTM": ["sigmoid", "tanh", "tanh"], "GRU": ["sigmoid", "tanh"], "RNN": ["tanh"]}
_KERNELS = {"sigmoid": "LOGISTIC", "tanh": "TANH", "relu": "RELU"}


class _Direction:
    def __init__(self, floats: FloatBuilder, node: ir.Node, number: int, functions: list[str]) -> None:
        self._floats, self._node, self._number, self._functions = floats, node, number, functions
        self._weights = [floats.weights(node.inputs[at], itemgetter(number)) for at in (1, 2)]
        gates, self._size = self._weights[1].shape
        biases = constant(input_at(node, 3))
        halves = np.zeros((2, gates), np.float32) if biases is None else biases[number].reshape(2, -1)
        self._biases = [floats.literal(half).tensor for half in halves]

    def run(self, x: View, *, backwards: bool) -> list[list[View]]:
        """The hidden state at each step, the last one, and for an LSTM the last cell state."""
        floats, (steps, batch, _) = self._floats, x.shape
        driven = dense(floats, x, self._weights[0], self._biases[0])
        state, sequence = [self._initial(at, batch) for at in (5, 6)], []
        for time in range(steps)[:: -1 if backwards else 1]:
            state = _CELLS[self._node.op_type](self, _part(floats, driven, 0, time, 1), *state)
            sequence.append(state[0])
        return [sequence[:: -1 if backwards else 1], state[:1], state[1:]]

    def _initial(self, at: int, batch: int) -> View:
        if input_at(self._node, at) is None:
            return self._floats.literal(np.zeros((1, batch, self._size), np.float32))
        return _part(self._floats, self._floats.read(self._node, at), 0, self._number, 1)

    def _fed_back(self, hidden: View) -> View:
        return dense(self._floats, hidden, self._weights[1], self._biases[1])

    def _gate(self, gates: View, at: int) -> View:
        return _part(self._floats, gates, 2, at * self._size, self._size)

    def _apply(self, at: int, x: View) -> View:
        return self._floats.map(_KERNELS[self._functions[at]], x)

    def plain(self, driven: View, hidden: View, cell: View) -> list[View]:
        return [self._apply(0, self._floats.add(driven, self._fed_back(hidden))), cell]

    def lstm(self, driven: View, hidden: View, cell: View) -> list[View]:
        floats, gates = self._floats, self._floats.add(driven, self._fed_back(hidden))
        enter, leave, keep = (self._apply(0, self._gate(gates, at)) for at in range(3))
        cell = floats.add(floats.mul(keep, cell), floats.mul(enter, self._apply(1, self._gate(gates, 3))))
        return [floats.mul(leave, self._apply(2, cell)), cell]

    def gru(self, driven: View, hidden: View, cell: View) -> list[View]:
        floats, fed = self._floats, self._fed_back(hidden)
        keep, reset = (self._apply(0, floats.add(self._gate(driven, at), self._gate(fed, at))) for at in range(2))
        if attribute(self._node, "linear_before_reset"):
            recalled = floats.mul(reset, self._gate(fed, 2))
        else:
            recalled = self._gate(self._fed_back(floats.mul(reset, hidden)), 2)
        fresh = self._apply(1, floats.add(self._gate(driven, 2), recalled))
        return [floats.add(fresh, floats.mul(keep, floats.sub(hidden, fresh))), cell]


_CELLS: dict[str, Callable[..., list[View]]] = {"LSTM": _Direction.lstm, "GRU": _Direction.gru, "RNN": _Direction.plain}


def _part(floats: FloatBuilder, x: View, axis: int, start: int, length: int) -> View:
    shape = tuple(length if at == axis else size for at, size in enumerate(x.shape))
    starts = [start * (at == axis) for at in range(len(shape))]
    return (
        x
        if shape == x.shape
        else as_view(floats.emit("SLICE", [floats.plain(x), *map(floats.sizes, (starts, shape))], shape))
    )


def _joined(floats: FloatBuilder, parts: list[View], axis: int) -> View:
    shape = tuple(size * len(parts) if at == axis else size for at, size in enumerate(parts[0].shape))
    inputs = list(map(floats.plain, parts))
    return (
        parts[0]
        if len(parts) == 1
        else as_view(floats.emit("CONCATENATION", inputs, shape, None, "Concatenation", axis=axis))
    )


def _recurrent(floats: FloatBuilder, node: ir.Node) -> list[View]:
    x, lengths, usual = floats.read(node), input_at(node, 4), _USUAL_FUNCTIONS[node.op_type]
    backwards = {"forward": [False], "reverse": [True]}.get(attribute(node, "direction", "forward"), [False, True])
    functions = [name.lower() for name in attribute(node, "activations", usual * 2)]
    if input_at(node, 7) is not None or any(attribute(node, name) for name in ("clip", "input_forget", "layout")):
        raise NoKernelError(f"{node.op_type} with peepholes, clipping, coupled gates or the batch first")
    if any(value is not None and constant(value) is None for value in node.inputs[1:5]):
        raise NoKernelError(f"{node.op_type} with computed weights or lengths")
    if (lengths is not None and np.any(constant(lengths) != x.shape[0])) or x.shape[0] > _MAX_STEPS:
        raise NoKernelError(f"{node.op_type} on sequences of several lengths, or of more than {_MAX_STEPS} steps")
    if not _KERNELS.keys() >= set(functions):
        raise NoKernelError(f"{node.op_type} with other activations than sigmoid, tanh and ReLU")
    results = [
        _Direction(floats, node, number, functions[number * len(usual) :]).run(x, backwards=flag)
        for number, flag in enumerate(backwards)
    ]
    return [
        _joined(floats, [_joined(floats, result[at], 0) for result in results], int(at == 0))
        for at, value in enumerate(node.outputs)
        if value.name
    ]


LOWERINGS: dict[str, FloatLowering] = dict.fromkeys(_CELLS, _recurrent)
