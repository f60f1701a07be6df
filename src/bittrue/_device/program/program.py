"""A list of integer operations, with static shapes and channels last.

It holds every multiplier, shift and table, so the executor and the writers have no arithmetic left to decide.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from bittrue._device.ops.linear import LinearOp
from bittrue._device.ops.lstm import Lstm
from bittrue._device.ops.products import MatMul
from bittrue._device.program.input_stages import Spectrogram
from bittrue._device.program.operation import Op, Shape, Tensor
from bittrue._numerics.formats import QParams
from bittrue._support.arrays import Array


@dataclass(frozen=True, eq=False)
class Port:
    """An input or output. Axis i of its tensor is axis `order[i]` in the user's model."""

    name: str
    tensor: Tensor
    order: Shape
    encoding: QParams | None = None  # from the values of the user's model, where the device takes other ones

    @property
    def qparams(self) -> QParams:
        return self.encoding or self.tensor.qparams

    @property
    def shape(self) -> Shape:
        """The shape in the user's model."""
        return tuple(self.tensor.shape[self.order.index(axis)] for axis in range(len(self.order)))

    @property
    def is_transposed(self) -> bool:
        """Whether its values are in another order than in the user's model."""
        long_axes = [axis for axis in self.order if self.shape[axis] > 1]
        return long_axes != sorted(long_axes)

    def to_device(self, array: Array) -> Array:
        return np.asarray(array.transpose(self.order), order="C")

    def from_device(self, array: Array) -> Array:
        return array.transpose(np.argsort(self.order))


@dataclass(frozen=True, eq=False)
class Program:
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    ops: tuple[Op, ...]
    with_loops: Callable[[], "Program"] | None = None  # gives the same with each recurrent layer as a `Recurrence`
    max_ram: int | None = None

    def as_loops(self) -> "Program":
        return self if self.with_loops is None else self.with_loops()

    @property
    def has_front_end(self) -> bool:
        return any(isinstance(op, Spectrogram) for op in self.ops)

    @property
    def port_names(self) -> tuple[list[str], list[str]]:
        return [port.name for port in self.inputs], [port.name for port in self.outputs]

    @property
    def layers(self) -> list[LinearOp]:
        return [op for op in self.ops if isinstance(op, LinearOp)]

    @property
    def weighted(self) -> list[LinearOp | Lstm]:
        return [op for op in self.ops if isinstance(op, LinearOp | Lstm)]

    @property
    def macs(self) -> int:
        return sum(op.macs for op in self.ops if isinstance(op, LinearOp | Lstm | MatMul))

    @property
    def variables(self) -> list[Tensor]:
        """The state that is carried from one call to the next."""
        return list(dict.fromkeys(tensor for op in self.ops for tensor in op.variables))
