"""Convolutions and fully connected layers."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import product
from typing import Any, Literal

import numpy as np
import onnx_ir as ir
from numpy.lib.stride_tricks import sliding_window_view

from bittrue._device.program.arithmetic import Arithmetic, FixedPoint
from bittrue._device.program.builder import OpLowering, ProgramBuilder
from bittrue._device.program.layout import View, as_image
from bittrue._device.program.operation import Computation, OpHeader, Tensor
from bittrue._device.program.windows import padded
from bittrue._graph.core.access import attribute, constant, static_shape
from bittrue._graph.core.traits import RESHAPES, is_op
from bittrue._graph.patterns.layers import as_layer
from bittrue._graph.patterns.windows import Window, window_of
from bittrue._numerics.fixed_point import Scaling, once_rounding, shorten, split_factor, twice_rounding
from bittrue._support.arrays import Array


@dataclass(frozen=True, eq=False)
class LinearOp(Computation):
    """A convolution or dense layer, with weights as [output channel, row, column, input channel of the group]."""

    kind: Literal["Conv", "DepthwiseConv", "TransposedConv", "Dense"]
    window: Window
    weights: Tensor
    bias: Tensor
    bias_shift: int  # brings the bias up to the accumulator's scale
    largest_sum: int  # the accumulator's largest magnitude, for any input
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

    @property
    def label(self) -> str:
        return self.kind

    def run(self, *inputs: Array) -> Array:
        (codes,) = inputs
        # Floats multiply far faster, and are exact while every partial sum fits their mantissa.
        exact: np.dtype[Any] = np.dtype(
            "f4" if self.largest_sum < 1 << 24 else "f8" if self.largest_sum < 1 << 53 else "i8"
        )
        window, weights = self.window, self.weights.values.astype(exact)
        source = codes.astype(exact) - self.inputs[0].zero_point
        if self.kind == "Dense":
            sums = source @ weights[:, 0, 0].T
        elif self.kind == "TransposedConv":
            spread = padded(np.zeros(self.output.shape, exact), window)
            for row, column, pixels in _taps(spread, window):
                pixels += source @ weights[:, row, column].T
            sums = spread[:, window.before[0] :, window.before[1] :][:, : window.area[0], : window.area[1]]
        elif self.kind == "DepthwiseConv":
            source, sums = (
                padded(source.repeat(len(weights) // self.groups, axis=-1), window),
                np.zeros(self.output.shape, exact),
            )
            for row, column, pixels in _taps(source, window):
                sums += pixels * weights[:, row, column, 0]
        else:
            (down, across), (tall, wide) = window.strides, window.dilations
            patches = sliding_window_view(padded(source, window), window.reach, (1, 2))[
                :, ::down, ::across, :, ::tall, ::wide
            ]
            patches = patches.reshape(*patches.shape[:3], self.groups, -1, *window.kernel).transpose(
                3, 0, 1, 2, 5, 6, 4
            )
            matrix = weights.reshape(self.groups, -1, weights[0].size).transpose(0, 2, 1)
            sums = (patches.reshape(self.groups, -1, weights[0].size) @ matrix).transpose(1, 0, 2)
        totals = sums.astype(np.int64).reshape(self.output.shape) + (
            self.bias.values.astype(np.int64) << self.bias_shift
        )
        return self.scaling.apply(totals) + self.output.zero_point


def _taps(images: Array, window: Window) -> Iterator[tuple[int, int, Array]]:
    """For each kernel position, a view of the input pixels that it multiplies."""
    (down, across), (rows, columns) = window.strides, window.stops
    for row, column in product(*map(range, window.kernel)):
        top, left = row * window.dilations[0], column * window.dilations[1]
        yield row, column, images[:, top::down, left::across][:, :rows, :columns]


def _lower_convolution(builder: ProgramBuilder, node: ir.Node) -> View:
    head = builder.head(node, (builder.image(node),), as_image(static_shape(node.outputs[0])))
    return builder.emit_image(_layer(builder, node, head, window_of(node), slice(None)), node)


def _lower_dense(builder: ProgramBuilder, node: ir.Node) -> View:
    """Where an image was flattened for this layer, its weights are reordered instead of the image."""
    view, value, columns = builder.read(node), node.inputs[0], np.arange(static_shape(node.inputs[0])[1])
    source = builder.memory.arranged(view, (0, 1))
    while value is not None and (before := value.producer()) is not None and is_op(before, *RESHAPES):
        value = before.inputs[0]
        earlier = builder.views.get(value) if value is not None else None
        if earlier is None or not earlier.tensor.qparams.same_as(source.qparams):
            break
        places = np.arange(source.size).reshape(earlier.shape).transpose(earlier.order).reshape(source.shape)
        if (places == places[:1] + len(columns) * np.arange(len(places))[:, None]).all():
            source, columns = builder.memory.shaped(earlier.tensor, source.shape), places[0]
    shape = static_shape(node.outputs[0])
    op = _layer(builder, node, builder.head(node, (source,), shape), Window((1, 1), (1, 1), (1, 1)), columns)
    return View(builder.memory.emit(op), shape, (0, 1))


def _layer(builder: ProgramBuilder, node: ir.Node, head: OpHeader, window: Window, columns: Array | slice) -> LinearOp:
    layer = as_layer(node)
    assert layer is not None
    (source,), weights, bias = head.inputs, builder.constant(layer.weight), builder.constant(layer.bias)
    codes = layer.to_matrix(weights.values)[..., columns].reshape(layer.output_channels, *window.kernel, -1)
    weights = replace(weights, shape=codes.shape, codes=codes)
    shift = round(math.log2(bias.qparams.scale.flat[0] / (source.scale * weights.qparams.scale.flat[0].item())))
    largest = largest_sum(source, weights, bias, shift)
    scaling = product_scaling(builder.arithmetic, source, weights, head.output)
    if not layer.is_convolution:
        return LinearOp(*head, "Dense", window, weights, bias, shift, largest, scaling)
    if layer.is_transposed:
        return LinearOp(*head, "TransposedConv", window, weights, bias, shift, largest, scaling)
    depthwise = layer.groups == layer.input_channels > 1
    return LinearOp(*head, "DepthwiseConv" if depthwise else "Conv", window, weights, bias, shift, largest, scaling)


def largest_sum(source: Tensor, weights: Tensor, bias: Tensor, bias_shift: int = 0) -> int:
    limits = np.iinfo(source.dtype)
    swing: int = max(limits.max - source.zero_point, source.zero_point - limits.min)
    sums: list[int] = np.abs(weights.values.reshape(weights.shape[0], -1).astype(np.int64)).sum(axis=1).tolist()
    starts: list[int] = bias.values.tolist()
    return max(swing * total + (abs(start) << bias_shift) for total, start in zip(sums, starts, strict=True))


def product_scaling(arithmetic: Arithmetic, source: Tensor, weights: Tensor, result: Tensor) -> Scaling:
    factor = source.scale * weights.qparams.scale.astype(np.float64) / result.scale
    if isinstance(arithmetic, FixedPoint):
        return arithmetic.scaling(factor)
    multiplier, exponent = split_factor(factor)
    if source.dtype.itemsize == 1:
        return twice_rounding(multiplier, exponent)
    return once_rounding(shorten(multiplier), 15 - exponent)


def _refusal(node: ir.Node, _: Arithmetic) -> str | None:
    layer = as_layer(node)
    if layer is None or not all(np.isfinite(constant(value)).all() for value in node.inputs[1:]):  # type: ignore[arg-type]
        return "without constant, finite weights"
    if layer.is_transposed and (layer.groups > 1 or max(attribute(node, "dilations", [1])) > 1):
        return "with dilation, or with groups of quantized weights"
    return "in three dimensions" if len(static_shape(node.inputs[0])) > 4 else None


LOWERINGS = {
    **dict.fromkeys(
        ("Conv", "ConvTranspose"), OpLowering(_lower_convolution, (LinearOp,), _refusal, reads_images=True)
    ),
    "Gemm": OpLowering(_lower_dense, (LinearOp,), _refusal),
}
