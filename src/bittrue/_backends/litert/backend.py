"""Load and time a file on LiteRT."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from weakref import WeakKeyDictionary

import numpy as np

from bittrue._backends.deployment import Deployment, Kernels, Runnable
from bittrue._backends.device_common.backend import ProgramBackend
from bittrue._backends.device_common.runner import Device
from bittrue._backends.device_common.streaming import as_stream
from bittrue._backends.litert.any_size import Twin, find_twin, size_warnings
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
from bittrue._device.program.arithmetic import Tflite
from bittrue._device.program.program import Program
from bittrue._device.program.support import unsupported_nodes
from bittrue._execution.session import FunctionRunner
from bittrue._plan.device.options import DeviceOptions
from bittrue._plan.plan import State
from bittrue._readers.source import SourceModel
from bittrue._readers.tflite.ops.state import is_streaming
from bittrue._support.extras import tflite_schema
from bittrue._support.files.reading import require_file
from bittrue._tflite.extras import Extras
from bittrue._writers.tflite import tflite_bytes

_TWINS: WeakKeyDictionary[State, Twin | None] = WeakKeyDictionary()  # each costs a second lowering


class LiteRt(ProgramBackend):
    target = TfliteTarget(
        "litert", "LiteRT on phones and desktops: int8, or int16 activations with int8 weights", (".tflite",)
    )
    arithmetic = Tflite(LITERT_FUNCTIONS, long_indices=True)
    dialect = LiteRtDialect
    for_apps = True

    def require(self) -> None:
        tflite_schema()

    def twin(self, program: Program, state: State) -> Program | None:
        """The program on inputs of other sizes, if one file can serve both."""
        if state not in _TWINS:
            faults = partial(unsupported_nodes, target=self.target, arithmetic=self.arithmetic)
            _TWINS[state] = find_twin(program, state, self.program, faults)
        return None if (found := _TWINS[state]) is None else found.program

    def tflite(self, program: Program, state: State) -> bytes:
        return tflite_bytes(program, state.model, self.twin(program, state))

    def device(self, program: Program, state: State) -> Device:
        twin, extras = self.twin(program, state), Extras.from_properties(state.model.metadata_props)
        content = tflite_bytes(program, state.model, twin)
        if extras.subgraphs and DeviceOptions.of(state.model).for_apps:
            return Device(program, Signatures(content, extras.signatures), twin)
        return Device(program, Interpreter(content, *program.port_names), twin)

    def file_warnings(self, program: Program, state: State) -> Iterator[str]:
        yield from super().file_warnings(program, state)
        self.twin(program, state)
        yield from size_warnings(program, state, _TWINS[state])

    def deploy(self, device: Device) -> Deployment:
        return Deployment(device, litert_name(), device.kernels(), device.call, verified_by="file")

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


BACKEND = LiteRt()
