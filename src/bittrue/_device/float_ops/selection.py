"""Operators with data-dependent shapes: NonZero, NonMaxSuppression and the like, and data movement after them."""

import math
from collections.abc import Callable, Sequence

import numpy as np
import onnx_ir as ir

from bittrue._device.float_ops.builder import Builtin, NoKernelError, as_view, required, shape_of
from bittrue._device.float_ops.dynamic import DynamicBuilder
from bittrue._device.program.layout import View, plain
from bittrue._device.program.operation import UNKNOWN, Shape, Tensor
from bittrue._graph.core.access import attribute, constant, input_at, name_of

_TINY = float(np.finfo(np.float32).tiny)
_CORNERS = np.array([[1, 0, 1, 0], [0, 1, 0, 1], [-0.5, 0, 0.5, 0], [0, -0.5, 0, 0.5]], np.float32)


def _places(floats: DynamicBuilder, mask: View) -> View:
    """The coordinates of the nonzero entries, as [entry, axis]."""
    flags = floats.plain(floats.cast(mask, "bool"))
    return as_view(floats.emit("WHERE", [flags], (UNKNOWN, len(mask.shape)), "int64"))


def _compress(floats: DynamicBuilder, node: ir.Node) -> View:
    x, axis = floats.read(node), attribute(node, "axis")
    x, axis = (floats.reshaped(x, (UNKNOWN,)), 0) if axis is None else (x, axis % len(x.shape))
    places = floats.reshaped(_places(floats, floats.read(node, 1)), (UNKNOWN,))
    inputs = [floats.plain(x), floats.plain(places)]
    return as_view(floats.emit("GATHER", inputs, shape_of(node.outputs[0]), None, "Gather", axis=axis))


def _suppress(floats: DynamicBuilder, node: ir.Node) -> View:
    """NonMaxSuppression. TFLite's kernel takes one class of one image, and pads its result to the maximum length."""
    boxes, scores = floats.read(node), floats.read(node, 1)
    if UNKNOWN in scores.shape[:2]:
        raise NoKernelError("NonMaxSuppression on a number of pictures or classes that depends on the data")
    most, overlap, least = (
        floats.literal(default) if input_at(node, at) is None else floats.reshaped(floats.read(node, at), ())
        for at, default in ((2, np.int32(0)), (3, np.float32(0)), (4, np.float32(-np.inf)))
    )
    if scores.shape[2] == UNKNOWN:  # UNPACK refuses an empty list, so it gets a box that is never selected
        boxes = floats.joined([boxes, floats.literal(np.zeros((scores.shape[0], 1, 4)), np.float32)], 1)
        scores = floats.joined([scores, floats.literal(np.full((*scores.shape[:2], 1), -np.inf), np.float32)], 2)
    most, count = floats.whole_numbers(most), floats.length(scores, 2)
    if most.tensor.codes is not None and count.tensor.codes is not None:
        room = max(min(most.tensor.codes.item(), count.tensor.codes.item()), 1)
        limit, ranks = floats.literal(room, np.int32), floats.literal(np.arange(room), np.int32)
    else:
        room, limit = UNKNOWN, floats.map("MAXIMUM", floats.map("MINIMUM", most, count), 1)
        ranks = as_view(floats.emit("RANGE", [floats.sizes(0), limit.tensor, floats.sizes(1)], (room,)))
    if attribute(node, "center_point_box"):
        inputs = [floats.plain(boxes), floats.literal(_CORNERS).tensor]
        boxes = as_view(floats.emit("BATCH_MATMUL", inputs, boxes.shape, None, "BatchMatMul"))
    # TFLite also suppresses at an overlap that equals the threshold.
    overlap = floats.add(floats.mul(overlap, 1 + float(np.finfo(np.float32).eps)), _TINY)
    lists, counts = [], []
    for picture, classes in zip(*(_rows(floats, node, floats.plain(view)) for view in (boxes, scores)), strict=True):
        for row in _rows(floats, node, classes):
            lists.append(floats.result((room,), "int32"))
            counts.append(floats.result((), "int32"))
            operands = (picture, row, *map(floats.plain, (limit, overlap, least)))
            kind = "NON_MAX_SUPPRESSION_V4"
            floats.memory.emit(Builtin(name_of(node), operands, (lists[-1], counts[-1]), kind, "", {}, 1))
    table, kept = (_stacked(floats, parts, scores.shape[:2]) for parts in (lists, counts))
    places = _places(floats, floats.map("LESS", ranks, floats.map("MINIMUM", kept, most), dtype="bool"))
    chosen = as_view(floats.emit("GATHER_ND", [table.tensor, places.tensor], (UNKNOWN,)))
    is_box = floats.literal([False, False, True])
    return floats.map("SELECT_V2", is_box, floats.reshaped(chosen, (UNKNOWN, 1)), floats.cast(places, "int32"))


