"""Class labels, from arrays, label files and class folders."""

import os
from collections.abc import Sequence
from itertools import zip_longest
from pathlib import Path
from typing import Any

import numpy as np

from bittrue._data.decoders.array_files import open_npy
from bittrue._data.decoders.delimited import open_delimited
from bittrue._support.arrays import Array
from bittrue._support.errors import InputError, suggest
from bittrue._support.files.output import StrPath
from bittrue._support.files.reading import folded_name

LabelsOption = StrPath | Sequence[int] | Array | None
LABEL_KEYS = ("y", "labels", "label")
TABLE_LABEL_KEYS = ("labels", "label", "target", "class", "y")  # the last also names a coordinate
UNLABELLED = -100  # among class numbers, as in PyTorch. Not -1, which is a class of some classifiers


def as_labels(values: Any, classes: dict[str, int] | None, where: str) -> Array | None:
    """One class index for each row, or None if the values are no class labels, as in a regression."""
    array = np.asarray(values)
    if array.ndim == 0 or array.size == 0:
        return None
    if array.dtype.kind in "US":
        return label_indices(array.astype(str).tolist(), classes, where) if classes and array.ndim == 1 else None
    if array.dtype.kind == "f" and array.size == len(array):
        array = np.where(np.isnan(array), UNLABELLED, array)
    if array.dtype.kind not in "iufb" or not np.isfinite(array).all() or (array % 1).any():
        return None
    rows = array.reshape(len(array), -1)
    if rows.shape[1] == 1:
        return rows[:, 0].astype(np.int64)
    one_hot = array.ndim == 2 and (rows >= 0).all() and (rows.sum(axis=1) == 1).all()
    return np.asarray(rows.argmax(axis=1)) if one_hot else None


def as_targets(values: Any, classes: dict[str, int] | None, where: str) -> Array | None:
    """Class indices, multi-label rows of booleans, or other numbers as they are, such as masks, pictures or tags."""
    array = np.asarray(values)
    if (labels := as_labels(array, classes, where)) is not None or array.dtype.kind not in "iufb":
        return labels
    if array.ndim == 2 and array.size and np.isin(array, (0, 1)).all():
        return array.astype(bool)
    return array if array.ndim and array.size else None


def are_classes(labels: Array | None) -> bool:
    return labels is not None and labels.ndim == 1 and labels.dtype.kind == "i"


def name_classes(labels: Array | None) -> bool:
    """Whether each sample has one class, or several."""
    return are_classes(labels) or (labels is not None and labels.ndim == 2 and labels.dtype == bool)


def folder_labels(files: Sequence[Path], classes: dict[str, int] | None) -> Array | None:
    """Labels from the folders that hold the files: by `classes`, by number, or else in alphabetical order.

    Without `classes` they are a guess, which the float model has to confirm.
    """
    names = [file.parent.name for file in files]
    if classes is None:
        if len(set(names)) < 2 or len({file.parent.parent for file in files}) > 1:
            return None
        if not all(name.isdecimal() and class_number(name) is not None for name in names):
            classes = {name: index for index, name in enumerate(sorted(set(names)))}
    elif len(set(names)) == 1 and names[0] not in classes:
        return None
    return label_indices(names, classes, "the class folders")


def given_labels(option: LabelsOption, files: Sequence[Path], count: int, classes: dict[str, int] | None) -> Array:
    where, labels = "the labels", None
    if not isinstance(option, str | os.PathLike):
        labels = as_targets(option, classes, where)
    elif (path := Path(option)).suffix.lower() == ".npy":
        where = str(path)
        labels = as_targets(open_npy(path), classes, where)
    else:
        where = str(path)
        labels = label_indices(_read_label_file(path, files, count), classes, where)
    if labels is None or len(labels) != count:
        found = "no class numbers" if labels is None else f"{len(labels)} labels"
        raise InputError(f"Expected a label for each of {count} samples, but found {found} in {where}.")
    return labels


