"""Match an ONNX Resize to one of the three coordinate modes of TFLite's resize operators."""

import math
from fractions import Fraction
from typing import Literal

import onnx_ir as ir

from bittrue._graph.core.access import attribute, constant, input_at, static_shape

Sampling = Literal["asymmetric", "half_pixel", "align_corners"]
_SAMPLINGS: tuple[Sampling, ...] = ("asymmetric", "half_pixel", "align_corners")


def sampling_of(node: ir.Node) -> Sampling | None:
    """The TFLite coordinate mode that gives the same result as this Resize, if there is one."""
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
