"""Class labels, from arrays, label files and class folders."""

import os
import unicodedata
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from bittrue._data.array_files import open_npy
from bittrue._data.delimited import HEADER_LINES, INDEX_NAMES, SEPARATORS, read_delimited
from bittrue._support.arrays import Array
from bittrue._support.errors import InputError, suggest
from bittrue._support.files import StrPath

LabelsOption = StrPath | Sequence[int] | Array | None
LABEL_KEYS = ("y", "labels", "label")


def as_labels(values: Any, classes: dict[str, int] | None, where: str) -> Array | None:
    """One class index for each row, or None if the values are no class labels, as in a regression."""
    array = np.asarray(values)
    if array.ndim == 0 or array.size == 0:
        return None
    if array.dtype.kind in "US":
        return label_indices(array.astype(str).tolist(), classes, where) if classes and array.ndim == 1 else None
    if array.dtype.kind not in "iufb" or not np.isfinite(array).all() or (array % 1).any():
        return None
    rows = array.reshape(len(array), -1)
    if rows.shape[1] == 1:
        return rows[:, 0].astype(np.int64)
    one_hot = array.ndim == 2 and (rows >= 0).all() and (rows.sum(axis=1) == 1).all()
    return np.asarray(rows.argmax(axis=1)) if one_hot else None


def as_targets(values: Any, classes: dict[str, int] | None, where: str) -> Array | None:
    """Class indices; or else a zero or a one for each of several labels; or masks of class numbers."""
    if (labels := as_labels(values, classes, where)) is not None or (
        array := np.asarray(values)
    ).dtype.kind not in "iufb":
        return labels
    if array.ndim == 2 and array.size and np.isin(array, (0, 1)).all():
        return array.astype(bool)
    is_mask = array.ndim == 3 or (array.ndim == 4 and 1 in (array.shape[1], array.shape[3]))
    return array if is_mask and array.size and (array.dtype.kind != "f" or not (array % 1).any()) else None


def are_classes(labels: Array | None) -> bool:
    return labels is not None and labels.ndim == 1 and labels.dtype.kind == "i"


def folder_labels(files: Sequence[Path], classes: dict[str, int] | None) -> Array | None:
    """Labels from the folders that hold the files: by `classes`, by number, or else in alphabetical order."""
    names = [file.parent.name for file in files]
    if classes is None:
        if len(set(names)) < 2 or len({file.parent.parent for file in files}) > 1:
            return None
        if not all(name.isdecimal() for name in names):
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
    table = read_delimited(path, "a label file", LABEL_KEYS)
    rows = [
        cells
        for row in _without_index(table.rows)
        if (cells := [cell.strip('"') for cell in row if cell.strip(f'{SEPARATORS} "')])
    ]
    lines = [table.separator.join(row) for row in rows]
    if one_column := 2 * sum(len(row) == 1 for row in rows) > len(rows):
        rows = [line.rsplit(None, 1) for line in lines]  # `FILE LABEL`, as in ImageNet's lists
    column = next(
        (at for row in reversed(rows[:HEADER_LINES]) for at, cell in enumerate(row) if cell.lower() in LABEL_KEYS), -1
    )
    if (found := _by_file(rows, column, files, path)) is not None:
        return found
    labels = lines if one_column else [row[column if column < len(row) else -1] for row in rows]
    extra = len(labels) - count
    has_header = extra > 0 and all(class_number(label) is None for label in labels[:extra])
    is_named = has_header and labels[extra - 1].lower() in LABEL_KEYS
    return labels[extra:] if has_header and (extra == 1 or is_named or class_number(labels[-1]) is not None) else labels


def _without_index(rows: list[list[str]]) -> list[list[str]]:
    """pandas numbers the rows in a column without a name, and names the only column of a Series 0."""
    for at, row in enumerate(rows[:HEADER_LINES]):
        below = rows[at + 1 :]
        if len(row) > 1 and row[0].lower() in INDEX_NAMES and below and all(one[0].isdecimal() for one in below):
            return [["label"] if row[1:] == ["0"] else row[1:], *(one[1:] for one in below)]
    return rows


def _by_file(rows: list[list[str]], column: int, files: Sequence[Path], path: Path) -> list[str] | None:
    pairs = [(row[column == 0].replace("\\", "/"), row[column]) for row in rows if len(row) > max(column, 1)]
    exact, folded = dict(pairs), {_folded(name): label for name, label in pairs}

    def label_of(file: Path) -> str | None:
        names = [*("/".join(file.parts[start:]) for start in range(len(file.parts))), file.as_posix(), file.stem]
        return next(filter(None, [*map(exact.get, names), *(folded.get(_folded(name)) for name in names)]), None)

    found = list(map(label_of, files))
    if any(found) and None in found:
        raise InputError(f"{path} has no label for {files[found.index(None)]}. Add a line for that file.")
    if not any(found) and files and pairs and Path(pairs[-1][0]).suffix.lower() == files[0].suffix.lower():
        raise InputError(f"{path} names other files than the samples, such as {pairs[-1][0]}. Give the list of these.")
    return list(filter(None, found)) or None


def _folded(name: str) -> str:
    """File systems differ in letter case, and in how they store accents."""
    return unicodedata.normalize("NFC", name).casefold().removeprefix("./")


def class_number(text: str) -> int | None:
    """Spreadsheets may write it as 3.0, and NumPy as 3.0e+00."""
    try:
        number = float(text)
    except ValueError:
        return None
    return int(number) if 0 <= number < 1e9 and number.is_integer() else None


def label_indices(names: Sequence[str], classes: dict[str, int] | None, where: str) -> Array:
    folded = {_folded(name): at for name, at in (classes or {}).items()}

    def index(name: str) -> int:
        if classes is not None and (name in classes or _folded(name) in folded):
            return classes.get(name, folded[_folded(name)])
        if (number := class_number(name)) is not None:
            return number
        if classes is None:
            raise InputError(f"The label {name!r} in {where} is not a number. Name the classes with --classes.")
        raise InputError(f"The label {name!r} in {where} is not among the classes. {suggest(name, classes)}")

    return np.array([index(name) for name in names], np.int64)
