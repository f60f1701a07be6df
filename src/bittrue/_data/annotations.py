"""Labels that are more than a class: boxes from COCO or YOLO files, masks from pictures, and texts."""

import json
import os
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
from PIL import ExifTags, Image

from bittrue._data.geometry import placement
from bittrue._data.preprocessing import Preprocessing
from bittrue._support.arrays import Array
from bittrue._support.errors import InputError, one_line
from bittrue._support.reading import read_text

_MASK_SUFFIXES = (".png", ".bmp", ".tif", ".tiff", ".pgm", ".gif")
_MOST_JSON_BYTES = 1 << 30  # COCO's training set takes half of this
_TURNED = (5, 6, 7, 8)  # the EXIF orientations that swap the sides


@dataclass(frozen=True)
class BoxLabels:
    corners: Array  # [box, 4], in pixels of the picture
    classes: Array  # from zero
    crowds: Array
    picture: tuple[int, int]  # its height and width
    preprocessing: Preprocessing
    categories: tuple[int, ...] = ()  # COCO's id of each class

    def placed(self, height: int, width: int) -> Self:
        """In pixels of a model's input of this size. Boxes that a crop leaves out are dropped."""
        place = placement(*self.picture, (height, width), self.preprocessing)
        scales = np.tile([place.width / self.picture[1], place.height / self.picture[0]], 2)
        corners = (self.corners * scales + np.tile([place.left, place.top], 2)).clip(0, np.tile([width, height], 2))
        seen = (corners[:, 2:] > corners[:, :2]).all(axis=1)
        return replace(self, corners=corners[seen], classes=self.classes[seen], crowds=self.crowds[seen])


@dataclass(frozen=True)
class MaskLabel:
    path: Path
    preprocessing: Preprocessing

    def read(self, height: int, width: int) -> Array:
        """Class numbers for a model's input of this size, and -1 where that is padding."""
        try:
            with Image.open(self.path) as file:
                mask = np.asarray(file).astype(np.int64)
        except Exception as error:  # each of Pillow's decoders has its own
            raise InputError(f"Cannot read {self.path} as a mask: {one_line(error)}. Replace it.") from error
        if mask.ndim == 3 and np.ptp(mask[..., :3][..., : 1 if mask.shape[2] == 2 else 3], axis=2).any():
            raise InputError(f"The mask {self.path} is in colour. Give a grey or palette picture of class numbers.")
        mask = mask[..., 0] if mask.ndim == 3 else mask
        place = placement(mask.shape[0], mask.shape[1], (height, width), self.preprocessing)
        rows = np.floor((np.arange(height) - place.top + 0.5) * mask.shape[0] / place.height).astype(int)
        columns = np.floor((np.arange(width) - place.left + 0.5) * mask.shape[1] / place.width).astype(int)
        padded = np.pad(mask, 1, constant_values=-1)
        return np.asarray(padded[rows.clip(-1, mask.shape[0]) + 1][:, columns.clip(-1, mask.shape[1]) + 1])


@dataclass(frozen=True)
class TextLabel:
    text: str
    alphabet: tuple[str, ...] = ()  # the model's symbols, if the user named them


def as_objects(labels: Sequence[object]) -> Array:
    array = np.empty(len(labels), object)
    array[:] = labels
    return array


def holds_annotations(option: object) -> bool:
    return isinstance(option, str | Path) and (Path(option).is_dir() or Path(option).suffix.lower() == ".json")


def read_annotations(path: Path, files: Sequence[Path], options: Preprocessing) -> Array:
    """A COCO file, or a folder with a YOLO text file or a mask for each picture, under its name."""
    if not files:
        raise InputError(f"The labels in {path} go by file name, and the samples are no files. Give the pictures.")
    if not path.is_dir():
        return as_objects(_coco_labels(path, files, options))
    samples = {file.resolve() for file in files}
    found = defaultdict(list)
    for file in sorted(path.rglob("*")):
        if file.suffix.lower() in (".txt", *_MASK_SUFFIXES) and file.resolve() not in samples:
            found[file.stem.casefold(), file.suffix.lower() == ".txt"].append(file)

    def partner(sample: Path, *, is_text: bool) -> Path | None:
        """Of several with one name, the one in a folder that is named as the sample's."""
        alike = found.get((sample.stem.casefold(), is_text), ())
        return max(alike, key=lambda file: file.parent.name == sample.parent.name, default=None)

    texts, masks = ([partner(file, is_text=is_text) for file in files] for is_text in (True, False))
    if any(texts):
        return as_objects([_yolo_labels(text, file, options) for text, file in zip(texts, files, strict=True)])
    if None in masks:
        missing = files[masks.index(None)]
        raise InputError(f"{path} has no label for {missing}. Add {missing.stem}.txt for boxes, or .png for a mask.")
    return as_objects([MaskLabel(mask, options) for mask in masks if mask])


