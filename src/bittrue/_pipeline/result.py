"""`Result`: export, save and load a quantized model."""

import json
import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
from pydantic import TypeAdapter

from bittrue._backends.backend import Backend
from bittrue._backends.file_format import FileFormat, OutputSpec
from bittrue._backends.registry import backend_for, find_backend
from bittrue._plan.plan import State
from bittrue._plan.recipe import Recipe, read_recipe
from bittrue._plan.runfile import damaged_run, read_run, write_run
from bittrue._readers.onnx.checks import check_size, check_structure, external_tensors
from bittrue._reports.summary import Summary
from bittrue._reports.tabular.formats import tensor_formats
from bittrue._support.errors import BrokenResultError, InputError
from bittrue._support.files.checksums import Fingerprint
from bittrue._support.files.output import StrPath, check_output, replacing, side_files_of

RUN_SUFFIX = ".bittrue"


class Result:
    """A quantized model and its evidence. `bittrue.quantize` and `bittrue.load` make one."""

    __module__ = "bittrue"

    def __init__(self, state: State, recipe: Recipe, summary: Summary, sources: tuple[Path, ...] = ()) -> None:
        """`sources` are the float model's files."""
        self._state, self._recipe, self._summary = state, recipe, summary
        self._backend = find_backend(summary.target)
        self._sources = tuple(path.resolve() for path in sources)
        self._inputs: Iterable[Path] = self._sources  # which no output may replace
        # Runs a folder's processor on a source. It gives the samples, and the options that still apply to them.
        self._process: Callable[[Any], tuple[Any, Any]] | None = None
        self._fingerprints: Sequence[Fingerprint] = ()  # of the float model's files, where their paths are not known

    @property
    def summary(self) -> Summary:
        """What was measured on the written file. Print it, read its fields, or call `to_dict()`."""
        return self._summary

    def export(self, path: StrPath, *, force: bool = False) -> None:
        """Write the verified model, in the form that the suffix names. A file is replaced whole or not at all.

        `NAME.c` comes with `NAME.h` and a self-test in `NAME_test.c`. Such a side file is replaced only if Bittrue
        wrote it and nobody edited it, or with `force`. An input is never replaced.

        Raises:
            InputError: Also if `summary.withheld`, unless `force` is set.
        """
        self._export(Path(path), force=force)

    def _export(self, path: Path, *, force: bool) -> list[Path]:
        """Returns the side files that were written."""
        check_export(path, self._backend, self._recipe, lambda: self._state.model, self._inputs, force=force)
        self._refuse_float_model(path)
        self._refuse_broken(path, force=force)
        file_format = self._backend.format_of(path)

        def check(side_file: Path) -> None:
            self._refuse_float_model(side_file)
            _check_side_file(side_file, path, file_format, self._recipe, self._inputs, force=force)

        with replacing(path, check) as draft:
            file_format.write(self._state, draft)
            sides = [place for _, place in side_files_of(draft, path)]
        self._summary = _as_exported(self._summary, self._state, self._backend.output_spec(self._recipe), file_format)
        return sides

    def _refuse_broken(self, path: Path, *, force: bool) -> None:
        if self._summary.withheld and not force:
            raise BrokenResultError(
                f"Did not write {path}, since the result is broken. {self._summary.verdict_reason} "
                "To write it all the same, give --force."
            )

    def _refuse_float_model(self, path: Path) -> None:
        if any(fingerprint.matches(path) for fingerprint in self._fingerprints):
            raise InputError(
                f"Cannot write {path}: it is the float model of this run. Choose another name, or if it is a copy, "
                "delete it first."
            )

    def save(self, path: StrPath) -> None:
        """Write a self-contained run file, whose name ends in `.bittrue`."""
        path = Path(path)
        check_output(path, (RUN_SUFFIX,), (file for file in self._inputs if file.suffix.lower() != RUN_SUFFIX))
        fingerprints = self._fingerprints or Fingerprint.of_files(self._sources)
        details = {"recipe": self._recipe.to_dict(), "summary": self._summary.to_dict()}
        write_run(path, self._state, details | {"float_files": [*map(asdict, fingerprints)]})

    def formats(self) -> list[dict[str, Any]]:
        """The format, scale and zero point of every tensor, in execution order."""
        return tensor_formats(self._state)

    def _layers(self) -> list[dict[str, Any]]:
        return self._backend.layer_formats(self._state)

    def __repr__(self) -> str:
        return f"<bittrue.Result of {self._summary.model} for {self._summary.target}>"


def check_export(
    path: Path,
    backend: Backend,
    recipe: Recipe,
    model: Callable[[], ir.Model],
    protected: Iterable[Path],
    *,
    force: bool,
) -> None:
    """Refuse a path, or its side files, before anything is written."""
    suffix, target = path.suffix.lower(), backend.target
    if suffix not in target.suffixes and suffix in (other := backend_for(suffix).target).suffixes:
        raise InputError(
            f"Cannot write {path}: the target {target.name} writes {' or '.join(target.suffixes)}. "
            f"For {suffix}, quantize for a target such as {other.name}."
        )
    check_output(path, target.suffixes, protected)
    file_format = backend.format_of(path)
    file_format.check_path(path, protected)
    for side_file in file_format.side_files(path, recipe.device, model):
        _check_side_file(side_file, path, file_format, recipe, protected, force=force)


def _check_side_file(
    side_file: Path, path: Path, file_format: FileFormat, recipe: Recipe, protected: Iterable[Path], *, force: bool
) -> None:
    # A library has a subfolder, which is made if it is missing.
    check_output(side_file if os.path.lexists(side_file.parent) else side_file.parent, (), protected)
    # An empty file has nothing to lose, and build systems make them.
    has_content = side_file.exists() and side_file.stat().st_size
    if not force and has_content and not file_format.owns(side_file, path, recipe.device):
        raise InputError(
            f"Cannot write {path}: that would replace {side_file}, which Bittrue did not write or which was edited "
            "since. Choose another name, or replace it with --force."
        )


def _as_exported(summary: Summary, state: State, output: OutputSpec, written: FileFormat) -> Summary:
    """Correct a summary for an export to another format than the one that the run measured."""
    planned_as, written_as = output.budget_format.payload, written.payload
    if (budget := summary.budget) is not None and written_as != planned_as:
        use = written.memory_use(state)
        if not (budget := budget.with_use(use)).met:
            warning = (
                f"The widths were chosen for the model as {planned_as}. As {written_as} it needs "
                f"{use.flash_bytes:,} bytes of flash and {use.ram_bytes:,} of RAM, which misses the budget. Quantize "
                f"straight to that file, or in Python with budget_for={written_as!r}."
            )
            summary = replace(summary, budget=budget, warnings=list(dict.fromkeys([warning, *summary.warnings])))
    if summary.verified_by == "file" and summary.formats_run is not None and written_as not in summary.formats_run:
        summary = replace(summary, verified_by="reference")
    return summary


def load(path: StrPath) -> Result:
    """Read a run file back. It holds no code, and nothing in it is executed."""
    path = Path(path)
    state, details = read_run(path)
    try:
        summary = TypeAdapter(Summary).validate_python(details["summary"])
        result = Result(state, read_recipe(dict(details["recipe"])), summary, (path,))
        result._sources, result._fingerprints = (), [Fingerprint(**one) for one in details["float_files"]]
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
    result._backend.check_loaded(result._state)
