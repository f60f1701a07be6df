"""Find the pictures' label files, and the reader for their format."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from bittrue._data.decoders.image_files import IMAGE_SUFFIXES
from bittrue._data.labels.annotations.boxes import BoxLabels
from bittrue._data.labels.annotations.coco import coco_labels
from bittrue._data.labels.annotations.masks import MASK_SUFFIXES, MaskLabel, mask_labels
from bittrue._data.labels.annotations.voc import voc_labels
from bittrue._data.labels.annotations.yolo import yolo_labels
from bittrue._data.samples.preprocessing import Preprocessing
from bittrue._support.arrays import Array
from bittrue._support.errors import InputError
from bittrue._support.files.reading import folded_name, require_file


def holds_annotations(option: object) -> bool:
    return isinstance(option, str | Path) and (
        Path(option).is_dir() or Path(option).suffix.lower() in (".json", ".xml")
    )


def read_annotations(
    path: Path, files: Sequence[Path], options: Preprocessing, classes: Mapping[str, int] | None = None
) -> Array:
    """A COCO file, or a folder with one, or with a YOLO file, a VOC file or a mask under each picture's name.

    `files` has the file of each sample, so one of several pages comes several times.
    """
    if not files:
        raise InputError(f"The labels in {path} go by file name, and the samples are no files. Give the pictures.")
    return np.fromiter(_labels(path, files, options, classes), object)


def _labels(
    path: Path, files: Sequence[Path], options: Preprocessing, classes: Mapping[str, int] | None
) -> Sequence[BoxLabels | MaskLabel]:
    if not path.is_dir():
        require_file(path, "a label file")
    if path.is_file() and path.suffix.lower() == ".json":
        return coco_labels([path], files, options, classes)
    samples = {file.resolve() for file in files}
    found = [file for file in sorted(path.rglob("*")) or [path] if file.is_file() and file.resolve() not in samples]
    found = [file for file in found if not file.name.startswith("._")]  # macOS leaves these beside each file
    if any(texts := _label_files(files, found, (".txt",))):
        return yolo_labels(texts, files, options)
    if path.is_file() and len(files) > 1:
        raise InputError(f"A VOC file such as {path} labels one picture. Give the folder that has one for each.")
    if any(documents := _label_files(files, found, (".xml",))):
        return voc_labels(documents, files, options, classes)
    masks = _label_files(files, found, MASK_SUFFIXES)
    if all(masks):
        return mask_labels([mask for mask in masks if mask], files, options)
    if not any(masks) and (lists := [file for file in found if file.suffix.lower() == ".json"]):
        return coco_labels(lists, files, options, classes)
    if all(photographs := _label_files(files, found, IMAGE_SUFFIXES)):
        return mask_labels([one for one in photographs if one], files, options)
    missing = files[masks.index(None)]
    raise InputError(
        f"{path} has no label for {missing}. Add {missing.stem}.txt or .xml for boxes, .png for a mask, or a COCO file."
    )


def _label_files(files: Sequence[Path], found: Sequence[Path], suffixes: Sequence[str]) -> list[Path | None]:
    """Each sample's label file, by stem. Of several, the one whose path is most like the sample's is taken."""

    by_name = defaultdict(list)
    for file in found:
        if file.suffix.lower() in suffixes:
            by_name[folded_name(file.stem)].append(file)

    def label_file(sample: Path) -> Path | None:
        def likeness(file: Path) -> tuple[bool, int]:
            return file.parent.name == sample.parent.name, len({*file.absolute().parts} & {*sample.absolute().parts})

        return max(by_name.get(folded_name(sample.stem), ()), key=likeness, default=None)

    return [*map(label_file, files)]
