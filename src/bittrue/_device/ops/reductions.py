"""Sums, maxima and the logarithm of the softmax, along any axes."""

import math
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from bittrue._device.ops.pooling import Mean, Pool
from bittrue._device.ops.softmax import byte_powers, last_axis_input
from bittrue._device.program import fixed_point_functions
from bittrue._device.program.arithmetic import Arithmetic, Tflite
from bittrue._device.program.builder import OpLowering, ProgramBuilder
from bittrue._device.program.layout import View, permuted
from bittrue._device.program.operation import Computation
from bittrue._graph.core.access import attribute, constant, input_at, name_of, reduces_nothing, static_shape
from bittrue._graph.patterns.windows import Window
from bittrue._numerics.fixed_point import Scaling, shift_half_away
from bittrue._support.arrays import Array

LOG_SOFTMAX_SCALE, LOG_SOFTMAX_ZERO_POINT = 1 / 16, 127
_MAX_LOG_SOFTMAX_LENGTH = 4095  # its sum of powers has twelve integer bits


class Sum(Mean):
    """Like `Mean`, with a rescaling that does not divide by the count."""


@dataclass(frozen=True, eq=False)
class LogSoftmax(Computation):
    """Log-softmax along the last axis. `powers` is indexed by the distance from a row's maximum, and ends in zeros."""

    scaling: Scaling  # from a distance to Q5
    powers: Array

    @property
    def reach(self) -> int:
        """The distance from a row's maximum beyond which the result is the lowest code."""
        return min(31 * 2**26 >> int(self.scaling.left), 255)

    def run(self, *inputs: Array) -> Array:
        (codes,) = inputs
        distances = codes.max(axis=-1, keepdims=True) - codes.astype(np.int64)
        total = shift_half_away(self.powers[distances].astype(np.int64), 12).sum(axis=-1, keepdims=True)
        logarithms = self.scaling.apply(-distances.clip(0, self.reach)) - fixed_point_functions.logarithm(total)
        return np.where(distances > self.reach, -128, shift_half_away(logarithms, 22) + LOG_SOFTMAX_ZERO_POINT)


def _reduced(node: ir.Node, view: View) -> tuple[list[int], tuple[int, ...]]:
    """The reduced axes, and the result's shape with those axes kept."""
    given, rank = constant(input_at(node, 1)), len(view.shape)
    axes = (given % rank).tolist() if given is not None and given.size else list(range(rank))
    return axes, tuple(1 if axis in axes else size for axis, size in enumerate(view.shape))


def _lower_sum(builder: ProgramBuilder, node: ir.Node) -> View:
    view = builder.read(node)
    (axes, shape), source = _reduced(node, view), builder.memory.arranged(view, view.order)
    head = builder.head(node, (source,), permuted(shape, view.order))
    scaling = builder.arithmetic.scaling(source.scale / head.output.scale)
    result = builder.memory.emit(Sum(*head, tuple(sorted(map(view.order.index, axes))), scaling))
    return builder.memory.reshaped(View(result, shape, view.order), static_shape(node.outputs[0]))


def _lower_maximum(builder: ProgramBuilder, node: ir.Node) -> View:
    """Lower ReduceMax to max pooling, for which vendors have fast kernels."""
    view, memory = builder.read(node), builder.memory
    axes, shape = _reduced(node, view)
    start = min(map(view.order.index, axes))
    inner = sorted(view.order[start:], key=lambda axis: axis not in axes)
    order, count = (*view.order[:start], *inner), math.prod(permuted(view.shape, axes))
    source, batch = memory.arranged(view, order), math.prod(permuted(view.shape, order[:start]))
    source = memory.shaped(source, (batch, count, 1, source.size // batch // count))
    peaks = builder.moved(source, node.outputs[0], (batch, 1, 1, source.shape[3]))
    memory.emit(Pool(name_of(node), (source,), (peaks,), Window((count, 1), (1, 1), (count, 1)), average=False))
    return memory.reshaped(View(peaks, shape, order), static_shape(node.outputs[0]))


def _lower_log_softmax(builder: ProgramBuilder, node: ir.Node) -> View:
    view = last_axis_input(builder, node)
    op = LogSoftmax(*builder.head(node, (view.tensor,), view.tensor.shape), *byte_powers(view.tensor))
    return View(builder.memory.emit(op), view.shape, view.order)


def _refusal(node: ir.Node, _: Arithmetic) -> str | None:
    return "over no axis" if reduces_nothing(node) else None


def _log_softmax_refusal(node: ir.Node, arithmetic: Arithmetic) -> str | None:
    if not isinstance(arithmetic, Tflite):
        return "in a symmetric format"
    length = static_shape(node.outputs[0])[attribute(node, "axis", -1)]
    return f"over more than {_MAX_LOG_SOFTMAX_LENGTH} values" if length > _MAX_LOG_SOFTMAX_LENGTH else None


LOWERINGS = {
    "ReduceSum": OpLowering(_lower_sum, (Sum,), _refusal, max_tflite_axes=4),
    "ReduceMax": OpLowering(_lower_maximum, (Pool,), _refusal, keeps_scale=True),
    "LogSoftmax": OpLowering(_lower_log_softmax, (LogSoftmax,), _log_softmax_refusal),
}
