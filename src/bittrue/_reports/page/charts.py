"""The geometry of the report's charts. The template draws them, and escapes every label."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from bittrue._inspection.layer_errors import LayerError

_BINS = 60
_TICKS = 5


@dataclass(frozen=True)
class Axis:
    """A linear axis with round ticks, which maps values to 0..1."""

    low: float
    high: float
    ticks: list[float]

    @classmethod
    def over(cls, values: Sequence[float]) -> "Axis":
        low, high = min(values, default=0), max(values, default=1)
        rough = (high - low or abs(high) or 1) / _TICKS
        step = next(size for factor in (1, 2, 5, 10) if (size := factor * 10 ** math.floor(math.log10(rough))) >= rough)
        first, last = math.ceil(low / step) - 1, math.floor(high / step) + 1
        return cls(first * step, last * step, [round(count * step, 12) for count in range(first, last + 1)])

    def at(self, value: float) -> float:
        return (min(max(value, self.low), self.high) - self.low) / (self.high - self.low)


@dataclass(frozen=True)
class Histograms:
    """A layer's float and quantized values. Heights are logarithmic, since the tails are what gets clipped."""

    layer: str
    axis: Axis
    outlines: list[str]  # SVG points in a unit square: float, quantized
    bounds: list[float]

    @classmethod
    def of(cls, error: LayerError) -> "Histograms":
        qparams = error.pair.qparams
        bounds = [] if qparams is None else [float(end) for end in qparams.bounds()]
        axis = Axis.over([float(error.values.min()), float(error.values.max()), *bounds])
        width = (axis.high - axis.low) / _BINS
        # Bins of whole steps, or the quantized counts would ripple.
        step = width if qparams is None else float(qparams.scale)
        width = max(round(width / step), 1) * step
        edges = (np.arange(math.floor(axis.low / width), axis.high / width + 2) * width) - step / 2
        heights = np.log1p([np.histogram(values, edges)[0] for values in error.values])
        places = [axis.at(edge) for edge in np.repeat(edges, 2)]
        outlines = [
            " ".join(f"{x:.3f},{1 - y:.3f}" for x, y in zip(places, [0, *np.repeat(row, 2), 0], strict=True))
            for row in heights / heights.max()
        ]
        return cls(error.pair.layer.name, axis, outlines, bounds)
