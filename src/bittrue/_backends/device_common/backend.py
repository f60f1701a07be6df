"""What the backends that lower to the integer program share. By default the executor verifies, and C is written."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import onnx_ir as ir

from bittrue._backends.backend import Backend
from bittrue._backends.deployment import Artifact, CompiledRun, Deployment, MemoryUse, Portability, Runnable
from bittrue._backends.device_common.compiled.checking import check_compiled
from bittrue._backends.device_common.compiled.emulator import check_core
from bittrue._backends.device_common.layer_formats import layer_formats
from bittrue._backends.device_common.runner import Device
from bittrue._backends.device_common.streaming import as_stream
from bittrue._backends.device_common.warnings import device_warnings
from bittrue._backends.litert.interpreter import Interpreter, litert_name, open_source
from bittrue._backends.litert.releases import oldest_release
from bittrue._backends.tflite_micro.arena_size import arena_size
from bittrue._data.samples.inputs import ModelInput
from bittrue._data.samples.samples import Samples
from bittrue._device.float_ops import FLOAT_OPS, lower_float
from bittrue._device.float_ops.builder import Builtin
from bittrue._device.prepare.control_flow import fix_switches
from bittrue._device.prepare.definitions import expand_definitions
from bittrue._device.prepare.form import to_device_form
from bittrue._device.prepare.other_sizes import probe_sizes
from bittrue._device.prepare.pixels import fold_normalization
from bittrue._device.prepare.ports_and_fallback import (
    anchor_integer_ports,
    byte_quantizer,
    check_micro_kernels,
    copy_constant_outputs,
    float_front_end,
    leave_in_float,
    port_types,
    raw_bytes,
    refusal,
)
from bittrue._device.program.arithmetic import Arithmetic
from bittrue._device.program.executor import execute
from bittrue._device.program.lowering import lower_program
from bittrue._device.program.operation import Reshape, Transpose
from bittrue._device.program.program import Program
from bittrue._device.program.support import PROGRAM_OPS, check_ports, unsupported_nodes
from bittrue._device.program.unquantized import FLOAT, Dequantize, Quantize, is_quantized
from bittrue._execution.session import FunctionRunner, Runner, unknown_nodes
from bittrue._graph.core.access import name_of, values_by_name
from bittrue._graph.core.variables import variable_names
from bittrue._graph.patterns.quantizers import PresetQuantizer, restore_rectifiers
from bittrue._graph.patterns.watched_tensors import with_outputs
from bittrue._plan.device.integer_only import behind_cast
from bittrue._plan.device.options import DeviceOptions
from bittrue._plan.plan import State
from bittrue._plan.recipe import Recipe
from bittrue._plan.specs import held_qparams
from bittrue._readers.source import SourceModel
from bittrue._support.errors import InputError
from bittrue._support.extras import has_module, tflite_schema
from bittrue._tflite.extras import FILE_NAMES, Extras
from bittrue._writers.c.banner import is_generated
from bittrue._writers.c.class_names import class_names
from bittrue._writers.c.files import c_side_files, check_c_name, footprint, write_c
from bittrue._writers.c.ops import KERNELS
from bittrue._writers.c.self_test import synthetic_inputs
from bittrue._writers.tflite import tflite_bytes
from bittrue._writers.tflite.firmware import write_firmware

# The guard runs each sample many times, and the executor is NumPy. The MLPerf Tiny models have 0.3 to 13 million.
_MOST_EXECUTED_MACS = 20_000_000


class _StandIn(Device):
    """Runs on LiteRT, which is not the target's runtime."""


