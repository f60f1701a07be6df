"""What the backends that lower to the integer program share. By default the executor verifies, and C is written."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import onnx_ir as ir

from bittrue._backends.backend import Backend
from bittrue._backends.deployment import Artifact, Deployment, Runnable
from bittrue._backends.device import Device
from bittrue._backends.layer_formats import layer_formats
from bittrue._backends.litert.interpreter import open_source
from bittrue._backends.streaming import as_stream
from bittrue._data.inputs import ModelInput
from bittrue._data.samples import Samples
from bittrue._execution.session import Runner
from bittrue._graph.device_form import to_device_form
from bittrue._graph.quantizers import Quantizer
from bittrue._graph.variables import variable_names
from bittrue._integer.arithmetic import Arithmetic
from bittrue._integer.executor import execute
from bittrue._integer.lowering import lower_program
from bittrue._integer.program import Program
from bittrue._integer.support import refuse_unsupported
from bittrue._plan.plan import State
from bittrue._plan.recipe import Recipe
from bittrue._readers.source import SourceModel
from bittrue._support.arrays import Tensors
from bittrue._support.extras import has_module, tflite_schema
from bittrue._support.files import check_output
from bittrue._writers.c.files import c_side_files, check_c_name, footprint, write_c
from bittrue._writers.tflite import tflite_bytes

_MAX_EXAMPLES = 3
_EXAMPLE_BYTES = 64_000  # so that the self-test fits a small device's flash


class ProgramBackend(Backend):
    arithmetic: Arithmetic

    def program(self, state: State) -> Program:
        return lower_program(state, self.arithmetic)

    def device(self, program: Program, state: State) -> Device:
        return Device(program)

    def deploy(self, device: Device) -> Deployment:
        return Deployment(device, "Bittrue's bit-true executor", device.kernels(), None, verified_by="reference")

    def prepare(
        self, model: ir.Model, shapes: Mapping[str, tuple[int, ...]], recipe: Recipe
    ) -> tuple[ir.Model, dict[str, Quantizer]]:
        hard_swish = recipe.widest_activations <= 8 or not self.target.is_byte_only(ir.node("HardSwish", []))
        model, quantizers = to_device_form(model, shapes, hard_swish=hard_swish)
        refuse_unsupported(model, self.target, self.arithmetic)
        return model, quantizers

    def open_reference(self, source: SourceModel) -> Runner | None:
        """A float TFLite file runs on LiteRT, so that speeds compare, unless its variables must be seen."""
        if source.tflite and not source.rounds and not variable_names(source.model):
            return open_source(source)
        return super().open_reference(source)

    def open_baseline(self, source: SourceModel) -> Runner | None:
        return open_source(source) if source.tflite and not source.rounds and variable_names(source.model) else None

    @contextmanager
    def build(self, state: State) -> Iterator[Artifact]:
        program = self.program(state)
        as_tflite = ".tflite" in self.target.suffixes and has_module("ai_edge_litert")
        size = len(tflite_bytes(program, state.model)) if as_tflite else footprint(program).flash_bytes
        yield Artifact(size, lambda: self.deploy(self.device(program, state)), lambda: footprint(program))

    def check_export(self, path: Path, protected: Sequence[Path]) -> None:
        if _is_c(path):
            check_c_name(path)
        else:
            tflite_schema()
        for side in self.side_files(path):
            check_output(side)

    def export(self, state: State, examples: Sequence[Tensors], path: Path) -> None:
        if _is_c(path):
            write_c(self.program(state), examples, path)
        else:
            path.write_bytes(tflite_bytes(self.program(state), state.model))

    def side_files(self, path: Path) -> Sequence[Path]:
        return c_side_files(path) if _is_c(path) else ()

    def runnable(self, state: State) -> Runnable:
        program = self.program(state)
        runnable = Runnable(
            [ModelInput(port.name, port.tensor.dtype, port.shape, port.tensor.qparams) for port in program.inputs],
            [port.name for port in program.outputs],
            self.device(program, state).run_codes,
            lambda outputs: {port.name: port.to_device(outputs[port.name]) for port in program.outputs},
        )
        return as_stream(runnable) if variable_names(state.model) else runnable

    def examples(self, state: State, samples: Samples) -> list[Tensors]:
        if ".c" not in self.target.suffixes:
            return []
        device = Device(program := self.program(state))
        size = sum(port.tensor.nbytes for port in (*program.inputs, *program.outputs))
        some = samples.select(samples.rows[: min(_EXAMPLE_BYTES // size, _MAX_EXAMPLES)])
        return [device.arrange(device.quantize(batch.feeds)) for batch in some.batches()]

    def check_loaded(self, state: State, examples: Sequence[Tensors]) -> None:
        program = self.program(state)
        for example in examples:
            execute(program, example)

    def layer_formats(self, state: State) -> list[dict[str, Any]]:
        return layer_formats(self.program(state), q_formats=False)


def _is_c(path: Path) -> bool:
    return path.suffix.lower() == ".c"
