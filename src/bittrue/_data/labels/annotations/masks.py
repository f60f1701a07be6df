"""Labels that are images: segmentation masks of class numbers, and the true pictures of a restoration."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from bittrue._data.decoders.geometry import placement
from bittrue._data.decoders.image_files import IMAGE_SUFFIXES, netpbm_values, page_numbers, read_pages, reading_image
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
        if self.path.suffix.lower() not in MASK_SUFFIXES:
            raise InputError(f"The mask {self.path} is in a lossy format, which changes class numbers. Give a .png.")
        with reading_image(self.path) as file:
            file.seek(self.page)
            mask = turn_mask(_class_numbers(file, self.path), self.orientation)
        covered = self.picture or mask.shape
        place = placement(covered[0], covered[1], (height, width), self.preprocessing)
        rows = np.floor((np.arange(height) - place.top + 0.5) * mask.shape[0] / place.height).astype(int)
        columns = np.floor((np.arange(width) - place.left + 0.5) * mask.shape[1] / place.width).astype(int)
        padded = np.pad(mask, 1, constant_values=-1)
        return np.asarray(padded[rows.clip(-1, mask.shape[0]) + 1][:, columns.clip(-1, mask.shape[1]) + 1])

    def pixels(self, area: Size, size: Size, channels: int) -> Array:
        """The part that an input of this `area` shows, at `size`, as [channel, height, width] from 0 to 1."""
        (page,) = read_pages(self.path, [self.page], {1: "L", 4: "RGBA"}.get(channels, "RGB"))
        covered = self.picture or page.pixels.shape
        place = placement(covered[0], covered[1], area, self.preprocessing)
        corners = np.array([[-place.left, -place.top], [area[1] - place.left, area[0] - place.top]])
        box = np.rint(corners * page.pixels.shape[1::-1] / (place.width, place.height)).ravel().tolist()
        bands = np.moveaxis(page.pixels.astype(np.float32) / (page.white or 1), -1, 0)
        resized = [Image.fromarray(band).crop(box).resize(size[::-1], Image.Resampling.BICUBIC) for band in bands]
        return np.array(resized)[:: -1 if self.preprocessing.channels == "bgr" else 1]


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