class ProgramBackend(Backend):
    arithmetic: Arithmetic
    # Whether its files are for apps on phones. Operators then stay float by default where they must, and the file keeps
    # its subgraphs, its dynamic sizes and the types that MediaPipe needs.
    for_apps = False

    def program(self, state: State) -> Program:
        return lower_program(state, self.arithmetic, lower_float)

    def tflite(self, program: Program, state: State) -> bytes:
        return tflite_bytes(program, state.model)

    def check_job(self, model: ir.Model, recipe: Recipe) -> None:
        if recipe.device.integer_only is False and ".tflite" not in self.target.suffixes:
            raise InputError(f"{self.target.name} writes only C, which has no float kernels. Drop --no-integer-only.")
        if recipe.device.cpu is not None and ".c" in self.target.suffixes:
            if recipe.device.integer_only is False or recipe.device.budget_format != "c":
                raise InputError("--cpu runs the model as C. Write a .c file without --no-integer-only, or drop --cpu.")
            check_core(recipe.device.cpu)
        if recipe.device.max_ram is not None and self.for_apps:
            raise InputError(f"{self.target.name} has no arena of a fixed size. Drop --max-ram, or use tflite-micro.")

    def device(self, program: Program, state: State) -> Device:
        """The executor has no float kernels, so LiteRT stands in for a program with such."""
        if not any(isinstance(op, Builtin) for op in program.ops):
            return Device(program)
        return _StandIn(program, Interpreter(self.tflite(program, state), *program.port_names))

    def deploy(self, device: Device) -> Deployment:
        if isinstance(device, _StandIn):
            return Deployment(device, litert_name(), device.kernels(), None, verified_by="estimate")
        return Deployment(device, "Bittrue's bit-true executor", device.kernels(), None, verified_by="reference")

    def specialize(self, model: ir.Model, samples: Samples) -> None:
        fix_switches(model, (batch.feeds for batch in samples.batches()))

    def prepare(
        self, model: ir.Model, shapes: Mapping[str, tuple[int, ...]], recipe: Recipe
    ) -> tuple[ir.Model, dict[str, PresetQuantizer]]:
        hard_swish = recipe.widest_activations <= 8 or not self.target.is_byte_only(ir.node("HardSwish", []))
        restore_rectifiers(source := model.clone(), partial(self._keeps, recipe))
        expand_definitions(source, FLOAT_OPS | PROGRAM_OPS)
        to_form, wanted = partial(to_device_form, source, hard_swish=hard_swish), recipe.device
        names = model.graph.meta.get(FILE_NAMES) or {name: name for name in values_by_name(model)}
        prepared, quantizers = to_form(shapes)
        other_sizes = probe_sizes(model, prepared, lambda sizes: to_form(sizes)[0]) if self.for_apps else []
        float_fallback = self.for_apps if wanted.integer_only is None else not wanted.integer_only
        copy_constant_outputs(prepared)
        self._settle_operators(prepared, quantizers, names, float_fallback=float_fallback)
        if wanted.file_format == "cc":
            check_micro_kernels(prepared, names)
        types = port_types(prepared, wanted, for_apps=self.for_apps)
        pixels = raw_bytes(prepared, types)
        if recipe.activations.bits == 8:
            quantizers |= {name_of(behind_cast(port)): byte_quantizer() for port in pixels}
        if float_fallback:
            anchor_integer_ports(prepared, wanted)
        DeviceOptions(
            float_fallback,
            types,
            dict.fromkeys(map(name_of, pixels), (1.0, 0)),
            packs_weights=self.for_apps or wanted.max_flash is not None,
            for_apps=self.for_apps,
            other_sizes=other_sizes,
            class_names=list(wanted.class_names),
            file_format=wanted.stated_format,
        ).attach(prepared)
        return prepared, quantizers

    def _keeps(self, recipe: Recipe, quantizer: PresetQuantizer) -> bool:
        """Whether an activation keeps a quantizer that the model came with, whichever rule applies to it."""
        forms = (self.target.activation_format(one, "the model") for one in recipe.stated_activations if one.bits)
        return all(held_qparams(quantizer, form) for form in forms)

    def _settle_operators(
        self, model: ir.Model, quantizers: Collection[str], names: Mapping[str, str], *, float_fallback: bool
    ) -> None:
        faults, name = unsupported_nodes(model, self.target, self.arithmetic), self.target.name
        if float_fallback:
            leave_in_float(model, faults, quantizers, name, names, fixed_shapes=not self.for_apps)
        elif faults:
            other = "drop --integer-only" if self.for_apps else "use the target litert"
            opening, front = f"{name} has no integer kernel for", float_front_end(model, quantizers)
            raise refusal(model, opening, faults, names, f"{other} to leave it in float", front)
        check_ports(model, float_fallback=float_fallback)

    def adapt_inputs(self, model: ir.Model, samples: Samples, recipe: Recipe) -> dict[str, PresetQuantizer]:
        return fold_normalization(model, samples, recipe) if recipe.device.input_type == "uint8" else {}

    def memory_use(self, state: State, form: str) -> MemoryUse:
        program = self.program(state)
        is_c = ".tflite" not in self.target.suffixes or (form == "c" and ".c" in self.target.suffixes)
        if is_c and compiles_to_c(program):
            return MemoryUse((cost := footprint(program)).flash_bytes, cost.ram_bytes)
        content = self.tflite(program, state)
        return MemoryUse(len(content), arena_size(content).bytes)

    def open_candidate(self, state: State, tensors: Sequence[str]) -> Runner | None:
        outputs = {name_of(value) for value in state.model.graph.outputs}
        if variable_names(state.model) or Extras.from_properties(state.model.metadata_props).subgraphs:
            return None
        if set(tensors) - outputs - state.plan.specs.keys() or (model := with_outputs(state.model, tensors)) is None:
            return None
        program = self.program(state := replace(state, model=model))
        is_slow = not self.for_apps and sum(layer.macs for layer in program.layers) > _MOST_EXECUTED_MACS
        return None if is_slow else self.device(program, state)

    def open_reference(self, source: SourceModel) -> Runner | None:
        """A float TFLite file runs on LiteRT, so that speeds compare, unless its variables must be seen."""
        if source.tflite and not (source.rounds or variable_names(source.model) or unknown_nodes(source.model)):
            return FunctionRunner(open_source(source).run_in_sequence)
        return super().open_reference(source)

    def open_baseline(self, source: SourceModel) -> Runner | None:
        return open_source(source) if source.tflite and not source.rounds and variable_names(source.model) else None

    @contextmanager
    def build(self, state: State) -> Iterator[Artifact]:
        program = self.program(state)
        as_c = ".c" in self.target.suffixes and DeviceOptions.of(state.model).file_format == "c"
        as_c = as_c and compiles_to_c(program)
        as_tflite = ".tflite" in self.target.suffixes and has_module("ai_edge_litert") and not as_c
        content = self.tflite(program, state) if as_tflite else None
        size = footprint(program).flash_bytes if content is None else len(content)

        def deploy() -> Deployment:
            deployed = self.deploy(self.device(program, state))
            # TFLite Micro has the bits of the C, but it is not that file and has not its speed.
            return replace(deployed, verified_by="reference", timed=None, timed_float=None) if as_c else deployed

        yield Artifact(
            size,
            deploy,
            lambda: footprint(program) if compiles_to_c(program) else None,
            tflite=content,
            warnings=tuple(self.file_warnings(program, state)),
            portability=lambda: Portability(oldest_release(content, self.target.name) if content else None),
        )

    def file_warnings(self, program: Program, state: State) -> Iterator[str]:
        return device_warnings(program, state)

    def check_export(self, path: Path, protected: Iterable[Path]) -> None:
        if _is_c(path) or _is_firmware(path):
            check_c_name(path)
        if not _is_c(path):
            tflite_schema()

    def export(self, state: State, path: Path) -> None:
        if _is_c(path):
            if not compiles_to_c(program := self.program(state)):
                raise InputError(f"Cannot write {path}: C has no float kernels. Quantize with --integer-only.")
            write_c(program, synthetic_inputs(program), path, class_names(state.model, program))
        elif _is_firmware(path):
            content = self.tflite(program := self.program(state), state)
            write_firmware(content, program, arena_size(content), path)
        else:
            path.write_bytes(self.tflite(self.program(state), state))

    def side_files(self, path: Path, recipe: Recipe, model: Callable[[], ir.Model]) -> Sequence[Path]:
        return c_side_files(path) if _is_c(path) else [path.with_suffix(".h")] if _is_firmware(path) else ()

    def wrote(self, side_file: Path, path: Path, recipe: Recipe) -> bool:
        return is_generated(side_file)

    def runnable(self, state: State) -> Runnable:
        device = self.device(program := self.program(state), state)
        inputs = [(port, port.qparams if is_quantized(port.tensor) else None) for port in program.inputs]
        runnable = Runnable(
            [ModelInput(port.name, port.tensor.dtype, device.shapes[port.name], qparams) for port, qparams in inputs],
            [port.name for port in program.outputs],
            device.run_codes,
            lambda outputs: {port.name: port.to_device(outputs[port.name]) for port in program.outputs},
        )
        return as_stream(runnable) if variable_names(state.model) else runnable

    def run_compiled(self, state: State, recipe: Recipe, samples: Samples | None) -> CompiledRun | None:
        wanted = recipe.device
        if ".c" not in self.target.suffixes or (wanted.cpu is None and wanted.budget_format != "c"):
            return None
        return check_compiled(program, samples, wanted.cpu) if compiles_to_c(program := self.program(state)) else None

    def check_loaded(self, state: State) -> None:
        program = self.program(state)
        if ".c" in self.target.suffixes and compiles_to_c(program):
            for feeds in synthetic_inputs(program)[:1]:
                execute(program, feeds)

    def layer_formats(self, state: State) -> list[dict[str, Any]]:
        return layer_formats(self.program(state), q_formats=False)


def compiles_to_c(program: Program) -> bool:
    """Only conversions and rearrangements may touch floats."""
    on_floats = [op for op in program.ops if any(tensor.qparams is FLOAT for tensor in (*op.inputs, *op.outputs))]
    converts = all(isinstance(op, Quantize | Dequantize | Reshape | Transpose) for op in on_floats)
    return converts and all(type(op) in KERNELS for op in program.ops)


def _is_c(path: Path) -> bool:
    return path.suffix.lower() == ".c"


def _is_firmware(path: Path) -> bool:
    return path.suffix.lower() == ".cc"
