"""Fixed-point requantization: multiply by a real factor in integers, with each kernel family's rounding."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from bittrue._support.arrays import Array

_LARGEST_MULTIPLIER = 1 << 30
_WIDEST_SHIFT = 62


def high_product(first: ArrayLike, second: ArrayLike, fraction_bits: int = 31) -> Array:
    """The rounding high multiply of two fixed-point numbers. Ties round up."""
    return np.asarray((np.multiply(first, second, dtype=np.int64) + (1 << (fraction_bits - 1))) >> fraction_bits)


def shift_half_away(values: Array, bits: ArrayLike) -> Array:
    half = np.left_shift(1, bits, dtype=np.int64) >> 1
    return np.asarray((values + half - ((values < 0) & (half > 0))) >> bits)


def shift_half_up(values: Array, bits: ArrayLike) -> Array:
    return np.asarray((values + (np.left_shift(1, bits, dtype=np.int64) >> 1)) >> bits)


def divide_half_away(values: Array, divisors: ArrayLike) -> Array:
    return np.asarray(np.sign(values) * ((np.abs(values) + np.asarray(divisors) // 2) // divisors))


@dataclass(frozen=True, eq=False)
class Scaling:
    """One factor, or one for each channel on the last axis.

    Rounding once, it is `x * multiplier / 2**right`, half up. Rounding twice, as TFLite Micro does, `x * 2**left` is
    multiplied by the fraction `multiplier / 2**31`, half up, and that is divided by `2**right`, half away from zero.
    """

    multiplier: Array
    left: Array
    right: Array
    twice: bool

    def apply(self, values: Array) -> Array:
        """Scale int64 values to int64 results."""
        if self.twice:
            widened = (values << self.left).astype(np.int32) if self.left.any() else values  # wraps, as on the device
            return shift_half_away(high_product(widened, self.multiplier), self.right)
        if not self.right.all():  # larger values saturate the output anyway, and could overflow int64
            values = np.where(self.right == 0, values.clip(-(1 << 31), 1 << 31), values)
        return shift_half_up(values * self.multiplier, self.right)


def split_factor(factor: ArrayLike) -> tuple[Array, Array]:
    """Split a factor into a Q31 multiplier in [0.5, 1) and an exponent, like TFLite's QuantizeMultiplier."""
    fraction, exponent = np.frexp(np.asarray(factor, np.float64))
    multiplier = (np.sign(fraction) * np.floor(np.abs(fraction) * 2.0**31 + 0.5)).astype(np.int64)
    carried = multiplier == 1 << 31
    multiplier, exponent = np.where(carried, 1 << 30, multiplier), exponent.astype(np.int64) + carried
    vanishes = exponent < -31
    return np.where(vanishes, 0, multiplier), np.where(vanishes, 0, exponent)


def twice_rounding(multiplier: Array, exponent: Array, headroom: int = 0) -> Scaling:
    """TFLite's double rounding. `headroom` is a further left shift, applied before any rounding."""
    return Scaling(multiplier, np.asarray(exponent.clip(0, 30) + headroom), np.asarray((-exponent).clip(0)), twice=True)


def shorten(multiplier: Array) -> Array:
    """Round a Q31 multiplier to Q15."""
    return np.asarray(np.minimum((multiplier + (1 << 15)) >> 16, (1 << 15) - 1))


def once_rounding(multiplier: Array, right: Array) -> Scaling:
    """Single rounding. A negative right shift is folded into the multiplier."""
    grown = (multiplier << (-right).clip(0, 31)).clip(-_LARGEST_MULTIPLIER, _LARGEST_MULTIPLIER)
    multiplier = np.where(right > _WIDEST_SHIFT, 0, grown)
    return Scaling(multiplier, np.zeros_like(multiplier), np.asarray(right.clip(0, _WIDEST_SHIFT)), twice=False)


def short_scaling(factor: ArrayLike, bits: int) -> Scaling:
    """The nearest odd multiplier of up to `bits` bits, so that a power of two is a shift alone."""
    fraction, exponent = np.frexp(np.asarray(factor, np.float64))
    multiplier = np.floor(fraction * 2.0**bits + 0.5).astype(np.int64)
    zeros = np.log2(np.maximum(multiplier & -multiplier, 1)).astype(np.int64)
    return once_rounding(multiplier >> zeros, np.asarray(bits - exponent - zeros))
