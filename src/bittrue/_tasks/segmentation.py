"""Semantic segmentation, from per-pixel scores, one probability or class numbers. The metric is the mean IoU."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from PIL import Image as Pillow

from bittrue._data.labels.annotations import MaskLabel
from bittrue._data.samples.samples import Batch
from bittrue._graph.core.traits import traits_of
from bittrue._support.arrays import Array
from bittrue._support.errors import InputError
from bittrue._tasks.common.confidence import Confidence, chosen
from bittrue._tasks.common.drawing import Panel, canvas
from bittrue._tasks.common.evidence import Evidence, find_image_input, is_named, sums_to_one
from bittrue._tasks.common.loss_scorer import LabelScorer, LossScorer, OutputPair, SummedLoss, SummedScorer
from bittrue._tasks.common.maps import MapLayout, map_layout, softmax
from bittrue._tasks.common.ratios import ratio
from bittrue._tasks.image import resembles_input
from bittrue._tasks.task import Task

_NAMES = "mask|seg|logit|matte|alpha"
_COARSEST_STRIDE = 8  # DeepLab's, before it resizes
_SMALLEST_SIDE, _MOST_CLASSES = 8, 256
_MOST_LEVELS_OF_A_MASK = 64  # more whole numbers than this in one sample are the shades of a picture
# A class with under this share of the foreground is a few stray pixels, whose IoU would be all or nothing.
_STRAY_SHARE = 0.005
# The variance of the mean over the channels, as a share of theirs. It is a third or a quarter for independent ones.
_SHARED_BY_LOGITS, _SHARED_BY_COLOURS = 0.05, 0.6
_MOST_SCORES = 1 << 17  # of one batch, for the estimate
_UNLABELLED_PIXEL = 255  # as in Pascal VOC and Cityscapes
_MASK_COLOURS = np.array([(230, 60, 60), (50, 130, 255), (60, 200, 90), (255, 190, 30), (190, 80, 230), (30, 210, 210)])


@dataclass(frozen=True)
class Segmentation(Task[Array]):
    name, metric, good, broken = "segmentation", "miou", 0.97, 0.80
    legend = "Each class has a colour, except the largest."

    layout: MapLayout
    classes: int
    threshold: float | None = None  # of a single channel that holds no class numbers
    confidence: Confidence | None = None  # None for class numbers

    @classmethod
    def recognise(cls, evidence: Evidence, name: str, *, forced: bool) -> Self | None:
        layout = map_layout(evidence, name, forced=forced) or _volume_layout(evidence, name)
        if layout is None:
            return None
        if layout.channels == 1 and evidence.is_whole(name):
            is_mask = forced or len(np.unique(evidence.first(name))) <= _MOST_LEVELS_OF_A_MASK
            return cls((name,), layout, _MOST_CLASSES) if is_mask else None
        if not (forced or _holds_class_scores(evidence, name, layout)):
            return None
        is_single = layout.channels == 1
        threshold = (0.5 if evidence.is_unit(name) else 0.0) if is_single else None
        task = cls((name,), layout, max(layout.channels, 2), threshold)
        pixels = np.concatenate([*map(task.some_pixels, evidence.outputs[:4])])
        are_probabilities = bool(threshold) if is_single else sums_to_one(pixels)
        return replace(task, confidence=Confidence.of(pixels, are_probabilities=are_probabilities))

    def some_pixels(self, outputs: Mapping[str, Array]) -> Array:
        """[pixel, channel], from all over the picture."""
        scores = np.moveaxis(self.layout.arranged(outputs[self.outputs[0]]), 1, -1)
        step = math.ceil(math.sqrt(scores.size / _MOST_SCORES)) or 1
        return scores[..., ::step, ::step, :].reshape(-1, scores.shape[-1])

    def decode(self, outputs: Mapping[str, Array], batch: Batch) -> Array:
        """[sample, height, width] of class numbers."""
        scores = self.layout.arranged(outputs[self.outputs[0]])
        if self.layout.channels > 1:
            return np.asarray(scores.argmax(axis=1), np.uint16)
        found = scores[:, 0] if self.threshold is None else scores[:, 0] > self.threshold
        return (found.astype(np.int64) % self.classes).astype(np.uint16)

    def tally(self, wanted: Array, actual: Array) -> Array:
        """For each class, the pixels that both models give it, that the float one does, and that the other does."""
        parts = (wanted[wanted == actual], wanted.ravel(), actual.ravel())
        return np.concatenate([np.bincount(part, minlength=self.classes) for part in parts]).astype(np.float64)

    def value(self, sums: Array) -> Array:
        both, wanted, actual = np.split(sums, 3, axis=-1)
        union = wanted + actual - both
        foreground = union.sum(axis=-1, keepdims=True) - union.max(axis=-1, keepdims=True)
        counted = union > _STRAY_SHARE * foreground
        return ratio((ratio(both, union) * counted).sum(axis=-1), counted.sum(axis=-1))

    def why_uninformative(self, sums: Array) -> str | None:
        if np.count_nonzero(np.split(sums, 3)[1]) > 1:
            return None
        return "the float model's masks are empty. Check the preprocessing, and give samples that show its classes"

    def loss_estimator(self) -> LossScorer[Any] | None:
        return None if self.confidence is None else ExpectedIou(self, self.confidence)

    def label_scorer(self, batch: Batch, outputs: Mapping[str, Array]) -> LabelScorer[Any] | None:
        assert batch.labels is not None
        label = batch.labels[0]
        is_mask = isinstance(label, np.ndarray) and label.squeeze().ndim == 2 and not np.any(label % 1)
        return MeanIou(self) if is_mask or isinstance(label, MaskLabel) else None

    def draw(self, batch: Batch, own: Array, other: Array, wanted: Array) -> Panel:
        """Overlay the mask. The class that covers most of the float model's mask stays transparent."""
        picture, slices = canvas(batch), own[0].reshape(-1, *own.shape[-2:])
        mask = slices[len(slices) // 2]  # of a volume
        colours = np.dstack(
            [_MASK_COLOURS[mask % len(_MASK_COLOURS)], 150 * (mask != np.bincount(wanted[0].ravel()).argmax())]
        )
        overlay = Pillow.fromarray(colours.astype(np.uint8)).resize(picture.size, Pillow.Resampling.NEAREST)
        picture.paste(overlay, mask=overlay)
        return Panel(picture)


@dataclass
class ExpectedIou(SummedLoss):
    """Both models' mean IoU, where each pixel belongs to each class with the float model's probability."""

    name, title = "miou", "mIoU"
    task: Segmentation
    confidence: Confidence

    def record(self, pair: OutputPair) -> Array:
        """[model, the intersection or the union or the model's own pixels, class]"""
        logits = [self.confidence.logits(self.task.some_pixels(one)) for one in (pair.wanted, pair.actual)]
        truth, sums = softmax(logits[0]), []
        for scores in logits:
            found = scores.argmax(axis=1)
            both, own = (np.bincount(found, one, self.task.classes) for one in (chosen(truth, scores), None))
            sums.append([both, truth.sum(axis=0) + own - both, own])
        return np.array(sums)

    def loss(self, sums: Array) -> Array:
        pixels = self.sums.total[0, 2]
        counted = pixels > _STRAY_SHARE * (pixels.sum() - pixels.max())
        before, after = ratio(sums[:, :, 0], sums[:, :, 1])[..., counted].sum(axis=-1).T
        return ratio(before - after, before)


@dataclass
class MeanIou(SummedScorer):
    name, title = "miou", "mIoU"
    task: Segmentation

    def tally(self, batch: Batch, outputs: Mapping[str, Array]) -> Sequence[float]:
        assert batch.labels is not None
        sums = np.zeros(3 * self.task.classes)
        for label, mask in zip(batch.labels, self.task.decode(outputs, batch), strict=False):
            frame = find_image_input(batch.feeds)
            area = (frame.height, frame.width) if frame else mask.shape
            truth = label.read(*area) if isinstance(label, MaskLabel) else label.squeeze().astype(np.int64)
            rows, columns = (
                (np.arange(size) * 2 + 1) * other // (2 * size)
                for size, other in zip(truth.shape, mask.shape, strict=True)
            )
            # With two classes, a mask of black and white is meant as it looks.
            truth = np.minimum(truth, 1) if self.task.classes == 2 and not np.any(truth == 1) else truth
            known = (truth >= 0) & (truth != _UNLABELLED_PIXEL)
            if np.any(truth[known] >= self.task.classes):
                raise InputError(
                    f"The mask of {batch.name} has class {truth[known].max()}, but the model has {self.task.classes} "
                    "classes. Give masks whose pixels are class numbers."
                )
            sums += self.task.tally(truth[known], mask[rows][:, columns][known])
        return list(sums)

    def value(self, sums: Array) -> Array:
        both, truth, found = np.split(sums, 3, axis=-1)
        return ratio(ratio(both, truth + found - both).sum(axis=-1), np.count_nonzero(truth + found, axis=-1))


def _volume_layout(evidence: Evidence, name: str) -> MapLayout | None:
    """The layout of 3-D scans, and of images with more channels than colours."""
    shape = evidence.first(name).shape
    fits = len(shape) >= 4 and any(feed.shape[2:] == shape[2:] and feed.shape != shape for feed in evidence.feeds)
    is_scores = fits and evidence.is_float(name) and (is_named(name, _NAMES) or evidence.is_distribution(name, 1))
    return MapLayout(False, shape[1], 1) if is_scores else None


def _holds_class_scores(evidence: Evidence, name: str, layout: MapLayout) -> bool:
    if not evidence.is_float(name):
        return False
    if evidence.is_distribution(name, -1 if layout.channels_last else 1) and evidence.first(name).ndim > 3:
        return True
    if is_named(name, _NAMES):
        return evidence.first(name).ndim > 3 or not is_named(name, "logit")
    if evidence.first(name).ndim < 4 or not 1 <= layout.stride <= _COARSEST_STRIDE or layout.channels > _MOST_CLASSES:
        return False
    if min(layout.arranged(evidence.first(name)).shape[2:]) < _SMALLEST_SIDE:
        return False
    if is_named(name, "depth|disp|flow|feat|hidden|latent|image|img") or resembles_input(evidence, name, layout):
        return False
    low, high = evidence.span(name)
    if layout.channels == 1 and evidence.is_unit(name):
        producers = evidence.producers(name)
        middle = np.mean([np.mean((array > 0.1) & (array < 0.9)) for array in evidence.arrays(name)])
        return all(traits_of(node).gate for node in producers) or bool(middle < 0.5)
    if layout.channels in (3, 4) and _could_be_picture(evidence, name, layout):
        return False
    # Logits come straight from a layer.
    return evidence.last_layer(name) is not None and (layout.channels > 1 or (low < 0 < high and high - low > 8))


def _could_be_picture(evidence: Evidence, name: str, layout: MapLayout) -> bool:
    """Colours rise and fall together. Trained logits do the opposite, since a softmax ignores what they share."""
    pixels = np.moveaxis(layout.arranged(evidence.first(name)), 1, -1).reshape(-1, layout.channels)
    shared = pixels.mean(axis=1).var() / (pixels.var(axis=0).mean() or 1)
    is_latent = layout.channels == 4 and layout.stride == _COARSEST_STRIDE
    is_like_input = evidence.image_input is not None and layout.channels == evidence.image_input.channels
    is_coloured = layout.channels == 3 or is_latent or is_like_input
    return bool(shared > (_SHARED_BY_LOGITS if is_coloured else _SHARED_BY_COLOURS))
