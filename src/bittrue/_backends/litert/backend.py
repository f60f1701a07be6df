"""Load and time a file on LiteRT."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

from bittrue._backends.deployment import Deployment, Kernels, Runnable
from bittrue._backends.device import Device
from bittrue._backends.litert.interpreter import Interpreter, litert_name, open_source, open_user_tflite, qparams_of
from bittrue._backends.litert.target import TfliteTarget
from bittrue._backends.program_backend import ProgramBackend
from bittrue._backends.streaming import as_stream
from bittrue._data.inputs import ModelInput
from bittrue._execution.session import FunctionRunner
from bittrue._integer.arithmetic import Tflite
from bittrue._integer.program import Program
from bittrue._plan.plan import State
from bittrue._readers.source import SourceModel
from bittrue._readers.tflite_ops.state import is_streaming
from bittrue._support.arrays import Tensors
from bittrue._support.extras import tflite_schema
from bittrue._support.reading import require_file
from bittrue._writers.tflite import tflite_bytes


class LiteRt(ProgramBackend):
    target = TfliteTarget(
        "litert", "LiteRT on phones and desktops: int8, or int16 activations with int8 weights", (".tflite",)
    )
    arithmetic = Tflite()

    def require(self) -> None:
        tflite_schema()

    def device(self, program: Program, state: State) -> Device:
        names = ([port.name for port in side] for side in (program.inputs, program.outputs))
        return Device(program, Interpreter(tflite_bytes(program, state.model), *names))

    def deploy(self, device: Device) -> Deployment:
        def timed(feeds: Tensors) -> Callable[[], object]:
            return partial(device.run_integers, device.arrange(device.quantize(feeds)))

        return Deployment(device, litert_name(), device.kernels(), timed, verified_by="file")

    def open_file(self, path: Path) -> Runnable:
        require_file(path, "a model")
        interpreter = open_user_tflite(path)
        inputs = [
            ModelInput(name, np.dtype(port["dtype"]), tuple(port["shape"].tolist()), qparams_of(port))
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
