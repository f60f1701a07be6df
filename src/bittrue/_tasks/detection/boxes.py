"""Boxes: overlap, non-maximum suppression and matching."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from bittrue._support.arrays import Array

MATCH_IOU = 0.5  # from which two boxes show the same object, as in Pascal VOC
_MOST_CANDIDATES, _MOST_BOXES = 1000, 300  # before and after NMS, to bound its time


@dataclass(frozen=True)
class Boxes:
    """The boxes of one image, by falling score."""

    corners: Array  # [box, 4]: left, top, right, bottom
    scores: Array
    classes: Array
    extras: Array  # [box, value]: what else a box comes with, such as keypoints or a mask

    def __len__(self) -> int:
        return len(self.scores)

    def select(self, rows: Array) -> Self:
        return type(self)(self.corners[rows], self.scores[rows], self.classes[rows], self.extras[rows])

    def best_first(self) -> Self:
        return self.select(np.argsort(-self.scores, kind="stable")[:_MOST_CANDIDATES])

    def after_nms(self, most_iou: float) -> Self:
        """Per-class non-maximum suppression."""
        is_kept = np.ones(len(self), bool)
        for number in np.unique(self.classes):
            rows = np.flatnonzero(self.classes == number)
            hidden = np.triu(iou(self.corners[rows], self.corners[rows]) > most_iou, 1)
            for at in np.flatnonzero(hidden.any(axis=1)):
                is_kept[rows[hidden[at] & is_kept[rows[at]]]] = False
        return self.select(np.flatnonzero(is_kept)[:_MOST_BOXES])


def corners_of(centres: Array, sizes: Array) -> Array:
    return np.concatenate([centres - sizes / 2, centres + sizes / 2], axis=-1)


def iou(first: Array, second: Array) -> Array:
    """Intersection over union, as [first, second]. Two identical empty boxes give 1."""
    ours, theirs = first[:, None].astype(np.float64), second[None].astype(np.float64)
    width, height = (
        (np.minimum(ours[..., at + 2], theirs[..., at + 2]) - np.maximum(ours[..., at], theirs[..., at])).clip(0)
        for at in (0, 1)
    )
    common = width * height
    union = sum((one[..., 2:] - one[..., :2]).clip(0).prod(-1) for one in (ours, theirs)) - common
    if union.all():
        return np.asarray(common / union)
    return np.asarray(np.where(union > 0, common / np.where(union > 0, union, 1), (ours == theirs).all(-1)))


def match(overlaps: Array, least: float) -> Array:
    """Greedy matching: each row in turn takes the free column that it overlaps most. Returns that column, or -1."""
    taken, free = np.full(len(overlaps), -1), np.ones(overlaps.shape[1], bool)
    for row in np.flatnonzero((overlaps >= least).any(axis=1)):
        column = np.argmax(overlaps[row] * free)
        if free[column] and overlaps[row, column] >= least:
            taken[row], free[column] = column, False
    return taken
