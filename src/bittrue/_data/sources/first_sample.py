"""Get example inputs from the data, for a PyTorch module whose inputs are unknown until it is exported."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np

from bittrue._data.decoders.array_files import open_npz
from bittrue._data.labels.classes import LABEL_KEYS
from bittrue._data.samples.inputs import ModelInput
from bittrue._data.samples.preprocessing import Preprocessing
from bittrue._data.sources.finding import paths_in
from bittrue._data.sources.iterables import iterate
from bittrue._data.sources.reader import SourceReader
from bittrue._data.sources.tables import to_array
from bittrue._support.arrays import Tensors


def example_feeds(example: Any, required: Sequence[str], optional: Sequence[str]) -> Tensors:
    """One call's arguments, given as an array, a tuple or a dict."""
    if not isinstance(example, Mapping):
        parts = example if isinstance(example, tuple | list) else [example]
        names = chain(required, optional, (f"input_{at}" for at in range(len(parts))))
        example = dict(zip(names, parts, strict=False))
    return {name: np.asarray(to_array(value, "the example")) for name, value in example.items()}


def first_sample(
    data: Any,
    required: Sequence[str],
    optional: Sequence[str],
    preprocessing: Preprocessing,
    collate: Callable[[Any], Any] | None,
) -> tuple[list[Tensors], Any]:
    """Candidate feeds for the first sample, likeliest first, and the data, intact even if it is an iterator."""
    head = data
    if isinstance(data, Iterator) or not (_is_stored(data) or hasattr(data, "__array__")):
        rest = iterate(data, "the data")
        head = list(islice(rest, 1))
        data = chain(head, rest)
        head = [collate(item) for item in head] if collate else head
    keys = _keys(head[0] if isinstance(head, list) and head else head)
    names = [*required, *(name for name in optional if name in keys and name not in LABEL_KEYS)]
    names = names or [*optional, "input"][:1]
    reader = SourceReader([ModelInput(name, np.dtype(np.float32), None) for name in names], preprocessing)
    columns = reader.read(head, "the data").columns
    rows = {name: np.asarray(column.read(0)) for name, column in columns.items()}
    if isinstance(head, list) and head and not _is_stored(head):  # rows of an item come with their axis
        wholes = {
            name: np.concatenate([column.read(at) for at in range(column.length or 1)])
            for name, column in columns.items()
        }
        return [rows, _with_new_axes(wholes, 1), _with_new_axes(wholes, 2)], data
    forms = [_with_new_axes(rows, 1), _with_new_axes(rows, 2), rows]
    if any(column.images for column in columns.values()) and preprocessing.channels is None:
        forms += first_sample(data, required, optional, replace(preprocessing, channels="gray"), collate)[0]
    moved = {name: np.moveaxis(row, -1, 0) if row.ndim == 3 else row for name, row in rows.items()}
    return [*forms, _with_new_axes(moved, 1)], data


def _with_new_axes(arrays: Tensors, count: int) -> Tensors:
    return {name: array[(None,) * count] for name, array in arrays.items()}


def _is_stored(data: Any) -> bool:
    """Whether it can be opened twice at no cost."""
    return isinstance(data, Mapping | tuple) or bool(paths_in(data))


def _keys(source: Any) -> Sequence[str]:
    if isinstance(source, str | os.PathLike) and Path(source).suffix.lower() == ".npz" and Path(source).is_file():
        return list(open_npz(Path(source)))
    if isinstance(source, tuple | list) and source:
        return _keys(source[0])
    return list(source) if isinstance(source, Mapping) else []
