"""What the user gets back."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import TypeAdapter

from bittrue._backends.backend import Backend
from bittrue._backends.registry import backend_for, find_backend
from bittrue._plan.plan import State
from bittrue._plan.recipe import Recipe, read_recipe
from bittrue._plan.runfile import damaged_run, read_run, write_run
from bittrue._readers.onnx_checks import check_size, check_structure, external_tensors
from bittrue._reports.formats import tensor_formats
from bittrue._reports.summary import Summary
from bittrue._support.arrays import Tensors
from bittrue._support.errors import InputError
from bittrue._support.files import StrPath, check_output, replacing

RUN_SUFFIX = ".bittrue"


class Result:
    """A quantized model and its evidence. `bittrue.quantize` and `bittrue.load` make one."""

    __module__ = "bittrue"

    def __init__(
        self,
        state: State,
        recipe: Recipe,
        summary: Summary,
        examples: Sequence[Tensors],
        sources: tuple[Path, ...] = (),
    ) -> None:
        self._state, self._recipe, self._summary, self._examples = state, recipe, summary, examples
        self._backend = find_backend(summary.target)
        self._sources = tuple(path.resolve() for path in sources)

    @property
    def summary(self) -> Summary:
        """What was measured on the written file. Print it, read its fields, or call `to_dict()`."""
        return self._summary

    def export(self, path: StrPath) -> None:
        """Write the verified model, in the form that the suffix names. A file is replaced whole or not at all.

        `NAME.c` comes with `NAME.h` and a self-test in `NAME_test.c`.
        """
        path = Path(path)
        check_export(path, self._backend, self._sources)
        with replacing(path) as draft:
            self._backend.export(self._state, self._examples, draft)

    def save(self, path: StrPath) -> None:
        """Write a self-contained run file, whose name ends in `.bittrue`."""
        path = Path(path)
        check_output(path, (RUN_SUFFIX,))
        write_run(
            path, self._state, {"recipe": self._recipe.to_dict(), "summary": self._summary.to_dict()}, self._examples
        )

    def formats(self) -> list[dict[str, Any]]:
        """The format, scale and zero point of every tensor, in execution order."""
        return tensor_formats(self._state)

    def _layers(self) -> list[dict[str, Any]]:
        return self._backend.layer_formats(self._state)

    def __repr__(self) -> str:
        return f"<bittrue.Result of {self._summary.model} for {self._summary.target}>"


def check_export(path: Path, backend: Backend, protected: Sequence[Path]) -> None:
    suffix, target = path.suffix.lower(), backend.target
    if suffix not in target.suffixes and suffix in (other := backend_for(suffix).target).suffixes:
        raise InputError(
            f"Cannot write {path}: the target {target.name} writes {' or '.join(target.suffixes)}. "
            f"For {suffix}, quantize for a target such as {other.name}."
        )
    check_output(path, target.suffixes, protected)
    backend.check_export(path, protected)


def load(path: StrPath) -> Result:
    """Read a run file back. It holds no code, and nothing in it is executed."""
    path = Path(path)
    state, details = read_run(path)
    try:
        summary = TypeAdapter(Summary).validate_python(details["summary"])
        result = Result(state, read_recipe(dict(details["recipe"])), summary, details["examples"], (path,))
        check_size(state.model, str(path))
        check_structure(state.model)
        if any(external_tensors(state.model)):
            raise ValueError("it refers to other files")
        with np.errstate(all="raise", under="ignore"):
            _try_out(result)
    except Exception as error:  # the checksums hold, so the file was edited, and that can show as any error
        raise damaged_run(path, error) from error
    return result


def _try_out(result: Result) -> None:
    json.dumps([result.summary.to_dict(), result.formats(), result._layers(), str(result.summary)], allow_nan=False)
    result._backend.check_loaded(result._state, result._examples)
