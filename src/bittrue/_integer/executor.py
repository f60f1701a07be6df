"""Run an integer program exactly, in NumPy."""

from collections.abc import Iterator, Mapping
from functools import singledispatch
from itertools import product
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from bittrue._graph.windows import Window
from bittrue._integer import activation_functions, program
from bittrue._integer.arithmetic import DISTANCE_SHIFT, FARTHEST_DISTANCE
from bittrue._integer.program import Computation, Op, Program, Tensor
from bittrue._numerics.fixed_point import divide_half_away, high_product, shift_half_away, shift_half_up
from bittrue._support.arrays import Array, Tensors


def execute(source: Program, feeds: Mapping[str, Array]) -> Tensors:
    """From the codes of the inputs to those of the outputs, both in the program's own layout."""
    values = {port.tensor: feeds[port.name] for port in source.inputs}
    last_reader = {tensor: op for op in source.ops for tensor in op.inputs}
    outputs = {port.tensor for port in source.outputs}
    for op in source.ops:
        result = _run(op, *(values[tensor] if tensor.codes is None else tensor.codes for tensor in op.inputs))
        if isinstance(op, Computation):
            result = result.clip(*op.limits)
        values[op.output] = np.asarray(result, op.output.dtype).reshape(op.output.shape)
        for tensor in op.inputs:
            if last_reader[tensor] is op and tensor not in outputs:
                values.pop(tensor, None)
    return {port.name: values[port.tensor] for port in source.outputs}


def _steps(tensor: Tensor, codes: Array) -> Array:
    return np.asarray(codes.astype(np.int64) - tensor.zero_point)


def _padded(images: Array, window: Window, fill: int = 0) -> Array:
    sides = list(zip(window.before, window.after, strict=True))
    return np.pad(images, [(0, 0), *sides, (0, 0)], constant_values=fill) if np.any(sides) else images


def _taps(images: Array, window: Window) -> Iterator[tuple[int, int, Array]]:
    """For each kernel position, a view of the pixels that it meets."""
    (down, across), (rows, columns) = window.strides, window.stops
    for row, column in product(*map(range, window.kernel)):
        top, left = row * window.dilations[0], column * window.dilations[1]
        yield row, column, images[:, top::down, left::across][:, :rows, :columns]


@singledispatch
def _run(op: Op, *inputs: Array) -> Array:
    raise NotImplementedError(type(op).__name__)