def _picture_size(file: Path) -> tuple[int, int]:
    try:
        with Image.open(file) as image:
            is_turned = image.getexif().get(ExifTags.Base.Orientation) in _TURNED
            return (image.width, image.height) if is_turned else (image.height, image.width)
    except Exception as error:
        raise InputError(f"Boxes need pictures, and {file} is none: {one_line(error)}. Give image files.") from error


def _yolo_labels(path: Path | None, picture: Path, options: Preprocessing) -> BoxLabels:
    """Lines of `CLASS X Y WIDTH HEIGHT`, as shares of the picture. One without objects may have no file."""
    height, width = _picture_size(picture)
    rows = []
    for number, line in enumerate(read_text(path, "a label file").splitlines() if path else (), 1):
        try:
            values = np.array(line.split(), float)
        except ValueError:
            values = np.full(1, np.nan)
        if len(values) and not (len(values) == 5 and values[0] in range(10**6) and np.abs(values[1:] - 0.5).max() < 1):
            raise InputError(
                f"Line {number} of {path} is no box. Give CLASS X Y WIDTH HEIGHT, with the last four from 0 to 1."
            )
        rows += [values] if len(values) else []
    table = np.reshape(rows, (-1, 5))
    centres, sizes = table[:, 1:3] * [width, height], table[:, 3:] * [width, height]
    corners = np.hstack([centres - sizes / 2, centres + sizes / 2])
    return BoxLabels(corners, table[:, 0].astype(int), np.zeros(len(table), bool), (height, width), options)


def _coco_labels(path: Path, files: Sequence[Path], options: Preprocessing) -> list[BoxLabels]:
    text = read_text(path, "a COCO file", _MOST_JSON_BYTES)
    try:
        content = json.loads(text)
        categories = tuple(sorted(int(category["id"]) for category in content["categories"]))
        by_name: dict[str, list[tuple[str, Any]]] = defaultdict(list)
        for image in content["images"]:
            name = str(image["file_name"]).replace("\\", "/").casefold()
            by_name[name.rpartition("/")[2]].append((name, image["id"]))
        by_image = defaultdict(list)
        for one in content["annotations"]:
            left, top, width, height = map(float, one["bbox"])
            number = categories.index(int(one["category_id"]))
            by_image[one["image_id"]].append([left, top, left + width, top + height, number, bool(one.get("iscrowd"))])
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise InputError(
            f"{path} is no COCO file of boxes ({one_line(error, 100)}). "
            "Give one with images, categories, and annotations that have a bbox."
        ) from error
    labels = []
    for file in files:
        if not (images := by_name.get(file.name.casefold())):
            raise InputError(f"{path} does not list {file}. Give the COCO file of these pictures.")
        _, image = max(images, key=lambda named: file.as_posix().casefold().endswith(named[0]))
        table = np.reshape(by_image[image], (-1, 6))
        size = _picture_size(file)
        labels.append(BoxLabels(table[:, :4], table[:, 4].astype(int), table[:, 5] > 0, size, options, categories))
    return labels


@dataclass(frozen=True)
class Transcripts:
    """The option `labels`, for a model whose outputs are texts or names."""

    given: Any
    classes: Any  # its alphabet

    def read(self, files: Sequence[Path], count: int) -> Array:
        """Lines of `TEXT` in sample order, or of a file's name, then a tab, a comma or a space, and its text."""
        is_file = isinstance(self.given, str | os.PathLike)
        texts = _lines(Path(self.given), "a label file") if is_file else [*map(str, self.given)]
        named = {}
        for line in texts if is_file else ():
            separator = "\t" if "\t" in line else "," if re.match(r'"[^"]*",|[^ ]*,', line) else " "
            name, _, text = line.partition(separator)
            is_quoted = separator == "," and len(text) > 1 and text[0] == text[-1] == '"'
            name = name.strip('"').replace("\\", "/").rpartition("/")[2]
            named[name.casefold()] = text[1:-1].replace('""', '"') if is_quoted else text
        found = [named.get(file.name.casefold(), named.get(file.stem.casefold())) for file in files]
        if files and None not in found:
            texts = [text or "" for text in found]
        elif any(file.name.casefold() in named for file in files):
            raise InputError(f"{self.given} has no text for {files[found.index(None)]}. Add a line for that file.")
        if len(texts) != count:
            raise InputError(f"Expected a text for each of {count} samples, but found {len(texts)} in the labels.")
        is_listed = isinstance(self.classes, str | os.PathLike)
        alphabet = tuple(_lines(Path(self.classes), "an alphabet") if is_listed else self.classes or ())
        return as_objects([TextLabel(text, alphabet) for text in texts])


def _lines(path: Path, what: str) -> list[str]:
    return read_text(path, what).rstrip("\n").split("\n")
