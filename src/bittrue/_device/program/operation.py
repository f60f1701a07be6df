"""Tensors, the base classes of operations, and the three operations that the builder inserts between the others."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import numpy as np

from bittrue._numerics.fixed_point import Scaling
from bittrue._numerics.formats import QParams
from bittrue._support.arrays import Array

Shape = tuple[int, ...]
UNKNOWN = -1  # in the shape of an unquantized tensor, a length that depends on the data


@dataclass(frozen=True, eq=False)
class Tensor:
    name: str
    shape: Shape
    qparams: QParams
    codes: Array | None = None  # of a constant
    # State: it keeps its value between calls, and a reset fills it with the zero point. It is an input of the
    # operations that read or update it, and never an output.
    variable: bool = False

    @property
    def dtype(self) -> np.dtype[np.integer]:
        return self.qparams.format.dtype

    @property
    def size(self) -> int:
        """The number of values. An unknown length counts as one."""
        return abs(math.prod(self.shape))

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    @property
    def scale(self) -> float:
        return float(self.qparams.scale)

    @property
    def zero_point(self) -> int:
        return int(self.qparams.zero_point)

    @property
    def values(self) -> Array:
        assert self.codes is not None
        return self.codes

    def centered(self, codes: Array) -> Array:
        """The codes minus the zero point, as int64."""
        return np.asarray(codes.astype(np.int64) - self.zero_point)


@dataclass(frozen=True, eq=False)
class Op(ABC):
    name: str
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]

    # Each value is written after the only read of its place, so the output may overwrite an input.
    in_place: ClassVar[bool] = False
    # Whether reports count it as a kernel. Operations that only move values are not counted.
    computes: ClassVar[bool] = False

    @property
    def output(self) -> Tensor:
        """The only output."""
        (only,) = self.outputs
        return only

    @property
    def variables(self) -> list[Tensor]:
        return [tensor for tensor in self.inputs if tensor.variable]

    @property
    def label(self) -> str:
        """The operator's name in reports."""
        return type(self).__name__

    @abstractmethod
    def run(self, *inputs: Array) -> Array | tuple[Array, ...]:
        """The exact codes of the output, or a tuple with those of each output. Variables are updated in place."""

    def apply(self, values: dict[Tensor, Array]) -> None:
        """Add its outputs to the known values, in their own types and shapes."""
        results = self.run(*(values[tensor] if tensor.codes is None else tensor.codes for tensor in self.inputs))
        for tensor, result in zip(self.outputs, results if isinstance(results, tuple) else (results,), strict=True):
            clamped = result.clip(*self.limits) if isinstance(self, Computation) else result
            # A view of a variable would change with its next update.
            values[tensor] = np.asarray(clamped).astype(tensor.dtype, copy=bool(self.variables)).reshape(tensor.shape)


@dataclass(frozen=True, eq=False)
class Computation(Op):
    """An operation with one output, which is clamped to `limits` after the zero point is added."""

    limits: tuple[int, int]

    computes = True


class OpHeader(NamedTuple):
    """The fields that every computation starts with."""

    name: str
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor]
    limits: tuple[int, int]

    @property
    def output(self) -> Tensor:
        return self.outputs[0]


@dataclass(frozen=True, eq=False)
class Requantize(Computation):
    scaling: Scaling

    in_place = True

    def run(self, *inputs: Array) -> Array:
        (codes,) = inputs
        return self.scaling.apply(self.inputs[0].centered(codes)) + self.output.zero_point


@dataclass(frozen=True, eq=False)
class Reshape(Op):
    """The output aliases the input, so it would not keep a variable's value past the next update."""

    def __post_init__(self) -> None:
        assert not self.variables

    def run(self, *inputs: Array) -> Array:
        (codes,) = inputs
        return codes


@dataclass(frozen=True, eq=False)
class Transpose(Op):
    order: Shape

    def run(self, *inputs: Array) -> Array:
        (codes,) = inputs
        return codes.transpose(self.order)
