"""The geometry of convolution, pooling and resizing on static shapes. One dimension counts as two, one row high."""

import math
from dataclasses import dataclass
from fractions import Fraction
from typing import Literal

import numpy as np
import onnx_ir as ir

from bittrue._graph.core.access import attribute, constant, input_at, static_shape
from bittrue._graph.core.traits import Trait, has
from bittrue._support.arrays import Array

Pair = tuple[int, ...]
Sampling = Literal["asymmetric", "half_pixel", "align_corners"]
_SAMPLINGS: tuple[Sampling, ...] = ("asymmetric", "half_pixel", "align_corners")


@dataclass(frozen=True)
class Window:
    """It slides over `area`, and stops at `stops` places. A transposed convolution runs from the stops to the area."""

    area: Pair
    stops: Pair
    kernel: Pair
    strides: Pair = (1, 1)
    dilations: Pair = (1, 1)
    before: Pair = (0, 0)
    always_same: bool = False  # its padding is SAME at any size, even if this size needs none

    @property
    def reach(self) -> Pair:
        return tuple((size - 1) * step + 1 for size, step in zip(self.kernel, self.dilations, strict=True))

    @property
    def span(self) -> Pair:
        """From the start of the first stop to the end of the last."""
        return tuple((self.stops[axis] - 1) * self.strides[axis] + self.reach[axis] for axis in (0, 1))

    @property
    def after(self) -> Pair:
        return tuple(max(0, self.span[axis] - self.before[axis] - self.area[axis]) for axis in (0, 1))

    @property
    def named_padding(self) -> Literal["VALID", "SAME"] | None:
        """TFLite's name for this padding, if it has one."""
        if not any(self.before + self.after):
            return "VALID"
        covers = self.stops == tuple(-(-size // step) for size, step in zip(self.area, self.strides, strict=True))
        return "SAME" if covers and self.before == self.centred() else None

    def centred(self) -> Pair:
        return tuple(max(0, span - size) // 2 for span, size in zip(self.span, self.area, strict=True))


def stated_padding(node: ir.Node, reached: Array) -> Array:
    """As [(before, after), axis]. `reached` is how far the windows stick out, which with ceil_mode may be further."""
    if attribute(node, "auto_pad", "NOTSET").startswith("SAME"):
        return reached
    return np.reshape(attribute(node, "pads", [0] * reached.size), reached.shape)


def window_of(node: ir.Node) -> Window:
    area, stops = static_shape(node.inputs[0])[2:], static_shape(node.outputs[0])[2:]
    if has(node, Trait.TRANSPOSED):
        area, stops = stops, area
    rank = len(area)
    kernel = static_shape(node.inputs[1])[2:] if len(node.inputs) > 1 else attribute(node, "kernel_shape", area)

    def pair(values: Pair | None, default: int = 1) -> Pair:
        return (default, default, *map(int, (values or ())[:rank]))[-2:]

    shape = pair(area), pair(stops), pair(kernel), pair(attribute(node, "strides")), pair(attribute(node, "dilations"))
    mode, window = attribute(node, "auto_pad", "NOTSET"), Window(*shape)
    if mode == "SAME_UPPER":
        return Window(*shape, window.centred(), always_same=True)
    if mode == "SAME_LOWER" or "output_shape" in node.attributes:
        return Window(*shape, tuple((max(0, window.span[axis] - window.area[axis]) + 1) // 2 for axis in (0, 1)))
    return Window(*shape, pair(attribute(node, "pads"), 0))


def sampling_of(node: ir.Node) -> Sampling | None:
    """Which of TFLite's three ways to place a resized image's pixels does what this Resize does."""
    source, result = static_shape(node.inputs[0]), static_shape(node.outputs[0])
    mode = attribute(node, "coordinate_transformation_mode", "half_pixel")
    mode = "half_pixel" if mode in ("pytorch_half_pixel", "half_pixel_symmetric") and 1 not in result[2:] else mode
    if len(source) != 4 or source[:2] != result[:2] or mode not in _SAMPLINGS or attribute(node, "antialias"):
        return None
    sizes = list(zip(source[2:], result[2:], strict=True))
    scales = constant(input_at(node, 2))
    if (
        scales is not None
        and scales.size
        and not math.isclose(scales.prod(), math.prod(result) / math.prod(source), rel_tol=1e-5)
    ):
        return None
    if attribute(node, "mode", "nearest") != "nearest":
        return mode if attribute(node, "mode") == "linear" else None
    rounding = attribute(node, "nearest_mode", "round_prefer_floor")
    for sampling in _SAMPLINGS:
        theirs = "floor" if sampling == "asymmetric" else "round_prefer_ceil"
        if all(_nearest(*size, mode, rounding) == _nearest(*size, sampling, theirs) for size in sizes):
            return sampling
    return None


def _nearest(source: int, result: int, sampling: str, rounding: str) -> list[int]:
    half = Fraction(1, 2)
    step = Fraction(source - 1, max(result - 1, 1)) if sampling == "align_corners" else Fraction(source, result)
    shift = (step - 1) * half if sampling == "half_pixel" else 0
    shift += {"round_prefer_floor": -half, "round_prefer_ceil": half}.get(rounding, 0)
    to_integer = math.floor if rounding in ("floor", "round_prefer_ceil") else math.ceil
    return [min(max(to_integer(at * step + shift), 0), source - 1) for at in range(result)]
