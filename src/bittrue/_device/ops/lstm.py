"""TFLite's fused LSTM: 8-bit inputs and outputs, with gates and cell in 16 bits."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from bittrue._device.ops.linear import product_scaling
from bittrue._device.program.arithmetic import Tflite
from bittrue._device.program.builder import ProgramBuilder
from bittrue._device.program.fixed_point_functions import wide_sigmoid, wide_sigmoid_table
from bittrue._device.program.layout import View
from bittrue._device.program.operation import Op, Tensor
from bittrue._graph.core.access import constant, input_at, name_of
from bittrue._numerics.fixed_point import Scaling, once_rounding
from bittrue._numerics.formats import Format, QParams, fit_qparams
from bittrue._support.arrays import Array
from bittrue._tflite.fused_lstm import GATE_ORDER, FusedLstm, fused_lstm

CELL_GATE = 2
_GATE_SCALE, _FRACTION_SCALE = 2.0**-12, 2.0**-15
_WIDEST_CELL = 32  # tanh has long saturated there, and LiteRT takes no range beyond 64


def fixed_qparams(scale: Array | float, bits: int = 16) -> QParams:
    """Symmetric parameters with a given scale, or with one for each index of the first axis."""
    scales = np.asarray(scale, np.float32)
    form = Format(bits, axis=0 if scales.ndim else None)
    return QParams(form, scales, np.zeros(scales.shape, form.dtype))


def cell_scale(reach: float) -> float:
    return float(2.0 ** (math.ceil(math.log2(min(max(reach, 1), _WIDEST_CELL))) - 15))


class Gate(NamedTuple):
    weights: tuple[Tensor, Tensor]  # for the input and for the hidden state, as [unit, input]
    scalings: tuple[Scaling, Scaling]
    bias: Tensor


@dataclass(frozen=True, eq=False)
class Lstm(Op):
    """From [batch, step, input] to [batch, step, unit]. The hidden state and the cell are variables."""

    gates: tuple[Gate, ...]
    cell_clip: float
    restarts: bool  # whether each call starts from zeros

    computes = True

    @property
    def macs(self) -> int:
        return math.prod(self.output.shape[:2]) * sum(one.size for gate in self.gates for one in gate.weights)

    @property
    def cell_limits(self) -> tuple[int, int]:
        limit = int(min(self.cell_clip / self.inputs[2].scale, 32767))
        return (-limit, limit) if self.cell_clip > 0 else (-32768, 32767)

    @property
    def scalings(self) -> tuple[Scaling, Scaling, Scaling, Scaling]:
        """The rescalings of the forget term, of the input term, of the cell before tanh, and of the output."""
        cell, scaling = self.inputs[2].scale, Tflite().scaling
        to_tanh = once_rounding(np.asarray(3), np.asarray(-round(math.log2(cell / _GATE_SCALE))))
        product = _FRACTION_SCALE**2
        return scaling(_FRACTION_SCALE), scaling(product / cell), to_tanh, scaling(product / self.output.scale)

    def run(self, *inputs: Array) -> Array:
        (codes, hidden, cell), table, result = inputs, wide_sigmoid_table(), np.empty(self.output.shape, np.int8)
        (kept, added, to_tanh, to_output), zero_point = self.scalings, self.output.zero_point
        if self.restarts:
            hidden[...], cell[...] = zero_point, 0
        for step in range(codes.shape[1]):
            sources = self.inputs[0].centered(codes[:, step]), self.output.centered(hidden)
            admit, keep, candidate, emit = (
                wide_sigmoid(table, 3 * _gate_input(gate, *sources), tanh=at == CELL_GATE)
                for at, gate in enumerate(self.gates)
            )
            parts = _short(kept.apply(keep * cell)), _short(added.apply(admit * candidate))
            cell[...] = (parts[0] + parts[1]).clip(*self.cell_limits)
            squashed = wide_sigmoid(table, to_tanh.apply(cell.astype(np.int64)), tanh=True)
            result[:, step] = hidden[...] = (to_output.apply(squashed * emit) + zero_point).clip(-128, 127)
        return result


def _short(values: Array) -> Array:
    return values.clip(-32768, 32767)


def _gate_input(gate: Gate, source: Array, hidden: Array) -> Array:
    sums = source @ gate.weights[0].values.T + gate.bias.values, hidden @ gate.weights[1].values.T
    return _short(_short(gate.scalings[0].apply(sums[0])) + _short(gate.scalings[1].apply(sums[1])))


def lower_fused(builder: ProgramBuilder, node: ir.Node, view: View, direction: int, result: QParams) -> View:
    """Lower to the fused LSTM, from [step, batch, input] to [step, batch, unit]."""
    memory, name, settings = builder.memory, name_of(node), fused_lstm(node) or FusedLstm()
    source, matrices = memory.arranged(view, (1, 0, 2)), [_matrices(builder, node, at, direction) for at in (1, 2)]
    (batch, steps, _), units = source.shape, matrices[1][0].shape[1]
    # A cell grows by less than one in each step, but a model that keeps its state has no last step.
    scale = settings.cell_scale or cell_scale(settings.cell_clip or (_WIDEST_CELL if fused_lstm(node) else steps))
    hidden = replace(memory.tensor(f"{name}_hidden", (batch, units), result), variable=True)
    cell = replace(memory.tensor(f"{name}_cell", (batch, units), fixed_qparams(scale)), variable=True)
    biases = constant(input_at(node, 3))
    biases = np.zeros((4, units)) if biases is None else biases[direction].reshape(2, 4, units).sum(axis=0)
    gate_input, gates = Tensor("gate", (), fixed_qparams(_GATE_SCALE)), []
    for at in GATE_ORDER:
        weights = matrices[0][at], matrices[1][at]
        first, second = (
            product_scaling(Tflite(), reader, matrix, gate_input)
            for reader, matrix in zip((source, hidden), weights, strict=True)
        )
        bias = memory.tensor(f"{name}_bias", (units,), fixed_qparams(source.scale * weights[0].scale, 32))
        gates.append(Gate(weights, (first, second), replace(bias, codes=bias.qparams.quantize(biases[at]))))
    output = memory.tensor(f"{name}_sequence", (batch, steps, units), result)
    memory.emit(Lstm(name, (source, hidden, cell), (output,), tuple(gates), settings.cell_clip, not fused_lstm(node)))
    return View(output, (steps, batch, units), (1, 0, 2))


def _matrices(builder: ProgramBuilder, node: ir.Node, index: int, direction: int) -> list[Tensor]:
    """The weights by gate. The kernel has one scale for each gate, so per-row weights are requantized."""
    planned, floats, matrices = builder.constant(node.inputs[index]), constant(node.inputs[index]), []
    assert floats is not None
    form, scales = replace(planned.qparams.format, axis=None), np.broadcast_to(planned.qparams.scale, planned.shape[1])
    for real, scale in zip(np.split(floats[direction], 4), np.split(scales, 4), strict=True):
        is_uniform = scale.min() == scale.max()
        qparams = fixed_qparams(scale[0], 8) if is_uniform else fit_qparams(form, real.min(), real.max())
        matrices.append(replace(builder.memory.tensor(planned.name, real.shape, qparams), codes=qparams.quantize(real)))
    return matrices
