"""Record the values of a graph's intermediate tensors."""

import warnings
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Unpack

from bittrue._execution.running import run_batch
from bittrue._execution.taps import Taps
from bittrue._graph.canonical.form import canonicalize
from bittrue._pipeline.inputs.opening import DataOptions, loaded_result, open_inputs, usable_samples
from bittrue._pipeline.result import Result
from bittrue._plan.rules import chosen_tensors
from bittrue._readers.models import ModelSource
from bittrue._support.arrays import Array
from bittrue._support.errors import InputError
from bittrue._support.process.progress import Progress

if TYPE_CHECKING:
    import torch


def record(
    model: "ModelSource | Result | torch.nn.Module",
    data: Any,
    tensors: str | Sequence[str] = "*",
    *,
    max_bytes: int = 1 << 30,
    **options: Unpack[DataOptions],
) -> dict[str, list[Array]]:
    """The real values of a float or quantized graph's tensors, with an array for each batch.

    Args:
        tensors: Name patterns of tensors, or of operators for their results.
        max_bytes: Before the batch that would pass this, recording stops with a warning.
    """
    if isinstance(result := loaded_result(model), Result):
        names = chosen_tensors(result._state.model, tensors)
        graph = result._backend.lower(result._state, names)
        samples = open_inputs(result._state.model, data, None, options).data
    else:
        opened = open_inputs(model, data, None, options)
        graph, samples = canonicalize(opened.source.model), opened.data
        names = chosen_tensors(graph, tensors)
    if samples is None:
        raise InputError("Recording needs samples. Give some as data.")
    taps, found, size = Taps(graph, names), {name: list[Array]() for name in names}, 0
    for count, batch in enumerate(usable_samples(samples, graph, "the model", Progress()).batches()):
        arrays = run_batch(taps.run, batch)
        if (size := size + sum(array.nbytes for parts in arrays.values() for array in parts)) > max_bytes:
            warnings.warn(
                f"Recording stopped after {count} batches, at max_bytes. Raise it, or name fewer tensors.", stacklevel=2
            )
            break
        for name, parts in arrays.items():
            found[name] += map(batch.trim, parts)
    return found
