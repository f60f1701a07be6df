"""Image outputs, as of super-resolution, denoising or style transfer. The metric is PSNR."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

import numpy as np

from bittrue._data.samples.samples import Batch
from bittrue._support.arrays import Array
from bittrue._tasks.common.drawing import Panel, to_picture
from bittrue._tasks.common.evidence import Evidence, is_named
from bittrue._tasks.common.maps import MapLayout, map_layout
from bittrue._tasks.common.ratios import decibels
from bittrue._tasks.task import Task

_NOMINAL_RANGES = ((0.0, 1.0), (-1.0, 1.0), (0.0, 255.0))  # the usual values of black and white
_OVERSHOOT = 0.25  # of the range, where no clamp ends the model
_SAME_SCENE = 0.9  # the correlation with the input, of a restored picture
_SMALLEST_SIDE = 16  # of a picture that is generated from something else


@dataclass(frozen=True)
class Image(Task[Array]):
    name, metric, good, broken = "image", "psnr_db", 35.0, 25.0
    legend = "The two models' outputs."
    is_noise_ratio = True

    layout: MapLayout
    black: float
    white: float

    @classmethod
    def recognise(cls, evidence: Evidence, name: str, *, forced: bool) -> Self | None:
        layout, frame = map_layout(evidence, name, forced=True), evidence.image_input
        if layout is None:
            return None
        low, high = evidence.span(name)
        nominal = [
            (black, white)
            for black, white in _NOMINAL_RANGES
            if black - _OVERSHOOT * (white - black) <= low and high <= white + _OVERSHOOT * (white - black)
        ][:1]
        # A faint picture is measured by its own contrast, or any noise would seem small.
        fills_range = bool(nominal) and 2 * (high - low) >= nominal[0][1] - nominal[0][0]
        if not forced:
            if evidence.first(name).ndim != 4 or layout.channels not in (1, 3) or is_named(name, "depth|disp"):
                return None
            sides = layout.arranged(evidence.first(name)).shape[2:]
            enlarged = frame is not None and sides[0] > frame.height and layout.channels == frame.channels
            coloured = layout.channels == 3 and min(sides) >= _SMALLEST_SIDE and bool(nominal)
            if not (enlarged or coloured or is_named(name, "image|img") or resembles_input(evidence, name, layout)):
                return None
        return cls((name,), layout, *(nominal[0] if fills_range else (low, high)))

    def decode(self, outputs: Mapping[str, Array], batch: Batch) -> Array:
        """[sample, channel, height, width], from 0 for black to 1 for white."""
        pixels = self.layout.arranged(outputs[self.outputs[0]]).astype(np.float32)
        return (pixels - self.black) / (self.white - self.black or 1)

    def tally(self, wanted: Array, actual: Array) -> Array:
        return np.array([wanted.size, np.square(wanted - actual).sum(dtype=np.float64)])

    def value(self, sums: Array) -> Array:
        return decibels(sums[..., 0], sums[..., 1])

    def draw(self, batch: Batch, own: Array, other: Array, wanted: Array) -> Panel:
        return Panel(to_picture(own[0]))


def resembles_input(evidence: Evidence, name: str, layout: MapLayout) -> bool:
    """Whether the output shows the same scene as the input, channel for channel."""
    frame = evidence.image_input
    if frame is None or layout.channels != frame.channels:
        return False
    feed = evidence.batches[0].feeds[frame.name]
    before = (np.moveaxis(feed, -1, 1) if frame.channels_last else feed)[0]
    after = layout.arranged(evidence.first(name))[0]
    rows, columns = (
        np.arange(size) * other // size for size, other in zip(before.shape[1:], after.shape[1:], strict=True)
    )
    pair = np.stack([before.ravel(), after[:, rows][:, :, columns].ravel()]).astype(np.float64)
    return bool(pair.std(axis=1).all() and np.corrcoef(pair).min() > _SAME_SCENE)
