"""Integer formats, and the quantization parameters that map real values to them."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from bittrue._numerics.block_types import BLOCK_TYPES, BlockType, reciprocal
from bittrue._numerics.metrics import Energy
from bittrue._numerics.rounding import Rounding, round_values
from bittrue._support.arrays import Array

# For a range that holds only zero. A scale of one would make the next layer's bias step far too coarse.
EMPTY_RANGE_SCALE = 2.0**-16
# The product of two scales, which a bias uses, is then still a normal float32.
_SMALLEST_SCALE = 2.0**-60
_LARGEST_SCALE = 2.0**127


@dataclass(frozen=True)
class Format:
    bits: int = 8
    signed: bool = True
    symmetric: bool = True
    narrow: bool = False  # leaves out the lowest code
    power_of_two: bool = False
    rounding: Rounding = Rounding.HALF_EVEN
    axis: int | None = None  # one scale per index of this axis; None for one per tensor
    block: int | None = None  # instead, one scale per run of this many elements along `axis`
    pair_limit: int | None = None  # see `pairs`
    pairs_by_position: bool = False  # each kernel position's channels are padded, so no pair spans two
    grid: str | None = None  # the name of one of llama.cpp's block types

    @staticmethod
    def of_blocks(kind: BlockType, axis: int) -> "Format":
        return Format(kind.bits, symmetric=not kind.has_offset, axis=axis, block=kind.block, grid=kind.name)

    @property
    def block_type(self) -> BlockType | None:
        return None if self.grid is None else BLOCK_TYPES[self.grid]

    def __post_init__(self) -> None:
        if not 2 <= self.bits <= 32:
            raise ValueError(f"a format has 2 to 32 bits, not {self.bits}")
        if self.block is not None and (self.axis is None or self.block < 1):
            raise ValueError("a block-wise format needs an axis and a positive block size")

    @property
    def lowest(self) -> int:
        return (-(1 << (self.bits - 1)) if self.signed else 0) + self.narrow

    @property
    def highest(self) -> int:
        return (1 << (self.bits - self.signed)) - 1

    @property
    def middle(self) -> int:
        """The zero point of a symmetric range."""
        return 0 if self.signed else 1 << (self.bits - 1)

    @property
    def dtype(self) -> np.dtype[np.integer]:
        size = 1 if self.bits <= 8 else 2 if self.bits <= 16 else 4
        return np.dtype(f"{'i' if self.signed else 'u'}{size}")

    @property
    def name(self) -> str:
        return self.grid or f"{'' if self.signed else 'u'}int{self.bits}"

    def reduce(self, operation: np.ufunc, values: Array) -> Array:
        """Reduce `values` to one number for each scale of this format."""
        if self.axis is None:
            return np.asarray(operation.reduce(values, axis=None))
        if self.block is not None:
            axis = self.axis % values.ndim
            if values.shape[axis] % self.block:
                return operation.reduceat(values, np.arange(0, values.shape[axis], self.block), axis)
            blocks = values.reshape(*values.shape[:axis], -1, self.block, *values.shape[axis + 1 :])
            return np.asarray(operation.reduce(blocks, axis + 1))  # many times faster
        others = tuple(axis for axis in range(values.ndim) if axis != self.axis % values.ndim)
        return np.asarray(operation.reduce(values, axis=others))

    def spread(self, parameters: Array, shape: tuple[int, ...]) -> Array:
        """Reshape one number per scale so that it broadcasts against a tensor of `shape`."""
        if self.axis is None:
            return parameters
        if self.block is not None:
            return np.repeat(parameters, np.bincount(np.arange(shape[self.axis]) // self.block), self.axis)
        return parameters.reshape(-1, *[1] * (len(shape) - 1 - self.axis % len(shape)))


@dataclass(frozen=True, eq=False)
class QParams:
    """real = (code - zero_point) * scale. In a block type, real = code * scale - zero_point."""

    format: Format
    scale: Array
    zero_point: Array

    def quantize(self, values: Array) -> Array:
        form = self.format
        if (kind := form.block_type) is not None:
            shifted = values + form.spread(self.zero_point, values.shape)
            return kind.nearest(shifted * form.spread(reciprocal(self.scale), values.shape)).astype(form.dtype)
        # Runtimes divide in float32, which cannot tell the codes of wider formats apart.
        precision = np.float32 if form.bits <= 16 else np.float64
        with np.errstate(over="ignore", invalid="ignore"):
            steps = values.astype(precision, copy=False) / form.spread(self.scale, values.shape)
            codes = round_values(steps, form.rounding)
        codes += form.spread(self.zero_point, values.shape).astype(precision)
        return np.clip(codes, form.lowest, form.highest, out=codes).astype(form.dtype)

    def dequantize(self, codes: Array) -> Array:
        form = self.format
        steps: Array = codes.astype(np.float32 if form.bits <= 16 else np.float64)
        if form.grid is not None:
            return np.asarray(steps * form.spread(self.scale, codes.shape) - form.spread(self.zero_point, codes.shape))
        steps -= form.spread(self.zero_point, codes.shape)
        steps *= form.spread(self.scale, codes.shape)
        return steps.astype(np.float32, copy=False)

    def qsnr(self, values: Array) -> float:
        return Energy.between(values, self.dequantize(self.quantize(values))).sqnr_db

    def same_as(self, other: "QParams") -> bool:
        ours, theirs = ((one.format.lowest, one.format.highest, one.format.dtype) for one in (self, other))
        return (
            ours == theirs
            and np.array_equal(self.scale, other.scale)
            and np.array_equal(self.zero_point, other.zero_point)
        )

    def bounds(self) -> tuple[Array, Array]:
        """The lowest and highest real value, for each scale."""
        zero = self.zero_point.astype(np.float64)
        return (self.format.lowest - zero) * self.scale, (self.format.highest - zero) * self.scale


def fit_qparams(form: Format, low: ArrayLike, high: ArrayLike, at_least: ArrayLike = 0.0) -> QParams:
    """The parameters with the smallest scale, no less than `at_least`, whose range covers [low, high] and zero."""
    below = -np.minimum(np.asarray(low, np.float64), 0)
    above = np.maximum(np.asarray(high, np.float64), 0)
    if form.symmetric:
        exact = np.maximum(below / (form.middle - form.lowest), above / (form.highest - form.middle))
    else:
        exact = (below + above) / (form.highest - form.lowest)
    exact = np.maximum(np.where(exact > 0, exact, EMPTY_RANGE_SCALE), at_least)
    exact = np.clip(exact, _SMALLEST_SCALE, _LARGEST_SCALE)
    scale = np.asarray(np.exp2(np.ceil(np.log2(exact))) if form.power_of_two else exact, np.float32)
    if form.symmetric:
        zero_point = np.full(scale.shape, form.middle)
    else:
        zero_point = np.clip(form.lowest + np.rint(below / scale), form.lowest, form.highest)
    return QParams(form, scale, np.asarray(zero_point).astype(form.dtype))
