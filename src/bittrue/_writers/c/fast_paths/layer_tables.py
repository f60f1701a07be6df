"""Lay out a layer's weights, biases and multipliers as `kernels/layer.h` and `kernels/products.h` describe."""

from dataclasses import dataclass, replace

import numpy as np

from bittrue._device.ops.linear import LinearOp, largest_sum
from bittrue._support.arrays import Array

_LARGEST_SUM = (1 << 31) - (1 << 18)  # leaves room to add the zero point before the last shift
_LARGEST_PAIRED_SUM = 1 << 23  # 256 times it fits in a word
_PAIR_OFFSET = 32512  # BT_PAIR_OFFSET


@dataclass(frozen=True)
class Requantization:
    """Multipliers in [2**30, 2**31), to be taken as fractions, and shifts from 1 to 31."""

    multipliers: Array
    shifts: Array

    @property
    def per_channel(self) -> bool:
        return self.multipliers.size > 1


def without_dead_channels(op: LinearOp) -> LinearOp:
    """Give plain numbers to each channel whose output is constant. Its tiny scale and huge bias suit no kernel."""
    scaling, codes, source = op.scaling, op.weights.values, op.inputs[0]
    if scaling.multiplier.size < len(codes) or op.bias_shift or scaling.left.any() or op.accumulator_bits > 32:
        return op
    ends = np.iinfo(source.dtype)
    swing = max(ends.max - source.zero_point, source.zero_point - ends.min)
    reach, bias = swing * np.abs(codes.astype(np.int64)).reshape(len(codes), -1).sum(axis=1), op.bias.values
    limits = np.subtract(op.limits, op.output.zero_point)
    least, most = (scaling.apply(bias + sign * reach).clip(*limits) for sign in (-1, 1))
    if not (dead := least == most).any():
        return op
    weights = replace(op.weights, codes=np.where(dead[:, None, None, None], 0, codes).astype(codes.dtype))
    start = replace(op.bias, codes=np.where(dead, 4 * least, bias).astype(bias.dtype))
    multiplier, right = (1 << 30, 1) if scaling.twice else (1 << 14, 16)  # a quarter
    scaling = replace(
        scaling, multiplier=np.where(dead, multiplier, scaling.multiplier), right=np.where(dead, right, scaling.right)
    )
    return replace(op, weights=weights, bias=start, scaling=scaling, largest_sum=largest_sum(source, weights, start))


def normalized_factors(op: LinearOp) -> Requantization | None:
    """None if the kernels' arithmetic cannot give this layer's bits, as with a factor of a half or more."""
    scaling = op.scaling
    multipliers, shifts = (part.ravel() for part in np.broadcast_arrays(scaling.multiplier, scaling.right))
    lengths = np.frexp(multipliers)[1].astype(np.int64)
    if not scaling.twice:
        multipliers, shifts = multipliers << (31 - lengths), shifts - lengths
    vanishes = (multipliers == 0) | (shifts > 31)  # every sum under 2**30 gives zero
    multipliers, shifts = np.where(vanishes, 1 << 30, multipliers), np.where(vanishes, 31, shifts)
    largest = 1 << 30 if vanishes.any() else _LARGEST_SUM
    if op.largest_sum >= largest or scaling.left.any() or shifts.min() < 1 or multipliers.min() < 1 << 30:
        return None
    return Requantization(multipliers, shifts)


def has_nibbles(op: LinearOp) -> bool:
    form = op.weights.qparams.format
    return form.lowest >= -8 and form.highest <= 7


def can_pair(op: LinearOp) -> bool:
    """Whether two filters can share a halfword as 256 times the second plus the first."""
    return op.largest_sum < _LARGEST_PAIRED_SUM and op.weights.values.min() > (-8 if has_nibbles(op) else -128)


def filter_weights(op: LinearOp, block: int, *, helium: bool) -> Array:
    """The weights in blocks of filters, group after group."""
    size, blocks = op.output.dtype.itemsize, []
    for group in op.weights.values.reshape(op.groups, len(op.bias.values) // op.groups, -1):
        matrix = _padded(_padded(group.astype(np.int8), 0, 2), 1, 16 if helium else 4)
        if not helium and can_pair(op):
            matrix[1::2] -= matrix[::2] < 0
        whole = len(matrix) // block * block
        for part, filters in ((matrix[:whole], block), (matrix[whole:], len(matrix) - whole)):
            if part.size:
                blocks.append(_as_steps(part.reshape(-1, filters, part.shape[1]), size, helium=helium).ravel())
    weights = np.concatenate(blocks)
    return _packed(weights, helium=helium) if has_nibbles(op) else weights


def _as_steps(blocks: Array, size: int, *, helium: bool) -> Array:
    count, filters, _ = blocks.shape
    if helium:
        return blocks.reshape(count, filters, -1, 16 // size).transpose(0, 2, 1, 3)
    steps = blocks.reshape(count, filters // 2, 2, -1, 4)[..., [0, 2, 1, 3] if size == 1 else [0, 1, 2, 3]]
    return steps.transpose(0, 3, 1, 4, 2)


def depthwise_weights(op: LinearOp, *, helium: bool) -> Array:
    """The weights by channel and tap. With Helium, eight channels are interleaved."""
    matrix = op.weights.values.reshape(len(op.bias.values), -1).astype(np.int8)
    weights = (_padded(matrix, 0, 8).reshape(-1, 8, matrix.shape[1]).transpose(0, 2, 1) if helium else matrix).ravel()
    return _packed(_padded(weights, 0, 32), helium=helium) if has_nibbles(op) else weights


def channel_entries(op: LinearOp, factors: Requantization, groups: int, added: int = 0) -> Array:
    """The per-channel table for a kernel without Helium, which adds `added` to each input value."""
    columns = [folded_bias(op, added), *([2 * factors.multipliers, factors.shifts - 1] if factors.per_channel else [])]
    return _padded(np.stack(columns, 1).reshape(groups, -1, len(columns)), 1, 2).astype(np.int32).ravel()


def helium_entries(op: LinearOp, factors: Requantization, groups: int, *, adds_pairs: bool = False) -> Array:
    """The per-channel table for Helium. The int8 depthwise kernel `adds_pairs` of taps, two channels to a word."""
    columns = [folded_bias(op), *([factors.multipliers, -factors.shifts] if factors.per_channel else [])]
    eights = [_padded(column.reshape(groups, -1), 1, 8).reshape(-1, 8) for column in columns]
    even, odd = ([column[:, first::2] for column in eights] for first in (0, 1))
    if adds_pairs:
        offset = _PAIR_OFFSET * ((op.weights.values[0].size + 1) // 2)
        even[0], odd[0] = even[0] - offset + ((odd[0] - offset) << 16), odd[0] - offset
    return np.hstack([even[0], odd[0], *even[1:], *odd[1:]]).astype(np.int32).ravel()


def folded_bias(op: LinearOp, added: int = 0) -> Array:
    totals = op.weights.values.reshape(len(op.bias.values), -1).sum(axis=1, dtype=np.int64)
    return np.asarray((op.bias.values.astype(np.int64) << op.bias_shift) - (op.inputs[0].zero_point + added) * totals)


def _packed(weights: Array, *, helium: bool) -> Array:
    chunks = (weights + 8).astype(np.uint8).reshape(-1, 2, 16 if helium else 4)
    return np.asarray(chunks[:, 0] | chunks[:, 1] << 4).view(np.int8).ravel()


def _padded(array: Array, axis: int, unit: int) -> Array:
    return np.pad(array, [(0, -size % unit * (at == axis)) for at, size in enumerate(array.shape)])