def _rows(floats: DynamicBuilder, node: ir.Node, tensor: Tensor) -> tuple[Tensor, ...]:
    rows = tuple(floats.result(tensor.shape[1:], tensor.dtype) for _ in range(tensor.shape[0]))
    floats.memory.emit(Builtin(name_of(node), (tensor,), rows, "UNPACK", "Unpack", {"num": len(rows)}, 1))
    return rows


def _stacked(floats: DynamicBuilder, parts: Sequence[Tensor], outer: Shape) -> View:
    packed = floats.emit("PACK", parts, (len(parts), *parts[0].shape), None, "Pack", valuesCount=len(parts))
    return as_view(floats.memory.shaped(packed, (*outer, *(parts[0].shape or (1,)))))


def _shape(floats: DynamicBuilder, node: ir.Node) -> View:
    x = floats.read(node)
    return floats.lengths(x, plain(len(x.shape))[attribute(node, "start") : attribute(node, "end")])


def _count(floats: DynamicBuilder, x: View, axes: Sequence[int]) -> View:
    known = [x.shape[axis] for axis in axes]
    if UNKNOWN not in known:
        return floats.literal([math.prod(known)], np.int32)
    return floats.reduce("REDUCE_PROD", floats.lengths(x, axes), [0])


def _size(floats: DynamicBuilder, node: ir.Node) -> View:
    x = floats.read(node)
    return _count(floats, x, plain(len(x.shape)))


def _indices(floats: DynamicBuilder, node: ir.Node, lengths: View) -> Tensor:
    """A node's indices with negative ones wrapped, since TFLite refuses those."""
    indices = floats.cast(floats.read(node, 1), "int32")
    if indices.tensor.codes is not None and (indices.tensor.codes >= 0).all():
        return floats.plain(indices)
    is_negative = floats.cast(floats.map("LESS", indices, 0, dtype="bool"), "int32")
    return floats.add(indices, floats.mul(is_negative, lengths)).tensor


def _gather(floats: DynamicBuilder, node: ir.Node) -> View:
    x = floats.read(node)
    axis = attribute(node, "axis", 0) % len(x.shape)
    inputs = [floats.plain(x), _indices(floats, node, floats.length(x, axis))]
    return as_view(floats.emit("GATHER", inputs, shape_of(node.outputs[0]), None, "Gather", axis=axis))


def _gather_nd(floats: DynamicBuilder, node: ir.Node) -> View:
    x, depth = floats.read(node), shape_of(node.inputs[1])[-1]
    if attribute(node, "batch_dims") or depth == UNKNOWN:
        raise NoKernelError("GatherND with batch axes, or with indices of unknown length")
    inputs = [floats.plain(x), _indices(floats, node, floats.lengths(x, range(depth)))]
    return as_view(floats.emit("GATHER_ND", inputs, shape_of(node.outputs[0])))


def _in_shape(floats: DynamicBuilder, node: ir.Node, x: View, sizes: View) -> View:
    return as_view(floats.emit("RESHAPE", [floats.plain(x), floats.plain(sizes)], shape_of(node.outputs[0])))


def _reshape(floats: DynamicBuilder, node: ir.Node) -> View:
    x, sizes, stated = floats.read(node), floats.cast(floats.read(node, 1), "int32"), constant(node.inputs[1])
    if not attribute(node, "allowzero") and x.shape and (stated is None or 0 in stated):  # a zero copies that axis
        own = floats.lengths(x, [min(axis, len(x.shape) - 1) for axis in range(len(shape_of(node.outputs[0])))])
        sizes = floats.map("SELECT_V2", floats.map("EQUAL", sizes, 0, dtype="bool"), own, sizes)
    return _in_shape(floats, node, x, sizes)


def _flatten(floats: DynamicBuilder, node: ir.Node) -> View:
    x, axis = floats.read(node), attribute(node, "axis", 1)
    axes = plain(len(x.shape))
    return _in_shape(
        floats, node, x, floats.joined([_count(floats, x, part) for part in (axes[:axis], axes[axis:])], 0)
    )


def _squeeze(floats: DynamicBuilder, node: ir.Node) -> View:
    x = floats.read(node)
    dropped = required(node, 1) % len(x.shape) if input_at(node, 1) else np.flatnonzero(np.equal(x.shape, 1))
    return _in_shape(floats, node, x, floats.lengths(x, [axis for axis in range(len(x.shape)) if axis not in dropped]))


def _unsqueeze(floats: DynamicBuilder, node: ir.Node) -> View:
    x = floats.read(node)
    for axis in sorted((required(node, 1).ravel() % len(shape_of(node.outputs[0]))).tolist()):
        shape = (*x.shape[:axis], 1, *x.shape[axis:])
        x = as_view(floats.emit("EXPAND_DIMS", [floats.plain(x), floats.sizes(axis)], shape))
    return x


