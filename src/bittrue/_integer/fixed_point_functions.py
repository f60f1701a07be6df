"""TFLite's exponential, sigmoid, tanh and hard-swish, bit for bit. "Qm" is a 32-bit number with m integer bits.

Only `reciprocal` and `interpolate` are needed at run time. The rest fills tables.
"""

import math
from collections.abc import Callable

import numpy as np

from bittrue._numerics.fixed_point import high_product, shift_half_away, shift_half_up, shorten, split_factor
from bittrue._numerics.formats import QParams
from bittrue._support.arrays import Array

_ONE = (1 << 31) - 1
BYTE_CODES = np.arange(-128, 128)


def _raw(value: float, integer_bits: int = 0) -> int:
    return round(value * 2.0 ** (31 - integer_bits))


def _saturated(values: Array, bits: int = 32) -> Array:
    return values.clip(-(1 << (bits - 1)), (1 << (bits - 1)) - 1)


def exponential(values: Array, integer_bits: int) -> Array:
    """Q0 from Qm values of zero or less: a Taylor series on the last quarter, times a constant for each higher bit."""
    fraction_bits = 31 - integer_bits
    quarter = 1 << (fraction_bits - 2)
    last = (values & (quarter - 1)) - quarter
    offset = (last << integer_bits) + _raw(1 / 8)
    square = high_product(offset, offset)
    higher = shift_half_away(high_product(square, square), 2) + high_product(square, offset)
    series = offset + shift_half_away(high_product(higher, _raw(1 / 3)) + square, 1)
    result = _raw(math.exp(-1 / 8)) + high_product(_raw(math.exp(-1 / 8)), series)
    for exponent in range(-2, integer_bits):
        is_set = ((last - values) >> (fraction_bits + exponent)) & 1
        result = np.where(is_set, high_product(result, _raw(math.exp(-(2.0**exponent)))), result)
    return np.where(values == 0, _ONE, result)


def _doubled_reciprocal(values: Array) -> Array:
    """2 / (1 + x) as Q2, by three Newton steps, for Q0 values in [0, 1)."""
    half = (values + _ONE + 1) >> 1
    guess = _raw(48 / 17, 2) + high_product(half, _raw(-32 / 17, 2))
    for _ in range(3):
        guess = guess + _saturated(high_product(guess, _raw(1, 2) - high_product(half, guess)) << 2)
    return np.asarray(guess)


def reciprocal(values: Array) -> Array:
    """1 / (1 + x), from Q0 to Q0."""
    return _saturated(_doubled_reciprocal(values) << 1)


def _byte_inputs(source: QParams) -> tuple[Array, Array]:
    """Every code as Q4, and whether it lies too far out for that."""
    multiplier, exponent = split_factor(float(source.scale) * 2.0**27)
    steps = BYTE_CODES - int(source.zero_point)
    beyond = np.abs(steps) >= math.floor(15 * 2.0 ** (27 - int(exponent)))
    widened = np.where(beyond, 0, steps) << max(int(exponent), 0)
    return shift_half_away(high_product(widened, multiplier), max(-int(exponent), 0)), beyond


def _saturated_outputs(source: QParams) -> Array:
    return np.where(source.zero_point < BYTE_CODES, 127, -128)


def sigmoid_table(source: QParams, _: QParams) -> Array:
    values, beyond = _byte_inputs(source)
    upper = reciprocal(exponential(-np.abs(values), 4))
    result = np.where(values == 0, 1 << 30, np.where(values > 0, upper, _ONE - upper))
    return np.where(beyond, _saturated_outputs(source), _saturated(shift_half_away(result, 23) - 128, 8))


def tanh_table(source: QParams, _: QParams) -> Array:
    values, beyond = _byte_inputs(source)
    upper = _saturated((_doubled_reciprocal(exponential(-np.abs(values), 5)) - _raw(1, 2)) << 2)
    return np.where(beyond, _saturated_outputs(source), _saturated(shift_half_away(np.sign(values) * upper, 24), 8))


def hard_swish_table(source: QParams, result: QParams) -> Array:
    fine_scale, fine = source.scale / np.float32(128), (BYTE_CODES - int(source.zero_point)) << 7
    multiplier, exponent = split_factor(fine_scale / np.float32(3 / 32768))
    gate = high_product(_saturated(fine << max(int(exponent) - 1, 0), 16), shorten(multiplier), 15)
    gate = _saturated(gate << 1, 16) if exponent > 0 else shift_half_away(gate, -exponent)
    multiplier, exponent = split_factor(fine_scale / result.scale)
    product = ((gate + (1 << 15)) >> 1) * high_product(fine, shorten(multiplier), 15)
    truncated = np.sign(product) * (np.abs(product) >> 15)
    return _saturated(shift_half_away(truncated, max(-int(exponent), 0)) + int(result.zero_point), 8)


def wide_table(function: Callable[[float], float], low: float, high: float) -> Array:
    """513 Q0.15 entries. Each is moved by half of the error that interpolation makes in the middle of its step."""

    def at(points: Array) -> Array:
        return np.array([function(float(point)) for point in points], np.float32) * np.float32(32768)

    def rounded(values: Array) -> Array:
        return np.asarray(np.sign(values) * np.floor(np.abs(values) + np.float64(0.5)), np.float32)

    points = np.linspace(low, high, 1025)
    ends, middles = at(points[::2]), at(points[1::2])
    error = rounded((ends[1:] + rounded(ends[:-1])) / 2) - rounded(middles)
    return _saturated((rounded(ends) - np.append(rounded(error / 2), 0)).astype(np.int64), 16)


def wide_sigmoid_table() -> Array:
    """In steps of 1/24, as Q0.16, with the same allowance for interpolation."""
    exact = 65536 / (1 + np.exp(-np.arange(-1, 256) / 24))
    return np.append(np.rint(exact[1:-1] - np.diff(exact, 2) / 16), 65535).astype(np.uint16)


def interpolate(table: Array, offsets: Array, shift: int) -> Array:
    """The table has an entry for every 2**shift offsets."""
    index = offsets >> shift
    base: Array = table[index].astype(np.int64)
    if shift:
        base += shift_half_up((table[index + 1] - base) * (offsets - (index << shift)), shift)
    return base
