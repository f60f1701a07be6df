"""An image's ground-truth boxes, independent of the label format."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path
from typing import Self

import numpy as np

from bittrue._data.decoders.geometry import placement
from bittrue._data.labels.annotations.orientation import Picture, Size, drawn_before_turning, picture_of, turn_corners
from bittrue._data.samples.preprocessing import Preprocessing
from bittrue._support.arrays import Array
from bittrue._support.errors import InputError

_OVERHANG = 1.02  # tools let a box end a little outside the picture


@dataclass(frozen=True)
class BoxLabels:
    corners: Array  # [box, 4], in pixels of the upright picture
    classes: Array  # from zero
    crowds: Array  # which count neither as found nor as missed
    picture: Size
    preprocessing: Preprocessing
    categories: tuple[int, ...] = ()  # COCO's id of each class
    # False if the classes are names in an order of our own.
    numbered: bool = True
    keypoints: Array | None = None  # [box, point, 3]: x, y, and over zero if it is labelled

    def placed(self, height: int, width: int) -> Self:
        """In pixels of a model's input of this size. Boxes that a crop leaves out are dropped."""
        place = placement(*self.picture, (height, width), self.preprocessing)
        scales = np.tile([place.width / self.picture[1], place.height / self.picture[0]], 2)
        corners = (self.corners * scales + np.tile([place.left, place.top], 2)).clip(0, np.tile([width, height], 2))
        seen = (corners[:, 2:] > corners[:, :2]).all(axis=1)
        points = self.keypoints
        if points is not None:
            points = points[seen] * [*scales[:2], 1] + [place.left, place.top, 0]
        return replace(
            self, corners=corners[seen], classes=self.classes[seen], crowds=self.crowds[seen], keypoints=points
        )


@dataclass(frozen=True)
class DrawnBoxes:
    """The boxes as a label file states them."""

    rows: Sequence[Sequence[float]]  # left, top, right, bottom, class, whether it is a crowd, and any keypoints
    size: Size | None = None  # of the picture when it was labelled, if the file says
    are_shares: bool = False  # of the upright picture, rather than pixels


def stated_size(height: object, width: object) -> Size | None:
    """The image size in a label file, or None if a converter wrote zeros or nothing."""
    size = round(float(str(height or 0))), round(float(str(width or 0)))
    return size if min(size) > 0 else None


def class_named(name: str, classes: Mapping[str, int]) -> int | None:
    alike = (number for other, number in classes.items() if other.casefold() == name.casefold())
    return classes[name] if name in classes else next(alike, None)


def box_labels(drawn: Sequence[DrawnBoxes], files: Sequence[Path], options: Preprocessing) -> list[BoxLabels]:
    """Map the boxes to the images as they are now, which may have been resized or rotated since labelling."""
    for file, following in pairwise(files):
        if file == following:
            raise InputError(f"{file} has several pages, and its boxes are for one. Save each as a file of its own.")
    pictures = [*map(picture_of, files)]
    turns = drawn_before_turning(pictures, [boxes.size for boxes in drawn], default=False)
    labels = []
    for boxes, picture, turn, file in zip(drawn, pictures, turns, files, strict=True):
        table = np.reshape(np.array([row[:6] for row in boxes.rows], float), (-1, 6))
        points = _keypoints(boxes.rows)
        corners, size = table[:, :4], (1, 1) if boxes.are_shares else boxes.size or picture.size
        if not np.isfinite(corners).all():
            raise InputError(f"A box of {file} is at NaN or infinity. Correct its label.")
        if picture.lies_across(size) and not (turn and _fit(corners, size)):
            if not _fit(corners, picture.size):
                raise InputError(
                    f"{file} is {picture.size[0]}x{picture.size[1]}, but was labelled as {size[0]}x{size[1]}, so it "
                    "has been turned since. Give the picture as it was labelled."
                )
            size, turn = picture.size, False  # only the stated sides are swapped
        if turn or size != picture.size:
            corners = _moved(corners, size, picture, turn=turn)
            if points is not None:
                moved = _moved(np.tile(points[..., :2].reshape(-1, 2), 2), size, picture, turn=turn)
                points[..., :2] = moved[:, :2].reshape(len(points), -1, 2)
        classes, crowds = table[:, 4].astype(int), table[:, 5] > 0
        labels.append(BoxLabels(corners, classes, crowds, picture.size, options, keypoints=points))
    return labels


def _moved(corners: Array, size: Size, picture: Picture, *, turn: bool) -> Array:
    shares = turn_corners(corners / np.tile(size[::-1], 2), picture.orientation if turn else 1)
    return np.asarray(shares * np.tile(picture.size[::-1], 2))


def _keypoints(rows: Sequence[Sequence[float]]) -> Array | None:
    """A box that has fewer than the others gets unlabelled ones."""
    if not (count := max((len(row[6:]) // 3 for row in rows), default=0)):
        return None
    return np.array([[*row[6:], *[0] * 3 * count][: 3 * count] for row in rows], float).reshape(-1, count, 3)


def _fit(corners: Array, size: Size) -> bool:
    return bool((corners <= _OVERHANG * np.tile(size[::-1], 2)).all())
