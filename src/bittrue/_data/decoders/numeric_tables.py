"""Samples in a CSV or TSV file, one in each row. Columns are matched to the model's inputs by name."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from bittrue._data.decoders.array_files import StoredArray, store_rows
from bittrue._data.decoders.delimited import is_id, open_delimited
from bittrue._data.decoders.numerals import MISSING, decimal_mark, is_numeral, to_number
from bittrue._data.labels.classes import TABLE_LABEL_KEYS
from bittrue._data.samples.inputs import ModelInput
from bittrue._data.sources.tables import Rows
from bittrue._support.arrays import Array
from bittrue._support.errors import InputError, counted, listing

TABLE_SUFFIXES = (".csv", ".tsv")
FeatureNames = tuple[Path, list[str]]  # a file, and its columns that fed an input


class _NumericTable:
    """Columns are indexed by position. Empty ones are left out, and so is the unnamed index of pandas and R."""

    def __init__(self, path: Path, inputs: Sequence[ModelInput]) -> None:
        known = [*(one.name.lower() for one in inputs), *TABLE_LABEL_KEYS[:-1]]  # a y is also a yes
        file = open_delimited(path, "a table of samples", known)
        if not file.head:
            raise InputError(f"Expected samples in {path}, but it is empty. Give about 100 rows.")
        if file.width == 1 and not file.is_known:  # NumPy separates with spaces, and starts a header with #
            file = open_delimited(path, file.what, known, " ")
            file = replace(file, head=[row[row[0] == "#" :] or row for row in file.head])
        starts = range(0 if file.header is None else file.header + 1, len(file.head))
        takes_text = file.is_known and any(one.takes_text for one in inputs)
        numbered = (at for at in starts if len(file.head[at]) >= file.width and any(map(is_numeral, file.head[at])))
        if (start := next(iter(starts) if takes_text else numbered, None)) is None:  # below any titles and units
            raise InputError(f"{path} has no rows of numbers. If it holds texts, give --tokenizer NAME_OR_FOLDER.")
        self.path, self._file, self._start, self.names = path, file, start, file.names + [""] * file.width
        self.head = [[row[at] for row in file.head[start:] if at < len(row)] for at in range(file.width)]
        filled = [at for at in range(file.width) if self.names[at] or any(self.head[at])]
        self.columns = filled[any(self.names) and not self.names[filled[0]] :]
        self._width = filled[-1] + 1

    def cells(self, columns: Sequence[int]) -> Iterator[list[str]]:
        for row in self._file.rows(self._start, [self._width]):
            yield [row[at] for at in columns]
        if row[0].lower() in ("total", "totals", "sum"):
            raise InputError(f"The last row of {self.path} starts with {row[0]!r}, so it is no sample. Remove it.")

    def numbers(self, columns: Sequence[int]) -> StoredArray:
        """[row, column]. A missing value is NaN."""
        marked = (cell for row in self.cells(columns) for cell in row if "." in cell or "," in cell)
        decimal = decimal_mark(marked, self.path)

        def convert(number: int, cells: list[str]) -> Array:
            if decimal == ".":
                with suppress(ValueError):  # most rows are plain, and this is much faster
                    return np.array(cells, np.float64)
            if None in (values := [to_number(cell, decimal) for cell in cells]):
                cell, at = cells[values.index(None)], columns[values.index(None)]
                raise InputError(
                    f"Sample {number} of {self.path} has {cell!r} in column {self.names[at] or at + 1}, which is no "
                    "number. Correct it or remove that column. If the file holds texts, give --tokenizer."
                )
            return np.array(values, np.float64)

        return store_rows((convert(*row) for row in enumerate(self.cells(columns), start=1)), self.path)


def table_arrays(path: Path, inputs: Sequence[ModelInput], earlier: dict[str, FeatureNames]) -> dict[str, Rows]:
    """The table's arrays by input name, and `labels` if it has any.

    A column named after an input feeds that input, and the remaining columns feed one more. Their order comes from
    `earlier`, to which the first file adds its own.
    """
    table, fed = _NumericTable(path, inputs), dict[ModelInput, list[int]]()
    for one in inputs:
        named = [at for at in table.columns if table.names[at] == one.name.lower()]
        if named and (1 in _widths(one) or (len(inputs) > 1 and not _widths(one))):  # or else it is the x of x, y, z
            fed[one] = named[:1]
            table.columns.remove(named[0])
    label = next((at for name in TABLE_LABEL_KEYS for at in table.columns if table.names[at] == name), None)
    if len(waiting := [one for one in inputs if one not in fed]) > 1:
        raise InputError(
            f"{path} has no columns for the model's {' and '.join(map(str, waiting))}. Name a column after each "
            "input, or give NAME=SOURCE for each."
        )
    for one in waiting:
        is_later = one.name in earlier and any(table.names)
        fed[one] = _by_name(table, *earlier[one.name]) if is_later else _features(table, label, one)
        if len(fed[one]) > 1 and any(table.names):
            earlier.setdefault(one.name, (path, [table.names[at] for at in fed[one]]))
    arrays = {one.name: _samples(table, columns, one) for one, columns in fed.items()}
    if label is not None and not any(label in columns for columns in fed.values()):
        is_numeric = all(is_numeral(cell) or cell.lower() in MISSING for cell in table.head[label])
        labels = np.asarray(table.numbers([label]) if is_numeric else list(table.cells([label])))[:, 0]
        if all(array.shape[0] == len(labels) for array in arrays.values()) or len(labels := np.unique(labels)) == 1:
            arrays.setdefault("labels", labels)  # one for each row, or the one that all steps of a series have
    return arrays


def _features(table: _NumericTable, label: int | None, model_input: ModelInput) -> list[int]:
    """The feature columns: never an id or the labels. Dates, text and row counters go too, if the rest then fit."""
    names, widths = table.names, _widths(model_input)
    plain = [at for at in table.columns if not is_id(names[at])]
    numeric = {at for at in plain if model_input.takes_text or any(map(is_numeral, table.head[at]))}
    choices = [features := [at for at in plain if at != label]]
    if label is not None and names[label] in ("y", "target") and numeric == {label}:  # a series beside its dates
        choices = [[label]]
    elif label is not None and names[label] == "y" and "x" in names:  # a coordinate
        choices.insert(0, plain)
    choices += [[at for at in one if at in numeric] for one in choices]
    counts = [[str(first + row) for row in range(max(len(table.head[0]), 3))] for first in (0, 1)]
    choices += [one[1:] for one in choices if one and table.head[one[0]] in counts]
    for one in filter(None, choices):
        if not widths or len(one) in widths or (len(one) == 1 and sum(1 for _ in table.cells(one)) == widths[0]):
            return one
    listed = f" ({listing([names[at] for at in features], 8)})" if features and any(names) else ""
    aside = " or ".join(repr(names[at]) for at in table.columns if at not in features)
    raise InputError(
        f"{table.path} has {counted(len(features), 'column')} of features{listed}, but the model's {model_input} takes "
        f"{widths[0] if widths else 'some'}. {aside and f'Rename {aside} if it is a feature. '}"
        "Remove any others; a header can name one label, and one id. Texts need --tokenizer."
    )


def _by_name(table: _NumericTable, first: Path, names: list[str]) -> list[int]:
    """The columns with these names, in the order that the first file has them."""
    wanted = Counter(names)
    found = [at for at in table.columns if table.names[at] in wanted]
    if [table.names[at] for at in found] == names:
        return found
    counts, places = Counter(table.names[at] for at in found), {table.names[at]: at for at in found}
    if odd := [name for name in wanted if not wanted[name] == counts[name] == 1]:
        raise InputError(
            f"{first} has the features {listing(names, 8)}, but {table.path} does not have exactly one column named "
            f"{listing(odd, 4)}. Columns are matched by name, so give all files the same header."
        )
    return [places[name] for name in names]


def _widths(model_input: ModelInput) -> list[int]:
    """The row widths that fit the input: a whole sample, or one time step if the file is a single sample."""
    sizes = model_input.sizes if len(model_input.sizes) == 1 else model_input.sizes[1:]
    whole = [] if None in sizes or not sizes else [math.prod(filter(None, sizes))]
    return whole + [size for size in sizes[-1:] if size and len(sizes) > 1]


def _samples(table: _NumericTable, columns: Sequence[int], model_input: ModelInput) -> Rows:
    values = np.array(list(table.cells(columns)), object) if model_input.takes_text else table.numbers(columns)
    sizes = model_input.sizes[1:] or model_input.sizes
    shape, total = values.shape, math.prod(values.shape)
    if sizes and None not in sizes and (size := math.prod(known := tuple(filter(None, sizes)))) in (shape[1], total):
        shape = (total // size, *known)
    return replace(values, shape=shape) if isinstance(values, StoredArray) else values.reshape(shape)