def _part(floats: DynamicBuilder, x: View, axes: Sequence[int], bounds: Sequence[View], shape: Shape) -> View:
    """`bounds` are the starts, ends and steps along `axes`. Other axes are taken whole."""
    rank, inputs = len(x.shape), [floats.plain(x)]
    places = np.full(rank, len(axes))
    places[list(axes)] = range(len(axes))
    for bound, whole in zip(bounds, (0, np.iinfo(np.int32).max - 1, 1), strict=True):
        if (numbers := floats.whole_numbers(bound)).tensor.codes is not None:
            inputs.append(floats.sizes(np.append(numbers.tensor.codes, whole)[places]))
        else:
            both = floats.joined([numbers, floats.literal([whole], np.int32)], 0)
            inputs.append(floats.emit("GATHER", [both.tensor, floats.sizes(places)], (rank,), None, "Gather"))
    return as_view(floats.emit("STRIDED_SLICE", inputs, shape, None, "StridedSlice"))


def _slice(floats: DynamicBuilder, node: ir.Node) -> View:
    (count,) = shape_of(node.inputs[1])
    axes = required(node, 3).tolist() if input_at(node, 3) else range(count)
    steps = floats.read(node, 4) if input_at(node, 4) else floats.literal([1] * len(axes))
    bounds = [floats.read(node, 1), floats.read(node, 2), steps]
    return _part(floats, floats.read(node), axes, bounds, shape_of(node.outputs[0]))


def _split(floats: DynamicBuilder, node: ir.Node) -> list[View]:
    x, axis, start, parts = floats.read(node), attribute(node, "axis", 0), 0, []
    for shape in map(shape_of, node.outputs):
        if shape[axis] == UNKNOWN:
            raise NoKernelError("Split into parts whose lengths depend on the data")
        bounds = [floats.literal([number]) for number in (start, start + shape[axis], 1)]
        parts.append(_part(floats, x, [axis], bounds, shape))
        start += shape[axis]
    return parts


def _concat(floats: DynamicBuilder, node: ir.Node) -> View:
    return floats.joined([floats.read(node, at) for at in range(len(node.inputs))], attribute(node, "axis"))


def _filled(floats: DynamicBuilder, sizes: View, value: View) -> View:
    inputs, shape = [floats.plain(floats.cast(sizes, "int32")), value.tensor], (UNKNOWN,) * sizes.shape[0]
    return as_view(floats.emit("FILL", inputs, shape, value.tensor.dtype))


def _constant_of_shape(floats: DynamicBuilder, node: ir.Node) -> View:
    value = attribute(node, "value")
    number = np.float32(0) if value is None else value.numpy().ravel()[0]
    return _filled(floats, floats.read(node), floats.literal(number))


def _expand(floats: DynamicBuilder, node: ir.Node) -> View:
    """Either side may have ones, which BROADCAST_TO does not allow."""
    x = floats.read(node)
    zeros = _filled(floats, floats.read(node, 1), floats.literal(0, x.tensor.dtype))
    return floats.map("LOGICAL_OR", zeros, x) if x.tensor.dtype == bool else floats.add(zeros, x)


def _tile(floats: DynamicBuilder, node: ir.Node) -> View:
    inputs = [floats.plain(floats.read(node, at)) for at in range(2)]
    return as_view(floats.emit("TILE", inputs, shape_of(node.outputs[0])))


def _range(floats: DynamicBuilder, node: ir.Node) -> View:
    """Range. TFLite refuses a limit before the start, where ONNX gives an empty result."""
    start, limit, step = (floats.reshaped(floats.read(node, at), ()) for at in range(3))
    if start.tensor.dtype.kind == "i":
        start, limit, step = (floats.cast(view, "int32") for view in (start, limit, step))
    limit = floats.map("MAXIMUM" if required(node, 2) > 0 else "MINIMUM", limit, start)
    return as_view(floats.emit("RANGE", [*map(floats.plain, (start, limit, step))], (UNKNOWN,)))


def _transpose(floats: DynamicBuilder, node: ir.Node) -> View:
    x = floats.read(node)
    return x.transposed(attribute(node, "perm", plain(len(x.shape))[::-1]))


LOWERINGS: dict[str, Callable[[DynamicBuilder, ir.Node], View | list[View]]] = {
    "NonZero": lambda floats, node: _places(floats, floats.read(node)).transposed((1, 0)),
    "Compress": _compress,
    "NonMaxSuppression": _suppress,
    "Shape": _shape,
    "Size": _size,
    "Gather": _gather,
    "GatherND": _gather_nd,
    "Identity": lambda floats, node: floats.read(node),
    "Reshape": _reshape,
    "Flatten": _flatten,
    "Squeeze": _squeeze,
    "Unsqueeze": _unsqueeze,
    "Transpose": _transpose,
    "Slice": _slice,
    "Split": _split,
    "Concat": _concat,
    "ConstantOfShape": _constant_of_shape,
    "Expand": _expand,
    "Tile": _tile,
    "Range": _range,
}
