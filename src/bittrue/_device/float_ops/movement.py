"""Operators that copy, select or rearrange values, in float or on indices."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from bittrue._device.float_ops.builder import Builtin, FloatBuilder, FloatLowering, NoKernelError, as_view, required
from bittrue._device.ops import LOWERINGS as INTEGER_LOWERINGS
from bittrue._device.program.layout import View, permuted
from bittrue._device.program.unquantized import is_quantized
from bittrue._graph.core.access import attribute, constant, input_at, static_shape
from bittrue._graph.core.traits import RESHAPES
from bittrue._graph.patterns.layers import is_embedding
from bittrue._numerics.formats import QParams
from bittrue._support.arrays import Array

_BYTE_GATHER_VERSION = 2
_BROADCAST_VERSION = 2  # LiteRT registers no earlier one


def _as_in_integer(floats: FloatBuilder, node: ir.Node) -> View | list[View]:
    for at in range(1, len(node.inputs)) if node.op_type == "Slice" else ():
        if node.inputs[at] is not None:
            required(node, at)
    return INTEGER_LOWERINGS[node.op_type].lower(floats, node)


def taken(floats: FloatBuilder, x: View, axis: int, indices: Array) -> View:
    """Select the entries at constant indices of one axis."""
    shape = tuple(len(indices) if at == axis else size for at, size in enumerate(x.shape))
    inputs = [floats.memory.arranged(x, x.order), floats.sizes(indices)]
    result = floats.emit("GATHER", inputs, permuted(shape, x.order), None, "Gather", axis=x.order.index(axis))
    return View(result, shape, x.order)


def padded(floats: FloatBuilder, x: View, sides: Array, fill: View | None = None) -> View:
    """`sides` is [axis, (before, after)]."""
    if not sides.any():
        return x
    shape = tuple((x.shape + sides.sum(axis=1)).tolist())
    inputs = [floats.memory.arranged(x, x.order), floats.sizes(sides[list(x.order)])]
    inputs += [] if fill is None else [floats.plain(fill)]
    return View(floats.emit("PAD" if fill is None else "PADV2", inputs, permuted(shape, x.order)), shape, x.order)


def _pad(floats: FloatBuilder, node: ir.Node) -> View:
    x, mode = floats.read(node), attribute(node, "mode", "constant")
    sides = np.zeros((len(x.shape), 2), int)
    sides[slice(None) if input_at(node, 3) is None else required(node, 3)] = required(node, 1).reshape(2, -1).T
    for axis in np.flatnonzero((sides < 0).any(axis=1)).tolist():
        before, after = np.minimum(sides[axis], 0)
        x = taken(floats, x, axis, np.arange(-before, x.shape[axis] + after))
    sides = np.maximum(sides, 0)
    if mode == "constant":
        zeros = input_at(node, 2) is None or np.array_equal(constant(node.inputs[2]), 0)  # type: ignore[arg-type]
        return padded(floats, x, sides, None if zeros else floats.reshaped(floats.read(node, 2), ()))
    if mode == "reflect":
        shape = static_shape(node.outputs[0])
        inputs = [floats.memory.arranged(x, x.order), floats.sizes(sides[list(x.order)])]
        return View(floats.emit("MIRROR_PAD", inputs, permuted(shape, x.order), None, "MirrorPad"), shape, x.order)
    for axis in np.flatnonzero(sides.any(axis=1)).tolist():
        x = taken(floats, x, axis, np.pad(np.arange(x.shape[axis]), sides[axis], mode))
    return x


def _indices(floats: FloatBuilder, node: ir.Node, lengths: int | Sequence[int]) -> View:
    """A node's indices with negative ones wrapped, since TFLite refuses those."""
    if (array := constant(node.inputs[1])) is not None:
        return floats.literal(array % lengths, np.int32)
    return floats.map("FLOOR_MOD", floats.cast(floats.read(node, 1), "int32"), np.asarray(lengths))


