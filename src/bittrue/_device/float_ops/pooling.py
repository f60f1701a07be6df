"""Pooling and its inverses in float, over up to three spatial axes."""

import math
from functools import partial

import numpy as np
import onnx_ir as ir

from bittrue._device.float_ops.builder import FloatBuilder, FloatLowering, as_view, required
from bittrue._device.float_ops.elementwise import raised
from bittrue._device.float_ops.movement import padded, taken, written_at
from bittrue._device.float_ops.reductions import first_position
from bittrue._device.float_ops.windows import Geometry, axis_options, channels_last_image, geometry_of
from bittrue._device.program.layout import View, channels_last
from bittrue._graph.core.access import attribute, input_at, static_shape
from bittrue._graph.core.traits import is_op
from bittrue._graph.patterns.windows import stated_padding


def _patches(floats: FloatBuilder, x: View, window: Geometry) -> View:
    """The windows of a padded image, as [batch, channel, output position, kernel position]."""
    places = np.ravel_multi_index(tuple(window.coordinates), x.shape[2:])
    flat = floats.reshaped(x, (*x.shape[:2], math.prod(x.shape[2:])))
    return floats.reshaped(taken(floats, flat, 2, places.ravel()), (*x.shape[:2], *places.shape))


def _max_pool_indices(floats: FloatBuilder, node: ir.Node, patches: View, window: Geometry) -> View:
    """MaxPool's second output: the flat position of each maximum in the input."""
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


def _col2im(floats: FloatBuilder, node: ir.Node) -> View:
    """Values that fall on the padding are summed in a spare row, which is dropped."""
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
    inside = Geometry(area, stops, kernel, strides, dilations, before, span).coordinates - before[:, None, None]
    is_inside, size = ((inside >= 0) & (inside < area[:, None, None])).all(axis=0), int(area.prod())
    places = np.where(is_inside, np.ravel_multi_index(tuple(inside), tuple(area), "clip"), size).T
    rows = floats.plain(floats.reshaped(x, (batch * channels, places.size)).transposed((1, 0)))
    shape = (size + 1, batch * channels)
    sums = floats.emit(
        "SCATTER_ND", [floats.sizes(places.reshape(-1, 1)), rows, floats.sizes(shape)], shape, rows.dtype
    )
    return taken(floats, as_view(sums), 0, np.arange(size)).transposed((1, 0))


def _lp_pool(floats: FloatBuilder, node: ir.Node) -> View:
    window, power = geometry_of(node), attribute(node, "p", 2)
    powers = raised(floats, floats.map("ABS", floats.read(node)), floats.literal(power, np.float32))
    sums = floats.reduce("SUM", _patches(floats, padded(floats, powers, window.sides), window), [3])
    return raised(floats, sums, floats.literal(1 / power, np.float32))


def _pool(kind: str, floats: FloatBuilder, node: ir.Node) -> View | list[View]:
    x, window, shape = floats.read(node), geometry_of(node), static_shape(node.outputs[0])
    is_average, has_indices = is_op(node, "AveragePool"), any(value.name for value in node.outputs[1:])
    x = padded(floats, x, window.sides, None if is_average else floats.literal(np.finfo(np.float32).min))
    if has_indices or window.dilations.max() > 1:  # TFLite's kernels have neither
        patches = _patches(floats, x, window)
        x = floats.reshaped(floats.reduce("MEAN" if is_average else "REDUCE_MAX", patches, [3]), shape)
        if has_indices:
            return [x, _max_pool_indices(floats, node, patches, window)]
        return _without_counted_padding(floats, node, x, window) if is_average else x

    def pooled(view: View, axes: slice) -> View:
        """Over the last one or two spatial axes, with the others among the rows of the batch."""
        stops, stored = window.stops[axes].tolist(), floats.memory.arranged(view, channels_last(len(view.shape)))
        area = [1, *view.shape[2:][axes]][-2:]
        images = floats.memory.shaped(stored, (stored.size // math.prod(area) // shape[1], *area, shape[1]))
        (height, width), result = [1, *window.kernel[axes].tolist()][-2:], (*view.shape[: -len(stops)], *stops)
        fields = axis_options("stride{}", window.strides[axes]) | {"filterHeight": height, "filterWidth": width}
        sizes = (images.shape[0], *[1, *stops][-2:], shape[1])
        found = floats.emit(kind, [images], sizes, None, "Pool2D", padding="VALID", **fields)
        return View(found, result, channels_last(len(result)))

    x = pooled(x, slice(-2, None))
    if len(shape) == 5:
        batch, channels, depth, *_ = x.shape
        planes = channels_last_image(floats, floats.reshaped(x, (batch, channels, depth, math.prod(shape[3:]))))
        fields = {"strideH": window.strides[0], "strideW": 1, "filterHeight": window.kernel[0], "filterWidth": 1}
        sizes = (batch, shape[2], *planes.shape[2:])
        x = View(floats.emit(kind, [planes], sizes, None, "Pool2D", padding="VALID", **fields), shape, channels_last(5))
    return _without_counted_padding(floats, node, x, window) if is_average else x


def _without_counted_padding(floats: FloatBuilder, node: ir.Node, x: View, window: Geometry) -> View:
    """Correct the averages of windows that overlap padding, which the kernel has always counted."""
    factors, rank = np.ones(()), len(window.area)
    counted = np.zeros((2, rank), int)
    if attribute(node, "count_include_pad"):
        counted = stated_padding(node, window.sides[2:].T)
    for axis in range(rank):
        places = window.along(axis) - window.before[axis]
        is_counted = (places >= -counted[0, axis]) & (places < window.area[axis] + counted[1, axis])
        factors = np.multiply.outer(factors, window.kernel[axis] / is_counted.sum(axis=1).clip(1))
    return x if (factors == 1).all() else floats.mul(x, factors)


LOWERINGS: dict[str, FloatLowering] = {
    "MaxPool": partial(_pool, "MAX_POOL_2D"),
    "AveragePool": partial(_pool, "AVERAGE_POOL_2D"),
    "Col2Im": _col2im,
    "LpPool": _lp_pool,
    "MaxUnpool": _unpool,
}
