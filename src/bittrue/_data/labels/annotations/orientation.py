"""EXIF orientation, and whether an image's labels were drawn before or after it was applied."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import ExifTags, ImageOps

from bittrue._data.decoders.image_files import reading_image
from bittrue._support.arrays import Array

Size = tuple[int, int]  # height and width

# By EXIF orientation: whether to swap the axes, and then to mirror left and right, and top and bottom.
_TURNS = {2: (0, 1, 0), 3: (0, 1, 1), 4: (0, 0, 1), 5: (1, 0, 0), 6: (1, 1, 0), 7: (1, 1, 1), 8: (1, 0, 1)}
_ROUNDING = 0.02  # by which resizing to whole pixels changes a picture's proportions


@dataclass(frozen=True)
class Picture:
    size: Size  # when upright
    orientation: int

    @property
    def is_turned(self) -> bool:
        return self.orientation in _TURNS

    @property
    def swaps_sides(self) -> bool:
        return self.is_turned and bool(_TURNS[self.orientation][0])

    def lies_across(self, size: Size) -> bool:
        """Whether this size has the picture's proportions only with its sides swapped."""
        return has_proportions(size[::-1], self.size) and not has_proportions(size, self.size)


def has_proportions(size: Size, other: Size) -> bool:
    return math.isclose(size[0] * other[1], size[1] * other[0], rel_tol=_ROUNDING)


def picture_of(path: Path) -> Picture:
    with reading_image(path) as file:
        orientation = file.getexif().get(ExifTags.Base.Orientation, 1)
        # Pillow tells some formats' size as stored, and others' as turned.
        width, height = (ImageOps.exif_transpose(file) if orientation in _TURNS else file).size
    return Picture((height, width), orientation)


def drawn_before_turning(pictures: Sequence[Picture], sizes: Sequence[Size | None], *, default: bool) -> list[bool]:
    """For each image, whether its labels refer to the stored pixels rather than to the upright image.

    Where the rotation swaps the sides, the labels' aspect ratio tells. Other images follow the majority of those, or
    else `default`.
    """

    def shown(picture: Picture, size: Size | None) -> bool | None:
        if size is None or not picture.swaps_sides or has_proportions(picture.size, picture.size[::-1]):
            return None
        return True if picture.lies_across(size) else False if has_proportions(size, picture.size) else None

    answers = [*map(shown, pictures, sizes)]
    known = [answer for answer in answers if answer is not None]
    usual = 2 * sum(known) > len(known) if known else default
    return [
        picture.is_turned and size is not None and (usual if answer is None else answer)
        for picture, size, answer in zip(pictures, sizes, answers, strict=True)
    ]


def turn_mask(mask: Array, orientation: int) -> Array:
    swap, across, down = _TURNS.get(orientation, (0, 0, 0))
    return (mask.T if swap else mask)[:: -1 if down else 1, :: -1 if across else 1]


def turn_corners(corners: Array, orientation: int) -> Array:
    """Apply the orientation to [box, 4] corners, given as fractions of the image's sides."""
    swap, across, down = _TURNS.get(orientation, (0, 0, 0))
    points = corners.reshape(-1, 2, 2)[..., :: -1 if swap else 1]
    return np.sort(np.where([across, down], 1 - points, points), axis=1).reshape(-1, 4)