def _gather(floats: FloatBuilder, node: ir.Node) -> View:
    lengths, count = static_shape(node.inputs[0]), math.prod(static_shape(node.inputs[1]))
    axis = attribute(node, "axis", 0) % len(lengths)
    shape = (*lengths[:axis], count, *lengths[axis + 1 :])  # LiteRT's GPU delegate takes only a vector of indices
    indices = floats.memory.shaped(floats.plain(_indices(floats, node, lengths[axis])), (count,))
    table = floats.stored_weights(node.inputs[0], np.asarray) if is_embedding(node) else floats.plain(floats.read(node))
    if not is_quantized(table):
        return as_view(floats.emit("GATHER", [table, indices], shape, None, "Gather", axis=axis))
    # Only the rows that are asked for become floats. GATHER takes one scale, so each row's is applied afterwards.
    steps = QParams(replace(table.qparams.format, bits=8, axis=None), np.ones((), np.float32), np.zeros((), np.int8))
    rows = floats.memory.tensor(f"{table.name}_rows", shape, steps)
    inputs = (replace(table, qparams=steps), indices)
    floats.memory.emit(Builtin(table.name, inputs, (rows,), "GATHER", "Gather", {}, _BYTE_GATHER_VERSION))
    scales = floats.literal(np.broadcast_to(table.qparams.scale, lengths[0])[:, None]).tensor
    factors = floats.emit("GATHER", [scales, indices], (*shape[:-1], 1), None, "Gather")
    return floats.mul(floats.requantized(as_view(rows), scales.qparams, node), as_view(factors))


def _element_places(floats: FloatBuilder, node: ir.Node, x: View) -> View:
    """The indices as flat positions in x."""
    shape = static_shape(node.inputs[1])
    axis = attribute(node, "axis", 0) % len(shape)
    strides = [math.prod(x.shape[at + 1 :]) for at in range(len(shape))]
    starts = sum(place * strides[at] * (at != axis) for at, place in enumerate(np.indices(shape, sparse=True)))
    return floats.add(floats.mul(_indices(floats, node, x.shape[axis]), strides[axis]), np.asarray(starts))


def _gather_elements(floats: FloatBuilder, node: ir.Node) -> View:
    x, shape = floats.read(node), static_shape(node.outputs[0])
    places = _element_places(floats, node, x)
    flat = floats.plain(floats.reshaped(x, (math.prod(x.shape),)))
    return as_view(floats.emit("GATHER", [flat, floats.plain(places)], shape, None, "Gather"))


def _gather_nd(floats: FloatBuilder, node: ir.Node) -> View:
    if attribute(node, "batch_dims"):
        raise NoKernelError("GatherND with batch axes")
    x = floats.read(node)
    indices = _indices(floats, node, x.shape[: static_shape(node.inputs[1])[-1]])
    return as_view(floats.emit("GATHER_ND", [floats.plain(x), floats.plain(indices)], static_shape(node.outputs[0])))


def summed_at(floats: FloatBuilder, places: View, values: View, shape: Sequence[int]) -> View:
    """Scatter-add the values into zeros, at flat positions."""
    count = math.prod(values.shape)
    inputs = [floats.reshaped(floats.cast(places, "int32"), (count, 1)), floats.reshaped(values, (count,))]
    size = [math.prod(shape)]
    sums = floats.emit("SCATTER_ND", [*map(floats.plain, inputs), floats.sizes(size)], size, values.tensor.dtype)
    return floats.reshaped(as_view(sums), shape)


def written_at(floats: FloatBuilder, places: View, values: View, x: View) -> View:
    """Scatter values to flat positions. Values for the same position must be equal, since their mean is taken."""
    ones = floats.literal(np.ones(values.shape, np.float32))
    sums, hits = (summed_at(floats, places, one, x.shape) for one in (floats.cast(values, "float32"), ones))
    means = floats.cast(floats.div(sums, floats.map("MAXIMUM", hits, 1)), x.tensor.dtype)
    return floats.map("SELECT_V2", floats.map("GREATER", hits, 0, dtype="bool"), means, x)


def _scattered(floats: FloatBuilder, node: ir.Node, x: View, places: View) -> View:
    reduction, updates = attribute(node, "reduction", "none"), floats.read(node, 2)
    if reduction not in ("none", "add"):
        raise NoKernelError(f"{node.op_type} that reduces by {reduction}")
    if reduction == "add":
        return floats.add(x, summed_at(floats, places, updates, x.shape))
    return written_at(floats, places, updates, x)


