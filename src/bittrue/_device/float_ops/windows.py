"""Convolution, pooling and resizing in float, over up to three spatial axes."""

import math
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any

import numpy as np
import onnx_ir as ir

from bittrue._device.float_ops.builder import FloatBuilder, FloatLowering, NoKernelError, as_view, required
from bittrue._device.float_ops.elementwise import raised
from bittrue._device.float_ops.linear import along_axis
from bittrue._device.float_ops.movement import padded, taken, written_at
from bittrue._device.float_ops.reductions import first_position
from bittrue._device.ops import LOWERINGS as INTEGER_LOWERINGS
from bittrue._device.program.layout import View, channels_last
from bittrue._device.program.operation import Shape, Tensor
from bittrue._graph.core.access import attribute, constant, input_at, static_shape
from bittrue._graph.core.traits import Trait, has, is_op
from bittrue._graph.patterns.windows import sampling_of, stated_padding
from bittrue._support.arrays import Array

_HYBRID_CONV_VERSION = 5  # the first with a scale for each channel


@dataclass(frozen=True)
class _Geometry:
    """A `Window` of any rank. Each array has a number for each spatial axis."""

    area: Array
    stops: Array
    kernel: Array
    strides: Array
    dilations: Array
    before: Array
    span: Array

    @property
    def is_same(self) -> bool:
        """Whether its padding is what TFLite calls SAME."""
        covers = np.array_equal(self.stops, -(-self.area // self.strides))
        return covers and np.array_equal(self.before, np.maximum(self.span - self.area, 0) // 2)

    @property
    def sides(self) -> Array:
        after = np.maximum(self.span - self.before - self.area, 0)
        return np.pad(np.stack([self.before, after], axis=1), ((2, 0), (0, 0)))

    def along(self, axis: int) -> Array:
        """[stop, place in the kernel], counted from the start of the padding."""
        starts = np.arange(self.stops[axis]) * self.strides[axis]
        return np.asarray(starts[:, None] + np.arange(self.kernel[axis]) * self.dilations[axis])

    @property
    def coordinates(self) -> Array:
        """The same for all axes at once, as [axis, stop, place in the kernel]."""
        stops, taps = (np.indices(tuple(sizes)).reshape(len(sizes), -1) for sizes in (self.stops, self.kernel))
        return np.stack([self.along(axis)[np.ix_(stops[axis], taps[axis])] for axis in range(len(stops))])


def _geometry(node: ir.Node) -> _Geometry:
    area, stops = (np.array(static_shape(value)[2:]) for value in (node.inputs[0], node.outputs[0]))
    area, stops = (stops, area) if has(node, Trait.TRANSPOSED) else (area, stops)
    if len(area) > 3:
        raise NoKernelError(f"{node.op_type} on more than three spatial axes")
    kernel = np.array(static_shape(node.inputs[1])[2:] if len(node.inputs) > 1 else attribute(node, "kernel_shape"))
    strides, dilations = (np.array(attribute(node, name, [1] * len(area))) for name in ("strides", "dilations"))
    span, mode = (stops - 1) * strides + (kernel - 1) * dilations + 1, attribute(node, "auto_pad", "NOTSET")
    before = np.array(attribute(node, "pads", [0] * len(area))[: len(area)])
    if mode.startswith("SAME") or "output_shape" in node.attributes:
        before = (np.maximum(span - area, 0) + (mode != "SAME_UPPER")) // 2
    return _Geometry(area, stops, kernel, strides, dilations, before, span)


def _stored_shape(shape: Shape) -> Shape:
    """Channels last, and one spatial axis as an image of one row."""
    return (shape[0], *[1] * (len(shape) == 3), *shape[2:], shape[1])


def _image(floats: FloatBuilder, x: View) -> Tensor:
    return floats.memory.shaped(floats.memory.arranged(x, channels_last(len(x.shape))), _stored_shape(x.shape))


def _named(pattern: str, numbers: Array) -> dict[str, Any]:
    axes = "DHW" if len(numbers) == 3 else "HW"
    return dict(zip(map(pattern.format, axes), [1, *numbers.tolist()][-len(axes) :], strict=True))


def _kernel(floats: FloatBuilder, node: ir.Node, order: str, plane: int | None = None) -> Tensor:
    """`order` names the kernel's axes: ONNX's first and second, and the spatial ones as a dot.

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
    x, window, shape = floats.read(node), _geometry(node), static_shape(node.outputs[0])
    if len(shape) == 5 and attribute(node, "group", 1) > 1:
        return _by_planes(floats, node, padded(floats, x, window.sides), window)
    source = _image(floats, x if window.is_same else padded(floats, x, window.sides))
    result = _convolve(floats, node, source, _stored_shape(shape), "SAME" if window.is_same else "VALID")
    return View(result, shape, channels_last(len(shape)))


def _by_planes(floats: FloatBuilder, node: ir.Node, x: View, window: _Geometry) -> View:
    """CONV_3D has no groups, so this sums a two-dimensional convolution for each depth of the kernel."""
    shape, parts = static_shape(node.outputs[0]), []
    count, *area = shape[0] * shape[2], *shape[3:]
    for plane in range(window.kernel[0]):
        planes = taken(floats, x, 2, plane * window.dilations[0] + window.strides[0] * np.arange(shape[2]))
        images = floats.memory.shaped(_image(floats, planes), (count, *x.shape[3:], x.shape[1]))
        result = _convolve(floats, node, images, (count, *area, shape[1]), "VALID", plane)
        parts.append(View(result, shape, channels_last(5)))
    return reduce(floats.add, parts)


def _convolve(
    floats: FloatBuilder, node: ir.Node, source: Tensor, shape: Shape, padding: str, plane: int | None = None
) -> Tensor:
    window, groups, axes = _geometry(node), attribute(node, "group", 1), slice(plane is not None, None)
    fields = _named("stride{}", window.strides[axes]) | _named("dilation{}Factor", window.dilations[axes])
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
    x, window, shape = floats.read(node), _geometry(node), static_shape(node.outputs[0])
    if attribute(node, "group", 1) > 1 or window.dilations.max() > 1:
        raise NoKernelError("ConvTranspose with dilation, or with groups of computed or quantized weights")
    whole = shape if window.is_same else (*shape[:2], *np.maximum(window.span, window.before + window.area).tolist())
    kind, options, order = "TRANSPOSE_CONV", "TransposeConv", "1.0"
    if len(shape) == 5:
        kind, options, order = "CONV_3D_TRANSPOSE", "Conv3D", ".10"
    weights = _kernel(floats, node, order)
    result = floats.emit(
        kind,
        [floats.sizes(_stored_shape(whole)), weights, _image(floats, x), _bias(floats, node)],
        _stored_shape(whole),
        "float32",
        options,
        version=1 if len(shape) == 5 else 3,  # the first with a bias
        macs=math.prod(x.shape) // x.shape[1] * weights.size,
        padding="SAME" if window.is_same else "VALID",
        **_named("stride{}", window.strides),
    )
    view = View(result, whole, channels_last(len(shape)))
    for axis in range(2, len(shape)):
        if whole[axis] != shape[axis]:
            view = taken(floats, view, axis, window.before[axis - 2] + np.arange(shape[axis]))
    return view


def _patches(floats: FloatBuilder, x: View, window: _Geometry) -> View:
    """Of a padded image, as [batch, channel, stop, place in the kernel]."""
    places = np.ravel_multi_index(tuple(window.coordinates), x.shape[2:])
    flat = floats.reshaped(x, (*x.shape[:2], math.prod(x.shape[2:])))
    return floats.reshaped(taken(floats, flat, 2, places.ravel()), (*x.shape[:2], *places.shape))


def _peak_places(floats: FloatBuilder, node: ir.Node, patches: View, window: _Geometry) -> View:
    """MaxPool's indices, which count through all axes of its input."""
    order = "F" if attribute(node, "storage_order") else "C"
    inside = window.coordinates - window.before[:, None, None]
    table = np.ravel_multi_index(tuple(inside), tuple(window.area), "clip", order)  # type: ignore[call-overload]
    taps = floats.cast(first_position("ARG_MAX", "ArgMax", floats, patches, 3), "int32")
    peaks = floats.plain(floats.add(taps, np.arange(0, table.size, table.shape[1])[:, None]))
    places = as_view(floats.emit("GATHER", [floats.sizes(table.ravel()), peaks], peaks.shape, None, "Gather"))
    return floats.add(
        places, np.arange(math.prod(peaks.shape[:2])).reshape(*peaks.shape[:2], 1, 1) * window.area.prod()
    )


def _unpool(floats: FloatBuilder, node: ir.Node) -> View:
    shape = tuple(required(node, 2).tolist()) if input_at(node, 2) else static_shape(node.outputs[0])
    zeros = floats.emit("BROADCAST_TO", [floats.literal(np.float32(0)).tensor, floats.sizes(shape)], shape, version=2)
    return written_at(floats, floats.read(node, 1), floats.read(node), as_view(zeros))


def _fold(floats: FloatBuilder, node: ir.Node) -> View:
    """Col2Im. What falls on the padding is summed in a spare row, which is dropped."""
    x, (batch, channels, *_), area, kernel = (
        floats.read(node),
        static_shape(node.outputs[0]),
        required(node, 1),
        required(node, 2),
    )
    strides, dilations = (np.array(attribute(node, name, [1] * len(area))) for name in ("strides", "dilations"))
    before, after = np.reshape(attribute(node, "pads", [0, 0] * len(area)), (2, -1))
    span = area + before + after
    stops = (span - (kernel - 1) * dilations - 1) // strides + 1
    inside = _Geometry(area, stops, kernel, strides, dilations, before, span).coordinates - before[:, None, None]
    is_inside, size = ((inside >= 0) & (inside < area[:, None, None])).all(axis=0), int(area.prod())
    places = np.where(is_inside, np.ravel_multi_index(tuple(inside), tuple(area), "clip"), size).T
    rows = floats.plain(floats.reshaped(x, (batch * channels, places.size)).transposed((1, 0)))
    shape = (size + 1, batch * channels)
    sums = floats.emit(
        "SCATTER_ND", [floats.sizes(places.reshape(-1, 1)), rows, floats.sizes(shape)], shape, rows.dtype
    )
    return taken(floats, as_view(sums), 0, np.arange(size)).transposed((1, 0))


def _norm_pool(floats: FloatBuilder, node: ir.Node) -> View:
    window, power = _geometry(node), attribute(node, "p", 2)
    powers = raised(floats, floats.map("ABS", floats.read(node)), floats.literal(power, np.float32))
    sums = floats.reduce("SUM", _patches(floats, padded(floats, powers, window.sides), window), [3])
    return raised(floats, sums, floats.literal(1 / power, np.float32))


def _pool(kind: str, floats: FloatBuilder, node: ir.Node) -> View | list[View]:
    x, window, shape = floats.read(node), _geometry(node), static_shape(node.outputs[0])
    is_average, has_indices = is_op(node, "AveragePool"), any(value.name for value in node.outputs[1:])
    x = padded(floats, x, window.sides, None if is_average else floats.literal(np.finfo(np.float32).min))
    if has_indices or window.dilations.max() > 1:  # TFLite's kernels have neither
        patches = _patches(floats, x, window)
        x = floats.reshaped(floats.reduce("MEAN" if is_average else "REDUCE_MAX", patches, [3]), shape)
        if has_indices:
            return [x, _peak_places(floats, node, patches, window)]
        return _recounted(floats, node, x, window) if is_average else x

    def pooled(view: View, axes: slice) -> View:
        """Over the last one or two spatial axes, with the others among the rows of the batch."""
        stops, stored = window.stops[axes].tolist(), floats.memory.arranged(view, channels_last(len(view.shape)))
        area = [1, *view.shape[2:][axes]][-2:]
        images = floats.memory.shaped(stored, (stored.size // math.prod(area) // shape[1], *area, shape[1]))
        (height, width), result = [1, *window.kernel[axes].tolist()][-2:], (*view.shape[: -len(stops)], *stops)
        fields = _named("stride{}", window.strides[axes]) | {"filterHeight": height, "filterWidth": width}
        sizes = (images.shape[0], *[1, *stops][-2:], shape[1])
        found = floats.emit(kind, [images], sizes, None, "Pool2D", padding="VALID", **fields)
        return View(found, result, channels_last(len(result)))

    x = pooled(x, slice(-2, None))
    if len(shape) == 5:
        batch, channels, depth, *_ = x.shape
        planes = _image(floats, floats.reshaped(x, (batch, channels, depth, math.prod(shape[3:]))))
        fields = {"strideH": window.strides[0], "strideW": 1, "filterHeight": window.kernel[0], "filterWidth": 1}
        sizes = (batch, shape[2], *planes.shape[2:])
        x = View(floats.emit(kind, [planes], sizes, None, "Pool2D", padding="VALID", **fields), shape, channels_last(5))
    return _recounted(floats, node, x, window) if is_average else x


def _recounted(floats: FloatBuilder, node: ir.Node, x: View, window: _Geometry) -> View:
    """The kernel has counted all padding, so correct the averages that should not."""
    factors, rank = np.ones(()), len(window.area)
    counted = np.zeros((2, rank), int)
    if attribute(node, "count_include_pad"):
        counted = stated_padding(node, window.sides[2:].T)
    for axis in range(rank):
        places = window.along(axis) - window.before[axis]
        is_counted = (places >= -counted[0, axis]) & (places < window.area[axis] + counted[1, axis])
        factors = np.multiply.outer(factors, window.kernel[axis] / is_counted.sum(axis=1).clip(1))
    return x if (factors == 1).all() else floats.mul(x, factors)


def _resize(floats: FloatBuilder, node: ir.Node) -> View | list[View]:
    if sampling_of(node) is not None:
        return INTEGER_LOWERINGS["Resize"].lower(floats, node)
    if attribute(node, "coordinate_transformation_mode") == "tf_crop_and_resize":
        raise NoKernelError("Resize that crops")
    x, shape = floats.read(node), static_shape(node.outputs[0])
    scales = np.zeros(len(shape), np.float32)
    if input_at(node, 3) is None:
        scales[list(attribute(node, "axes", range(len(shape))))] = required(node, 2)
    for axis, (old, new) in enumerate(zip(x.shape, shape, strict=True)):
        if old != new:
            x = along_axis(floats, x, axis, _interpolation(node, old, new, scales[axis]))
    return x


def _interpolation(node: ir.Node, old: int, new: int, scale: float) -> Array:
    """Every mode is linear along each axis, so ONNX's own reference gives the matrix."""
    from onnx.reference import ReferenceEvaluator

    feeds: dict[str, Array] = {"x": np.eye(old, dtype=np.float32)}
    feeds |= {"scales": np.array([scale, 1], np.float32)} if scale else {"sizes": np.array([new, old])}
    names = ["x", "", "scales"] if scale else ["x", "", "", "sizes"]
    attributes = [one for name, one in node.attributes.items() if name not in ("axes", "keep_aspect_ratio_policy")]
    single = ir.Node("", "Resize", [ir.Value(name=name) if name else None for name in names], attributes)
    single.outputs[0].name = "y"
    results: Any = ReferenceEvaluator(ir.serde.serialize_node(single)).run(None, feeds)
    return np.asarray(results[0])


LOWERINGS: dict[str, FloatLowering] = {
    "Conv": _convolution,
    "ConvTranspose": _transposed_convolution,
    "MaxPool": partial(_pool, "MAX_POOL_2D"),
    "AveragePool": partial(_pool, "AVERAGE_POOL_2D"),
    "Col2Im": _fold,
    "LpPool": _norm_pool,
    "MaxUnpool": _unpool,
    "Resize": _resize,
}
