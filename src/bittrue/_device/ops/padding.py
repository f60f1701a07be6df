"""Padding with a constant, or with the tensor's own values."""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from bittrue._device.ops.movement import Concat, Pad, Slice
from bittrue._device.program.arithmetic import Arithmetic
from bittrue._device.program.builder import OpLowering, ProgramBuilder
from bittrue._device.program.layout import View, permuted
from bittrue._device.program.operation import Op, Shape, Tensor
from bittrue._graph.core.access import attribute, constant, input_at, name_of, static_shape
from bittrue._support.arrays import Array


@dataclass(frozen=True, eq=False)
class _Padding(Op):
    before: Shape

    @property
    def sides(self) -> Array:
        """A Pad's amounts, as [axis, (before, after)]."""
        return np.transpose([self.before, np.subtract(self.output.shape, self.inputs[0].shape) - self.before])


@dataclass(frozen=True, eq=False)
class FilledPad(_Padding):
    fill: int

    def run(self, *inputs: Array) -> Array:
        return np.pad(inputs[0], self.sides, constant_values=self.fill)


class ReflectPad(_Padding):
    def run(self, *inputs: Array) -> Array:
        return np.pad(inputs[0], self.sides, "reflect")


def _lower_pad(builder: ProgramBuilder, node: ir.Node) -> View:
    view, shape, mode = builder.read(node), static_shape(node.outputs[0]), attribute(node, "mode", "constant")
    pads, axes, widths = constant(node.inputs[1]), constant(input_at(node, 3)), np.zeros(len(shape), int)
    assert pads is not None
    widths[slice(None) if axes is None else axes] = pads[: len(pads) // 2]
    before, stored = permuted(widths.tolist(), view.order), permuted(shape, view.order)
    fill = constant(input_at(node, 2))
    if mode == "constant" and np.any(fill):  # the input's range need not reach it
        view = builder.requantized(view, builder.qparams(builder.written(node)[0]), node)
    source = builder.memory.arranged(view, view.order)
    if mode != "constant" and (mode != "reflect" or source.dtype.itemsize > 1):
        return View(_joined_slices(builder, node, source, before, stored, mode), shape, view.order)
    common = name_of(node), (source,), (builder.moved(source, node.outputs[0], stored),), before
    if mode == "reflect":
        op: Op = ReflectPad(*common)
    else:
        op = (
            FilledPad(*common, source.qparams.quantize(fill).item())
            if fill is not None and fill.any()
            else Pad(*common)
        )
    return View(builder.memory.emit(op), shape, view.order)


def _joined_slices(
    builder: ProgramBuilder, node: ir.Node, source: Tensor, before: Shape, shape: Shape, mode: str
) -> Tensor:
    """Pad by concatenating slices, for the modes and widths that TFLite Micro has no kernel for."""

    def sized(axis: int, size: int) -> tuple[Tensor]:
        return (builder.moved(source, node.outputs[0], (*source.shape[:axis], size, *source.shape[axis + 1 :])),)

    for axis, (size, width, total) in enumerate(zip(source.shape, before, shape, strict=True)):
        places = np.pad(np.arange(size), (width, total - size - width), mode).tolist()  # type: ignore[call-overload]
        leading, trailing, rows = places[:width], places[width + size :], {}
        for place in dict.fromkeys(leading + trailing):
            starts = tuple(place * (at == axis) for at in range(len(shape)))
            rows[place] = builder.memory.emit(
                Slice(name_of(node), (source,), sized(axis, 1), starts, (1,) * len(shape))
            )
        if rows:
            parts = (*map(rows.__getitem__, leading), source, *map(rows.__getitem__, trailing))
            source = builder.memory.emit(Concat(name_of(node), parts, sized(axis, total), axis))
    return source


def _refusal(node: ir.Node, _: Arithmetic) -> str | None:
    pads = constant(node.inputs[1])
    return "that crops" if pads is not None and pads.min() < 0 else None


LOWERINGS = {"Pad": OpLowering(_lower_pad, (Pad, FilledPad, ReflectPad, Slice, Concat), _refusal, keeps_scale=True)}
