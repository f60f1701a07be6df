"""TFLite Micro's own interpreter, with its reference kernels, from the package `tflite-micro`."""

import importlib
import threading
from collections.abc import Mapping, Sequence
from importlib import metadata
from typing import Any

import numpy as np

from bittrue._execution.session import RuntimeRefusalError
from bittrue._graph.core.variables import CONTINUES
from bittrue._support.arrays import Array, Tensors
from bittrue._support.errors import one_line
from bittrue._support.extras import has_module, tflite_schema

_SPARE_ARENA_BYTES = 1 << 20
_BOOKKEEPING_BYTES = 512  # for each tensor, generously


def has_micro() -> bool:
    return has_module("tflite_micro") and has_module("ai_edge_litert")


def micro_name() -> str:
    return f"TFLite Micro {metadata.version('tflite-micro')}"


class MicroInterpreter:
    """Matches the given input and output names to the file's by position. Each thread gets its own interpreter."""

    def __init__(self, content: bytes, inputs: Sequence[str], outputs: Sequence[str]) -> None:
        self._content, self._inputs, self._outputs, self._local = content, inputs, outputs, threading.local()
        self._arena_bytes = _generous_arena(content)

    def run(self, feeds: Mapping[str, Array]) -> Tensors:
        try:
            interpreter = self._interpreter()
            for index, name in enumerate(self._inputs):
                interpreter.set_input(np.asarray(feeds[name], order="C"), index)
            interpreter.invoke()
        except (ValueError, RuntimeError) as error:
            raise RuntimeRefusalError(f"TFLite Micro: {one_line(error)}") from error
        return {name: np.array(interpreter.get_output(index)) for index, name in enumerate(self._outputs)}

    def reset(self) -> None:
        """Reset the variables by dropping the interpreter, since only a new one runs CALL_ONCE again."""
        vars(self._local).clear()

    def run_in_sequence(self, feeds: Mapping[str, Array]) -> Tensors:
        if CONTINUES not in feeds:
            self.reset()
        return self.run(feeds)

    def _interpreter(self) -> Any:
        if not hasattr(self._local, "interpreter"):
            runtime = importlib.import_module("tflite_micro.python.tflite_micro.runtime")
            self._local.interpreter = runtime.Interpreter.from_bytes(self._content, arena_size=self._arena_bytes)
        return self._local.interpreter


def _generous_arena(content: bytes) -> int:
    """Room for every tensor at once, and for a kernel's sums. Pages that are never touched cost nothing."""
    graph = tflite_schema().Model.GetRootAs(content).Subgraphs(0)
    sizes = [int(np.prod(graph.Tensors(index).ShapeAsNumpy())) for index in range(graph.TensorsLength())]
    return _SPARE_ARENA_BYTES + sum(4 * size + _BOOKKEEPING_BYTES for size in sizes) + 8 * max(sizes)
