"""Segmentation masks, read from images of class numbers."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from PIL import ImageOps

from bittrue._data.decoders.geometry import placement
from bittrue._data.decoders.image_files import IMAGE_SUFFIXES, netpbm_values, page_numbers, reading_image
from bittrue._data.labels.annotations.orientation import Picture, Size, drawn_before_turning, picture_of, turn_mask
from bittrue._data.samples.preprocessing import Preprocessing
from bittrue._support.arrays import Array
from bittrue._support.errors import InputError, counted

MASK_SUFFIXES = (".png", ".bmp", ".tif", ".tiff", ".pgm", ".gif")


@dataclass(frozen=True)
class MaskLabel:
    path: Path
    preprocessing: Preprocessing
    page: int = 0
    picture: Size | None = None  # which the mask covers, whatever its own size
    orientation: int = 1  # the picture's, if the mask has to be turned with it

    def read(self, height: int, width: int) -> Array:
        """Class numbers for a model's input of this size, and -1 where that is padding."""
        with reading_image(self.path) as file:
            file.seek(self.page)
            mask = turn_mask(_class_numbers(file, self.path), self.orientation)
        covered = self.picture or mask.shape
        place = placement(covered[0], covered[1], (height, width), self.preprocessing)
        rows = np.floor((np.arange(height) - place.top + 0.5) * mask.shape[0] / place.height).astype(int)
        columns = np.floor((np.arange(width) - place.left + 0.5) * mask.shape[1] / place.width).astype(int)
        padded = np.pad(mask, 1, constant_values=-1)
        return np.asarray(padded[rows.clip(-1, mask.shape[0]) + 1][:, columns.clip(-1, mask.shape[1]) + 1])


def mask_labels(paths: Sequence[Path], files: Sequence[Path], options: Preprocessing) -> list[MaskLabel]:
    """`paths` has each sample's mask. A file of several samples needs a mask of as many pages."""
    pairs = Counter(zip(paths, files, strict=True))
    masks = [picture_of(path) for path, _ in pairs]
    pictures = [
        picture_of(file) if file.suffix.lower() in IMAGE_SUFFIXES else Picture(mask.size, 1)
        for (_, file), mask in zip(pairs, masks, strict=True)
    ]
    turns = drawn_before_turning(pictures, [None if mask.is_turned else mask.size for mask in masks], default=True)
    labels = {}
    for ((path, file), count), mask, picture, turn in zip(pairs.items(), masks, pictures, turns, strict=True):
        if len(pages := page_numbers(path)) != count:
            raise InputError(
                f"{file} has {counted(count, 'sample')}, and its mask {path} {counted(len(pages), 'page')}. "
                "Give a page for each."
            )
        if not turn and picture.lies_across(mask.size):
            raise InputError(
                f"{file} is {picture.size[0]}x{picture.size[1]}, and its mask {path} is {mask.size[0]}x{mask.size[1]}. "
                "Turn the mask to lie as the picture does."
            )
        orientation = picture.orientation if turn else 1
        labels[file] = iter([MaskLabel(path, options, page, picture.size, orientation) for page in pages])
    return [next(labels[file]) for file in files]


def _class_numbers(file: Any, path: Path) -> Array:
    has_own_maximum = file.format == "PPM" and file.mode in ("L", "I") and isinstance(file.tile[0].args, tuple)
    mask = netpbm_values(file, path) if has_own_maximum else np.atleast_3d(np.asarray(ImageOps.exif_transpose(file)))
    if mask.shape[2] > 2 and np.ptp(mask[..., :3], axis=2).any():
        raise InputError(f"The mask {path} is in colour. Give a grey or palette picture of class numbers.")
    return mask[..., 0].astype(np.int64)
