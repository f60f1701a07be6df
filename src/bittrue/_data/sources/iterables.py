"""Read samples from an iterable. They are stored in a temporary file, so a generator serves every pass."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from bittrue._data.labels.classes import UNLABELLED, as_labels
from bittrue._data.samples.inputs import ModelInput, with_caches
from bittrue._data.sources.columns import Column, Spool
from bittrue._data.sources.tables import Rows, Table, label_key, match_arrays, require_type, to_array
from bittrue._support.arrays import Array
from bittrue._support.errors import InputError


def iterate(source: Any, where: str) -> Iterator[Any]:
    try:
        return iter(source)  # type: ignore[no-any-return]
    except TypeError as error:
        raise InputError(
            f"Expected a path, an array, a dict or an iterable as {where}, but got {type(source).__name__}."
        ) from error


def spool_items(
    items: Iterable[tuple[str, Any]],
    inputs: Sequence[ModelInput],
    all_inputs: Sequence[ModelInput],
    classes: dict[str, int] | None,
) -> Table:
    """An item, given with its name, is one sample or a batch: an array, a dict or a tuple, labels last."""
    spools: dict[str, Spool] = {}
    names: list[str] = []
    labels: list[int] = []
    for name, item in items:
        arrays, label = _unpack(item, with_caches(inputs, all_inputs, item if isinstance(item, Mapping) else ()), name)
        if spools and set(spools) != {model_input.name for model_input in arrays}:
            raise InputError(f"{name} feeds other inputs than the items before it. Give every item the same keys.")
        count = _batch_size(arrays)
        for model_input, array in arrays.items():
            if model_input.name not in spools:
                spools[model_input.name] = Spool()
            for row in range(1 if count is None else count):
                sample = array if count is None or _is_shared(array, model_input, count) else array[row]
                spools[model_input.name].append(model_input.require(np.asarray(sample), name))
        added = [name] if count in (None, 1) else [f"sample {row} of {name}" for row in range(count or 0)]
        names += added
        if label is None:
            labels += [UNLABELLED] * len(added)
        elif added:
            values = np.asarray(label)
            found = as_labels(values if values.shape[:1] == (len(added),) else values[None], classes, name)
            labels += [] if found is None else found.tolist()
    columns = {key: Column(len(spool), spool.__getitem__, names.__getitem__) for key, spool in spools.items()}
    if not columns:
        raise InputError("Expected samples, but the iterable gave none. If it is a generator, it may be used up.")
    return Table(columns, np.array(labels) if len(labels) == len(names) and {*labels} != {UNLABELLED} else None)


def _unpack(item: Any, inputs: Sequence[ModelInput], name: str) -> tuple[dict[ModelInput, Array], Rows | None]:
    label = None
    is_record = isinstance(item, tuple) or (isinstance(item, list) and item and _is_structured(item[0]))
    if is_record and len(item) == 2 and isinstance(item[0], Mapping | tuple | list):
        item, label = item[0], None if item[1] is None else to_array(item[1], name)
        is_record = not isinstance(item, Mapping) and len(inputs) > 1
    if isinstance(item, Mapping):
        arrays = {key: to_array(value, f"{key!r} of {name}") for key, value in item.items() if _is_wanted(value)}
        keys = match_arrays(arrays, inputs, name)
        label = arrays[key] if (key := label_key(arrays, keys)) else label
        fed = {model_input: arrays[keys[model_input.name]] for model_input in inputs if model_input.name in keys}
    else:
        parts = list(item) if is_record else [item]
        if len(parts) == len(inputs) + 1:
            last = parts.pop()
            label = to_array(last, name) if _is_wanted(last) else None
        if len(parts) != len(inputs):
            raise InputError(
                f"{name} has {len(parts)} parts, but the model has {' and '.join(map(str, inputs))}. "
                "Give one array for each input, or a dict by input name, or pass collate=."
            )
        fed = {model_input: to_array(part, name) for model_input, part in zip(inputs, parts, strict=True)}
    for model_input, array in fed.items():
        require_type(array, model_input, name)
    return {model_input: np.asarray(array) for model_input, array in fed.items()}, label


def _is_structured(value: Any) -> bool:
    return isinstance(value, Mapping) or (hasattr(value, "shape") and len(value.shape) > 0)


def _is_wanted(value: Any) -> bool:
    """Whether it could be an input or a label. Items often carry extras, such as lists of boxes."""
    return not isinstance(value, Mapping | None) and not (isinstance(value, list) and any(map(_is_structured, value)))


def _batch_size(arrays: Mapping[ModelInput, Array]) -> int | None:
    """The number of samples along axis 0, or None if the item is to be fed as it is."""
    batched = {model_input: array for model_input, array in arrays.items() if model_input.shape != ()}
    lengths = {len(array) if array.ndim else None for array in batched.values()}
    if len(lengths) != 1 or None in lengths:
        return None
    if all(
        len(one.sizes) == array.ndim == 1 and "batch" not in str(one.shape).lower() for one, array in batched.items()
    ):
        return None  # a waveform or a feature vector, which is one sample
    for model_input, array in batched.items():
        if model_input.shape is not None and array.ndim < len(model_input.shape):
            rows_fit = len(array) and model_input.arrange(np.asarray(array[0])) is not None
            return len(array) if rows_fit and model_input.arrange(array) is None else None
        fits_whole = model_input.accepts(array.shape)
        if fits_whole and not model_input.has_dynamic_batch and model_input.fixed_batch is None:
            return None
    return lengths.pop()


def _is_shared(array: Array, model_input: ModelInput, count: int) -> bool:
    return model_input.shape == () and array.shape != (count,)
