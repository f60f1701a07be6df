"""The builder for nodes whose shapes depend on the data, as they do after NonMaxSuppression."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import DTypeLike

from bittrue._device.float_ops.builder import FloatBuilder, NoKernelError, Operand, as_view, broadcast
from bittrue._device.program.builder import ProgramBuilder
from bittrue._device.program.layout import Memory, View, permuted, plain
from bittrue._device.program.operation import UNKNOWN, Shape, Tensor, Transpose


class _DynamicMemory(Memory):
    """The tensor of a view with unknown sizes always has all of the view's axes, in the view's order."""

    def __init__(self, memory: Memory) -> None:
        vars(self).update(vars(memory))

    def arranged(self, view: View, order: Shape) -> Tensor:
        if UNKNOWN not in view.shape:
            return super().arranged(view, order)
        if order == view.order:
            return view.tensor
        source, axes = view.tensor, tuple(map(view.order.index, order))
        result = self.tensor(f"{source.name}_transposed", permuted(view.shape, order), source.qparams)
        return self.emit(Transpose(source.name, (source,), (result,), axes))

    def reshaped(self, view: View, shape: Shape) -> View:
        if shape == view.shape or (UNKNOWN not in (*shape, *view.shape) and 0 not in shape):
            return super().reshaped(view, shape)
        source = self.arranged(view, plain(len(view.shape)))
        if len(shape) == len(view.shape) and all(
            old == new or UNKNOWN in (old, new) for old, new in zip(view.shape, shape, strict=True)
        ):
            return as_view(source)
        if shape.count(UNKNOWN) > 1:
            raise NoKernelError("operators on several axes whose lengths depend on the data")
        return as_view(self.shaped(source, shape))


class DynamicBuilder(FloatBuilder):
    def __init__(self, builder: ProgramBuilder, node: ir.Node) -> None:
        super().__init__(builder, node)
        self.memory = _DynamicMemory(builder.memory)

    def map(
        self, kind: str, *operands: Operand, dtype: DTypeLike | None = None, options: str = "", **fields: Any
    ) -> View:
        like = [one for one in operands if isinstance(one, View)][-1].tensor.dtype
        inputs = [self.plain(one if isinstance(one, View) else self.literal(one, like)) for one in operands]
        shape = broadcast(*(tensor.shape for tensor in inputs))
        return as_view(self.emit(kind, inputs, shape, dtype or like, options, **fields))

    def lengths(self, view: View, axes: Sequence[int]) -> View:
        known = permuted(view.shape, axes)
        if UNKNOWN not in known:
            return self.literal(known, np.int32)
        stored = self.emit("SHAPE", [view.tensor], (len(view.shape),), "int32", "Shape", outType="INT32")
        places = self.sizes([view.order.index(axis % len(view.shape)) for axis in axes])
        return as_view(self.emit("GATHER", [stored, places], (len(axes),), None, "Gather"))

    def length(self, view: View, axis: int) -> View:
        return self.reshaped(self.lengths(view, [axis]), ())

    def whole_numbers(self, view: View) -> View:
        """As int32. Exporters write int64's extremes for "to the end"."""
        low, high = np.iinfo(np.int32).min + 1, np.iinfo(np.int32).max - 1
        if view.tensor.codes is not None:
            return self.literal(self.plain(view).values.clip(low, high), np.int32)
        return self.cast(self.map("MINIMUM", self.map("MAXIMUM", view, low), high), "int32")

    def joined(self, parts: Sequence[View], axis: int) -> View:
        sizes = np.array([part.shape for part in parts])
        shape = sizes.max(axis=0)
        shape[axis] = UNKNOWN if UNKNOWN in sizes[:, axis] else sizes[:, axis].sum()
        inputs = list(map(self.plain, parts))
        return as_view(self.emit("CONCATENATION", inputs, shape.tolist(), None, "Concatenation", axis=axis))
