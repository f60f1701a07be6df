"""Operators that copy or rearrange values without changing them."""

from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from bittrue._device.program.arithmetic import Arithmetic, Tflite
from bittrue._device.program.builder import OpLowering, ProgramBuilder
from bittrue._device.program.layout import View, channels_last, permuted, plain
from bittrue._device.program.operation import Op, Shape
from bittrue._graph.core.access import attribute, constant, input_at, name_of, static_shape
from bittrue._graph.core.traits import RESHAPES, is_op
from bittrue._support.arrays import Array

_MAX_STRIDED_AXES = 4  # of TFLite's STRIDED_SLICE


@dataclass(frozen=True, eq=False)
class Slice(Op):
    starts: Shape
    steps: Shape

    def run(self, *inputs: Array) -> Array:
        (codes,) = inputs
        strided = codes[tuple(slice(start, None, step) for start, step in zip(self.starts, self.steps, strict=True))]
        return strided[tuple(map(slice, self.output.shape))]


@dataclass(frozen=True, eq=False)
class Pad(Op):
    """Padding with the zero point."""

    before: Shape

    def run(self, *inputs: Array) -> Array:
        (codes,) = inputs
        after = np.subtract(self.output.shape, codes.shape) - self.before
        return np.pad(codes, list(zip(self.before, after, strict=True)), constant_values=self.output.zero_point)


@dataclass(frozen=True, eq=False)
class Concat(Op):
    axis: int

    def run(self, *codes: Array) -> Array:
        return np.concatenate(codes, self.axis)


def _lower_reshape(builder: ProgramBuilder, node: ir.Node) -> View:
    return builder.memory.reshaped(builder.read(node), static_shape(node.outputs[0]))


def _lower_transpose(builder: ProgramBuilder, node: ir.Node) -> View:
    view = builder.read(node)
    return view.transposed(attribute(node, "perm", plain(len(view.shape))[::-1]))


def _lower_blocks(builder: ProgramBuilder, node: ir.Node) -> View:
    view, block = builder.read(node), attribute(node, "blocksize")
    batch, channels, rows, columns = view.shape
    is_depth_first = attribute(node, "mode", "DCR") == "DCR"
    if is_op(node, "SpaceToDepth"):
        shape = (batch, channels, rows // block, block, columns // block, block)
        axes = (0, 3, 5, 1, 2, 4) if is_depth_first else (0, 1, 3, 5, 2, 4)
    elif is_depth_first:
        shape, axes = (batch, block, block, channels // block**2, rows, columns), (0, 3, 4, 1, 5, 2)
    else:
        shape, axes = (batch, channels // block**2, block, block, rows, columns), (0, 1, 4, 2, 5, 3)
    blocks = builder.memory.reshaped(view, shape).transposed(axes)
    order = (0, 4, 5, 1, 2, 3) if is_op(node, "SpaceToDepth") else (0, 2, 3, 4, 5, 1)
    return View(builder.memory.arranged(blocks, order), static_shape(node.outputs[0]), channels_last(4))


def _lower_slice(builder: ProgramBuilder, node: ir.Node) -> View:
    view = builder.read(node)
    starts, steps = [0] * len(view.shape), [1] * len(view.shape)
    begins, ends, axes, strides = (constant(input_at(node, index)) for index in range(1, 5))
    assert begins is not None
    assert ends is not None
    for at, axis in enumerate(range(len(begins)) if axes is None else axes):
        cut = slice(max(begins[at], -view.shape[axis]), ends[at], 1 if strides is None else strides[at])
        starts[axis], _, steps[axis] = cut.indices(view.shape[axis])
    return _sliced(builder, node, view, node.outputs[0], starts, steps)


def _sliced(
    builder: ProgramBuilder, node: ir.Node, view: View, result: ir.Value, starts: list[int], steps: list[int]
) -> View:
    source, shape, order = builder.memory.arranged(view, view.order), static_shape(result), view.order
    part = builder.moved(source, result, permuted(shape, order))
    op = Slice(name_of(node), (source,), (part,), permuted(starts, order), permuted(steps, order))
    return View(builder.memory.emit(op), shape, order)


def _lower_split(builder: ProgramBuilder, node: ir.Node) -> list[View]:
    """Lower to one slice for each output, so that an unused output costs nothing."""
    view = builder.read(node)
    axis, rank = attribute(node, "axis", 0) % len(view.shape), len(view.shape)
    views, starts = [], [0] * rank
    for value in node.outputs:
        if value.name:
            views.append(_sliced(builder, node, view, value, starts, [1] * rank))
        starts[axis] += static_shape(value)[axis]
    return views


def _lower_concat(builder: ProgramBuilder, node: ir.Node) -> View:
    (views, lead), qparams = builder.operands(node), builder.qparams(builder.written(node)[0])
    parts = tuple(builder.aligned(builder.requantized(view, qparams, node), lead) for view in views)
    joined = builder.moved(parts[0], node.outputs[0], permuted(lead.shape, lead.order))
    axis = lead.order.index(attribute(node, "axis") % len(lead.shape))
    return replace(lead, tensor=builder.memory.emit(Concat(name_of(node), parts, (joined,), axis)))


def _slice_refusal(node: ir.Node, arithmetic: Arithmetic) -> str | None:
    steps = constant(input_at(node, 4))
    strided = steps is not None and (steps != 1).any()
    if strided and isinstance(arithmetic, Tflite) and len(static_shape(node.inputs[0])) > _MAX_STRIDED_AXES:
        return f"on more than {_MAX_STRIDED_AXES} axes"
    return None


LOWERINGS = {
    **dict.fromkeys(RESHAPES, OpLowering(_lower_reshape, keeps_scale=True, moves_axes=True, max_tflite_axes=None)),
    "Identity": OpLowering(_lower_reshape, keeps_scale=True, max_tflite_axes=None),
    **dict.fromkeys(("DepthToSpace", "SpaceToDepth"), OpLowering(_lower_blocks, keeps_scale=True, reads_images=True)),
    "Transpose": OpLowering(_lower_transpose, keeps_scale=True, moves_axes=True),
    "Slice": OpLowering(_lower_slice, (Slice,), _slice_refusal, keeps_scale=True),
    "Split": OpLowering(_lower_split, (Slice,), keeps_scale=True),
    "Concat": OpLowering(_lower_concat, (Concat,), keeps_scale=True),
}
