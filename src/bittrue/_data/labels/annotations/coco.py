"""Boxes from COCO's JSON files."""

import json
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

from bittrue._data.labels.annotations.boxes import BoxLabels, DrawnBoxes, box_labels, class_named, stated_size
from bittrue._data.samples.preprocessing import Preprocessing
from bittrue._support.errors import InputError, one_line
from bittrue._support.files.reading import folded_name, read_text

_MOST_JSON_BYTES = 1 << 30  # COCO's training set takes half of this


@dataclass(frozen=True)
class _CocoFile:
    images: Mapping[str, Sequence[tuple[str, DrawnBoxes]]]  # by the stem of the file name, with all of that name
    categories: tuple[int, ...]  # the id of each class

    def boxes_of(self, file: Path) -> DrawnBoxes | None:
        """Find an image by its stem, since it may have been saved in another format after labelling."""
        path = folded_name(file.absolute().as_posix())

        def likeness(image: tuple[str, DrawnBoxes]) -> tuple[bool, bool]:
            return path.endswith(f"/{image[0]}"), PurePosixPath(image[0]).name == folded_name(file.name)

        return max(self.images.get(folded_name(file.stem), ()), key=likeness, default=("", None))[1]


def coco_labels(
    paths: Sequence[Path], files: Sequence[Path], options: Preprocessing, classes: Mapping[str, int] | None
) -> list[BoxLabels]:
    """Each image takes its boxes from the first JSON file that lists it. Files beside the image come first."""
    opened: dict[Path, _CocoFile | InputError] = {}

    def preference(path: Path, folder: Path) -> tuple[bool, ...]:
        return path.absolute().parent != folder, folder.name not in path.stem, not path.name.startswith("instances")

    def find(file: Path) -> tuple[DrawnBoxes, tuple[int, ...]]:
        ordered = sorted(paths, key=lambda path: preference(path, file.absolute().parent))
        for path in ordered:
            if path not in opened:
                try:
                    opened[path] = _read(path, classes)
                except InputError as error:  # a folder also has captions and settings
                    opened[path] = error
            if isinstance(coco := opened[path], _CocoFile) and (boxes := coco.boxes_of(file)):
                return boxes, coco.categories
        if isinstance(likeliest := opened[ordered[0]], InputError):
            raise likeliest
        raise InputError(f"{ordered[0]} does not list {file}. Give the COCO file of these pictures.")

    drawn, numberings = zip(*map(find, files), strict=True)
    if len(set(numberings)) > 1:
        raise InputError("The pictures' COCO files differ in their categories. Give the pictures of one of them.")
    return [replace(labels, categories=numberings[0]) for labels in box_labels(drawn, files, options)]


def _read(path: Path, classes: Mapping[str, int] | None) -> _CocoFile:
    text = read_text(path, "a COCO file", _MOST_JSON_BYTES)
    try:
        content = json.loads(text)
        numbers, categories = _class_numbers(content, classes)
        rows = defaultdict(list)
        for one in content["annotations"]:
            left, top, width, height = map(float, one["bbox"])
            if (number := numbers.get(int(one["category_id"]))) is None:
                raise ValueError(f"category {one['category_id']} is not among its categories")
            is_crowd = bool(int(one.get("iscrowd") or 0))
            points = map(float, np.ravel(one.get("keypoints") or ()))
            rows[_image_key(one["image_id"])].append([left, top, left + width, top + height, number, is_crowd, *points])
        images, names = defaultdict(list), dict[object, str]()
        for image in content["images"]:
            key, name = _image_key(image["id"]), folded_name(str(image["file_name"]).replace("\\", "/"))
            if names.setdefault(key, name) != name:
                raise ValueError(f"two images have the id {image['id']!r}")
            size = stated_size(image.get("height"), image.get("width"))
            images[PurePosixPath(name).stem].append((name, DrawnBoxes(rows.get(key, ()), size)))
        if rows and names.keys().isdisjoint(rows):
            raise ValueError(f"no image_id, such as {next(iter(rows))!r}, is the id of one of its images")
    except (ValueError, KeyError, TypeError, AttributeError, OverflowError, RecursionError) as error:
        raise InputError(
            f"{path} is no COCO file of boxes ({one_line(error, 100)}). "
            "Give one with images, categories, and annotations that have a bbox."
        ) from error
    return _CocoFile(images, categories)


def _class_numbers(content: Any, classes: Mapping[str, int] | None) -> tuple[dict[int, int], tuple[int, ...]]:
    """The class of each category's id, and the ids in the order of the classes."""
    names = {int(category["id"]): str(category.get("name")) for category in content["categories"]}
    used = {int(one["category_id"]) for one in content["annotations"]}
    named = {key: number for key, name in names.items() if (number := class_named(name, classes or {})) is not None}
    if classes and used <= named.keys():
        ids = {number: key for key, number in named.items()}
        return named, tuple(ids.get(number, -1 - number) for number in range(max(classes.values()) + 1))
    # Roboflow's category 0 is the parent of the others, and other tools' is the background. Neither is a class.
    categories = tuple(sorted(names.keys() - ({0} - used)))
    return {key: number for number, key in enumerate(categories)}, categories


def _image_key(image_id: object) -> object:
    """Normalize an image id. Converters write the same one as 7, "7" or "000007", even within a file."""
    return int(image_id) if isinstance(image_id, str) and image_id.strip().isdecimal() else image_id
