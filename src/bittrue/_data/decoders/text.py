"""Texts in .txt, .csv, .tsv and .jsonl files, turned into tokens."""

import json
from bisect import bisect
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from itertools import islice, zip_longest
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from bittrue._data.decoders.delimited import is_id, open_delimited
from bittrue._data.decoders.tokenizer import encode, padding_token
from bittrue._data.labels.annotations import TextLabel
from bittrue._data.labels.classes import LABEL_KEYS, TABLE_LABEL_KEYS, as_targets, class_number, label_indices
from bittrue._data.labels.tags import TagLabel, tag_label
from bittrue._data.samples.inputs import ModelInput
from bittrue._data.sources.columns import Column, Spool
from bittrue._data.sources.tables import Table
from bittrue._support.arrays import Array
from bittrue._support.errors import InputError, listing
from bittrue._support.files.reading import read_lines

TEXT_SUFFIXES = (".txt", ".csv", ".tsv", ".jsonl")
_TEXT_KEYS = (
    "text",
    "sentence",
    "sentence1",
    "premise",
    "question",
    "query",
    "prompt",
    "content",
    "review",
    "tokens",
    "words",
)
_SECOND_KEYS = ("text_pair", "sentence2", "hypothesis", "context")
_PASSAGE_KEYS = ("passage", "document", "doc", "text", "answer")  # beside a query
_TAG_KEYS = ("ner_tags", "tags")
_REFERENCE_KEYS = ("reference", "translation", "summary")  # the text that should be generated
_MOST_TOKENS = 512  # the positions that BERT and its relatives have
_TEXTS_AT_ONCE = 4096  # that the tokenizer gets
_FIELDS = ("ids", "attention_mask", "type_ids")  # of an encoding


class _Row(NamedTuple):
    text: str
    second: str | None = None  # of a pair
    label: Any = None
    words: Sequence[str] = ()  # if the text came split, as it does with a tag for each word


def text_table(
    files: Sequence[Path],
    inputs: Sequence[ModelInput],
    tokenizer: Any,
    classes: dict[str, int] | None,
    most_tokens: int | None = None,
) -> Table:
    """Texts are padded only where the model fixes their length, or where they give no token at all."""
    if tokenizer is None:
        raise InputError(f"{files[0]} is text, which needs a tokenizer. Give --tokenizer NAME_OR_FOLDER.")
    tokens = [one for one in inputs if one.dtype.kind in "iub" or one.is_mask]
    length = next((one.sizes[-1] for one in tokens if one.sizes and one.sizes[-1]), None)
    longest, padding = length or min(most_tokens or _MOST_TOKENS, _MOST_TOKENS), padding_token(tokenizer)

    def encoded(rows: list[_Row]) -> Iterator[Array]:
        texts = [row.text if row.second is None else (row.text, row.second) for row in rows]
        for encoding in encode(tokenizer, texts, longest):
            yield np.array([getattr(encoding, field) for field in _FIELDS], np.int32)

    def label_of(row: _Row) -> Any:
        is_tagged = row.words and isinstance(row.label, list)
        return tag_label(row.words, row.label, tokenizer, longest, classes, str(files[0])) if is_tagged else row.label

    stored, labels = _read_texts(files, None, encoded, classes, label_of)

    def column(model_input: ModelInput) -> Column:
        name = model_input.name.lower()
        field = (
            "attention_mask" if model_input.is_mask else "type_ids" if "type" in name or "segment" in name else "ids"
        )

        def read(row: int) -> Array:
            values = stored.read(row)[_FIELDS.index(field)].astype(np.int64)
            missing = (length or max(len(values), 1)) - len(values)
            values = np.pad(values, (0, missing), constant_values=padding * (field == "ids"))
            return np.arange(len(values)) if "position" in name else values

        return Column(stored.length, read, stored.name)

    return Table({one.name: column(one) for one in tokens}, labels)


def string_table(files: Sequence[Path], model_input: ModelInput, classes: dict[str, int] | None) -> Table:
    """The texts as strings, for a model that has its tokenizer inside."""
    column, labels = _read_texts(
        files, model_input.name.lower(), lambda rows: (np.array([row.text]) for row in rows), classes
    )
    return Table({model_input.name: column}, labels)


def texts_in(path: Path) -> Iterator[str]:
    return (text for row in _rows(path, None) for text in (row.text, row.second) if text)


