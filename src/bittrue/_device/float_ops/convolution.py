"""Convolutions in float, over up to three spatial axes."""

import math
from functools import reduce

import numpy as np
import onnx_ir as ir

from bittrue._device.float_ops.builder import FloatBuilder, FloatLowering, NoKernelError
from bittrue._device.float_ops.movement import padded, taken
from bittrue._device.float_ops.windows import Geometry, axis_options, channels_last_image, geometry_of, stored_shape
from bittrue._device.program.layout import View, channels_last
from bittrue._device.program.operation import Shape, Tensor
from bittrue._graph.core.access import attribute, constant, input_at, static_shape
from bittrue._support.arrays import Array

_HYBRID_CONV_VERSION = 5  # the first with a scale for each channel


def _kernel(floats: FloatBuilder, node: ir.Node, order: str, plane: int | None = None) -> Tensor:
    """The weights with their axes in `order`: 0 and 1 for ONNX's first two, and a dot for the spatial ones.

    `plane` picks one depth of a three-dimensional kernel.
    """

    def axes(rank: int) -> Shape:
        return tuple(at for one in order for at in (range(2, rank) if one == "." else [int(one)]))

    def arrange(array: Array) -> Array:
        array = array[:, :, None] if array.ndim == 3 else array if plane is None else array[:, :, plane]
        return array.transpose(axes(array.ndim))

    if constant(node.inputs[1]) is not None:
        return (floats.stored_weights if floats.is_dynamic else floats.weights)(node.inputs[1], arrange)
    view = floats.read(node, 1)
    view = view if plane is None else taken(floats, view, 2, np.array([plane]))
    if len(view.shape) == 3 or plane is not None:
        view = floats.reshaped(view, (*view.shape[:2], *(1, *view.shape[2:])[-2:]))
    return floats.memory.arranged(view, axes(len(view.shape)))


def _bias(floats: FloatBuilder, node: ir.Node) -> Tensor:
    if input_at(node, 2) is None:
        return floats.literal(np.zeros(static_shape(node.outputs[0])[1], np.float32)).tensor
    return floats.plain(floats.read(node, 2))


def _convolution(floats: FloatBuilder, node: ir.Node) -> View:
    x, window, shape = floats.read(node), geometry_of(node), static_shape(node.outputs[0])
    if len(shape) == 5 and attribute(node, "group", 1) > 1:
        return _grouped_conv_3d(floats, node, padded(floats, x, window.sides), window)
    source = channels_last_image(floats, x if window.is_same else padded(floats, x, window.sides))
    result = _convolve(floats, node, source, stored_shape(shape), "SAME" if window.is_same else "VALID")
    return View(result, shape, channels_last(len(shape)))


def _grouped_conv_3d(floats: FloatBuilder, node: ir.Node, x: View, window: Geometry) -> View:
    """CONV_3D has no groups, so this sums a two-dimensional convolution for each depth of the kernel."""
    shape, parts = static_shape(node.outputs[0]), []
    count, *area = shape[0] * shape[2], *shape[3:]
    for plane in range(window.kernel[0]):
        planes = taken(floats, x, 2, plane * window.dilations[0] + window.strides[0] * np.arange(shape[2]))
        images = floats.memory.shaped(channels_last_image(floats, planes), (count, *x.shape[3:], x.shape[1]))
        result = _convolve(floats, node, images, (count, *area, shape[1]), "VALID", plane)
        parts.append(View(result, shape, channels_last(5)))
    return reduce(floats.add, parts)


def _convolve(
    floats: FloatBuilder, node: ir.Node, source: Tensor, shape: Shape, padding: str, plane: int | None = None
) -> Tensor:
    window, groups, axes = geometry_of(node), attribute(node, "group", 1), slice(plane is not None, None)
    fields = axis_options("stride{}", window.strides[axes]) | axis_options("dilation{}Factor", window.dilations[axes])
    kind, options, order = ("CONV_3D", "Conv3D", ".10") if len(shape) == 5 else ("CONV_2D", "Conv2D", "0.1")
    if groups == source.shape[-1] > 1:
        kind, options, order = "DEPTHWISE_CONV_2D", "DepthwiseConv2D", "1.0"
        fields["depthMultiplier"] = shape[-1] // groups
    weights = _kernel(floats, node, order, plane)
    bias = floats.literal(np.zeros(shape[-1], np.float32)).tensor if plane else _bias(floats, node)
    version, macs = _HYBRID_CONV_VERSION if floats.is_dynamic else 1, math.prod(shape[:-1]) * weights.size
    return floats.emit(
        kind, [source, weights, bias], shape, None, options, version=version, macs=macs, padding=padding, **fields
    )


def _transposed_convolution(floats: FloatBuilder, node: ir.Node) -> View:
    x, window, shape = floats.read(node), geometry_of(node), static_shape(node.outputs[0])
    if attribute(node, "group", 1) > 1 or window.dilations.max() > 1:
        raise NoKernelError("ConvTranspose with dilation, or with groups of computed or quantized weights")
    whole = shape if window.is_same else (*shape[:2], *np.maximum(window.span, window.before + window.area).tolist())
    kind, options, order = "TRANSPOSE_CONV", "TransposeConv", "1.0"
    if len(shape) == 5:
        kind, options, order = "CONV_3D_TRANSPOSE", "Conv3D", ".10"
    weights = _kernel(floats, node, order)
    result = floats.emit(
        kind,
        [floats.sizes(stored_shape(whole)), weights, channels_last_image(floats, x), _bias(floats, node)],
        stored_shape(whole),
        "float32",
        options,
        version=1 if len(shape) == 5 else 3,  # the first with a bias
        macs=math.prod(x.shape) // x.shape[1] * weights.size,
        padding="SAME" if window.is_same else "VALID",
        **axis_options("stride{}", window.strides),
    )
    view = View(result, whole, channels_last(len(shape)))
    for axis in range(2, len(shape)):
        if whole[axis] != shape[axis]:
            view = taken(floats, view, axis, window.before[axis - 2] + np.arange(shape[axis]))
    return view


LOWERINGS: dict[str, FloatLowering] = {"Conv": _convolution, "ConvTranspose": _transposed_convolution}
