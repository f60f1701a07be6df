"""Load and time a file on LiteRT."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from weakref import WeakKeyDictionary

import numpy as np

from bittrue._backends.deployment import Deployment, Kernels, Runnable, Timed
from bittrue._backends.device_common.backend import DeviceBackend
from bittrue._backends.device_common.preparation import PreparationPolicy
from bittrue._backends.device_common.runner import Device
from bittrue._backends.device_common.runtime import DeviceRuntime
from bittrue._backends.device_common.streaming import as_stream
from bittrue._backends.litert.any_size import ResizedProgram, find_resized, size_warnings
from bittrue._backends.litert.costs import COSTS, kernel_calls
from bittrue._backends.litert.dialect import LiteRtDialect
from bittrue._backends.litert.interpreter import (
    Interpreter,
    Signatures,
    litert_name,
    open_source,
    open_user_tflite,
    qparams_of,
)
from bittrue._backends.litert.target import LITERT_FUNCTIONS, TfliteTarget
from bittrue._data.samples.inputs import ModelInput
from bittrue._device.ops.lstm import Lstm
from bittrue._device.program.arithmetic import Tflite
from bittrue._device.program.program import Program
from bittrue._execution.session import FunctionRunner
from bittrue._plan.plan import State
from bittrue._readers.source import SourceModel
from bittrue._readers.tflite.ops.state import is_streaming
from bittrue._readers.ultralytics import needs_conventions
from bittrue._support.extras import tflite_schema
from bittrue._support.files.reading import require_file
from bittrue._tflite.extras import Extras
from bittrue._writers.tflite import tflite_bytes
from bittrue._writers.tflite.flatbuffer import TfliteDialect

_RESIZED: WeakKeyDictionary[State, ResizedProgram | None] = WeakKeyDictionary()  # each costs a second lowering


class LiteRt(DeviceRuntime):
    tflite_dialect = TfliteDialect(signature_subgraphs=True, flexible_int4_dense=True, loops=True)
    max_guard_macs = math.inf

    def require(self) -> None:
        tflite_schema()

    def _resized(self, program: Program, state: State) -> ResizedProgram | None:
        if state not in _RESIZED:
            _RESIZED[state] = find_resized(program, state, self)
        return _RESIZED[state]

    def tflite(self, program: Program, state: State) -> bytes:
        resized = self._resized(program, state)
        return tflite_bytes(program, state.model, self.tflite_dialect, resized.program if resized else None)

    def load(self, program: Program, state: State) -> Device:
        resized, extras = self._resized(program, state), Extras.of(state.model)
        content = self.tflite(program, state)
        engine = (
            Signatures(content, extras.signatures) if extras.subgraphs else Interpreter(content, *program.port_names)
        )
        return Device(program, engine, resized.program if resized else None)

    def deploy(self, program: Program, state: State) -> Deployment:
        device = self.load(program, state)
        return Deployment(device, litert_name(), device.kernels(), device.call, verified_by="file")

    def estimated_seconds(self, state: State) -> float:
        return COSTS.seconds(kernel_calls(self.program(state)))

    def timed_in_float(self, in_float: Callable[[], State]) -> Timed:
        return self.load(self.program(state := in_float()), state).call

    def warnings(self, program: Program, state: State) -> Iterator[str]:
        yield from super().warnings(program, state)
        yield from size_warnings(program, state, self._resized(program, state))
        if needs_conventions(state.model):
            yield "The file has the model's own outputs. To load it with Ultralytics' YOLO class, add --ultralytics."
        if any(isinstance(op, Lstm) for op in program.ops):
            yield (
                "On x86, LiteRT's integer LSTM is several times slower than its float one. Time the file on your "
                "device; --activations dynamic gives the same size with float states."
            )

    def open_file(self, path: Path) -> Runnable:
        require_file(path, "a model")
        interpreter = open_user_tflite(path)
        inputs = [
            ModelInput(
                name,
                np.dtype(port["dtype"]),
                tuple(None if size < 0 else size for size in port["shape_signature"].tolist()),
                qparams_of(port),
            )
            for name, port in interpreter.inputs.items()
        ]
        runnable = Runnable(inputs, list(interpreter.outputs), interpreter.run_in_sequence)
        return as_stream(runnable) if is_streaming(interpreter.content) else runnable

    def deploy_file(self, source: SourceModel, planned: Kernels) -> Deployment:
        interpreter = open_source(source)
        return Deployment(
            FunctionRunner(interpreter.run_real),
            litert_name(),
            planned,
            lambda feeds: partial(interpreter.run, interpreter.quantize(feeds)),
            verified_by="file",
        )


_TARGET = TfliteTarget(
    "litert", "LiteRT on phones and desktops: int8, or int16 activations with int8 weights", (".tflite",)
)
BACKEND = DeviceBackend(
    LiteRt(_TARGET, Tflite(LITERT_FUNCTIONS, long_indices=True)),
    PreparationPolicy(float_fallback=True, dynamic_shapes=True, keeps_io_types=True, packs_weights=True),
    dialect=LiteRtDialect,
)
