"""The builder through which a node is lowered to TFLite's float operators."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import zip_longest
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import ArrayLike, DTypeLike

from bittrue._device.program.arithmetic import Tflite
from bittrue._device.program.builder import ProgramBuilder
from bittrue._device.program.layout import View, permuted, plain
from bittrue._device.program.operation import UNKNOWN, Op, Shape, Tensor
from bittrue._device.program.unquantized import is_quantized, unquantized
from bittrue._graph.core.access import constant, name_of
from bittrue._graph.patterns.indirect_weights import indirect_weights
from bittrue._numerics.formats import QParams
from bittrue._plan.plan import Mode
from bittrue._support.arrays import Array

Operand = View | float | Array
_PER_CHANNEL_DEQUANTIZE_VERSION = 5


class NoKernelError(Exception):
    """TFLite cannot compute a node in float. The message completes the phrase "no kernel for"."""


@dataclass(frozen=True, eq=False)
class Builtin(Op):
    """A TFLite builtin operator. Bittrue has no implementation of it, so only TFLite's own kernel can run it."""

    kind: str
    options: str  # the name of its table, which `fields` fill
    fields: Mapping[str, Any]
    version: int
    macs: int = 0  # if it is a layer or a matrix product

    computes = True

    @property
    def label(self) -> str:
        return self.kind

    @property
    def is_hybrid(self) -> bool:
        """Whether it has a hybrid (dynamic-range) kernel: float input, quantized at run time, and integer weights."""
        return self.macs > 0 and any(map(is_quantized, self.inputs))

    def run(self, *inputs: Array) -> Array:
        raise NotImplementedError(f"the executor has no {self.kind}")


def native(value: ir.Value) -> QParams:
    assert value.dtype is not None
    return unquantized(value.dtype.numpy().name if value.dtype != ir.DataType.STRING else "object")


def shape_of(value: ir.Value | None) -> Shape:
    assert value is not None
    if value.shape is None:
        raise NoKernelError("operators whose number of axes depends on the data")
    return tuple(size if isinstance(size, int) and size >= 0 else UNKNOWN for size in value.shape)


def broadcast(*shapes: Shape) -> Shape:
    """Broadcast shapes that may have unknown lengths. An unknown length is taken to match a known one above one."""
    columns = zip_longest(*(shape[::-1] for shape in shapes), fillvalue=1)
    return tuple(max(set(sizes) - {1}, default=1) for sizes in columns)[::-1]