@_run.register
def _layer(op: program.Layer, codes: Array) -> Array:
    # Floats multiply far faster, and are exact while every partial sum fits their mantissa.
    exact: np.dtype[Any] = np.dtype("f4" if op.largest_sum < 1 << 24 else "f8" if op.largest_sum < 1 << 53 else "i8")
    window, weights = op.window, op.weights.values.astype(exact)
    source = codes.astype(exact) - op.inputs[0].zero_point
    if op.kind == "Dense":
        sums = source @ weights[:, 0, 0].T
    elif op.kind == "TransposedConv":
        spread = _padded(np.zeros(op.output.shape, exact), window)
        for row, column, pixels in _taps(spread, window):
            pixels += source @ weights[:, row, column].T
        sums = spread[:, window.before[0] :, window.before[1] :][:, : window.area[0], : window.area[1]]
    elif op.kind == "DepthwiseConv":
        source, sums = (
            _padded(source.repeat(len(weights) // op.groups, axis=-1), window),
            np.zeros(op.output.shape, exact),
        )
        for row, column, pixels in _taps(source, window):
            sums += pixels * weights[:, row, column, 0]
    else:
        (down, across), (tall, wide) = window.strides, window.dilations
        patches = sliding_window_view(_padded(source, window), window.reach, (1, 2))[
            :, ::down, ::across, :, ::tall, ::wide
        ]
        patches = patches.reshape(*patches.shape[:3], op.groups, -1, *window.kernel).transpose(3, 0, 1, 2, 5, 6, 4)
        matrix = weights.reshape(op.groups, -1, weights[0].size).transpose(0, 2, 1)
        sums = (patches.reshape(op.groups, -1, weights[0].size) @ matrix).transpose(1, 0, 2)
    totals = sums.astype(np.int64).reshape(op.output.shape) + (op.bias.values.astype(np.int64) << op.bias_shift)
    return op.scaling.apply(totals) + op.output.zero_point


@_run.register
def _add(op: program.Add, *codes: Array) -> Array:
    first, second = (op.operands[at].apply(_steps(op.inputs[at], codes[at])) for at in (0, 1))
    return op.scaling.apply(np.asarray(first - second if op.subtract else first + second)) + op.output.zero_point


@_run.register
def _mul(op: program.Mul, *codes: Array) -> Array:
    first, second = map(_steps, op.inputs, codes)
    return op.scaling.apply(np.asarray(first * second)) + op.output.zero_point


@_run.register
def _requantize(op: program.Requantize, codes: Array) -> Array:
    return op.scaling.apply(_steps(op.inputs[0], codes)) + op.output.zero_point


@_run.register
def _rectify(op: program.Rectify, *codes: Array) -> Array:
    steps, *slopes = map(_steps, op.inputs, codes)
    leaked = op.negative.apply(steps * slopes[0] if slopes else steps)
    return np.where(steps < 0, leaked, op.scaling.apply(steps)) + op.output.zero_point


@_run.register
def _mean(op: program.Mean, codes: Array) -> Array:
    return op.scaling.apply(_steps(op.inputs[0], codes).sum(axis=op.axes, keepdims=True)) + op.output.zero_point


@_run.register
def _lookup(op: program.Lookup, codes: Array) -> Array:
    return activation_functions.interpolate(op.table, codes.astype(np.int64) - np.iinfo(codes.dtype).min, op.shift)


@_run.register
def _wide_sigmoid(op: program.WideSigmoid, codes: Array) -> Array:
    places, tanh = op.scaling.apply(codes.astype(np.int64)), op.function == "Tanh"
    shift, table = 8 if tanh else 9, op.table.astype(np.int64)
    index, rest = np.divmod(np.abs(places), 1 << shift)
    inner = np.minimum(index, len(table) - 2)
    upper = (table[inner] << shift) + rest * (table[inner + 1] - table[inner])
    upper = np.where(index > inner, 0xFFFF << 8 if tanh else 0x7FFF << 10, upper)
    mirrored = np.where(places < 0, (1 << (16 + shift)) - 1 - upper, upper)
    return shift_half_up(mirrored, 8) - (1 << 15) if tanh else shift_half_up(mirrored, 10)


@_run.register
def _softmax(op: program.Softmax, codes: Array) -> Array:
    distances = codes.max(axis=-1, keepdims=True) - codes.astype(np.int64)
    if op.method == "division":
        powers = activation_functions.interpolate(
            op.tables[0], op.scaling.apply(distances).clip(0, FARTHEST_DISTANCE), DISTANCE_SHIFT
        )
        return divide_half_away(powers << 15, powers.sum(axis=-1, keepdims=True))
    if op.method == "newton":
        powers = op.tables[0][distances].astype(np.int64)
        total = shift_half_away(powers, 12).sum(axis=-1, keepdims=True)
        length = np.frexp(total)[1].astype(np.int64)
        share = high_product(activation_functions.reciprocal((total << (32 - length)) - (1 << 31)), powers)
        return shift_half_away(share, length + 3) + op.output.zero_point
    powers = activation_functions.interpolate(op.tables[0], (op.scaling.apply(-distances) + 0xFFFF).clip(0, 0xFFFF), 7)
    total = powers.sum(axis=-1, keepdims=True)
    length = np.frexp(total)[1].astype(np.int64)
    inverse = activation_functions.interpolate(
        op.tables[1], (shift_half_up(total << (31 - length), 14) - (1 << 16)).clip(0, 0xFFFF), 7
    )
    return shift_half_up(powers * inverse, length - 1)


@_run.register
def _minimum(op: program.Minimum, codes: Array, caps: Array) -> Array:
    return np.asarray(np.minimum(codes, caps))


@_run.register
def _pool(op: program.Pool, codes: Array) -> Array:
    def windows(images: Array, fill: int) -> Array:
        found = sliding_window_view(_padded(images, op.window, fill), op.window.kernel, (1, 2))
        return found[:, :: op.window.strides[0], :: op.window.strides[1]][:, : op.window.stops[0], : op.window.stops[1]]

    if not op.average:
        return np.asarray(windows(codes, np.iinfo(codes.dtype).min).max(axis=(4, 5)))
    counts = windows(np.ones((1, *op.window.area, 1), np.int64), 0).sum(axis=(4, 5))
    return divide_half_away(windows(codes, 0).sum(axis=(4, 5), dtype=np.int64), counts)


@_run.register
def _resize(op: program.Resize, codes: Array) -> Array:
    if not op.linear:
        return codes[:, op.rows[:, 0]][:, :, op.columns[:, 0]]
    blended = codes.astype(np.int64)
    for axis, (lower, upper, weight) in ((1, op.rows.T), (2, op.columns.T)):
        weight = weight.reshape(-1, *[1] * (3 - axis))
        blended = blended.take(lower, axis) * (1024 - weight) + blended.take(upper, axis) * weight
    return shift_half_away(blended, 20)


@_run.register
def _reshape(op: program.Reshape, codes: Array) -> Array:
    return codes


@_run.register
def _transpose(op: program.Transpose, codes: Array) -> Array:
    return codes.transpose(op.order)


@_run.register
def _slice(op: program.Slice, codes: Array) -> Array:
    strided = codes[tuple(slice(start, None, step) for start, step in zip(op.starts, op.steps, strict=True))]
    return strided[tuple(map(slice, op.output.shape))]


@_run.register
def _pad(op: program.Pad, codes: Array) -> Array:
    after = np.subtract(op.output.shape, codes.shape) - op.before
    return np.pad(codes, list(zip(op.before, after, strict=True)), constant_values=op.output.zero_point)


@_run.register
def _concat(op: program.Concat, *codes: Array) -> Array:
    return np.concatenate(codes, op.axis)
