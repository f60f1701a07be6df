"""How each family of targets turns scales into multipliers and tables. Rounding differs operator by operator."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from bittrue._integer import activation_functions
from bittrue._integer.program import Computation, Lookup, Softmax, Tensor, WideSigmoid
from bittrue._numerics.fixed_point import Scaling, once_rounding, short_scaling, shorten, split_factor, twice_rounding
from bittrue._support.arrays import Array

# The softmax by division measures distances in 4096ths, and has a table entry for every 128 of those.
DISTANCE_BITS, DISTANCE_SHIFT, FARTHEST_DISTANCE = 12, 7, 12 << 12
_CURVE_STEP_BITS = 9
_CURVES: dict[str, Callable[[Array], Array]] = {
    "Sigmoid": lambda x: (1 + np.tanh(x / 2)) / 2,
    "Tanh": np.tanh,
    "HardSwish": lambda x: x * np.clip(x / 6 + 0.5, 0, 1),
}


class Head(NamedTuple):
    """The fields that every computation starts with."""

    name: str
    inputs: tuple[Tensor, ...]
    output: Tensor
    limits: tuple[int, int]


class Arithmetic(ABC):
    @abstractmethod
    def scaling(self, factor: ArrayLike) -> Scaling: ...

    @abstractmethod
    def sum(self, first: Tensor, second: Tensor, result: Tensor) -> tuple[tuple[Scaling, Scaling], Scaling]: ...

    @abstractmethod
    def mean(self, source: Tensor, result: Tensor) -> Scaling: ...

    @abstractmethod
    def curve(self, function: str, head: Head) -> Computation: ...

    @abstractmethod
    def softmax(self, head: Head) -> Softmax: ...

    def layer(self, source: Tensor, weights: Tensor, result: Tensor, *, dense: bool) -> Scaling:
        return self.scaling(source.scale * weights.qparams.scale.astype(np.float64) / result.scale)


class Tflite(Arithmetic):
    """The reference kernels of TFLite Micro."""

    def scaling(self, factor: ArrayLike) -> Scaling:
        return twice_rounding(*split_factor(factor))

    def layer(self, source: Tensor, weights: Tensor, result: Tensor, *, dense: bool) -> Scaling:
        scales = weights.qparams.scale
        # A dense layer with one scale multiplies the two in single precision.
        product = (source.qparams.scale * scales) if dense and scales.size == 1 else source.scale * scales.astype(float)
        multiplier, exponent = split_factor(np.asarray(product, np.float64) / result.scale)
        if source.dtype.itemsize == 1:
            return twice_rounding(multiplier, exponent)
        return once_rounding(shorten(multiplier), 15 - exponent)

    def sum(self, first: Tensor, second: Tensor, result: Tensor) -> tuple[tuple[Scaling, Scaling], Scaling]:
        headroom, common = 20 if result.dtype.itemsize == 1 else 15, 2 * max(first.scale, second.scale)
        left, right = (twice_rounding(*split_factor(one.scale / common), headroom) for one in (first, second))
        return (left, right), self.scaling(common / (2**headroom * result.scale))

    def mean(self, source: Tensor, result: Tensor) -> Scaling:
        count, (multiplier, exponent) = source.size // result.size, split_factor(source.scale / result.scale)
        shift = min(count.bit_length() - 1, 31 + int(exponent))
        return twice_rounding(np.asarray((multiplier << shift) // count), np.asarray(exponent - shift))

    def curve(self, function: str, head: Head) -> Computation:
        (source,), result = head.inputs, head.output
        if source.dtype.itemsize == 1:
            make = {
                "Sigmoid": activation_functions.sigmoid_table,
                "Tanh": activation_functions.tanh_table,
                "HardSwish": activation_functions.hard_swish_table,
            }
            return Lookup(*head, function, make[function](source.qparams, result.qparams).astype(np.int8), 0)
        # A scale close to one of these is taken to be just that.
        powers = (-12, -11) if function == "Tanh" else (-12,)
        scale = next((2.0**power for power in powers if abs(math.log2(source.scale) - power) < 1e-3), source.scale)
        factor, shift = scale * 3 * 4096, 0
        while factor <= 32767 / 2 and shift <= 30:
            factor, shift = 2 * factor, shift + 1
        return WideSigmoid(
            *head,
            function,
            activation_functions.wide_sigmoid_table(),
            once_rounding(np.asarray(int(factor)), np.asarray(shift)),
        )

    def softmax(self, head: Head) -> Softmax:
        (source,) = head.inputs
        if source.dtype.itemsize > 1:
            tables = (
                activation_functions.wide_table(math.exp, -10, 0),
                activation_functions.wide_table(lambda x: 1 / (1 + x), 0, 1),
            )
            scaling = self.scaling(source.scale / (10 / 65535))
            return Softmax(*head, "tables", scaling, tuple(table.astype(np.int16) for table in tables))
        scaling = self.scaling(min(source.scale * 2.0**26, 2.0**30 - 1))
        farthest = min(31 * 2**26 >> int(scaling.left), 255)
        table = activation_functions.exponential(scaling.apply(-np.arange(farthest + 1)), 5)
        return Softmax(*head, "newton", scaling, (np.pad(table, (0, 255 - farthest)).astype(np.int32),))


class FixedPoint(Arithmetic):
    """A short multiplier and a shift, rounded once and half up. Between powers of two the multiplier is one."""

    def __init__(self, multiplier_bits: int) -> None:
        self._bits = multiplier_bits

    def scaling(self, factor: ArrayLike) -> Scaling:
        return short_scaling(factor, self._bits)

    def sum(self, first: Tensor, second: Tensor, result: Tensor) -> tuple[tuple[Scaling, Scaling], Scaling]:
        common = max(min(first.scale, second.scale), max(first.scale, second.scale) / 2**29)
        operands = self.scaling(first.scale / common), self.scaling(second.scale / common)
        return operands, self.scaling(common / result.scale)

    def mean(self, source: Tensor, result: Tensor) -> Scaling:
        count = source.size // result.size
        room = 62 - source.qparams.format.bits - count.bit_length()
        return short_scaling(source.scale / result.scale / count, min(self._bits, room))

    def curve(self, function: str, head: Head) -> Computation:
        (source,), result = head.inputs, head.output
        bits = 8 * source.dtype.itemsize
        shift = max(bits - _CURVE_STEP_BITS, 0)
        codes = (np.arange((1 << (bits - shift)) + bool(shift)) << shift) - (1 << (bits - 1))
        return Lookup(*head, function, result.qparams.quantize(_CURVES[function](codes * source.scale)), shift)

    def softmax(self, head: Head) -> Softmax:
        distances = np.arange(0, FARTHEST_DISTANCE + (2 << DISTANCE_SHIFT), 1 << DISTANCE_SHIFT) / 2**DISTANCE_BITS
        table = np.rint(np.exp(-distances) * 2**15).astype(np.uint16)
        return Softmax(*head, "division", self.scaling(head.inputs[0].scale * 2**DISTANCE_BITS), (table,))
