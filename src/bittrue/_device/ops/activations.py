"""Activation functions that are computed from a lookup table."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from bittrue._device.ops.elementwise import elementwise
from bittrue._device.program import fixed_point_functions
from bittrue._device.program.arithmetic import Arithmetic, FixedPoint
from bittrue._device.program.builder import OpLowering
from bittrue._device.program.operation import Computation, OpHeader
from bittrue._numerics.fixed_point import Scaling, once_rounding
from bittrue._numerics.formats import QParams
from bittrue._support.arrays import Array

_TABLE_INDEX_BITS = 9  # a fixed-point target's table has at most 2**9 intervals


class _Function(NamedTuple):
    real: Callable[[Array], Array]
    tflite_int8_table: Callable[[QParams, QParams], Array]  # from the parameters of the input and the output


_FUNCTIONS = {
    "Sigmoid": _Function(lambda x: (1 + np.tanh(x / 2)) / 2, fixed_point_functions.sigmoid_table),
    "Tanh": _Function(np.tanh, fixed_point_functions.tanh_table),
    "HardSwish": _Function(lambda x: x * np.clip(x / 6 + 0.5, 0, 1), fixed_point_functions.hard_swish_table),
}


@dataclass(frozen=True, eq=False)
class Lookup(Computation):
    """An interpolated lookup table. It starts at the lowest code and has an entry for every 2**shift codes."""

    function: str
    table: Array
    shift: int

    in_place = True

    @property
    def label(self) -> str:
        return self.function

    def run(self, *inputs: Array) -> Array:
        (codes,) = inputs
        return fixed_point_functions.interpolate(
            self.table, codes.astype(np.int64) - np.iinfo(codes.dtype).min, self.shift
        )


@dataclass(frozen=True, eq=False)
class WideSigmoid(Computation):
    """TFLite's sigmoid and tanh for 16 bits, which share one table of the sigmoid's upper half."""

    function: str
    table: Array
    scaling: Scaling

    in_place = True

    @property
    def label(self) -> str:
        return self.function

    def run(self, *inputs: Array) -> Array:
        (codes,) = inputs
        places = self.scaling.apply(codes.astype(np.int64))
        return fixed_point_functions.wide_sigmoid(self.table, places, tanh=self.function == "Tanh")


def _activation(arithmetic: Arithmetic, node: ir.Node, head: OpHeader) -> Computation:
    return activation(arithmetic, node.op_type, head)


def activation(arithmetic: Arithmetic, function: str, head: OpHeader) -> Computation:
    (source,) = head.inputs
    if isinstance(arithmetic, FixedPoint):
        return sampled_table(function, _FUNCTIONS[function].real, head)
    if source.dtype.itemsize > 1:
        return _wide_sigmoid(function, head)
    table = _FUNCTIONS[function].tflite_int8_table(source.qparams, head.output.qparams)
    return Lookup(*head, function, table.astype(np.int8), 0)


def sampled_table(function: str, real: Callable[[Array], Array], head: OpHeader) -> Lookup:
    (source,), result = head.inputs, head.output
    bits = 8 * source.dtype.itemsize
    shift = max(bits - _TABLE_INDEX_BITS, 0)
    codes = (np.arange((1 << (bits - shift)) + bool(shift)) << shift) - (1 << (bits - 1))
    return Lookup(*head, function, result.qparams.quantize(real(codes * source.scale)), shift)


def _wide_sigmoid(function: str, head: OpHeader) -> WideSigmoid:
    (source,) = head.inputs
    # TFLite rounds a scale that is close to one of these powers of two.
    powers = (-12, -11) if function == "Tanh" else (-12,)
    scale = next((2.0**power for power in powers if abs(math.log2(source.scale) - power) < 1e-3), source.scale)
    factor, shift = scale * 3 * 4096, 0
    while factor <= 32767 / 2 and shift <= 30:
        factor, shift = 2 * factor, shift + 1
    return WideSigmoid(
        *head,
        function,
        fixed_point_functions.wide_sigmoid_table(),
        once_rounding(np.asarray(int(factor)), np.asarray(shift)),
    )


LOWERINGS = dict.fromkeys(_FUNCTIONS, OpLowering(elementwise(_activation), (Lookup, WideSigmoid)))
