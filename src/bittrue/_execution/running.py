"""Run the user's own model. A failure in the runtime is then reported as an `InputError`."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

import onnx_ir as ir

from bittrue._data.samples.inputs import model_inputs
from bittrue._data.samples.samples import Batch
from bittrue._execution.layerwise import open_model
from bittrue._execution.session import Optimization, Runner, RuntimeRefusalError, Session
from bittrue._support.arrays import Array, shape_text
from bittrue._support.errors import InputError

_Outputs = TypeVar("_Outputs")


class _SampleError(InputError):
    batch: Batch


def open_user_model(model: ir.Model | Path, name: str, optimization: Optimization = "all") -> Runner:
    try:
        return Session(model, optimization) if isinstance(model, Path) else open_model(model, optimization)
    except RuntimeRefusalError as error:
        raise InputError(
            f"ONNX Runtime cannot load {name}: {error}. Export it again, and check it with onnx.checker."
        ) from error


def run_batch(run: Callable[[Mapping[str, Array]], _Outputs], batch: Batch) -> _Outputs:
    try:
        return run(batch.feeds)
    except RuntimeRefusalError as error:
        fed = ", ".join(f"{name!r} of {shape_text(array.shape)}" for name, array in batch.feeds.items())
        failure = _SampleError(
            f"The model fails on {batch.name} (fed as {fed}): {error}. Give samples that it accepts."
        )
        failure.batch = batch
        raise failure from error


@contextmanager
def owning_failures(ours: ir.Model, theirs: Callable[[], Runner | None]) -> Iterator[None]:
    """Turn a sample's failure into an internal error if the sample fits our graph and the user's model runs it."""
    try:
        yield
    except _SampleError as error:
        feeds, reference = error.batch.feeds, theirs()
        if reference is None or not all(one.accepts(feeds[one.name].shape) for one in model_inputs(ours)):
            raise
        run_batch(reference.run, error.batch)
        raise RuntimeRefusalError(f"the converted graph fails on {error.batch.name}: {error.__cause__}") from error
