"""Track each tensor's memory layout, so that a transpose is emitted only where an operator needs another order."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from operator import mul

import numpy as np

from bittrue._device.program.operation import Op, Reshape, Shape, Tensor, Transpose
from bittrue._graph.core.editing import Names
from bittrue._numerics.formats import QParams


@dataclass(frozen=True)
class View:
    """A graph value of this `shape`, stored in `tensor` with its axes in `order`."""

    tensor: Tensor
    shape: Shape
    order: Shape

    def transposed(self, axes: Sequence[int]) -> "View":
        return View(self.tensor, permuted(self.shape, axes), tuple(list(axes).index(axis) for axis in self.order))

    def long_axes(self, order: Shape) -> list[int]:
        return [axis for axis in order if self.shape[axis] > 1]


def permuted(values: Sequence[int], order: Sequence[int]) -> Shape:
    return tuple(int(values[axis]) for axis in order)


def plain(rank: int) -> Shape:
    return tuple(range(rank))


def channels_last(rank: int) -> Shape:
    return (0, *range(2, rank), 1)


def as_image(shape: Shape) -> Shape:
    """The NHWC shape for a channels-first shape."""
    return (shape[0], *(1, *shape[2:])[-2:], shape[1])


class Memory:
    """Collects the program's operations, and inserts the reshapes and transposes between them."""

    def __init__(self, reserved: Sequence[str]) -> None:
        self.ops: list[Op] = []
        self._names = Names(reserved)
        self._arranged: dict[tuple[View, Shape], Tensor] = {}

    def tensor(self, name: str, shape: Sequence[int], qparams: QParams) -> Tensor:
        return Tensor(self._names.fresh(name), tuple(map(int, shape)), qparams)

    def emit(self, op: Op) -> Tensor:
        """Append the operation, and return its first output."""
        self.ops.append(op)
        return op.outputs[0]

    def shaped(self, tensor: Tensor, shape: Shape) -> Tensor:
        if tensor.codes is not None:
            return replace(tensor, shape=shape, codes=tensor.codes.reshape(shape))
        if tensor.shape == shape:
            return tensor
        return self.emit(
            Reshape(tensor.name, (tensor,), (self.tensor(f"{tensor.name}_reshaped", shape, tensor.qparams),))
        )

    def arranged(self, view: View, order: Shape) -> Tensor:
        """A tensor that has the view's axes in this order."""
        if (view, order) not in self._arranged:
            moves = view.long_axes(view.order) != view.long_axes(order)
            tensor = self._transposed(view, order) if moves else view.tensor
            self._arranged[view, order] = self.shaped(tensor, permuted(view.shape, order))
        return self._arranged[view, order]

    def reshaped(self, view: View, shape: Shape) -> View:
        """Reshape a view. No data moves if the axes that are split or merged are contiguous in memory."""
        if shape == view.shape:
            return view
        edges = sorted({1, *accumulate(view.shape, mul)} & {1, *accumulate(shape, mul)})

        def groups(sizes: Shape) -> list[int]:
            return np.searchsorted(edges, list(accumulate(sizes, mul))).tolist()  # type: ignore[no-any-return]

        old, new, stored = groups(view.shape), groups(shape), view.long_axes(view.order)
        turn = list(dict.fromkeys([0, *(old[axis] for axis in stored)]))
        if stored == sorted(stored, key=lambda axis: (turn.index(old[axis]), axis)):
            return View(view.tensor, shape, tuple(sorted(plain(len(shape)), key=lambda axis: turn.index(new[axis]))))
        return View(self._transposed(view, plain(len(view.shape))), shape, plain(len(shape)))

    def _transposed(self, view: View, order: Shape) -> Tensor:
        """Transpose, with adjacent axes merged, since TFLite's kernel takes at most five."""
        stored, runs = view.long_axes(view.order), list[list[int]]()
        for axis in view.long_axes(order):
            if runs and stored.index(axis) == stored.index(runs[-1][-1]) + 1:
                runs[-1].append(axis)
            else:
                runs.append([axis])
        before = sorted(runs, key=lambda run: stored.index(run[0]))
        source = self.shaped(view.tensor, tuple(math.prod(permuted(view.shape, run)) for run in before))
        axes = tuple(map(before.index, runs))
        result = self.tensor(f"{source.name}_transposed", permuted(source.shape, axes), source.qparams)
        if source.codes is not None:
            return replace(result, codes=np.ascontiguousarray(source.codes.transpose(axes)))
        return self.emit(Transpose(source.name, (source,), (result,), axes))