def _read_label_file(path: Path, files: Sequence[Path], count: int) -> list[str]:
    """Lines of `LABEL`, in sample order, or of `FILE,LABEL`, in any order."""
    table = open_delimited(path, "a label file", LABEL_KEYS)
    rows, named = list(table.rows()), [at for at, name in enumerate(table.names) if name in LABEL_KEYS]
    filled = [at for row in rows[-count:] for at, cell in enumerate(row[: table.width]) if cell]
    column = named[0] if named else max(filled, default=0)
    if not named and column == 0:  # `FILE LABEL`, as in ImageNet's lists, or names with commas
        labels = [table.separator.join(filter(None, row)) for row in rows]
        pairs = [["", *label.rsplit(None, 1)] for label in labels]
        found = _by_file([pair[-2:-1] for pair in pairs], ["".join(pair[-1:]) for pair in pairs], files, path)
    else:
        labels = ["".join(row[column : column + 1]) for row in rows]
        found = _by_file([row[:column] + row[column + 1 :] for row in rows], labels, files, path)
    if found is not None or len(labels) <= count:
        return found or labels
    if table.header is not None and (table.is_known or len(labels) == table.header + 1 + count):
        return labels[table.header + 1 :]
    are_titles = all(class_number(title) is None for title in labels[:-count])
    return (
        labels[-count:] if are_titles and (len(labels) == count + 1 or class_number(labels[-1]) is not None) else labels
    )


def _by_file(rows: list[list[str]], labels: list[str], files: Sequence[Path], path: Path) -> list[str] | None:
    """The label of each file, by the column of `rows` that names the most of them."""
    columns = [[cell.replace("\\", "/").strip('"') for cell in cells] for cells in zip_longest(*rows, fillvalue="")]
    # Whole names come first, since an index also matches the stems of 0.png, 1.png and so on.
    listing = [cells for cells in columns if files and Path(cells[-1]).suffix.lower() == files[0].suffix.lower()]

    def matches(cells: list[str]) -> list[str | None]:
        exact = dict(zip(cells, labels, strict=True))
        folded = {_folded(name): label for name, label in exact.items()}

        def label_of(file: Path) -> str | None:
            names = [*("/".join(file.parts[start:]) for start in range(len(file.parts))), file.as_posix(), file.stem]
            found = [*map(exact.get, names), *(folded.get(_folded(name)) for name in names)]
            return next((label for label in found if label is not None), None)

        return list(map(label_of, files))

    found = min(map(matches, reversed(listing or columns)), key=lambda found: found.count(None), default=[])
    if any(found) and None in found:
        raise InputError(f"{path} has no label for {files[found.index(None)]}. Add a line for that file.")
    if listing and not any(found):
        raise InputError(
            f"{path} names other files than the samples, such as {listing[0][-1]}. Give the list of these."
        )
    return [label or "" for label in found] if any(found) else None


def _folded(name: str) -> str:
    return folded_name(name).removeprefix("./")


def class_number(text: str) -> int | None:
    """Parse a class number, or return None. Spreadsheets may write 3.0, and NumPy 3.0e+00."""
    try:
        number = float(text)
    except ValueError:
        return None
    return int(number) if 0 <= number < 1e9 and number.is_integer() else None


def label_indices(names: Sequence[str], classes: dict[str, int] | None, where: str) -> Array:
    folded = {_folded(name): at for name, at in (classes or {}).items()}

    def index(name: str) -> int:
        if not name:
            return UNLABELLED
        if classes is not None and (name in classes or _folded(name) in folded):
            return classes.get(name, folded[_folded(name)])
        if (number := class_number(name)) is not None:
            return number
        if classes is None:
            raise InputError(f"The label {name!r} in {where} is not a number. Name the classes with --classes.")
        raise InputError(f"The label {name!r} in {where} is not among the classes. {suggest(name, classes)}")

    return np.array([index(name) for name in names], np.int64)
