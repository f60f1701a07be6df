"""Texts in .txt, .csv, .tsv and .jsonl files, turned into tokens."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from bittrue._data.columns import Column
from bittrue._data.delimited import INDEX_NAMES, read_delimited
from bittrue._data.inputs import ModelInput
from bittrue._data.labels import LABEL_KEYS, class_number, label_indices
from bittrue._data.tables import Table
from bittrue._data.tokenizer import encode, padding_token
from bittrue._support.arrays import Array
from bittrue._support.errors import InputError, listing
from bittrue._support.reading import read_text

TEXT_SUFFIXES = (".txt", ".csv", ".tsv", ".jsonl")
_TEXT_KEYS = ("text", "sentence", "sentence1", "premise", "question", "prompt", "content", "review")
_SECOND_KEYS = ("text_pair", "sentence2", "hypothesis", "context")
_NamedRow = tuple[str, str, str | None, str | None]
_MOST_TOKENS = 512  # the positions that BERT and its relatives have


def text_table(
    files: Sequence[Path],
    inputs: Sequence[ModelInput],
    tokenizer: Any,
    classes: dict[str, int] | None,
    most_tokens: int | None = None,
) -> Table:
    """Texts are padded only where the model fixes their length."""
    if tokenizer is None:
        raise InputError(f"{files[0]} is text, which needs a tokenizer. Give --tokenizer NAME_OR_FOLDER.")
    rows = _named_rows(files)
    tokens = [one for one in inputs if one.dtype.kind in "iub" or one.is_mask]
    length = next((one.sizes[-1] for one in tokens if one.sizes and one.sizes[-1]), None)
    texts = [first if second is None else (first, second) for _, first, second, _ in rows]
    encodings, padding = (
        encode(tokenizer, texts, length or min(most_tokens or _MOST_TOKENS, _MOST_TOKENS)),
        padding_token(tokenizer),
    )

    def column(model_input: ModelInput) -> Column:
        name = model_input.name.lower()
        field = (
            "attention_mask" if model_input.is_mask else "type_ids" if "type" in name or "segment" in name else "ids"
        )

        def read(row: int) -> Array:
            values = np.array(getattr(encodings[row], field), np.int64)
            values = np.pad(
                values, (0, (length or len(values)) - len(values)), constant_values=padding * (field == "ids")
            )
            return np.arange(len(values)) if "position" in name else values

        return Column(len(rows), read, lambda row: rows[row][0])

    return Table({one.name: column(one) for one in tokens}, _labels(rows, classes, files[0]))


def string_table(files: Sequence[Path], model_input: ModelInput, classes: dict[str, int] | None) -> Table:
    """For a model that has its tokenizer inside."""
    rows = _named_rows(files)
    column = Column(len(rows), lambda row: np.array([rows[row][1]]), lambda row: rows[row][0])
    return Table({model_input.name: column}, _labels(rows, classes, files[0]))


def _named_rows(files: Sequence[Path]) -> list[_NamedRow]:
    rows = [(f"text {at + 1} of {file}", *row) for file in files for at, row in enumerate(_rows(file))]
    if not rows:
        raise InputError(f"Expected texts in {files[0]}, but it is empty. Give about 100.")
    return rows


def _labels(rows: Sequence[_NamedRow], classes: dict[str, int] | None, path: Path) -> Array | None:
    labels = [label for *_, label in rows if label is not None]
    usable = len(labels) == len(rows) and (
        classes is not None or any(class_number(label) is not None for label in labels)
    )
    return label_indices(labels, classes, str(path)) if usable else None


def _rows(path: Path) -> list[tuple[str, str | None, str | None]]:
    """Each text, the second of a pair, and the label."""
    if path.suffix.lower() == ".txt":
        return [(line.strip(), None, None) for line in _lines(path) if line.strip()]
    records = _json_records(path) if path.suffix.lower() == ".jsonl" else _table_records(path)
    keys = list(dict.fromkeys(key for record in records for key in record if key))
    label, second = (next((key for key in known if key in keys), None) for known in (LABEL_KEYS, _SECOND_KEYS))
    others = [key for key in keys if key not in (label, second, "id", "idx", "index", *INDEX_NAMES)]
    first = next((key for key in _TEXT_KEYS if key in keys), others[0] if len(others) == 1 else None)
    second = "sentence" if {"question", "sentence"} <= set(keys) else second
    first = "question" if second == "sentence" else first
    if records and first is None:
        raise InputError(f"Cannot tell which column of {path} has the text: {listing(keys, 6)}. Name it text.")
    return [
        (record[first], second and record.get(second), label and record.get(label))
        for record in records
        if first and record.get(first)
    ]


def _lines(path: Path) -> list[str]:
    return read_text(path, "a text file").split("\n")


def _json_records(path: Path) -> list[dict[str, str]]:
    records = []
    for number, line in enumerate(_lines(path), start=1):
        try:
            found = json.loads(line) if line.strip() else {}
            entries = {"text": found} if isinstance(found, str) else found
            records.append({key.lower(): str(value) for key, value in entries.items() if value is not None})
        except (ValueError, AttributeError, RecursionError) as error:
            raise InputError(f"Line {number} of {path} is not a JSON object. Give one on each line.") from error
    return [record for record in records if record]


def _table_records(path: Path) -> list[dict[str, str]]:
    table = read_delimited(path, "a text file", (*_TEXT_KEYS, *LABEL_KEYS))
    if table.header is None:
        raise InputError(f"{path} has no header with a column such as text or sentence. Add one.")
    return table.records()
