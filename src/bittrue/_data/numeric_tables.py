"""Samples in a CSV or TSV file, one in each row, as spreadsheets, pandas and NumPy write them."""

import math
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

import numpy as np

from bittrue._data.delimited import INDEX_NAMES, read_delimited
from bittrue._data.inputs import ModelInput
from bittrue._support.arrays import Array, Tensors
from bittrue._support.errors import InputError, counted, listing

TABLE_SUFFIXES = (".csv", ".tsv")
_LABEL_NAMES = ("labels", "label", "target", "class", "y")  # the last also names a coordinate
_ROW_NAMES = ("id", "idx", "index", "row")
_WORDS = {"true": 1.0, "false": 0.0} | dict.fromkeys(("", "na", "n/a", "#n/a", "null", "none", "?"), math.nan)
_NUMERAL = re.compile(r"[-+\u2212]?[\d.,' \u00a0\u202f]*\d[.,]?(e[-+]?\d+)?|[-+]?(nan|inf)|true|false", re.IGNORECASE)
_GROUPED = {mark: re.compile(rf"\D?[1-9]\d{{0,2}}(\{mark}\d{{3}})+(?!\d)[^{mark}]*") for mark in ".,"}
_SPACING = str.maketrans("\u2212", "-", "' \u00a0\u202f")  # a typographic minus, and what separates thousands


@dataclass(frozen=True)
class _Column:
    name: str | None  # None without a header
    cells: Sequence[str]

    @property
    def key(self) -> str | None:
        return self.name and self.name.lower()

    @property
    def counts_rows(self) -> bool:
        numbers = [int(cell) for cell in self.cells if cell.isdecimal()]
        return len(numbers) == len(self.cells) > 2 and numbers[0] < 2 and all(b == a + 1 for a, b in pairwise(numbers))


def table_arrays(path: Path, inputs: Sequence[ModelInput]) -> Tensors:
    """By input name, and `labels` if there are any. A column named after an input feeds it; the rest feed one more."""
    columns = _columns(path, [one.name.lower() for one in inputs])
    arrays: Tensors = {}
    for one in inputs if len(inputs) > 1 or inputs[0].takes_text else ():
        if (column := next((column for column in columns if column.key == one.name.lower()), None)) is not None:
            columns.remove(column)
            arrays[one.name] = np.array(column.cells)[:, None] if one.takes_text else _numbers([column], path)
    waiting = [one for one in inputs if one.name not in arrays]
    if len(waiting) > 1:
        raise InputError(
            f"{path} has no columns for the model's {' and '.join(map(str, waiting))}. Name a column after each "
            "input, or give NAME=SOURCE for each."
        )
    if waiting:
        features = _features(columns, waiting[0], path)
        columns = [column for column in columns if not any(column is feature for feature in features)]
        values = np.array([one.cells for one in features]).T if waiting[0].takes_text else _numbers(features, path)
        arrays[waiting[0].name] = _as_samples(values, waiting[0])
    if (labels := _label_column(columns)) is not None:
        is_numeric = all(map(_NUMERAL.fullmatch, labels.cells))
        arrays.setdefault("labels", _numbers([labels], path)[:, 0] if is_numeric else np.array(labels.cells))
    return arrays


def _columns(path: Path, input_names: Sequence[str]) -> list[_Column]:
    """Without titles, empty columns and the nameless index that pandas and R write."""
    table = read_delimited(path, "a table of samples", input_names)
    rows = table.rows
    if rows and len(rows[-1]) == 1 and table.header is None:  # NumPy separates with spaces by default
        rows = [row[0].removeprefix("#").split() or row for row in rows]
    if not rows:
        raise InputError(f"Expected samples in {path}, but it is empty. Give about 100 rows.")
    start = _first_sample(rows) if table.header is None else table.header + 1
    if start >= len(rows):
        raise InputError(f"{path} has no rows of numbers. If it holds texts, give --tokenizer NAME_OR_FOLDER.")
    body, width = rows[start:], _usual_length(rows[start:])
    if (odd := next((at for at, row in enumerate(body) if len(row) < width or any(row[width:])), None)) is not None:
        raise InputError(
            f"Sample {odd + 1} of {path} has {counted(len(body[odd]), 'cell')}, and most have {width}: "
            f"{listing(body[odd], 4)}. Correct or remove that row."
        )
    above = [cell.removeprefix("#").strip() for cell in rows[start - 1]] if start else []
    above = ["", *above] if len(above) == width - 1 > 1 else above  # R leaves the index without a cell
    is_header = len(above) >= width and (sum(map(bool, above)) > 1 or width <= 2)
    columns = [_Column(above[at] if is_header else None, [row[at] for row in body]) for at in range(width)]
    return [one for one in columns if (one.name or any(one.cells)) and one.key not in INDEX_NAMES]


