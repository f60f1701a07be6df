"""The LiteRT interpreter, with its default kernels."""

import threading
from collections.abc import Mapping
from importlib import metadata
from pathlib import Path
from typing import Any

import numpy as np

from bittrue._execution.litert import load_interpreter
from bittrue._execution.session import RuntimeRefusalError
from bittrue._graph.core.access import name_of
from bittrue._graph.core.variables import CONTINUES
from bittrue._numerics.formats import Format, QParams
from bittrue._numerics.rounding import Rounding
from bittrue._readers.source import SourceModel
from bittrue._readers.tflite.ops.state import operator_kinds
from bittrue._readers.tflite.trial import try_on_litert
from bittrue._support.arrays import Array, Tensors
from bittrue._support.errors import InputError, one_line
from bittrue._support.process.threads import first_call_alone


def litert_name() -> str:
    return f"LiteRT {metadata.version('ai-edge-litert')}"


class Interpreter:
    """Matches the given input and output names to the file's by position. Each thread gets its own interpreter."""

    def __init__(self, content: bytes, inputs: list[str] | None = None, outputs: list[str] | None = None) -> None:
        self.content, self._local = content, threading.local()
        first = self._interpreter()
        try:
            self.inputs: dict[str, Mapping[str, Any]] = _named(first.get_input_details(), inputs)
            self.outputs = _named(first.get_output_details(), outputs)
        except ValueError as error:
            raise RuntimeRefusalError(one_line(error)) from error
        if not self.inputs or not self.outputs:
            raise RuntimeRefusalError("it has no inputs or no outputs")
        self._is_resizable = any((port["shape_signature"] < 0).any() for port in self.inputs.values())
        kinds = operator_kinds(content)
        self._has_resources = "VAR_HANDLE" in kinds
        self._has_variables = any(word in kind for kind in kinds for word in ("LSTM", "RNN", "SVDF"))

    @first_call_alone
    def run(self, feeds: Mapping[str, Array]) -> Tensors:
        interpreter = self._interpreter()
        try:
            if self._is_resizable and (shapes := [feeds[name].shape for name in self.inputs]) != self._local.shapes:
                for name, details in self.inputs.items():
                    interpreter.resize_tensor_input(details["index"], feeds[name].shape, strict=True)
                interpreter.allocate_tensors()
                self._local.shapes = shapes
            for name, details in self.inputs.items():
                interpreter.set_tensor(details["index"], np.asarray(feeds[name]))
            interpreter.invoke()
        except (ValueError, RuntimeError) as error:
            raise RuntimeRefusalError(one_line(error)) from error
        return {name: interpreter.get_tensor(details["index"]) for name, details in self.outputs.items()}

    def reset(self) -> None:
        if self._has_resources:  # only a new interpreter runs CALL_ONCE again
            vars(self._local).clear()
        elif self._has_variables:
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
        return self.dequantize(self.run_in_sequence({**feeds, **self.quantize(feeds)}))

    def dequantize(self, found: Mapping[str, Array]) -> Tensors:
        return {
            name: found[name] if (qparams := qparams_of(port)) is None else qparams.dequantize(found[name])
            for name, port in self.outputs.items()
        }

    def _interpreter(self) -> Any:
        if not hasattr(self._local, "interpreter"):
            self._local.interpreter = load_interpreter(self.content)
            self._local.shapes = None
        return self._local.interpreter


class Signatures(Interpreter):
    """Runs every signature of a file. Inputs and outputs have their names in the merged graph."""

    def __init__(self, content: bytes, signatures: Mapping[str, list[dict[str, str]]]) -> None:
        super().__init__(content)
        self._signatures = signatures

    @first_call_alone
    def run(self, feeds: Mapping[str, Array]) -> Tensors:
        interpreter, results = self._interpreter(), dict[str, Array]()
        try:
            for key, (inputs, outputs) in self._signatures.items():
                found = interpreter.get_signature_runner(key)(**{own: feeds[name] for own, name in inputs.items()})
                results |= {name: found[own] for own, name in outputs.items()}
        except (ValueError, RuntimeError) as error:
            raise RuntimeRefusalError(one_line(error)) from error
        return results


def open_user_tflite(
    path: Path, inputs: list[str] | None = None, outputs: list[str] | None = None, content: bytes | None = None
) -> Interpreter:
    """Load a file, after a trial that it does not crash LiteRT. `content` overrides the file's bytes."""
    try:
        if try_on_litert(content := content or path.read_bytes()).crashes:
            raise RuntimeRefusalError("it is damaged, and crashes the interpreter")
        return Interpreter(content, inputs, outputs)
    except RuntimeRefusalError as error:
        raise InputError(f"LiteRT cannot load {path}: {error}. Convert or download it again.") from error


def open_source(source: SourceModel) -> Interpreter:
    """Load the user's TFLite file, with the input and output names of the converted graph."""
    assert source.tflite is not None
    graph = source.model.graph
    return open_user_tflite(
        source.tflite, [*map(name_of, graph.inputs)], [*map(name_of, graph.outputs)], source.rewritten
    )


def qparams_of(port: Mapping[str, Any]) -> QParams | None:
    dtype, (scale, zero_point) = np.dtype(port["dtype"]), port["quantization"]
    if not scale or dtype.kind not in "iu":
        return None
    form = Format(8 * dtype.itemsize, dtype.kind == "i", symmetric=False, rounding=Rounding.HALF_AWAY_FROM_ZERO)
    return QParams(form, np.asarray(scale, np.float32), np.asarray(zero_point, dtype))


def _named(details: list[Mapping[str, Any]], names: list[str] | None) -> dict[str, Mapping[str, Any]]:
    return dict(zip(names or [port["name"] for port in details], details, strict=False))
