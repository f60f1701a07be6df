"""The fused LSTM in C. A step reads the output of the one before, so it needs no scratch memory."""

from dataclasses import replace

import numpy as np

from bittrue._device.ops.linear import LinearOp
from bittrue._device.ops.lstm import CELL_GATE, Lstm, fixed_qparams
from bittrue._device.program.fixed_point_functions import wide_sigmoid_table
from bittrue._device.program.operation import Op, Tensor
from bittrue._graph.patterns.windows import Window
from bittrue._numerics.fixed_point import Scaling
from bittrue._writers.c.fast_paths.layer_kernels import call_dense_sums
from bittrue._writers.c.kernel import Kernel, KernelWriter
from bittrue._writers.c.syntax import loop, plus

_GATES = ("admit", "keep", "candidate", "emit")


def _lstm(kernel: Kernel, op: Lstm) -> str:
    (batch, steps, width), units, zero_point = op.inputs[0].shape, op.output.shape[2], op.output.zero_point
    source, hidden, cell = kernel.inputs
    start = [f"int8_t *state = {hidden} + b * {units};\nint16_t *cell = {cell} + b * {units};"]
    if op.restarts:
        start.append(loop("u", units, f"state[u] = {zero_point};\ncell[u] = 0;"))
    step = f"const int8_t *row = {source} + (b * {steps} + t) * {width}, *last = t ? y - {units} : state;"
    sequence = loop("t", steps, f"{step}\n{loop('u', units, _unit(kernel, op))}\ny += {units};")
    return loop("b", batch, "\n".join([*start, sequence, loop("u", units, f"state[u] = y[u - {units}];")]))


def _gates_as_layer(op: Lstm, at: int) -> LinearOp:
    """The input or recurrent products as one dense layer, in which a unit's four gates are adjacent."""
    source, first = op.inputs[at], op.gates[0]
    codes = np.stack([gate.weights[at].values for gate in op.gates], 1).reshape(-1, 1, 1, source.shape[-1])
    biases = np.stack([gate.bias.values * (at == 0) for gate in op.gates], 1).ravel()
    largest = 255 * int(np.abs(codes.astype(np.int64)).sum(axis=-1).max()) + int(np.abs(biases.astype(np.int64)).max())
    weights = Tensor("weights", codes.shape, fixed_qparams(1, 8), codes)
    bias = replace(first.bias, shape=biases.shape, codes=biases)
    window = Window((1, 1), (1, 1), (1, 1))
    return LinearOp(
        op.name, (source,), op.outputs, (0, 0), "Dense", window, weights, bias, 0, largest, first.scalings[at]
    )


def _unit(kernel: Kernel, op: Lstm) -> str:
    def short(scaling: Scaling, value: str) -> str:
        return f"clamp({kernel.scaled(scaling, value)}, -32768, 32767)"

    table, gates, lines = kernel.constant("table", wide_sigmoid_table()), dict(zip(_GATES, op.gates, strict=True)), []
    for at, vector in enumerate(("row", "last")):
        lines.append(call_dense_sums(kernel, _gates_as_layer(op, at), vector, len(gates), vector, "u"))
    for at, (name, gate) in enumerate(gates.items()):
        lines += [
            f"int32_t {name}_row = {short(gate.scalings[0], f'row_sums[{at}]')};",
            f"{name}_row = clamp({name}_row + {short(gate.scalings[1], f'last_sums[{at}]')}, -32768, 32767);",
            f"const int32_t {name} = gate_activation({table}, 3 * {name}_row, {int(at == CELL_GATE)});",
        ]
    (kept, added, to_tanh, to_output), (low, high), zero_point = op.scalings, op.cell_limits, op.output.zero_point
    return "\n".join(
        [
            *lines,
            f"const int32_t kept = {short(kept, 'keep * cell[u]')};",
            f"cell[u] = (int16_t)clamp(kept + {short(added, 'admit * candidate')}, {low}, {high});",
            f"const int32_t squashed = gate_activation({table}, (int32_t){kernel.scaled(to_tanh, 'cell[u]')}, 1);",
            f"y[u] = (int8_t)clamp({plus(kernel.scaled(to_output, 'squashed * emit'), zero_point)}, -128, 127);",
        ]
    )


KERNELS: dict[type[Op], KernelWriter] = {Lstm: _lstm}
