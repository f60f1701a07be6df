"""Resize and GridSample in float."""

import itertools
import math
from collections.abc import Sequence
from functools import reduce
from typing import Any

import numpy as np
import onnx_ir as ir

from bittrue._device.float_ops.builder import FloatBuilder, FloatLowering, NoKernelError, as_view, required
from bittrue._device.float_ops.linear import along_axis
from bittrue._device.float_ops.movement import taken
from bittrue._device.ops import LOWERINGS as INTEGER_LOWERINGS
from bittrue._device.program.layout import View, channels_last
from bittrue._graph.core.access import attribute, input_at, static_shape
from bittrue._support.arrays import Array
from bittrue._tflite.resizing import sampling_of

_CUBIC = -0.75  # the slope of Keys' kernel at a distance of one, as ONNX and PyTorch have it
_Tap = tuple[View, View]  # a whole coordinate, as a float, and its weight


def _grid_sample(floats: FloatBuilder, node: ir.Node) -> View:
    x, grid = floats.read(node), floats.read(node, 1)
    batch, channels, *area = x.shape
    grid = floats.reshaped(grid, (batch, math.prod(grid.shape[1:-1]), len(area)))
    taps = [
        _taps(floats, node, taken(floats, grid, 2, np.array([len(area) - 1 - axis])), length)
        for axis, length in enumerate(area)
    ]
    pixels = floats.memory.arranged(x, channels_last(len(x.shape)))
    pixels = floats.memory.shaped(pixels, (pixels.size // channels, channels))

    def corner(parts: Sequence[_Tap]) -> View:
        coordinates, weights = zip(*parts, strict=True)
        place = floats.literal(np.arange(batch).reshape(-1, 1, 1), np.int32)
        for coordinate, length in zip(coordinates, area, strict=True):
            place = floats.add(floats.mul(place, length), floats.cast(coordinate, "int32"))
        places = floats.plain(floats.reshaped(place, grid.shape[:2]))
        found = floats.emit("GATHER", [pixels, places], (*grid.shape[:2], channels), None, "Gather")
        return floats.mul(as_view(found), reduce(floats.mul, weights))

    total = reduce(floats.add, map(corner, itertools.product(*taps)))
    return floats.reshaped(total.transposed((0, 2, 1)), static_shape(node.outputs[0]))


def _taps(floats: FloatBuilder, node: ir.Node, relative: View, length: int) -> list[_Tap]:
    """The source coordinates and interpolation weights along one axis, for grid positions between -1 and 1."""
    mode, padding = attribute(node, "mode", "linear"), attribute(node, "padding_mode", "zeros")
    low, high = (0, length - 1) if attribute(node, "align_corners") else (-0.5, length - 0.5)
    place = floats.add(floats.mul(floats.add(relative, 1), (high - low) / 2), low)
    first = floats.map("ROUND" if mode == "nearest" else "FLOOR", place)
    fraction, taps = floats.sub(place, first), []
    for offset in {"nearest": (0,), "linear": (0, 1), "cubic": (-1, 0, 1, 2)}[mode]:
        distance = floats.sub(fraction, offset) if offset <= 0 else floats.sub(offset, fraction)
        coordinate, weight = floats.add(first, offset), _weight(floats, mode, distance, is_far=offset in (-1, 2))
        if padding == "reflection" and high > low:
            turn = floats.map("FLOOR_MOD", floats.sub(coordinate, low), 2 * (high - low))
            coordinate = floats.sub(high, floats.map("ABS", floats.sub(turn, high - low)))
        inside = floats.map("MINIMUM", floats.map("MAXIMUM", coordinate, 0), length - 1)
        if padding == "zeros":
            weight = floats.map("SELECT_V2", floats.map("EQUAL", inside, coordinate, dtype="bool"), weight, 0)
        taps.append((inside, weight))
    return taps


def _weight(floats: FloatBuilder, mode: str, distance: View, *, is_far: bool) -> View:
    if mode == "nearest":
        return floats.literal(1, np.float32)
    if mode == "linear":
        return floats.sub(1, distance)
    leading, *others = np.multiply(_CUBIC, (1, -5, 8, -4)) if is_far else (_CUBIC + 2, -_CUBIC - 3, 0, 1)
    total = floats.literal(leading, np.float32)
    for coefficient in others:
        total = floats.add(floats.mul(total, distance), coefficient)
    return total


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
    """The interpolation matrix for one axis.

    Every mode is linear, so ONNX's reference computes it from the identity.
    """
    from onnx.reference import ReferenceEvaluator

    feeds: dict[str, Array] = {"x": np.eye(old, dtype=np.float32)}
    feeds |= {"scales": np.array([scale, 1], np.float32)} if scale else {"sizes": np.array([new, old])}
    names = ["x", "", "scales"] if scale else ["x", "", "", "sizes"]
    attributes = [one for name, one in node.attributes.items() if name not in ("axes", "keep_aspect_ratio_policy")]
    single = ir.Node("", "Resize", [ir.Value(name=name) if name else None for name in names], attributes)
    single.outputs[0].name = "y"
    results: Any = ReferenceEvaluator(ir.serde.serialize_node(single)).run(None, feeds)
    return np.asarray(results[0])


LOWERINGS: dict[str, FloatLowering] = {"GridSample": _grid_sample, "Resize": _resize}
