"""Statistics of a tensor for `inspect`: its range, outliers, and the QSNR of the best Q format of each width."""

import math
from typing import Any

import numpy as np

from bittrue._numerics.formats import Format, QParams
from bittrue._numerics.ranges import WIDTHS
from bittrue._numerics.rounding import Rounding
from bittrue._support.arrays import Array


def integer_bits(low: float, high: float) -> int:
    """The least i, sign included, with -2**(i-1) <= low and high < 2**(i-1). It is below one for small values."""
    fraction, exponent = math.frexp(-low)
    needed = [math.frexp(high)[1] + 1] * (high > 0) + [exponent + (fraction > 0.5)] * (low < 0)
    return max(needed, default=1)


def best_format(values: Array, width: int, whole_bits: int, *, may_clip: bool) -> tuple[str, float]:
    """The name and the QSNR of the best Q format of this width."""

    def qsnr(bits: int) -> float:
        qparams = QParams(Format(width, rounding=Rounding.HALF_UP), np.asarray(2.0 ** (bits - width)), np.asarray(0))
        return qparams.qsnr(values)

    best = qsnr(whole_bits)
    while may_clip and (finer := qsnr(whole_bits - 1)) > best:
        best, whole_bits = finer, whole_bits - 1
    return f"Q{whole_bits}.{width - whole_bits}", best


def describe(values: Array, low: float, high: float, size: int, min_qsnr: float, *, may_clip: bool) -> dict[str, Any]:
    """`values` may be a sample of the tensor, but `low` and `high` are its true extremes."""
    first, third = np.percentile(values, (25, 75))
    beyond = np.maximum(first - values, values - third)  # Tukey's fences are at 1.5 and 3 interquartile ranges
    row: dict[str, Any] = {
        "size": size,
        "min": low,
        "max": high,
        "weak_outliers": float(np.mean(beyond > 1.5 * (third - first))),
        "strong_outliers": float(np.mean(beyond > 3 * (third - first))),
        "integer_bits": max(integer_bits(low, high), 1),
    }
    for width in WIDTHS:
        row[f"format_{width}"], row[f"qsnr_{width}"] = best_format(
            values, width, integer_bits(low, high), may_clip=may_clip
        )
    return row | {"bytes": next((size * width // 8 for width in WIDTHS if row[f"qsnr_{width}"] > min_qsnr), None)}
