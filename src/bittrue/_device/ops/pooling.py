"""Pooling and reductions."""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir
from numpy.lib.stride_tricks import sliding_window_view

from bittrue._device.program.arithmetic import Arithmetic, FixedPoint, Tflite
from bittrue._device.program.builder import OpLowering, ProgramBuilder
from bittrue._device.program.layout import View, as_image, permuted
from bittrue._device.program.operation import Computation, Op, Shape, Tensor
from bittrue._device.program.windows import padded
from bittrue._graph.core.access import constant, input_at, name_of, reduces_nothing, static_shape
from bittrue._graph.core.traits import is_op
from bittrue._graph.patterns.windows import Window, window_of
from bittrue._numerics.fixed_point import Scaling, divide_half_away, short_scaling, split_factor, twice_rounding
from bittrue._support.arrays import Array


@dataclass(frozen=True, eq=False)
class Pool(Op):
    """Max or average pooling. Padding is not counted, and an average is rounded half away from zero."""

    window: Window
    average: bool

    computes = True

    @property
    def label(self) -> str:
        return "AveragePool" if self.average else "MaxPool"

    def run(self, *inputs: Array) -> Array:
        (codes,) = inputs

        def windows(images: Array, fill: int) -> Array:
            found = sliding_window_view(padded(images, self.window, fill), self.window.kernel, (1, 2))
            return found[:, :: self.window.strides[0], :: self.window.strides[1]][
                :, : self.window.stops[0], : self.window.stops[1]
            ]

        if not self.average:
            return np.asarray(windows(codes, np.iinfo(codes.dtype).min).max(axis=(4, 5)))
        counts = windows(np.ones((1, *self.window.area, 1), np.int64), 0).sum(axis=(4, 5))
        return divide_half_away(windows(codes, 0).sum(axis=(4, 5), dtype=np.int64), counts)


@dataclass(frozen=True, eq=False)
class Mean(Computation):
    """The mean over some axes, which keep length one."""

    axes: Shape
    scaling: Scaling

    def run(self, *inputs: Array) -> Array:
        (codes,) = inputs
        return (
            self.scaling.apply(self.inputs[0].centered(codes).sum(axis=self.axes, keepdims=True))
            + self.output.zero_point
        )


def _lower_pool(builder: ProgramBuilder, node: ir.Node) -> View:
    source = builder.image(node)
    pooled = builder.moved(source, node.outputs[0], as_image(static_shape(node.outputs[0])))
    op = Pool(name_of(node), (source,), (pooled,), window_of(node), is_op(node, "AveragePool"))
    return builder.emit_image(op, node)


def _lower_mean(builder: ProgramBuilder, node: ir.Node) -> View:
    view, given = builder.read(node), constant(input_at(node, 1))
    rank = len(view.shape)
    axes = (
        (given % rank).tolist() if given is not None and given.size else range(2 * (node.op_type != "ReduceMean"), rank)
    )
    shape = tuple(1 if axis in axes else size for axis, size in enumerate(view.shape))
    source = builder.memory.arranged(view, view.order)
    head = builder.head(node, (source,), permuted(shape, view.order))
    op = Mean(*head, tuple(sorted(map(view.order.index, axes))), _mean_scaling(builder.arithmetic, source, head.output))
    return builder.memory.reshaped(View(builder.memory.emit(op), shape, view.order), static_shape(node.outputs[0]))


def _mean_scaling(arithmetic: Arithmetic, source: Tensor, result: Tensor) -> Scaling:
    count = source.size // result.size
    if isinstance(arithmetic, FixedPoint):
        spare_bits = 62 - source.qparams.format.bits - count.bit_length()  # of the 64-bit product
        return short_scaling(source.scale / result.scale / count, min(arithmetic.multiplier_bits, spare_bits))
    multiplier, exponent = split_factor(source.scale / result.scale)
    shift = min(count.bit_length() - 1, 31 + int(exponent))
    return twice_rounding(np.asarray((multiplier << shift) // count), np.asarray(exponent - shift))


def _pool_refusal(node: ir.Node, arithmetic: Arithmetic) -> str | None:
    if len(static_shape(node.inputs[0])) > 4:
        return "in three dimensions"
    if is_op(node, "GlobalMaxPool"):
        return None
    if len(node.outputs) > 1 or max(window_of(node).dilations) > 1:
        return "with dilation or indices"
    if isinstance(arithmetic, Tflite) and is_op(node, "AveragePool") and window_of(node).named_padding is None:
        return "that leaves uneven padding out of its count"
    return None


def _mean_refusal(node: ir.Node, _: Arithmetic) -> str | None:
    return "over no axis" if reduces_nothing(node) else None


LOWERINGS = {
    **dict.fromkeys(
        ("MaxPool", "AveragePool", "GlobalMaxPool"),
        OpLowering(_lower_pool, (Pool,), _pool_refusal, keeps_scale=True, reads_images=True),
    ),
    "GlobalAveragePool": OpLowering(_lower_mean, (Mean,), reads_images=True),
    "ReduceMean": OpLowering(_lower_mean, (Mean,), _mean_refusal, max_tflite_axes=4),
}