def _first_sample(rows: Sequence[Sequence[str]]) -> int:
    """The first row that has numbers wherever the rows mostly do."""
    width = _usual_length(rows)
    counts = [sum(bool(_NUMERAL.fullmatch(cell)) for cell in row) for row in rows[:200]]
    usual = max(sorted(counts)[len(counts) // 2], counts[-1] if len(counts) < 5 else 0)
    if not usual:
        return len(rows)
    start = next(at for at, count in enumerate(counts) if 2 * count > usual and len(rows[at]) >= width)
    # pandas numbers the columns of an array, and no sample is likely to be just that.
    named = [cell for cell in rows[start] if cell and cell.lower() not in (*_LABEL_NAMES, *INDEX_NAMES)]
    is_numbered = named == list(map(str, range(len(named))))
    has_fractions = not all(cell.isdecimal() for row in rows[start + 1 :] for cell in row if cell)
    return start + (is_numbered and len(rows) > start + 1 and (len(named) > 3 or not rows[start][0] or has_fractions))


def _usual_length(rows: Sequence[Sequence[str]]) -> int:
    return Counter(map(len, reversed(rows))).most_common(1)[0][0]


def _features(columns: list[_Column], model_input: ModelInput, path: Path) -> list[_Column]:
    """Labels, row numbers and texts are set aside only as far as the model's width demands, where that is known."""
    labels = _label_column(columns)
    unlabelled = [one for one in columns if one is not labels]
    plain = [one for one in unlabelled if one.key not in _ROW_NAMES]
    if not (widths := _widths(model_input)):
        return columns if labels is not None and labels.key == "y" else plain
    choices = [columns, unlabelled, plain] if labels is None or labels.key == "y" else [unlabelled, plain, columns]
    numeric = [one for one in plain if any(map(_NUMERAL.fullmatch, one.cells))]  # without dates, names and remarks
    choices += [numeric, numeric[1:]] if numeric and numeric[0].counts_rows else [numeric]
    for chosen in choices:
        if len(chosen) in widths or (len(chosen) == 1 and len(chosen[0].cells) == widths[0]):
            return chosen
    names = f" ({listing([one.name or '' for one in plain], 8)})" if plain and plain[0].name else ""
    raise InputError(
        f"{path} has {counted(len(plain), 'column')} of features{names}, but the model's {model_input} takes "
        f"{widths[0]}. Remove any others; a header can name one label, and one id. Texts need --tokenizer."
    )


def _widths(model_input: ModelInput) -> list[int]:
    """A row is a whole sample, or one step of a file that is a single sample."""
    sizes = model_input.sizes if len(model_input.sizes) == 1 else model_input.sizes[1:]
    whole = [] if None in sizes or not sizes else [math.prod(filter(None, sizes))]
    return whole + [size for size in sizes[-1:] if size and len(sizes) > 1]


def _as_samples(values: Array, model_input: ModelInput) -> Array:
    sizes = model_input.sizes[1:] or model_input.sizes
    if None in sizes or not sizes:
        return values
    shape = tuple(filter(None, sizes))
    return values.reshape(-1, *shape) if math.prod(shape) in (values.shape[1], values.size) else values


def _label_column(columns: Sequence[_Column]) -> _Column | None:
    return next((one for name in _LABEL_NAMES for one in columns if one.key == name), None)


def _numbers(columns: Sequence[_Column], path: Path) -> Array:
    """[row, column]. A missing value is NaN."""
    if not columns:
        raise InputError(f"{path} has no column of features. Give one for each value of a sample.")
    decimal = _decimal_mark([cell for one in columns for cell in one.cells], path)
    grouping, values = ".,".replace(decimal, ""), np.empty((len(columns[0].cells), len(columns)))
    for at, column in enumerate(columns):
        for row, cell in enumerate(column.cells):
            text = cell.translate(_SPACING)
            text = text.replace(grouping, "") if grouping in text and _GROUPED[grouping].fullmatch(text) else text
            try:
                values[row, at] = _WORDS[text.lower()] if text.lower() in _WORDS else float(text.replace(decimal, "."))
            except ValueError as error:
                raise InputError(
                    f"Sample {row + 1} of {path} has {cell!r} in column {column.name or at + 1}, which is no number. "
                    "Correct it or remove that column. If the file holds texts, give --tokenizer."
                ) from error
    return values


def _decimal_mark(cells: Sequence[str], path: Path) -> str:
    """A mark is the decimal one if some number has it where it cannot separate thousands."""
    if not (with_commas := [cell for cell in cells if "," in cell and _NUMERAL.fullmatch(cell)]):
        return "."
    for mark in ".,":
        if any(mark in cell and not _GROUPED[mark].fullmatch(cell) for cell in cells):
            return mark
    raise InputError(
        f"{path} has numbers such as {with_commas[0]}, whose comma could be a decimal one or separate thousands. "
        "Save it with decimal points, and without separators of thousands."
    )
