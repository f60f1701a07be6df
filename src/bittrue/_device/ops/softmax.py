"""Softmax."""

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np
import onnx_ir as ir

from bittrue._device.program import fixed_point_functions
from bittrue._device.program.arithmetic import Arithmetic, FixedPoint, Tflite
from bittrue._device.program.builder import OpLowering, ProgramBuilder
from bittrue._device.program.layout import View
from bittrue._device.program.operation import Computation, OpHeader, Tensor
from bittrue._graph.core.access import attribute, static_shape
from bittrue._numerics.fixed_point import Scaling, divide_half_away, high_product, shift_half_away, shift_half_up
from bittrue._support.arrays import Array

# The softmax by division measures distances in 4096ths, and has a table entry for every 128 of those.
DISTANCE_BITS, DISTANCE_SHIFT, MAX_DISTANCE = 12, 7, 12 << 12
_MAX_LENGTH = 65535  # so that a row's sum of 15-bit powers fits in 31 bits


@dataclass(frozen=True, eq=False)
class Softmax(Computation):
    """Softmax along the last axis. `method` says how `tables` are indexed by the distance from a row's maximum."""

    method: Literal["newton", "tables", "division"]
    scaling: Scaling
    tables: tuple[Array, ...]

    def run(self, *inputs: Array) -> Array:
        (codes,) = inputs
        distances = codes.max(axis=-1, keepdims=True) - codes.astype(np.int64)
        if self.method == "division":
            powers = fixed_point_functions.interpolate(
                self.tables[0], self.scaling.apply(distances).clip(0, MAX_DISTANCE), DISTANCE_SHIFT
            )
            return divide_half_away(powers << 15, powers.sum(axis=-1, keepdims=True))
        if self.method == "newton":
            powers = self.tables[0][distances].astype(np.int64)
            total = shift_half_away(powers, 12).sum(axis=-1, keepdims=True)
            length = np.frexp(total)[1].astype(np.int64)
            share = high_product(fixed_point_functions.reciprocal((total << (32 - length)) - (1 << 31)), powers)
            return shift_half_away(share, length + 3) + self.output.zero_point
        powers = fixed_point_functions.interpolate(
            self.tables[0], (self.scaling.apply(-distances) + 0xFFFF).clip(0, 0xFFFF), 7
        )
        total = powers.sum(axis=-1, keepdims=True)
        length = np.frexp(total)[1].astype(np.int64)
        inverse = fixed_point_functions.interpolate(
            self.tables[1], (shift_half_up(total << (31 - length), 14) - (1 << 16)).clip(0, 0xFFFF), 7
        )
        return shift_half_up(powers * inverse, length - 1)


def last_axis_input(builder: ProgramBuilder, node: ir.Node) -> View:
    """The input, arranged with the node's axis last."""
    view = builder.read(node)
    last = attribute(node, "axis", -1) % len(view.shape)
    order = (*(axis for axis in view.order if axis != last), last)
    return View(builder.memory.arranged(view, order), view.shape, order)


def _lower_softmax(builder: ProgramBuilder, node: ir.Node) -> View:
    view = last_axis_input(builder, node)
    head, arithmetic = builder.head(node, (view.tensor,), view.tensor.shape), builder.arithmetic
    op = _by_division(arithmetic, head) if isinstance(arithmetic, FixedPoint) else _as_tflite(arithmetic, head)
    return View(builder.memory.emit(op), view.shape, view.order)


def _as_tflite(arithmetic: Tflite, head: OpHeader) -> Softmax:
    (source,) = head.inputs
    if source.dtype.itemsize > 1:
        tables = (
            fixed_point_functions.wide_table(math.exp, -10, 0),
            fixed_point_functions.wide_table(lambda x: 1 / (1 + x), 0, 1),
        )
        scaling = arithmetic.scaling(source.scale / (10 / 65535))
        return Softmax(*head, "tables", scaling, tuple(table.astype(np.int16) for table in tables))
    scaling, powers = byte_powers(source)
    return Softmax(*head, "newton", scaling, (powers,))


def byte_powers(source: Tensor) -> tuple[Scaling, Array]:
    """From a distance in codes to Q5, and the exponential of minus each distance as Q0."""
    scaling = Tflite().scaling(min(source.scale * 2.0**26, 2.0**30 - 1))
    farthest = min(31 * 2**26 >> int(scaling.left), 255)
    table = fixed_point_functions.exponential(scaling.apply(-np.arange(farthest + 1)), 5)
    return scaling, np.pad(table, (0, 255 - farthest)).astype(np.int32)


def _by_division(arithmetic: FixedPoint, head: OpHeader) -> Softmax:
    distances = np.arange(0, MAX_DISTANCE + (2 << DISTANCE_SHIFT), 1 << DISTANCE_SHIFT) / 2**DISTANCE_BITS
    table = np.rint(np.exp(-distances) * 2**15).astype(np.uint16)
    return Softmax(*head, "division", arithmetic.scaling(head.inputs[0].scale * 2**DISTANCE_BITS), (table,))


def _refusal(node: ir.Node, _: Arithmetic) -> str | None:
    length = static_shape(node.outputs[0])[attribute(node, "axis", -1)]
    return f"over more than {_MAX_LENGTH} values" if length > _MAX_LENGTH else None


LOWERINGS = {"Softmax": OpLowering(_lower_softmax, (Softmax,), _refusal)}
