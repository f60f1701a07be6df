"""The LiteRT interpreter, with its default kernels."""

import functools
import os
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from importlib import metadata
from pathlib import Path
from typing import Any

import numpy as np

from bittrue._execution.session import RuntimeRefusalError
from bittrue._graph.access import name_of
from bittrue._graph.variables import CONTINUES
from bittrue._numerics.formats import Format, QParams
from bittrue._numerics.rounding import Rounding
from bittrue._readers.source import SourceModel
from bittrue._readers.tflite_ops.state import operator_kinds
from bittrue._support.arrays import Array, Tensors
from bittrue._support.errors import InputError, one_line
from bittrue._support.extras import require
from bittrue._support.threads import first_call_alone

_REDIRECTION = threading.Lock()
_TRIAL = """
import sys
from ai_edge_litert.interpreter import Interpreter
interpreter = Interpreter(model_content=sys.stdin.buffer.read(), num_threads=1)
interpreter.allocate_tensors()
for port in interpreter.get_input_details():
    interpreter.tensor(port["index"])().fill(1)
interpreter.invoke()
"""


def litert_name() -> str:
    return f"LiteRT {metadata.version('ai-edge-litert')}"


@functools.lru_cache(maxsize=1)
def _crashes(content: bytes) -> bool:
    """LiteRT trusts a file's indices and sizes, so a user's file is first tried in a process of its own."""
    return subprocess.run([sys.executable, "-P", "-c", _TRIAL], input=content, capture_output=True).returncode not in (
        0,
        1,
    )


class Interpreter:
    """Inputs and outputs go by position, under the names given. Each thread gets an interpreter of its own."""

    def __init__(self, content: bytes, inputs: list[str] | None = None, outputs: list[str] | None = None) -> None:
        self._module = require("ai_edge_litert.interpreter", "tflite", "Running TFLite files")
        self.content, self._local = content, threading.local()
        with _without_notices():
            first = self._interpreter()
        try:
            self.inputs: dict[str, Mapping[str, Any]] = _named(first.get_input_details(), inputs)
            self.outputs = _named(first.get_output_details(), outputs)
        except ValueError as error:
            raise RuntimeRefusalError(one_line(error)) from error
        if not self.inputs or not self.outputs:
            raise RuntimeRefusalError("it has no inputs or no outputs")
        self._has_resources = "VAR_HANDLE" in operator_kinds(content)

    @first_call_alone
    def run(self, feeds: Mapping[str, Array]) -> Tensors:
        interpreter = self._interpreter()
        try:
            for name, details in self.inputs.items():
                interpreter.set_tensor(details["index"], np.asarray(feeds[name]))
            interpreter.invoke()
        except (ValueError, RuntimeError) as error:
            raise RuntimeRefusalError(one_line(error)) from error
        return {name: interpreter.get_tensor(details["index"]) for name, details in self.outputs.items()}

    def reset(self) -> None:
        if self._has_resources:  # only a new interpreter runs CALL_ONCE again
            vars(self._local).clear()
        else:
            self._interpreter().reset_all_variables()

    def run_in_sequence(self, feeds: Mapping[str, Array]) -> Tensors:
        if CONTINUES not in feeds:
            self.reset()
        return self.run(feeds)

    def quantize(self, feeds: Mapping[str, Array]) -> Tensors:
        return {
            name: feeds[name] if (qparams := qparams_of(port)) is None else qparams.quantize(feeds[name])
            for name, port in self.inputs.items()
        }

    def run_real(self, feeds: Mapping[str, Array]) -> Tensors:
        found = self.run_in_sequence({**feeds, **self.quantize(feeds)})
        return {
            name: found[name] if (qparams := qparams_of(port)) is None else qparams.dequantize(found[name])
            for name, port in self.outputs.items()
        }

    def _interpreter(self) -> Any:
        if not hasattr(self._local, "interpreter"):
            try:
                interpreter = self._module.Interpreter(model_content=self.content, num_threads=1)
                interpreter.allocate_tensors()
            except (ValueError, RuntimeError) as error:
                raise RuntimeRefusalError(one_line(error)) from error
            self._local.interpreter = interpreter
        return self._local.interpreter


def open_user_tflite(path: Path, inputs: list[str] | None = None, outputs: list[str] | None = None) -> Interpreter:
    try:
        if _crashes(content := path.read_bytes()):
            raise RuntimeRefusalError("it is damaged, and crashes the interpreter")
        return Interpreter(content, inputs, outputs)
    except RuntimeRefusalError as error:
        raise InputError(f"LiteRT cannot load {path}: {error}. Convert or download it again.") from error


def open_source(source: SourceModel) -> Interpreter:
    """Under the names of the converted graph."""
    assert source.tflite is not None
    graph = source.model.graph
    return open_user_tflite(source.tflite, [*map(name_of, graph.inputs)], [*map(name_of, graph.outputs)])


def qparams_of(port: Mapping[str, Any]) -> QParams | None:
    dtype, (scale, zero_point) = np.dtype(port["dtype"]), port["quantization"]
    if not scale or dtype.kind not in "iu":
        return None
    form = Format(8 * dtype.itemsize, dtype.kind == "i", symmetric=False, rounding=Rounding.HALF_AWAY_FROM_ZERO)
    return QParams(form, np.asarray(scale, np.float32), np.asarray(zero_point, dtype))


@contextmanager
def _without_notices() -> Iterator[None]:
    """LiteRT announces its delegate on the process's standard error, and has no switch for that."""
    with _REDIRECTION, tempfile.TemporaryFile() as log:
        original = os.dup(2)
        os.dup2(log.fileno(), 2)
        try:
            yield
        finally:
            os.dup2(original, 2)
            os.close(original)
            log.seek(0)
            os.write(2, b"".join(line for line in log if not line.startswith(b"INFO: ")))


def _named(details: list[Mapping[str, Any]], names: list[str] | None) -> dict[str, Mapping[str, Any]]:
    return dict(zip(names or [port["name"] for port in details], details, strict=False))
