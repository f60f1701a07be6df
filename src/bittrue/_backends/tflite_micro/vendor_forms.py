"""Rewrite, bit for bit, the forms that TFLite Micro gets wrong with vendors' kernels.

With CMSIS-NN, a TRANSPOSE of five axes and an int16 grouped convolution give garbage without an error, and an int16
FULLY_CONNECTED with a scale for each channel fails. Older releases refuse that at int8 too, and esp-nn has no groups.
"""

import math
from dataclasses import replace

from bittrue._device.ops.linear import LinearOp
from bittrue._device.ops.movement import Concat, Slice
from bittrue._device.program.layout import Memory, permuted
from bittrue._device.program.operation import Reshape, Tensor, Transpose
from bittrue._device.program.program import Program
from bittrue._numerics.fixed_point import Scaling
from bittrue._support.arrays import Array

_MAX_TRANSPOSED_AXES = 4


def for_vendor_kernels(program: Program) -> Program:
    memory = Memory([tensor.name for op in program.ops for tensor in (*op.inputs, *op.outputs)])
    for op in program.ops:
        if isinstance(op, Transpose) and len(op.order) > _MAX_TRANSPOSED_AXES:
            _transpose_in_steps(memory, op)
        elif isinstance(op, LinearOp) and op.kind == "Conv" and op.groups > 1:
            _convolve_each_group(memory, op)
        elif isinstance(op, LinearOp) and op.kind == "Dense" and op.weights.qparams.scale.size > 1:
            _dense_as_convolution(memory, op)
        else:
            memory.ops.append(op)
    return replace(program, ops=tuple(memory.ops))


def _transpose_in_steps(memory: Memory, op: Transpose) -> None:
    """Split a transpose into ones of four axes, each of which moves one axis into place."""
    current, shape, axes = op.inputs[0], op.inputs[0].shape, sorted(op.order)
    for place, axis in enumerate(op.order):
        if (at := axes.index(axis)) > place:
            runs = axes[:place], axes[place:at], [axis], axes[at + 1 :]
            source = memory.shaped(current, tuple(math.prod(permuted(shape, run)) for run in runs))
            current = memory.tensor(op.output.name, permuted(source.shape, (0, 2, 1, 3)), source.qparams)
            memory.emit(Transpose(op.name, (source,), (current,), (0, 2, 1, 3)))
            axes.insert(place, axes.pop(at))
    memory.emit(Reshape(op.name, (current,), op.outputs))


def _convolve_each_group(memory: Memory, op: LinearOp) -> None:
    (source,), depth, filters, parts = op.inputs, op.weights.shape[3], op.weights.shape[0] // op.groups, []
    for group in range(op.groups):
        own = slice(group * filters, (group + 1) * filters)
        channels = memory.tensor(source.name, (*source.shape[:3], depth), source.qparams)
        memory.emit(Slice(op.name, (source,), (channels,), (0, 0, 0, group * depth), (1, 1, 1, 1)))
        result = memory.tensor(op.output.name, (*op.output.shape[:3], filters), op.output.qparams)
        weights, bias = (_rows(memory, tensor, own) for tensor in (op.weights, op.bias))
        numbers = (_part(one, own) for one in (op.scaling.multiplier, op.scaling.left, op.scaling.right))
        scaling = Scaling(next(numbers), next(numbers), next(numbers), op.scaling.twice)
        layer = replace(op, inputs=(channels,), outputs=(result,), weights=weights, bias=bias, scaling=scaling)
        parts.append(memory.emit(layer))
    memory.emit(Concat(op.name, tuple(parts), op.outputs, 3))


def _part(numbers: Array, rows: slice) -> Array:
    return numbers[rows] if numbers.size > 1 else numbers


def _rows(memory: Memory, tensor: Tensor, rows: slice) -> Tensor:
    old, codes = tensor.qparams, tensor.values[rows]
    qparams = replace(old, scale=_part(old.scale, rows), zero_point=_part(old.zero_point, rows))
    return replace(memory.tensor(tensor.name, codes.shape, qparams), codes=codes)


def _dense_as_convolution(memory: Memory, op: LinearOp) -> None:
    """Rewrite as a 1x1 convolution, which has per-channel scales in every release and vendor library."""
    (rows, width), channels = op.inputs[0].shape, op.output.shape[1]
    image = memory.shaped(op.inputs[0], (1, 1, rows, width))
    result = memory.tensor(op.output.name, (1, 1, rows, channels), op.output.qparams)
    window = replace(op.window, area=(1, rows), stops=(1, rows))
    memory.emit(replace(op, inputs=(image,), outputs=(result,), kind="Conv", window=window))
    memory.emit(Reshape(op.name, (result,), op.outputs))