def _scatter_elements(floats: FloatBuilder, node: ir.Node) -> View:
    return _scattered(floats, node, x := floats.read(node), _element_places(floats, node, x))


def _scatter_nd(floats: FloatBuilder, node: ir.Node) -> View:
    if attribute(node, "reduction", "none") == "none" and constant(node.inputs[1]) is not None:
        return _assigned(floats, node)
    x, depth = floats.read(node), static_shape(node.inputs[1])[-1]
    strides = np.array([math.prod(x.shape[axis + 1 :]) for axis in range(depth)])
    starts = floats.reduce("SUM", floats.mul(_indices(floats, node, x.shape[:depth]), strides), [-1])
    return _scattered(floats, node, x, floats.add(starts, np.arange(strides[-1])))


def _assigned(floats: FloatBuilder, node: ir.Node) -> View:
    """An assignment to a slice, as exporters write it: each value is taken from the data or from the updates."""
    x, indices, updates = floats.read(node), required(node, 1), floats.read(node, 2)
    sizes = math.prod(x.shape), math.prod(updates.shape)
    places = np.arange(sizes[0]).reshape(x.shape)
    places[tuple(np.moveaxis(indices, -1, 0))] = sizes[0] + np.arange(sizes[1]).reshape(updates.shape)
    parts = [floats.plain(floats.reshaped(view, (size,))) for view, size in zip((x, updates), sizes, strict=True)]
    both = floats.emit("CONCATENATION", parts, (sum(sizes),), None, "Concatenation")
    return as_view(floats.emit("GATHER", [both, floats.sizes(places)], x.shape, None, "Gather"))


def _expand(floats: FloatBuilder, node: ir.Node) -> View:
    x, shape = floats.read(node), static_shape(node.outputs[0])
    x = floats.reshaped(x, (1,) * (len(shape) - len(x.shape)) + x.shape)
    if x.shape == shape:
        return x
    inputs = [floats.memory.arranged(x, x.order), floats.sizes(stored := permuted(shape, x.order))]
    return View(floats.emit("BROADCAST_TO", inputs, stored, version=_BROADCAST_VERSION), shape, x.order)


def _tile(floats: FloatBuilder, node: ir.Node) -> View:
    x, shape = floats.read(node), static_shape(node.outputs[0])
    inputs = [floats.memory.arranged(x, x.order), floats.sizes(required(node, 1)[list(x.order)])]
    return View(floats.emit("TILE", inputs, permuted(shape, x.order)), shape, x.order)


def _filled(floats: FloatBuilder, node: ir.Node) -> View:
    value = attribute(node, "value")
    return floats.literal(np.full(required(node, 0), np.float32(0) if value is None else value.numpy().ravel()[0]))


def _one_hot(floats: FloatBuilder, node: ir.Node) -> View:
    shape = static_shape(node.outputs[0])
    off, on = (taken(floats, floats.read(node, 2), 0, np.array([at])) for at in (0, 1))
    axis = attribute(node, "axis", -1) % len(shape)
    chosen = floats.reshaped(floats.cast(floats.read(node), "int32"), (*shape[:axis], 1, *shape[axis + 1 :]))
    places = np.indices(shape, sparse=True)[axis]
    hits = [floats.map("EQUAL", chosen, one, dtype="bool") for one in (places, places - shape[axis])]
    return floats.map("SELECT_V2", floats.map("LOGICAL_OR", *hits), on, off)


LOWERINGS: dict[str, FloatLowering] = {
    **dict.fromkeys((*RESHAPES, "Identity", "Transpose", "DepthToSpace", "SpaceToDepth"), _as_in_integer),
    **dict.fromkeys(("Slice", "Split", "Concat"), _as_in_integer),
    "Pad": _pad,
    "Gather": _gather,
    "GatherElements": _gather_elements,
    "GatherND": _gather_nd,
    "ScatterND": _scatter_nd,
    "ScatterElements": _scatter_elements,
    "Expand": _expand,
    "Tile": _tile,
    "ConstantOfShape": _filled,
    "OneHot": _one_hot,
    "Range": lambda floats, node: floats.literal(np.arange(*(required(node, at).item() for at in range(3)))),
}
