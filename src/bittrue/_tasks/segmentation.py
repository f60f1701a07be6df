"""Masks, as class scores for each pixel, one probability, or class numbers: the mean intersection over union."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

import numpy as np

from bittrue._data.samples.samples import Batch
from bittrue._graph.core.traits import traits_of
from bittrue._support.arrays import Array
from bittrue._tasks.evidence import Evidence, is_named
from bittrue._tasks.image import resembles_input
from bittrue._tasks.maps import MapLayout, map_layout
from bittrue._tasks.task import Task, ratio

_NAMES = "mask|seg|logit|matte|alpha"
_COARSEST_STRIDE = 8  # DeepLab's, before it resizes
_SMALLEST_SIDE, _MOST_CLASSES = 8, 256
_MOST_LEVELS_OF_A_MASK = 64  # more whole numbers than this in one sample are the shades of a picture
# A class with under this share of the foreground is a few stray pixels, whose IoU would be all or nothing.
_STRAY_SHARE = 0.005


@dataclass(frozen=True)
class Segmentation(Task[Array]):
    name, metric, good, broken = "segmentation", "miou", 0.95, 0.80

    layout: MapLayout
    classes: int
    threshold: float | None = None  # of a single channel that holds no class numbers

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
        if layout.channels > 1:
            return cls((name,), layout, layout.channels)
        return cls((name,), layout, 2, 0.5 if evidence.is_unit(name) else 0.0)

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

    def blind_spot(self, sums: Array) -> str | None:
        if np.count_nonzero(np.split(sums, 3)[1]) > 1:
            return None
        return "the float model's masks are empty. Check the preprocessing, and give samples that show its classes"


def _volume_layout(evidence: Evidence, name: str) -> MapLayout | None:
    """Of scans, and of pictures with more channels than colours."""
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
        makers = evidence.makers(name)
        middle = np.mean([np.mean((array > 0.1) & (array < 0.9)) for array in evidence.arrays(name)])
        return all(traits_of(node).gate for node in makers) or bool(middle < 0.5)
    # Logits come straight from a layer, and are not bounded as pixels are.
    is_wide = (
        low < 0 < high and high - low > 8 if layout.channels == 1 else max(-low, high) > 1.5 or layout.channels != 3
    )
    return evidence.last_layer(name) is not None and is_wide
