"""Turn whatever the user gave as data into one table."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from bittrue._data.decoders.array_files import StoredArray, open_npy, open_npz, read_members
from bittrue._data.decoders.numeric_tables import TABLE_SUFFIXES, FeatureNames, table_arrays
from bittrue._data.decoders.own_function import preprocessed
from bittrue._data.decoders.registry import MEDIA_SUFFIXES, media_table
from bittrue._data.decoders.text import TEXT_SUFFIXES, string_table, text_table
from bittrue._data.labels.classes import as_targets
from bittrue._data.samples.inputs import ModelInput, with_caches
from bittrue._data.samples.preprocessing import Preprocessing
from bittrue._data.sources.calls import RecordedCalls
from bittrue._data.sources.columns import constant_column
from bittrue._data.sources.finding import find_files, paths_in
from bittrue._data.sources.iterables import iterate, spool_items
from bittrue._data.sources.remarks import Remarks
from bittrue._data.sources.tables import (
    Rows,
    Table,
    array_column,
    label_key,
    match_arrays,
    positional_samples,
    to_array,
    with_positional_labels,
)
from bittrue._support.errors import InputError, suggest


@dataclass(frozen=True)
class SourceReader:
    inputs: Sequence[ModelInput]
    preprocessing: Preprocessing = field(default_factory=Preprocessing)
    classes: dict[str, int] | None = None
    collate: Callable[[Any], Any] | None = None
    state_map: Mapping[str, str] = field(default_factory=dict)  # the input that each state output feeds
    tokenizer: Any = None
    most_tokens: int | None = None  # that the model has positions for
    # By input, the columns of the first table that was read. Those of later ones are put in this order.
    feature_names: dict[str, FeatureNames] = field(default_factory=dict)

    @property
    def _sample_inputs(self) -> list[ModelInput]:
        """The inputs that need samples. State and caches get an initial value only where one is given by name."""
        return [one for one in self.inputs if one.name not in self.state_map.values() and not one.is_cache]

    def read(self, source: Any, where: str) -> Table:
        """The table may lack some inputs. `where` names the source in messages."""
        if isinstance(source, Table | RecordedCalls):
            return replace(source) if isinstance(source, Table) else source.table(self.inputs)
        if paths := paths_in(source):
            return self._from_arguments(paths)
        if isinstance(source, Mapping):
            return self._from_mapping(source, where)
        return self._read_for(source, self._sample_inputs, where)

    def _from_arguments(self, arguments: Sequence[Any]) -> Table:
        """Sources as the command line has them: `SOURCE` or `NAME=SOURCE`."""
        named: dict[str, list[Any]] = {}
        unnamed = []
        names = [model_input.name for model_input in self.inputs]
        for argument in arguments:
            text = os.fspath(argument)
            name = next((name for name in names if text.startswith(f"{name}=")), None)
            if name is not None and isinstance(argument, str):
                named.setdefault(name, []).append(text[len(name) + 1 :])
            elif "=" in text and not Path(text).exists() and not any(mark in text.split("=")[0] for mark in "/\\*"):
                wrong = text.split("=")[0]
                raise InputError(f"The model has no input {wrong!r}, as in {text!r}. {suggest(wrong, names)}")
            else:
                unnamed.append(argument)
        table = Table()
        for model_input in self.inputs:
            if model_input.name in named:
                table = table.joined(self._read_for(named[model_input.name], [model_input], model_input.name))
        rest = [model_input for model_input in self._sample_inputs if model_input.name not in named]
        if unnamed and not rest:
            raise InputError(f"Every input has its samples, so {unnamed[0]} is left over. Remove it.")
        return table.joined(self._from_files(unnamed, rest)) if unnamed else table

    def _from_mapping(self, source: Mapping[str, Any], where: str) -> Table:
        table, arrays = Table(), {}
        by_name = {model_input.name: model_input for model_input in self.inputs}
        for key, value in source.items():
            if key in by_name and not _is_array(value):
                table = table.joined(self._read_for(value, [by_name[key]], f"{key!r} in {where}"))
            elif isinstance(value, str | os.PathLike):
                raise InputError(f"The model has no input {key!r}. {suggest(key, by_name)}")
            else:
                arrays[key] = to_array(value, f"{key!r} in {where}")
        rest = [
            one
            for one in self.inputs
            if one.name not in table.columns and (one in self._sample_inputs or one.name in arrays)
        ]
        return table.joined(self._from_arrays(arrays, rest, where))

    def _read_for(self, source: Any, inputs: Sequence[ModelInput], where: str) -> Table:
        if paths := paths_in(source):
            if len(paths) == 1 and (number := _as_number(paths[0])) is not None:
                return Table({_only(inputs, where).name: constant_column(np.asarray(number), f"{where}={paths[0]}")})
            return self._from_files(paths, inputs)
        if _is_array(source):
            model_input = _only(inputs, where)
            return Table({model_input.name: array_column(to_array(source, where), model_input, where)})
        if isinstance(source, tuple) and _holds_columns(source, inputs):
            keys = [*(model_input.name for model_input in inputs), "labels"]
            arrays = {key: to_array(part, where) for key, part in zip(keys, source, strict=False)}
            return self._from_arrays(arrays, inputs, where)
        collate = self.collate or (lambda item: item)
        items = ((f"item {index} of {where}", collate(item)) for index, item in enumerate(iterate(source, where)))
        return spool_items(items, inputs, self.inputs, self.classes)

    def _from_arrays(self, arrays: Mapping[str, Rows], inputs: Sequence[ModelInput], where: str) -> Table:
        keys = match_arrays(arrays, inputs, where) if inputs else {}
        table = Table()
        for model_input in inputs:
            if (key := keys.get(model_input.name)) is not None:
                table.columns[model_input.name] = array_column(arrays[key], model_input, f"{key!r} in {where}")
        if (key := label_key(arrays, keys)) is not None:
            table.labels = as_targets(arrays[key], self.classes, where)
        return table

    def _from_files(self, sources: list[Any], inputs: Sequence[ModelInput]) -> Table:
        texts = self.tokenizer is not None or all(one.takes_text for one in inputs)
        found = find_files(sources, texts=texts, any_kind=self.preprocessing.preprocess is not None)
        table = self._decoded(found.files, inputs, str(sources[0]))
        table.remarks = table.remarks.merge(Remarks(found.passed_over))
        return table

    def _decoded(self, files: list[Path], inputs: Sequence[ModelInput], where: str) -> Table:
        suffix = files[0].suffix.lower()
        if self.preprocessing.preprocess is not None:
            return self._spooled(preprocessed(self.preprocessing.preprocess, files), files, inputs)
        takes_one_text = len(inputs) == 1 and inputs[0].takes_text and set(inputs[0].sizes[1:]) <= {1}
        if suffix in TABLE_SUFFIXES and self.tokenizer is None and inputs and not takes_one_text:
            tables = ((str(file), table_arrays(file, inputs, self.feature_names)) for file in files)
            if len(files) == 1:
                return self._from_arrays(next(tables)[1], inputs, str(files[0]))
            return self._spooled(tables, files, inputs)
        if suffix in TEXT_SUFFIXES and len(inputs) == 1 and inputs[0].takes_text:
            return string_table(files, inputs[0], self.classes)
        if suffix in TEXT_SUFFIXES:
            return text_table(files, inputs, self.tokenizer, self.classes, self.most_tokens)
        if suffix in MEDIA_SUFFIXES:
            return media_table(files, _only(inputs, where), self.preprocessing, in_frames=bool(self.state_map))
        if len(files) == 1 and suffix != ".npz":
            return self._read_for(open_npy(files[0]), inputs, str(files[0]))
        if len(files) == 1 and not positional_samples(arrays := open_npz(files[0]), inputs):
            fed = with_caches(inputs, self.inputs, arrays)
            return self._from_arrays(with_positional_labels(arrays, inputs), fed, str(files[0]))
        return self._spooled((item for file in files for item in _array_items(file, inputs)), files, inputs)

    def _spooled(self, items: Iterator[tuple[str, Any]], files: list[Path], inputs: Sequence[ModelInput]) -> Table:
        table = spool_items(items, inputs, self.inputs, self.classes)
        if all(column.length == len(files) for column in table.columns.values()):
            table.files = files
        return table


def _array_items(file: Path, inputs: Sequence[ModelInput]) -> Iterator[tuple[str, Any]]:
    if file.suffix.lower() != ".npz":
        yield str(file), open_npy(file)
    elif not (keys := positional_samples(arrays := open_npz(file), inputs)):
        yield str(file), with_positional_labels(arrays, inputs)
    else:
        labels = arrays.get(label_key(arrays, {}) or "")
        if labels is not None and labels.shape[:1] != (len(keys),):
            raise InputError(f"{file} has {len(keys)} arrays of samples, but not as many labels. Give one for each.")
        for at, sample in enumerate(read_members(file, keys)):
            # A module's input has no rank yet, so the sample's first axis would pass for a batch.
            batch = sample[None] if inputs[0].shape is None and sample.shape[:1] != (1,) else sample
            yield f"{keys[at]!r} in {file}", (batch, None if labels is None else labels[at])


def _only(inputs: Sequence[ModelInput], where: str) -> ModelInput:
    if len(inputs) != 1:
        raise InputError(
            f"The model has {' and '.join(map(str, inputs)) or 'no input'}, and {where} feeds only one. "
            "Give NAME=SOURCE for each input, or a .npz or dict keyed by input name."
        )
    return inputs[0]


def _is_array(value: Any) -> bool:
    return isinstance(value, int | float | StoredArray) or hasattr(value, "__array__")


def _holds_columns(parts: tuple[Any, ...], inputs: Sequence[ModelInput]) -> bool:
    """Whether a tuple is `(x, y)` or `(x1, x2)` for all samples at once, rather than a few samples."""
    if not all(map(_is_array, parts)) or len(parts) - len(inputs) not in (0, 1):
        return False
    if len(inputs) > 1 or len(parts) == 1:
        return True
    return np.ndim(parts[0]) != np.ndim(parts[1]) or np.shape(parts[0])[1:] != np.shape(parts[1])[1:]


def _as_number(text: Any) -> float | None:
    if not isinstance(text, str) or Path(text).exists():
        return None
    if text.lower() in ("true", "false"):
        return text.lower() == "true"
    for parse in (int, float):
        try:
            return parse(text)
        except ValueError:
            continue
    return None
