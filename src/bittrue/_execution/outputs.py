"""Collect a model's outputs over many samples."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from bittrue._data.samples.samples import Batch, Samples
from bittrue._execution.running import run_batch
from bittrue._execution.streams import Stream
from bittrue._graph.core.variables import is_variable_output
from bittrue._support.arrays import Array, Tensors
from bittrue._support.process.progress import Progress


def collect_outputs(
    model: Callable[[Mapping[str, Array]], dict[str, Any]],
    samples: Samples,
    progress: Progress,
    present: Callable[[Tensors], Tensors] = dict,
) -> Tensors:
    """Samples lie along axis 0. An output whose shape varies comes as `name/0`, `name/1` and so on."""

    stream = Stream(model, samples)

    def run(batch: Batch) -> tuple[int, Tensors]:
        outputs = present(run_batch(stream.runner(batch), batch))
        return len(batch.rows), {
            name: batch.trim(flatten_output(value)) for name, value in without_variables(outputs).items()
        }

    counts: list[int] = []
    parts: dict[str, list[Array]] = defaultdict(list)
    for count, outputs in samples.map(run, progress, "Running"):
        counts.append(count)
        for name, array in outputs.items():
            parts[name].append(array.astype(str) if array.dtype.hasobject else array)
    joined = {}
    for name, arrays in parts.items():
        batched = all(array.shape[:1] == (count,) for array, count in zip(arrays, counts, strict=True))
        rows = [row for array in arrays for row in array] if batched else arrays
        if len({np.shape(row) for row in rows}) == 1:
            joined[name] = np.stack(rows)
        else:
            joined.update({f"{name}/{index}": row for index, row in enumerate(rows)})
    return joined


def comparable(outputs: Mapping[str, Any], batch: Batch) -> Tensors:
    """The outputs that hold numbers, each as one array without the batch's padding."""
    arrays = {name: flatten_output(value) for name, value in without_variables(outputs).items()}
    return {name: batch.trim(array) for name, array in arrays.items() if array.dtype.kind in "iufb"}


def without_variables(outputs: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in outputs.items() if not is_variable_output(name)}


def flatten_output(value: Any) -> Array:
    if isinstance(value, dict):  # scikit-learn exports give a map from class to score
        return np.array(list(value.values()))
    if isinstance(value, list):
        return np.concatenate([np.zeros(0), *(flatten_output(entry).ravel() for entry in value)])
    return np.asarray(value)
