"""Load and time a file on LiteRT."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import onnx_ir as ir

from bittrue._backends.deployment import Deployment, Kernels, Runnable
from bittrue._backends.device import Device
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
from bittrue._backends.program_backend import ProgramBackend
from bittrue._backends.streaming import as_stream
from bittrue._data.inputs import ModelInput
from bittrue._execution.session import FunctionRunner
from bittrue._graph.device_options import DeviceOptions, float_reason
from bittrue._graph.other_sizes import at_sizes
from bittrue._graph.tflite_extras import Extras
from bittrue._integer.arithmetic import Tflite
from bittrue._integer.program import Program
from bittrue._integer.support import unsupported_nodes
from bittrue._plan.plan import State
from bittrue._readers.source import SourceModel
from bittrue._readers.tflite_ops.state import is_streaming
from bittrue._support.arrays import Tensors, shape_text
from bittrue._support.extras import tflite_schema
from bittrue._support.reading import require_file
from bittrue._writers.tflite import flat_model, tflite_bytes
from bittrue._writers.tflite.dynamic_sizes import can_open_sizes


class LiteRt(ProgramBackend):
    target = TfliteTarget(
        "litert", "LiteRT on phones and desktops: int8, or int16 activations with int8 weights", (".tflite",)
    )
    arithmetic = Tflite(LITERT_FUNCTIONS)
    dialect = LiteRtDialect
    for_apps = True

    def require(self) -> None:
        tflite_schema()

    def twin(self, program: Program, state: State) -> Program | None:
        """The program on inputs of other sizes, if one file can serve both."""
        options = DeviceOptions.of(state.model)
        for sizes in options.other_sizes:
            if (model := at_sizes(state.model, sizes)) is None or unsupported_nodes(
                model, self.target, self.arithmetic
            ).keys() - _float_nodes(model):
                continue
            twin = self.program(replace(state, model=model))
            if can_open_sizes(flat_model(program, options), flat_model(twin, options)):
                return twin
        return None

    def tflite(self, program: Program, state: State) -> bytes:
        return tflite_bytes(program, state.model, self.twin(program, state))

    def device(self, program: Program, state: State) -> Device:
        twin, extras = self.twin(program, state), Extras.from_properties(state.model.metadata_props)
        content = tflite_bytes(program, state.model, twin)
        if extras.subgraphs and DeviceOptions.of(state.model).for_apps:
            return Device(program, Signatures(content, extras.signatures), twin)
        names = ([port.name for port in side] for side in (program.inputs, program.outputs))
        return Device(program, Interpreter(content, *names), twin)

    def file_warnings(self, program: Program, state: State) -> Iterator[str]:
        yield from super().file_warnings(program, state)
        wanted = DeviceOptions.of(state.model).other_sizes[:1]
        shapes = Device(program, twin=self.twin(program, state)).shapes if wanted else {}
        for port in program.inputs if wanted else ():
            pairs = zip(shapes[port.name][1:], wanted[0].inputs[port.name][1:], strict=True)
            if any(size not in (None, other) for size, other in pairs):
                yield (
                    f"Input {port.name!r} had dynamic sizes, but is now fixed at {shape_text(port.shape)}, because "
                    "the model's operators depend on them. Quantize it once for each size that you need."
                )

    def deploy(self, device: Device) -> Deployment:
        def timed(feeds: Tensors) -> Callable[[], object]:
            return partial(device.run_integers, device.arrange(device.quantize(feeds)))

        return Deployment(device, litert_name(), device.kernels(), timed, verified_by="file")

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


def _float_nodes(model: ir.Model) -> set[ir.Node]:
    return {node for node in model.graph if float_reason(node) is not None}


BACKEND = LiteRt()
