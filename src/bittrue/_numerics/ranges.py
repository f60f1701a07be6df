"""Range selection (min-max, percentile, KL and MSE): an activation's quantization parameters from its statistics."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from bittrue._numerics.formats import Format, QParams, fit_qparams
from bittrue._numerics.metrics import Energy
from bittrue._numerics.statistics import Histogram, TensorStatistics
from bittrue._support.arrays import Array

RangeName = Literal["minmax", "percentile", "kl", "mse"]

# Candidate ends of a range, as shares of the observed extreme, widest first so that ties clip least.
_SHARES = np.geomspace(1, 1 / 128, 96)
_HEADROOM = np.geomspace(2, 1, 14, endpoint=False)  # the same 5% steps, beyond the extreme
_TAIL_VALUES = 16  # the outermost values, to which an exponential tail is fitted; heuristic
_MOST_FACTORS, _MOST_STEPS = 8192, 255  # bound the cost of the search for an exact scale
WIDTHS = (8, 16, 32)


@dataclass(frozen=True)
class RangeMethod:
    name: RangeName = "mse"
    percentile: float = 99.99
    min_qsnr: float | None = None  # if given, the narrowest of `WIDTHS` that beats it replaces the format's width


def choose_qparams(
    seen: TensorStatistics,
    form: Format,
    method: RangeMethod,
    limits: tuple[float, float] = (-np.inf, np.inf),
    clipping_costs: tuple[float, float] = (1, 1),
) -> QParams:
    """Choose the parameters by `method`. The last two arguments are for `mse` alone.

    `limits` are those of a clamp, beyond which no headroom is needed. `clipping_costs` weight the clipping errors at
    the bottom and at the top, relative to rounding errors.
    """
    low, high = seen.extremes
    low, high = min(low, 0.0), max(high, 0.0)
    if method.name == "minmax" or not seen.histogram.counts.any():
        return fit_qparams(form, low, high)
    if method.name == "percentile":
        return fit_qparams(form, *_percentiles(seen.histogram, low, high, method.percentile))
    if method.name == "kl":
        return _least_divergence(seen.histogram, form, low, high)
    return _least_squared_error(seen.histogram, form, low, high, limits, clipping_costs)


def constant_qparams(values: Array, form: Format) -> QParams:
    """Min-max parameters, or a scale that holds all values exactly if there is one, as for an equalized gate."""
    covering = fit_qparams(form, values.min(), values.max())
    if values.min() <= 0 or form.power_of_two or not 1 < values.size <= _MOST_FACTORS:
        return covering
    # The smallest factor is a whole number of steps too, which leaves few steps to try.
    counts = np.arange(int(1.0001 * values.min() / covering.scale), 0, -1)[-_MOST_STEPS:]
    steps = values.ravel().astype(np.float64) / values.min() * counts[:, None]
    exact = counts[(np.abs(steps - np.rint(steps)) < 1e-6 * steps).all(axis=1)]
    return fit_qparams(form, 0, values.max(), values.min() / exact[0]) if len(exact) else covering


def expected_qsnr(histogram: Histogram, qparams: QParams) -> float:
    """The QSNR in decibels that a histogram predicts, assuming uniform rounding noise."""
    centres, (bottom, top) = histogram.centres, qparams.bounds()
    clipped = np.maximum(np.abs(centres - centres.clip(bottom, top)) - histogram.width / 2, 0)
    noise = np.maximum(clipped**2, np.minimum(float(qparams.scale) ** 2 / 12, centres**2))
    return Energy(float(histogram.counts @ centres**2), float(histogram.counts @ noise)).sqnr_db


def _percentiles(histogram: Histogram, low: float, high: float, percentile: float) -> tuple[float, float]:
    counts, centres = histogram.counts, histogram.centres
    tail = (counts.sum() + histogram.zeros) * (1 - percentile / 100)
    lower = centres[np.argmax(np.cumsum(counts) > tail)] - histogram.width / 2
    upper = centres[::-1][np.argmax(np.cumsum(counts[::-1]) > tail)] + histogram.width / 2
    if tail == 0 or tail >= counts.sum():  # nothing may be cut, or nearly all values are zero
        return low, high
    return max(low, lower), min(high, upper)


def _least_squared_error(
    histogram: Histogram, form: Format, low: float, high: float, limits: tuple[float, float], costs: tuple[float, float]
) -> QParams:
    """Minimize the MSE: scale**2 / 12 for a value inside the range, and the squared distance for one outside.

    As much new data would exceed each extreme about once, so one such value is counted too. That gives headroom to
    small tensors and wide formats, where its clipping would outweigh all rounding.
    """
    shares = np.concatenate([_HEADROOM, _SHARES])
    lows, highs = np.meshgrid(
        np.unique((low * shares).clip(min(limits[0], low))),
        np.unique((high * shares).clip(None, max(limits[1], high)))[::-1],
    )
    candidates = fit_qparams(form, lows.ravel(), highs.ravel())
    bottom, top = candidates.bounds()
    # A value within half a step of an end is rounded, not clipped.
    slack = np.maximum(candidates.scale, histogram.width) / 2
    centres = histogram.centres
    moments = np.zeros((3, len(centres) + 1))
    np.cumsum([histogram.counts * centres**power for power in range(3)], axis=1, out=moments[:, 1:])
    under = moments[:, np.searchsorted(centres, bottom - slack)]
    over = moments[:, -1:] - moments[:, np.searchsorted(centres, top + slack, side="right")]
    inside = moments[0, -1] - under[0] - over[0]
    below, above = _squared_distance(under, bottom), _squared_distance(over, top)
    if high > 0 and limits[1] > high:
        above += _unseen_clipping_error(_tail_length(histogram.counts[::-1], histogram.width), top - high)
    if low < 0 and limits[0] < low:
        below += _unseen_clipping_error(_tail_length(histogram.counts, histogram.width), low - bottom)
    error = costs[0] * below + costs[1] * above + inside * candidates.scale.astype(float) ** 2 / 12
    best = int(np.argmin(error))
    return QParams(form, np.asarray(candidates.scale[best]), np.asarray(candidates.zero_point[best]))


def _tail_length(counts: Array, width: float) -> float:
    """The mean excess of the outermost few values, which is the scale of an exponential tail."""
    weight = counts[counts > 0].min()  # of one value, in a subsampled histogram
    inner = min(int(np.searchsorted(np.cumsum(counts), _TAIL_VALUES * weight)), int(np.flatnonzero(counts)[-1]))
    return width * float(counts[:inner] @ np.arange(inner, 0, -1) / max(counts[: inner + 1].sum(), 1))


def _unseen_clipping_error(tail: float, headroom: Array) -> Array:
    """The expected squared clipping error of one value that passes the extreme by an exponential amount."""
    short = np.maximum(-headroom, 0)
    return np.asarray(short**2 + 2 * tail * short + 2 * tail**2 * np.exp(-np.maximum(headroom, 0) / max(tail, 1e-30)))


def _squared_distance(moments: Array, edge: Array) -> Array:
    return np.asarray(moments[2] - 2 * edge * moments[1] + edge**2 * moments[0])


def _least_divergence(histogram: Histogram, form: Format, low: float, high: float) -> QParams:
    """Entropy calibration: the threshold with the least KL divergence of the quantized from the clipped histogram."""
    occupied = histogram.counts > 0
    centres, counts = histogram.centres[occupied], histogram.counts[occupied].astype(np.float64)
    best, least = fit_qparams(form, low, high), np.inf
    for cut in max(-low, high) * _SHARES:
        qparams = fit_qparams(form, max(low, -cut), min(high, cut))
        if qparams.scale < histogram.width:  # every bin has its own code, so the measure sees no rounding
            break
        bottom, top = qparams.bounds()
        inside = (centres >= bottom - qparams.scale / 2) & (centres <= top + qparams.scale / 2)
        kept = counts[inside]
        if kept.sum() < counts.sum() / 2:
            break
        clipped = kept.copy()
        clipped[0] += counts[centres < centres[inside][0]].sum()
        clipped[-1] += counts[centres > centres[inside][-1]].sum()
        code = np.unique(qparams.quantize(centres[inside]), return_inverse=True)[1]
        spread = (np.bincount(code, kept) / np.bincount(code))[code]
        reference = clipped / clipped.sum()
        divergence = float(np.sum(reference * np.log(reference * spread.sum() / spread)))
        if divergence < least:
            best, least = qparams, divergence
    return best