def _read_texts(
    files: Sequence[Path],
    key: str | None,
    convert: Callable[[list[_Row]], Iterator[Array]],
    classes: dict[str, int] | None,
    label_of: Callable[[_Row], Any] = lambda row: row.label,
) -> tuple[Column, Array | None]:
    """The converted texts, in a temporary file, and their labels. A column named `key` is preferred for the texts."""
    spool, labels, starts = Spool(), list[Any](), []
    for file in files:
        starts.append(len(spool))
        rows = _rows(file, key)
        while some := list(islice(rows, _TEXTS_AT_ONCE)):
            labels += map(label_of, some)
            for array in convert(some):
                spool.append(array)
    if not labels:
        raise InputError(f"Expected texts in {files[0]}, but it is empty. Give about 100.")

    def name(row: int) -> str:
        at = bisect(starts, row) - 1
        return f"text {row - starts[at] + 1} of {files[at]}"

    return Column(len(spool), spool.__getitem__, name), _labels(labels, classes, str(files[0]))


def _labels(labels: list[Any], classes: dict[str, int] | None, where: str) -> Array | None:
    """The labels as an array, or None if they are unusable. Class names need `classes`."""
    if any(isinstance(label, TagLabel | TextLabel) for label in labels):
        return np.fromiter(labels, object) if len(set(map(type, labels))) == 1 else None
    if all(isinstance(label, list) for label in labels):
        with suppress(ValueError):  # lists of unequal length
            return as_targets(labels, classes, where)
        return None
    names = ["" if label is None else str(int(label) if isinstance(label, bool) else label) for label in labels]
    usable = classes is not None or any(class_number(name) is not None for name in names)
    return label_indices(names, classes, where) if usable and any(names) else None


def _rows(path: Path, key: str | None) -> Iterator[_Row]:
    if path.suffix.lower() == ".txt":
        yield from (_Row(line.strip()) for line in read_lines(path, "a text file") if line.strip())
        return
    text_keys, label_keys = (
        ((key, *_TEXT_KEYS), TABLE_LABEL_KEYS) if key else (_TEXT_KEYS, (*LABEL_KEYS, *_TAG_KEYS, "relevance"))
    )
    if path.suffix.lower() == ".jsonl":
        keys = list(dict.fromkeys(name for record in json_records(path) for name in record))
        records = json_records(path)
    else:
        keys, records = _table_records(path, (*text_keys, *label_keys))
    first, second, label = _roles(keys, text_keys, label_keys, path) if keys else ("", None, None)
    reference = next((key for key in _REFERENCE_KEYS if key in keys and key != first and label is None), None)
    for number, record in enumerate(records, start=1):
        text, other = record.get(first), record.get(second or "")
        words = text if isinstance(text, list) and all(isinstance(word, str) for word in text) else ()
        text = " ".join(words) if words and first in ("tokens", "words") else text
        if first not in record or isinstance(text, list | dict):
            raise InputError(f"Sample {number} of {path} has no text in {first!r}. Correct or remove it.")
        truth = TextLabel(str(record.get(reference) or "")) if reference else record.get(label or "")
        yield _Row("" if text is None else str(text), None if other is None else str(other), truth, words)


def _roles(
    keys: Collection[str], text_keys: Sequence[str], label_keys: Sequence[str], path: Path
) -> tuple[str, str | None, str | None]:
    """The names of the columns that hold the text, the second text of a pair, and the label."""
    label, second = (next((key for key in known if key in keys), None) for known in (label_keys, _SECOND_KEYS))
    if "question" in keys and (answer := next((key for key in ("sentence", "passage") if key in keys), None)):
        return "question", answer, label
    if "tokens" in keys and label in _TAG_KEYS:
        return "tokens", None, label
    if "query" in keys and (passage := next((key for key in _PASSAGE_KEYS if key in keys), None)):
        return "query", passage, label
    others = [key for key in keys if key and key not in (label, second) and not is_id(key)]
    if (first := next((key for key in text_keys if key in keys), others[0] if len(others) == 1 else None)) is None:
        raise InputError(f"Cannot tell which column of {path} has the text: {listing([*keys], 6)}. Name it text.")
    return first, second, label


def json_records(path: Path) -> Iterator[dict[str, Any]]:
    """The objects of a JSONL file, without those that have only nulls. NaN, which Python writes, counts as null."""
    for number, line in enumerate(read_lines(path, "a text file"), start=1):
        try:
            found = json.loads(line, parse_constant=lambda _: None) if line.strip() else {}
            record = {"text": found} if isinstance(found, str) else {key.lower(): one for key, one in found.items()}
        except (ValueError, AttributeError, RecursionError) as error:
            raise InputError(f"Line {number} of {path} is not a JSON object. Give one on each line.") from error
        if any(value is not None for value in record.values()):
            yield record


def _table_records(path: Path, known: Sequence[str]) -> tuple[list[str], Iterator[dict[str, Any]]]:
    table = open_delimited(path, "a text file", known)
    if table.header is None or not table.is_known:
        raise InputError(f"{path} has no header with a column such as text or sentence. Add one.")
    names = table.names
    rows = table.rows(table.header + 1, range(1, len(names) + 1))
    return names, (dict(zip_longest(names, row[: len(names)], fillvalue="")) for row in rows)
