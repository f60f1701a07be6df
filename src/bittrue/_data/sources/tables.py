"""A table has a column for each input. This module builds one from arrays held side by side."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from bittrue._data.decoders.array_files import StoredArray
from bittrue._data.labels.classes import LABEL_KEYS
from bittrue._data.samples.inputs import ModelInput
from bittrue._data.sources.columns import Column, constant_column
from bittrue._data.sources.remarks import Remarks
from bittrue._support.arrays import Array, shape_text
from bittrue._support.errors import InputError

Rows = Array | StoredArray


@dataclass
class Table:
    columns: dict[str, Column] = field(default_factory=dict)
    labels: Array | None = None
    files: Sequence[Path] = ()  # one for each sample, where the samples are files
    remarks: Remarks = field(default_factory=Remarks)

    def joined(self, other: "Table") -> "Table":
        """With the columns of both. Labels and files are this table's, if it has any."""
        labels = other.labels if self.labels is None else self.labels
        return Table(self.columns | other.columns, labels, self.files or other.files, self.remarks.merge(other.remarks))


def to_array(value: Any, where: str) -> Rows:
    if isinstance(value, StoredArray):
        return value
    if hasattr(value, "detach"):  # a PyTorch tensor, recognised without importing PyTorch
        value = value.detach().cpu()
        value = (value.float() if "bfloat16" in str(value.dtype) else value).numpy()
    try:
        return np.asarray(value)
    except (TypeError, ValueError) as error:
        raise InputError(f"{where} is not an array of one shape. Give samples of unequal length as a list.") from error


def require_type(array: Rows, model_input: ModelInput, where: str) -> None:
    if not model_input.takes_type(array.dtype):
        wanted = "strings" if model_input.takes_text else "numbers"
        raise InputError(f"{where} holds values of type {array.dtype}, not {wanted}. Give arrays of {wanted}.")


def array_column(array: Rows, model_input: ModelInput, where: str) -> Column:
    """Samples lie along axis 0. An array that fits only as a whole is a single sample."""
    require_type(array, model_input, where)
    if array.shape[:1] == (0,):
        raise InputError(f"Expected samples in {where}, but there are none. Give about 100.")
    if array.ndim == 0 or (not _row_fits(array, model_input) and _fits(array.shape, model_input)):
        return constant_column(np.asarray(array), where)
    model_input.require(np.asarray(array[0]), f"sample 0 of {where}")
    return Column(array.shape[0], lambda row: np.asarray(array[row]), lambda row: f"sample {row} of {where}")


def match_arrays(arrays: Mapping[str, Rows], inputs: Sequence[ModelInput], where: str) -> dict[str, str]:
    """The key for each input: its own name, else the only array whose shape fits, if there is one."""
    keys = {model_input.name: model_input.name for model_input in inputs if model_input.name in arrays}
    spare = [key for key in arrays if key not in keys and key not in LABEL_KEYS]
    waiting = [model_input for model_input in inputs if model_input.name not in keys]
    fitting = {one.name: [key for key in spare if _could_feed(arrays[key], one)] for one in waiting}
    for model_input in waiting:
        candidates = fitting[model_input.name]
        rivals = [name for name, others in fitting.items() if name != model_input.name and {*others} & {*candidates}]
        if len(candidates) > 1 or rivals:
            raise InputError(
                f"In {where}, the shapes do not tell which of {_described(arrays)} is for the model's "
                f"{model_input}. Name each array after its input."
            )
        if candidates:
            keys[model_input.name] = candidates[0]
    if not keys:
        found = _described(arrays) or "no arrays"
        raise InputError(
            f"Expected samples for the model's {' and '.join(map(str, inputs))}, but {where} holds {found}. "
            "Give arrays of numbers with samples of that shape along axis 0."
        )
    return keys


def positional_samples(arrays: Mapping[str, Rows], inputs: Sequence[ModelInput]) -> list[str]:
    """The keys of `numpy.savez(file, *samples)`, if that is what wrote the arrays."""
    keys = [key for key in arrays if key not in LABEL_KEYS]
    if len(inputs) != 1 or len(keys) < 2 or keys != [f"arr_{at}" for at in range(len(keys))]:
        return []
    parts, (model_input,) = [arrays[key] for key in keys], inputs
    if len(parts) == 2:  # they could also be samples and their targets, or a training and a test set
        is_single = [
            _fits(one.shape, model_input) and (one.shape[:1] == (1,) or not _is_batch(one, model_input))
            for one in parts
        ]
        return keys if all(is_single) and parts[0].ndim == parts[1].ndim else []
    return keys if 2 * sum(_could_feed(one, model_input) for one in parts) > len(parts) else []


def with_positional_labels(arrays: Mapping[str, Rows], inputs: Sequence[ModelInput]) -> Mapping[str, Rows]:
    """The last array of `numpy.savez(file, x, y)` is the labels, if it has one value or one row for each sample."""
    keys = [f"arr_{at}" for at in range(len(inputs) + 1)]
    if list(arrays) != keys:
        return arrays
    first, last = arrays[keys[0]], arrays[keys[-1]]
    could_be_samples = last.ndim >= first.ndim and any(_could_feed(last, one) for one in inputs)
    if could_be_samples or last.ndim == 0 or last.shape[:1] != first.shape[:1]:
        return arrays
    return {key: arrays[key] for key in keys[:-1]} | {"labels": last}


def label_key(arrays: Mapping[str, object], used: Mapping[str, str]) -> str | None:
    return next((key for key in LABEL_KEYS if key in arrays and key not in used.values()), None)


def _described(arrays: Mapping[str, Rows]) -> str:
    return ", ".join(f"{key!r} ({shape_text(array.shape)}, {array.dtype})" for key, array in arrays.items())


def _could_feed(array: Rows, model_input: ModelInput) -> bool:
    return model_input.takes_type(array.dtype) and (_row_fits(array, model_input) or _fits(array.shape, model_input))


def _is_batch(array: Rows, model_input: ModelInput) -> bool:
    return array.ndim == len(model_input.sizes) > 1 and model_input.has_dynamic_batch


def _row_fits(array: Rows, model_input: ModelInput) -> bool:
    return array.ndim > 0 and _fits(array.shape[1:], model_input)


def _fits(shape: tuple[int, ...], model_input: ModelInput) -> bool:
    return model_input.arrange(np.broadcast_to(0, shape)) is not None
