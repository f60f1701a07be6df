"""TFLite's fixed-point functions, bit for bit. "Qm" is a 32-bit number with m integer bits.

The exponential and hard-swish only fill tables. The others are also implemented in the C helpers.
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


def _bit_length(values: Array) -> Array:
    return np.asarray(np.frexp(values)[1], np.int64)


def reciprocal_root(values: Array) -> Array:
    """2**20 / sqrt(x) for whole numbers from 1 to 2**16, by five Newton steps in Q3."""
    pairs = (31 - _bit_length(values)) // 2 - 1
    half, guess = (values << 2 * pairs) >> 2, np.full_like(values, _raw(1, 3))
    for _ in range(5):
        cube = _saturated(high_product(high_product(guess, guess), guess) << 6)
        guess = _saturated((high_product(_raw(1.5, 3), guess) - high_product(half, cube)) << 3)
    root = shift_half_up(high_product(guess, _raw(math.sqrt(0.5))), 22 - pairs)
    return np.where(values > 1, root, 1 << 20)


# Of the rational function that stands for the logarithm near the fourth root of a half.
LOG_COEFFICIENTS = tuple(_raw(factor * 2**0.25) for factor in (11 / 240, 1 / 20, math.sqrt(2) - 1, 1 / 4))


def logarithm(values: Array) -> Array:
    """Q5 from Q12 values of one or more. A power of the root of two is taken out first."""
    root_half, centre, quarter = _raw(math.sqrt(0.5)), _raw(0.5**0.25), _raw(1 / 4, 6)
    length, shorter = _bit_length(values), _bit_length(high_product(values, root_half))
    first = _saturated(high_product(values << (31 - length), root_half) << 1)
    rest = np.minimum(first, _saturated(values << (31 - shorter)))
    exponent = np.maximum(((length - 20) << 25) + quarter, ((shorter - 19) << 25) - quarter)
    mean, offset = (rest + centre + 1) >> 1, 2 * (rest - centre)
    square, (cubic, quadratic, constant, linear) = high_product(offset, offset), LOG_COEFFICIENTS
    above = high_product(offset, rest) + high_product(high_product(offset, square), cubic)
    below = high_product(mean, constant + offset + high_product(quadratic, square)) + high_product(linear, offset)
    fraction = high_product(shift_half_away(above, 6), reciprocal(below))
    return _saturated((high_product(exponent, _raw(math.log(2))) + fraction) << 1)


def _byte_inputs(source: QParams) -> tuple[Array, Array]:
    """Every int8 value as Q4, and whether it is out of that format's range."""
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


def wide_sigmoid(table: Array, places: Array, *, tanh: bool) -> Array:
    """Q0.15, from inputs in steps of 1 / (3 * 4096)."""
    shift, table = 8 if tanh else 9, table.astype(np.int64)
    index, rest = np.divmod(np.abs(places), 1 << shift)
    inner = np.minimum(index, len(table) - 2)
    upper = (table[inner] << shift) + rest * (table[inner + 1] - table[inner])
    upper = np.where(index > inner, 0xFFFF << 8 if tanh else 0x7FFF << 10, upper)
    mirrored = np.where(places < 0, (1 << (16 + shift)) - 1 - upper, upper)
    return shift_half_up(mirrored, 8) - (1 << 15) if tanh else shift_half_up(mirrored, 10)


def interpolate(table: Array, offsets: Array, shift: int) -> Array:
    """The table has an entry for every 2**shift offsets."""
    index = offsets >> shift
    base: Array = table[index].astype(np.int64)
    if shift:
        base += shift_half_up((table[index + 1] - base) * (offsets - (index << shift)), shift)
    return base