class FloatBuilder(ProgramBuilder):
    """Lowers one node. All its values are unquantized, so the integer lowerings that only move data serve too."""

    def __init__(self, builder: ProgramBuilder, node: ir.Node) -> None:
        vars(self).update(vars(builder))
        self._node = node
        self.is_dynamic = self._plan.mode(name_of(node)) is Mode.DYNAMIC

    @property
    def is_micro(self) -> bool:
        """Whether the file is for TFLite Micro, which lacks some of LiteRT's kernels, GELU among them."""
        return not isinstance(self.arithmetic, Tflite) or not self.arithmetic.long_indices

    def written(self, node: ir.Node) -> list[ir.Value]:
        return [value for value in node.outputs if value.name]

    def qparams(self, value: ir.Value) -> QParams:
        return native(value)

    def read(self, node: ir.Node, index: int = 0) -> View:
        value = node.inputs[index]
        assert value is not None
        return self.view(value)

    def view(self, value: ir.Value) -> View:
        if (array := constant(value)) is not None:
            if any(value is self._node.inputs[index] for index in indirect_weights(self._node)):
                return as_view(self.weights(value, np.asarray))
            shift = self._plan.corrections.get(name_of(value))
            return self.literal(array if shift is None else array + shift)
        view = self.views[value]
        return self.requantized(view, native(value), self._node) if is_quantized(view.tensor) else view

    def literal(self, values: ArrayLike, dtype: DTypeLike | None = None) -> View:
        array = np.asarray(values, dtype)
        tensor = self.memory.tensor(f"{self._node.name}_constant", array.shape, unquantized(array.dtype.name))
        return View(replace(tensor, codes=array), array.shape, plain(array.ndim))

    def sizes(self, values: ArrayLike) -> Tensor:
        return self.literal(values, np.int32).tensor

    def stored_weights(self, value: ir.Value | None, arrange: Callable[[Array], Array]) -> Tensor:
        """A constant in its kernel's layout, as integers if the plan quantizes it.

        `arrange` converts to that layout.
        """
        array = constant(value)
        assert value is not None
        assert array is not None
        spec = self._plan.specs.get(name_of(value))
        if spec is None or spec.codes is None:
            return self.literal(arrange(array)).tensor
        codes, qparams = arrange(spec.codes), spec.fitted
        form, scale = qparams.format, qparams.scale
        if form.block is not None:
            form, scale = replace(form, axis=1), arrange(scale)
        elif form.axis is not None:
            spread = arrange(np.broadcast_to(form.spread(scale, array.shape), array.shape))
            numbers = arrange(np.broadcast_to(form.spread(np.arange(scale.size), array.shape), array.shape))
            lines = [tuple(slice(None) if at == axis else 0 for at in range(codes.ndim)) for axis in range(codes.ndim)]
            axis = max(range(codes.ndim), key=lambda axis: len(np.unique(numbers[lines[axis]])))
            form, scale = replace(form, axis=axis), spread[lines[axis]]
        stored = QParams(form, scale, np.zeros(scale.shape, form.dtype))
        return replace(self.memory.tensor(name_of(value), codes.shape, stored), codes=codes)

    def weights(self, value: ir.Value | None, arrange: Callable[[Array], Array]) -> Tensor:
        """`stored_weights` as floats. LiteRT dequantizes stored integers once, when it loads the file."""
        stored = self.stored_weights(value, arrange)
        if not is_quantized(stored):
            return stored
        return self.emit("DEQUANTIZE", [stored], stored.shape, "float32", version=_PER_CHANNEL_DEQUANTIZE_VERSION)

    def emit(
        self,
        kind: str,
        inputs: Sequence[Tensor],
        shape: Sequence[int],
        dtype: DTypeLike | None = None,
        options: str = "",
        *,
        version: int = 1,
        macs: int = 0,
        **fields: Any,
    ) -> Tensor:
        """Add a builtin operator. Its result has the type of the first input, unless `dtype` is given."""
        result = self.result(shape, inputs[0].dtype if dtype is None else dtype)
        name = name_of(self._node)
        return self.memory.emit(Builtin(name, tuple(inputs), (result,), kind, options, fields, version, macs))

    def result(self, shape: Sequence[int], dtype: DTypeLike) -> Tensor:
        return self.memory.tensor(name_of(self._node.outputs[0]), shape, unquantized(np.dtype(dtype).name))

    def map(
        self, kind: str, *operands: Operand, dtype: DTypeLike | None = None, options: str = "", **fields: Any
    ) -> View:
        """Add an elementwise operator, with broadcasting. Plain numbers take the type of the last view."""
        like = [one for one in operands if isinstance(one, View)][-1].tensor.dtype
        views = [one if isinstance(one, View) else self.literal(one, like) for one in operands]
        shape = np.broadcast_shapes(*(view.shape for view in views))
        lead = max(views, key=lambda view: (view.tensor.codes is None, view.tensor.size))
        lead = replace(self.reshaped(lead, (1,) * (len(shape) - len(lead.shape)) + lead.shape), shape=shape)
        inputs, stored = [self.aligned(view, lead) for view in views], permuted(shape, lead.order)
        return replace(lead, tensor=self.emit(kind, inputs, stored, dtype or like, options, **fields))

    def add(self, first: Operand, second: Operand) -> View:
        return self.map("ADD", first, second, options="Add")

    def sub(self, first: Operand, second: Operand) -> View:
        return self.map("SUB", first, second, options="Sub")

    def mul(self, first: Operand, second: Operand) -> View:
        return self.map("MUL", first, second, options="Mul")

    def div(self, first: Operand, second: Operand) -> View:
        return self.map("DIV", first, second, options="Div")

    def cast(self, view: View, dtype: DTypeLike) -> View:
        if view.tensor.dtype == dtype:
            return view
        if view.tensor.codes is not None:
            return replace(view, tensor=self.literal(view.tensor.codes, dtype).tensor)
        return self.map("CAST", view, dtype=np.dtype(dtype).name)

    def reduce(self, kind: str, view: View, axes: Sequence[int]) -> View:
        """Add a reduction over `axes`, which keep length one."""
        reduced = {axis % len(view.shape) for axis in axes}
        shape = tuple(1 if axis in reduced else size for axis, size in enumerate(view.shape))
        inputs = [self.memory.arranged(view, view.order), self.sizes(sorted(map(view.order.index, reduced)))]
        return View(
            self.emit(kind, inputs, permuted(shape, view.order), None, "Reducer", keepDims=True), shape, view.order
        )

    def reshaped(self, view: View, shape: Sequence[int]) -> View:
        return self.memory.reshaped(view, tuple(shape))

    def plain(self, view: View) -> Tensor:
        return self.memory.arranged(view, plain(len(view.shape)))

    def with_last(self, view: View, axis: int) -> View:
        """The same value, stored with this axis last."""
        axis %= len(view.shape)
        order = (*(other for other in view.order if other != axis), axis)
        return View(self.memory.arranged(view, order), view.shape, order)


def as_view(tensor: Tensor, shape: Shape | None = None) -> View:
    shape = tensor.shape if shape is None else shape
    return View(tensor, shape, plain(len(shape)))


def required(node: ir.Node, index: int) -> Array:
    if (array := constant(node.inputs[index])) is None:
        raise NoKernelError(f"{node.op_type} with computed sizes or indices")
    return array


FloatLowering = Callable[[FloatBuilder, ir.Node], View | list[View]]
