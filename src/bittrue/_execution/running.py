"""Run the user's own model, where a refusal by the runtime is the input's fault and not ours."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TypeVar

import onnx_ir as ir

from bittrue._data.samples import Batch
from bittrue._execution.layerwise import open_model
from bittrue._execution.session import Optimization, Runner, RuntimeRefusalError, Session
from bittrue._support.arrays import Array, shape_text
from bittrue._support.errors import InputError

_Outputs = TypeVar("_Outputs")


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
        raise InputError(
            f"The model fails on {batch.name} (fed as {fed}): {error}. Give samples that it accepts."
        ) from error
