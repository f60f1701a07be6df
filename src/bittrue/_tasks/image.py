"""Image outputs, as of super-resolution, denoising or style transfer. The metric is PSNR."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import numpy as np

from bittrue._data.labels.annotations import MaskLabel
from bittrue._data.samples.samples import Batch
from bittrue._support.arrays import Array
from bittrue._tasks.common.drawing import Panel, to_picture
from bittrue._tasks.common.evidence import Evidence, find_image_input, is_named
from bittrue._tasks.common.loss_scorer import LabelScorer, LossScorer, LossUnit, OutputPair, SummedLoss, SummedScorer
from bittrue._tasks.common.maps import MapLayout, map_layout
from bittrue._tasks.common.ratios import decibels, ratio
from bittrue._tasks.task import Task

_NOMINAL_RANGES = ((0.0, 1.0), (-1.0, 1.0), (0.0, 255.0))  # the usual values of black and white
_OVERSHOOT = 0.25  # of the range, where no clamp ends the model
_SAME_SCENE, _NOISY_SCENE = 0.9, 0.5  # the correlation of a restored picture with its input
# Checked against the true pictures of seven restoring models; see docs/benchmarks/verdicts.md. The floor is 40 dB.
_ERROR_BY_DETAIL, _LEAST_ERROR = 0.5, 1e-4
_SMALLEST_SIDE = 16  # of a picture that is generated from something else


@dataclass(frozen=True)
class Image(Task[Array]):
    name, metric, good, broken = "image", "psnr_db", 35.0, 25.0
    legend = "The two models' outputs."
    is_noise_ratio = True

    layout: MapLayout
    black: float
    white: float
    nominal: tuple[float, float] | None = None  # black and white, even if the samples are faint
    restores: bool = False  # whether it shows the scene of the input, so that there is a true picture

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
            if evidence.first(name).ndim != 4 or layout.channels not in (1, 3, 4) or is_named(name, "depth|disp"):
                return None
            sides = layout.arranged(evidence.first(name)).shape[2:]
            enlarged = frame is not None and sides[0] > frame.height and layout.channels == frame.channels
            coloured = layout.channels > 1 and min(sides) >= _SMALLEST_SIDE and not is_named(name, "latent|feat|flow")
            if not (enlarged or coloured or is_named(name, "image|img") or resembles_input(evidence, name, layout)):
                return None
        black, white = nominal[0] if fills_range else (low, high)
        restores = resembles_input(evidence, name, layout, _NOISY_SCENE)
        return cls((name,), layout, black, white, next(iter(nominal), None), restores)

    def decode(self, outputs: Mapping[str, Array], batch: Batch) -> Array:
        """[sample, channel, height, width], from 0 for black to 1 for white."""
        pixels = self.layout.arranged(outputs[self.outputs[0]]).astype(np.float32)
        return (pixels - self.black) / (self.white - self.black or 1)

    def tally(self, wanted: Array, actual: Array) -> Array:
        return np.array([wanted.size, np.square(wanted - actual).sum(dtype=np.float64)])

    def value(self, sums: Array) -> Array:
        return decibels(sums[..., 0], sums[..., 1])

    def loss_estimator(self) -> LossScorer[Any] | None:
        return ExpectedPsnr(self) if self.restores else None

    def label_scorer(self, batch: Batch, outputs: Mapping[str, Array]) -> LabelScorer[Any] | None:
        assert batch.labels is not None
        if isinstance(batch.labels[0], MaskLabel):
            return Psnr(self) if self.nominal and find_image_input(batch.feeds) else None
        fits = not batch.labels.dtype.hasobject and batch.labels.size == outputs[self.outputs[0]].size
        return Psnr(self) if fits else None

    def draw(self, batch: Batch, own: Array, other: Array, wanted: Array) -> Panel:
        return Panel(to_picture(own[0]))


class _Decibels:
    name, title = "psnr", "PSNR"
    unit: ClassVar[LossUnit] = "db"
    broken_ratio: ClassVar[float] = 30


@dataclass
class ExpectedPsnr(_Decibels, SummedLoss):
    """The noise adds to the float model's own error, which is taken to grow with the fine detail of its picture.

    Where the size stays, as in a denoiser, that error is at most what the model changed.
    """

    task: Image

    def record(self, pair: OutputPair) -> Array:
        wanted, actual = (self.task.decode(one, pair.batch) for one in (pair.wanted, pair.actual))
        noise, detail = (np.square(wanted - actual).mean(axis=(1, 2, 3)), sum(_detail(wanted, at) for at in (2, 3)))
        own_error, frame = _ERROR_BY_DETAIL * detail, find_image_input(pair.batch.feeds)
        source = pair.batch.trim(pair.batch.feeds[frame.name]) if frame else np.zeros(0)
        if source.shape == pair.wanted[self.task.outputs[0]].shape:
            change = wanted - self.task.decode({self.task.outputs[0]: source}, pair.batch)
            own_error = np.minimum(own_error, np.square(change).mean(axis=(1, 2, 3)))
        return np.array([np.sum(10 * np.log10(1 + noise / (own_error + _LEAST_ERROR))), len(noise)])

    def loss(self, sums: Array) -> Array:
        return ratio(sums[:, 0], sums[:, 1])


@dataclass
class Psnr(_Decibels, SummedScorer):
    """The mean over the pictures, each clipped to its range."""

    task: Image

    def tally(self, batch: Batch, outputs: Mapping[str, Array]) -> Sequence[float]:
        black, white = self.task.nominal or (self.task.black, self.task.white)
        found = (self.task.layout.arranged(outputs[self.task.outputs[0]]) - np.float32(black)) / (white - black or 1)
        labels, frame = batch.labels, find_image_input(batch.feeds)
        assert labels is not None
        if labels.dtype.hasobject:
            assert frame is not None
            truth = np.stack(
                [one.pixels((frame.height, frame.width), found.shape[2:], found.shape[1]) for one in labels]
            )
        else:
            truth = labels / 255 if labels.dtype == np.uint8 else (labels - black) / (white - black or 1)
            is_last = truth.ndim == 4 and truth.shape[1:] != found.shape[1:]
            truth = (np.moveaxis(truth, -1, 1) if is_last else truth).reshape(found.shape)
        errors = np.square((found.clip(0, 1) if self.task.nominal else found) - truth).mean(axis=(1, 2, 3))
        return decibels(np.ones(()), errors).sum(), len(errors)


def _detail(pictures: Array, axis: int) -> Array:
    """The mean squared difference between neighbouring pixels."""
    return np.asarray(np.square(np.diff(pictures, axis=axis)).sum(axis=(1, 2, 3)) / pictures[0].size)


def resembles_input(evidence: Evidence, name: str, layout: MapLayout, least: float = _SAME_SCENE) -> bool:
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
    return bool(pair.std(axis=1).all() and np.corrcoef(pair).min() > least)
