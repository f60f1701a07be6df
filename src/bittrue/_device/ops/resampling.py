"""Nearest-neighbour and bilinear resizing, at the positions that TFLite's kernels read."""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from bittrue._device.program.arithmetic import Arithmetic
from bittrue._device.program.builder import OpLowering, ProgramBuilder
from bittrue._device.program.layout import View, as_image
from bittrue._device.program.operation import Op
from bittrue._graph.core.access import attribute, name_of, static_shape
from bittrue._numerics.fixed_point import shift_half_away
from bittrue._support.arrays import Array
from bittrue._tflite.resizing import Sampling, sampling_of


@dataclass(frozen=True, eq=False)
class Resize(Op):
    """For each output row and column: two source indices, and the second's weight in 1024ths."""

    rows: Array
    columns: Array
    linear: bool
    sampling: Sampling

    def run(self, *inputs: Array) -> Array:
        (codes,) = inputs
        if not self.linear:
            return codes[:, self.rows[:, 0]][:, :, self.columns[:, 0]]
        blended = codes.astype(np.int64)
        for axis, (lower, upper, weight) in ((1, self.rows.T), (2, self.columns.T)):
            weight = weight.reshape(-1, *[1] * (3 - axis))
            blended = blended.take(lower, axis) * (1024 - weight) + blended.take(upper, axis) * weight
        return shift_half_away(blended, 20)


def _lower_resize(builder: ProgramBuilder, node: ir.Node) -> View:
    source, sampling, linear = builder.image(node), sampling_of(node), attribute(node, "mode") == "linear"
    assert sampling is not None
    resized = builder.moved(source, node.outputs[0], as_image(static_shape(node.outputs[0])))
    rows, columns = (_taps(source.shape[axis], resized.shape[axis], sampling, linear=linear) for axis in (1, 2))
    return builder.emit_image(Resize(name_of(node), (source,), (resized,), rows, columns, linear, sampling), node)


def _taps(source: int, result: int, sampling: Sampling, *, linear: bool) -> Array:
    """[output index, (lower index, upper index, weight of the upper in 1024ths)]."""
    corners = int(sampling == "align_corners" and result > 1)
    places, length, steps = np.arange(result), source - corners, result - corners
    if not linear:
        shift = np.float32(0.5 if sampling == "half_pixel" else 0)
        position = (places.astype(np.float32) + shift) * (np.float32(length) / np.float32(steps))
        index = np.floor(position + np.float64(0.5 if sampling == "align_corners" else 0)).clip(0, source - 1)
        return np.stack([index, index, 0 * index], axis=1).astype(np.int32)
    step = (1024 * length + steps // 2) // steps
    position = places * step + (step // 2 - 512 if sampling == "half_pixel" else 0)
    lower, upper = (position // 1024).clip(0, source - 1), ((position + 1023) // 1024).clip(0, source - 1)
    return np.stack([lower, upper, position - 1024 * lower], axis=1).astype(np.int32)


def _refusal(node: ir.Node, _: Arithmetic) -> str | None:
    if sampling_of(node) is None:
        return "other than nearest or bilinear, on rows and columns, as TFLite places them"
    return None


LOWERINGS = {"Resize": OpLowering(_lower_resize, (Resize,), _refusal, keeps_scale=True, reads_images=True)}
