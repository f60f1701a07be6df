"""A list of operations on whole numbers, with static shapes and channels last.

It holds every multiplier, shift and table, so the executor and the writers have no arithmetic left to decide.
"""

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np

from bittrue._graph.windows import Sampling, Window
from bittrue._numerics.fixed_point import Scaling
from bittrue._numerics.formats import QParams
from bittrue._support.arrays import Array

Shape = tuple[int, ...]


@dataclass(frozen=True, eq=False)
class Tensor:
    name: str
    shape: Shape
    qparams: QParams
    codes: Array | None = None  # of a constant

    @property
    def dtype(self) -> np.dtype[np.integer]:
        return self.qparams.format.dtype

    @property
    def size(self) -> int:
        return math.prod(self.shape)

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


@dataclass(frozen=True, eq=False)
class Op:
    name: str
    inputs: tuple[Tensor, ...]
    output: Tensor


@dataclass(frozen=True, eq=False)
class Computation(Op):
    """Its result is clamped to `limits`, after the zero point is added."""

    limits: tuple[int, int]


@dataclass(frozen=True, eq=False)
class Layer(Computation):
    """Weights are [output channel, row, column, input channel of the group]."""

    kind: Literal["Conv", "DepthwiseConv", "TransposedConv", "Dense"]
    window: Window
    weights: Tensor
    bias: Tensor
    bias_shift: int  # brings the bias up to the accumulator's scale
    largest_sum: int  # in magnitude, for any input
    scaling: Scaling

    @property
    def groups(self) -> int:
        return self.inputs[0].shape[-1] // self.weights.shape[-1]

    @property
    def accumulator_bits(self) -> int:
        return 32 if self.largest_sum < 1 << 31 else 64

    @property
    def macs(self) -> int:
        places = self.inputs[0] if self.kind == "TransposedConv" else self.output
        return places.size // places.shape[-1] * self.weights.size


@dataclass(frozen=True, eq=False)
class Add(Computation):
    """Both inputs are brought to a common scale first. They have the output's rank, and broadcast."""

    operands: tuple[Scaling, Scaling]
    scaling: Scaling
    subtract: bool


@dataclass(frozen=True, eq=False)
class Mul(Computation):
    scaling: Scaling


@dataclass(frozen=True, eq=False)
class Requantize(Computation):
    scaling: Scaling


@dataclass(frozen=True, eq=False)
class Rectify(Computation):
    """Negative values are multiplied by the second input, if there is one, and have a scaling of their own."""

    scaling: Scaling
    negative: Scaling
    slope: float


@dataclass(frozen=True, eq=False)
class Mean(Computation):
    """The axes stay, with length one."""

    axes: Shape
    scaling: Scaling


@dataclass(frozen=True, eq=False)
class Lookup(Computation):
    """The table starts at the lowest code, has an entry for every 2**shift codes, and is interpolated."""

    function: str
    table: Array
    shift: int


@dataclass(frozen=True, eq=False)
class WideSigmoid(Computation):
    """TFLite's sigmoid and tanh for 16 bits, which share one table of the sigmoid's upper half."""

    function: str
    table: Array
    scaling: Scaling


@dataclass(frozen=True, eq=False)
class Softmax(Computation):
    """Along the last axis. `method` says how a row's distances from its maximum find their way into `tables`."""

    method: Literal["newton", "tables", "division"]
    scaling: Scaling
    tables: tuple[Array, ...]


@dataclass(frozen=True, eq=False)
class Minimum(Op):
    """A cap for each channel, as a constant second input."""


@dataclass(frozen=True, eq=False)
class Pool(Op):
    """Padding is never counted. An average is rounded half away from zero."""

    window: Window
    average: bool


@dataclass(frozen=True, eq=False)
class Resize(Op):
    """For each output row and column: two source indices, and the second's weight in 1024ths."""

    rows: Array
    columns: Array
    linear: bool
    sampling: Sampling


@dataclass(frozen=True, eq=False)
class Reshape(Op):
    pass


@dataclass(frozen=True, eq=False)
class Transpose(Op):
    order: Shape


@dataclass(frozen=True, eq=False)
class Slice(Op):
    starts: Shape
    steps: Shape


@dataclass(frozen=True, eq=False)
class Pad(Op):
    """With the zero point."""

    before: Shape


@dataclass(frozen=True, eq=False)
class Concat(Op):
    axis: int


@dataclass(frozen=True, eq=False)
class Port:
    """An input or output. Axis i of its tensor is axis `order[i]` in the user's model."""

    name: str
    tensor: Tensor
    order: Shape

    @property
    def shape(self) -> Shape:
        """In the user's model."""
        return tuple(self.tensor.shape[self.order.index(axis)] for axis in range(len(self.order)))

    def to_device(self, array: Array) -> Array:
        return np.asarray(array.transpose(self.order), order="C")

    def from_device(self, array: Array) -> Array:
        return array.transpose(np.argsort(self.order))


@dataclass(frozen=True, eq=False)
class Program:
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    ops: tuple[Op, ...]

    @property
    def layers(self) -> list[Layer]:
        return [op for op in self.ops if isinstance(op, Layer)]


def kind_name(op: Op) -> str:
    """As reports show it."""
    match op:
        case Layer():
            return op.kind
        case Lookup() | WideSigmoid():
            return op.function
        case Pool():
            return "AveragePool" if op.average else "MaxPool"
        case Add(subtract=True):
            return "Sub"
        case Rectify():
            return "PRelu" if len(op.inputs) == 2 else "LeakyRelu"
    return type(op).__name__
