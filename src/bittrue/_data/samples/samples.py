"""Samples, ready to feed to a model."""

import copy
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self, TypeVar

import numpy as np

from bittrue._data.labels.annotations import Transcripts, holds_annotations, read_annotations
from bittrue._data.labels.classes import UNLABELLED, LabelsOption, are_classes, folder_labels, given_labels
from bittrue._data.samples.fitting import Fitter, batches_to_fill, fill_batch
from bittrue._data.samples.inputs import ModelInput
from bittrue._data.samples.preprocessing import Preprocessing
from bittrue._data.samples.store import stored_columns
from bittrue._data.sources.columns import Column
from bittrue._data.sources.reader import SourceReader
from bittrue._data.sources.remarks import Remarks
from bittrue._data.streams.frames import even_stretches, unbroken_stretches
from bittrue._data.streams.state import empty_cache, zero_state
from bittrue._support.arrays import Array, Tensors
from bittrue._support.errors import InputError
from bittrue._support.process.progress import Progress
from bittrue._support.process.threads import parallel_map

_Item = TypeVar("_Item")
_Value = TypeVar("_Value")
_RATE_INPUTS = ("sr", "sample_rate", "sampling_rate")


@dataclass(frozen=True)
class Batch:
    """One run of the model: a single sample, or as many as a fixed batch size demands."""

    rows: tuple[int, ...]
    name: str
    feeds: Tensors
    labels: Array | None
    padding: int  # repeated samples that fill up a short batch
    mask: Array | None = None  # [sample, token]: false where a text is padded

    def unpadded(self, array: Array) -> Array:
        """Without the rows of padding tokens, if the array has a row for each token."""
        if self.mask is None or array.ndim < 2:
            return array
        if array.ndim > 2 and array.shape[:2] == self.mask.shape:
            return np.asarray(array[self.mask][None])
        return array[self.mask.ravel()] if array.ndim == 2 and len(array) == self.mask.size else array

    def trim(self, output: Array) -> Array:
        """The output without the rows of the repeated samples that filled the batch."""
        padded = self.padding and output.shape[:1] == (len(self.rows) + self.padding,)
        return output[: len(self.rows)] if padded else output


