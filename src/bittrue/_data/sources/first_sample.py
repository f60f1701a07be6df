"""A first look at the data, for a model that cannot say what its inputs are until it has been traced."""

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
from bittrue._data.sources.reader import SourceReader
from bittrue._data.sources.tables import to_array
from bittrue._support.arrays import Tensors
from bittrue._support.errors import InputError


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
    """Ways to feed the first sample, the likeliest first; and the data, whole even if it can be read only once."""
    head = data
    if isinstance(data, Iterator) or not (_is_stored(data) or hasattr(data, "__array__")):
        try:
            rest = iter(data)
        except TypeError as error:
            raise InputError(
                f"Expected a path, an array, a dict or an iterable as data, but got {type(data).__name__}."
            ) from error
        head = list(islice(rest, 1))
        data = chain(head, rest)
        head = [collate(item) for item in head] if collate else head
    keys = _keys(head[0] if isinstance(head, list) and head else head)
    names = [*required, *(name for name in optional if name in keys and name not in LABEL_KEYS)] or [
        *optional,
        "input",
    ][:1]
    reader = SourceReader([ModelInput(name, np.dtype(np.float32), None) for name in names], preprocessing)
    columns = reader.read(head, "the data").columns
    rows = {name: np.asarray(column.read(0)) for name, column in columns.items()}
    if isinstance(head, list) and head and not _is_stored(head):  # rows of an item come with their axis
        wholes = {
            name: np.concatenate([column.read(at) for at in range(column.length or 1)])
            for name, column in columns.items()
        }
        forms = [
            rows,
            *({name: array[axes] for name, array in wholes.items()} for axes in (np.s_[None], np.s_[None, None])),
        ]
        return forms, data
    forms = [{name: row[axes] for name, row in rows.items()} for axes in (np.s_[None], np.s_[None, None], np.s_[...])]
    if any(column.images for column in columns.values()) and preprocessing.channels is None:
        forms += first_sample(data, required, optional, replace(preprocessing, channels="gray"), collate)[0]
    return [
        *forms,
        {name: np.moveaxis(row[None], -1, 1) if row.ndim == 3 else row[None] for name, row in rows.items()},
    ], data


def _is_stored(data: Any) -> bool:
    """Whether it can be opened twice at no cost."""
    paths = isinstance(data, list) and all(isinstance(part, str | os.PathLike) for part in data)
    return paths or isinstance(data, str | os.PathLike | Mapping | tuple)


def _keys(source: Any) -> Sequence[str]:
    if isinstance(source, str | os.PathLike) and Path(source).suffix.lower() == ".npz" and Path(source).is_file():
        return list(open_npz(Path(source)))
    if isinstance(source, tuple | list) and source:
        return _keys(source[0])
    return list(source) if isinstance(source, Mapping) else []