class Samples:
    """A selection of rows of a table. No sample is held in memory; each pass reads them from their columns."""

    def __init__(
        self,
        inputs: Sequence[ModelInput],
        columns: Mapping[str, Column],
        labels: Array | None,
        preprocessing: Preprocessing,
        state_map: Mapping[str, str],
    ) -> None:
        """`state_map` gives the input that each state output feeds. With any, the rows are frames in time order."""
        self.state_map = state_map
        self.remarks = Remarks()
        self.guessed_labels = False  # from the names of folders, which need not be the model's classes
        self.sizes: Mapping[str, tuple[int, ...]] = {}  # that samples are cut or repeated to, by input
        self.recorded: Container[int] = ()  # the frames whose state is known, whichever are selected
        self.inputs, self.columns, self.labels, self.preprocessing = inputs, columns, labels, preprocessing
        stateless = [one for one in inputs if one.name not in state_map.values()]
        varying = [one for one in stateless if columns[one.name].length is not None] or stateless
        self._lead = columns[varying[0].name]
        self.rows: Sequence[int] = range(1 if self._lead.length is None else self._lead.length)
        self._fitter = Fitter(preprocessing, varying)
        self._stacked = batches_to_fill(inputs, self._feeds(0))
        self._batch_size = max(self._stacked.values(), default=1)
        if state_map and self._stacked:
            raise InputError(
                f"The model takes {self._batch_size} streams at once, and the frames are of one. "
                "Give frames with that batch axis, or export the model with a batch of one."
            )

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def is_stream(self) -> bool:
        """Whether the model carries state from call to call, so that samples are frames in time order."""
        return bool(self.state_map)

    @property
    def state_outputs(self) -> Set[str]:
        """The outputs that only carry state to the next call, and are no result."""
        return self.state_map.keys()

    def name(self, row: int) -> str:
        return self._lead.name(row)

    def select(self, rows: Sequence[int]) -> Self:
        selection = copy.copy(self)
        selection.rows = rows
        return selection

    def few(self, count: int) -> Self:
        """The first `count` samples. Of a stream, that many short stretches from all over it."""
        return self.select(even_stretches(self.rows, count) if self.is_stream else self.rows[:count])

    def at_most(self, most: int) -> Self:
        """Samples at even distances. A stream stays whole, since its frames depend on each other."""
        return self if self.is_stream else self.select(self.rows[:: -(-len(self) // most)])

    def without(self, rows: Iterable[int]) -> Self:
        dropped = set(rows)
        return self.select([row for row in self.rows if row not in dropped])

    def with_columns(self, columns: Mapping[str, Column]) -> Self:
        changed = copy.copy(self)
        changed.columns = {**self.columns, **columns}
        return changed

    def at_sizes(self, sizes: Mapping[str, tuple[int, ...]]) -> Self:
        """For a graph of fixed shapes that stands for a model with free axes."""
        resized = copy.copy(self)
        resized.sizes = sizes
        return resized

    def starts_clip(self, row: int) -> bool:
        return row in self._lead.starts

    def shards(self, batches: int) -> Iterator[Self]:
        """Consecutive parts of `batches` batches each. No batch is split between two."""
        size = batches * self._batch_size
        return (self.select(self.rows[start : start + size]) for start in range(0, len(self), size))

    def stretches(self) -> Iterator[Self]:
        """The smallest parts that can run apart: single batches, or the unbroken runs of a stream's frames."""
        return map(self.select, unbroken_stretches(self.rows, self._lead.starts) if self.is_stream else self._groups())

    def batches(self) -> Iterator[Batch]:
        return map(self._batch, self._groups())

    def map(self, work: Callable[[Batch], _Value], progress: Progress, title: str) -> Iterator[_Value]:
        """Load each batch and call `work` on it, as `ordered_map` does, with a progress bar."""
        groups = self._groups()
        return progress.track(self.ordered_map(lambda rows: work(self._batch(rows)), groups), title, len(groups))

    def ordered_map(self, work: Callable[[_Item], _Value], items: Iterable[_Item]) -> Iterator[_Value]:
        """`map` for items that stand for the batches: in parallel, but one at a time for the frames of a stream."""
        return map(work, items) if self.is_stream else parallel_map(work, items)

    def non_finite_rows(self) -> list[int]:
        checked = [one for one in self.inputs if not (self.columns[one.name].finite or one.takes_text)]

        def is_finite(row: int, model_input: ModelInput) -> bool:
            column = self.columns[model_input.name]
            sample = model_input.require(column.read(row), column.name(row))
            # Normalization, or a narrower type, can overflow.
            return bool(
                np.isfinite(sample).all() and np.isfinite(self._fitter.fit(sample, model_input, column.name(row))).all()
            )

        return [row for row in self.rows if not all(is_finite(row, model_input) for model_input in checked)]

    def _groups(self) -> list[Sequence[int]]:
        return [self.rows[start : start + self._batch_size] for start in range(0, len(self), self._batch_size)]

    def _batch(self, rows: Sequence[int]) -> Batch:
        feeds = fill_batch([self._feeds(row) for row in rows], self.inputs, self._stacked, self.name(rows[0]))
        for name, shape in self.sizes.items():
            if feeds[name].shape != shape and feeds[name].ndim == len(shape) and feeds[name].size:
                places = (np.arange(new) % old for new, old in zip(shape, feeds[name].shape, strict=True))
                feeds[name] = feeds[name][np.ix_(*places)]
        labels = None if self.labels is None else self.labels[list(rows)]
        masks = [feeds[one.name] for one in self.inputs if one.is_mask and feeds[one.name].min(initial=1) == 0]
        mask = masks[0] == 1 if len(masks) == 1 and masks[0].max() == 1 else None
        return Batch(tuple(rows), self.name(rows[0]), feeds, labels, self._batch_size - len(rows), mask)

    def _feeds(self, row: int) -> Tensors:
        return {model_input.name: self._feed(row, model_input) for model_input in self.inputs}

    def _feed(self, row: int, model_input: ModelInput) -> Array:
        column = self.columns[model_input.name]
        return self._fitter.fit(column.read(row), model_input, column.name(row))


def open_samples(
    source: Any,
    reader: SourceReader,
    where: str,
    labels: LabelsOption | Transcripts = None,
    defaults: Mapping[str, Column] | None = None,
    *,
    store: bool = False,
    by_folder: bool = True,
) -> Samples:
    """`defaults` feeds the inputs that the source leaves out. Set `store` if there will be more than one pass.

    Without other labels, and with `by_folder`, the files' folders are their classes.
    """
    table = reader.read(source, where)
    first_states = {one.name: zero_state(one) for one in reader.inputs if one.name in reader.state_map.values()}
    first_states |= {one.name: empty_cache(one) for one in reader.inputs if one.is_cache}
    columns = {**first_states, **(defaults or {}), **(stored_columns(table.columns) if store else table.columns)}
    for model_input in reader.inputs:
        if model_input.name not in columns:
            raise InputError(
                f"There are no samples for the model's {model_input} in {where}. "
                f"Give them as {model_input.name}=SOURCE, or as an array of that name."
            )
    _check_sample_rate(columns)
    lengths = {name: column.length for name, column in columns.items() if column.length is not None}
    if len(set(lengths.values())) > 1:
        found = " and ".join(f"{length} for {name!r}" for name, length in lengths.items())
        raise InputError(f"The inputs have unequal numbers of samples in {where}: {found}. Give each the same.")
    count = next(iter(lengths.values()), 1)
    if isinstance(labels, Transcripts):
        table.labels = labels.read(table.files, count)
    elif holds_annotations(labels):
        table.labels = read_annotations(Path(str(labels)), table.files, reader.preprocessing, reader.classes)
    elif labels is not None:
        table.labels = given_labels(labels, table.files, count, reader.classes)
    elif table.labels is not None and len(table.labels) != count:
        raise InputError(f"There are {count} samples but {len(table.labels)} labels in {where}. Give one for each.")
    if in_folders := table.labels is None and bool(table.files) and by_folder:
        table.labels = folder_labels(table.files, reader.classes)
    if table.labels is not None and are_classes(table.labels) and (missing := int(np.sum(table.labels == UNLABELLED))):
        table.labels = table.labels if missing < count else None
        note = f"{missing} of the {count} samples in {where} have no label, and do not count in the accuracy."
        table.remarks = table.remarks.merge(Remarks(notes=(note,) * (missing < count)))
    samples = Samples(reader.inputs, columns, table.labels, reader.preprocessing, reader.state_map)
    samples.remarks, samples.guessed_labels = table.remarks, in_folders and reader.classes is None
    return samples


def _check_sample_rate(columns: Mapping[str, Column]) -> None:
    stated = [int(columns[name].read(0).flat[0]) for name in _RATE_INPUTS if name in columns]
    for column in columns.values():
        if stated and column.sample_rate not in (None, stated[0]):
            raise InputError(
                f"{column.name(0)} is at {column.sample_rate} Hz, but the model is told {stated[0]}. "
                f"Resample it with --sample-rate {stated[0]}."
            )
