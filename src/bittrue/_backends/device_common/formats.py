"""The file formats for devices: .tflite, plain C (.c), and a .tflite file as a C++ array (.cc)."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import ClassVar

import onnx_ir as ir

from bittrue._backends.deployment import Artifact, CompiledRun, Deployment, Layout, MemoryUse, Portability
from bittrue._backends.device_common.compiled.checking import check_compiled
from bittrue._backends.device_common.compiled.emulator import compiled_code_bytes
from bittrue._backends.device_common.runtime import DeviceRuntime
from bittrue._backends.file_format import FileFormat
from bittrue._backends.litert.releases import oldest_release
from bittrue._backends.tflite_micro.arena_size import arena_size
from bittrue._backends.weight_share import tflite_weight_share
from bittrue._data.samples.samples import Samples
from bittrue._device.ops import LOWERINGS
from bittrue._device.prepare.unsupported import check_micro_kernels
from bittrue._device.program.executor import execute
from bittrue._device.program.input_stages import Normalize
from bittrue._device.program.operation import Reshape, Transpose
from bittrue._device.program.program import Program
from bittrue._device.program.support import SPELT_OUT_OPS
from bittrue._device.program.unquantized import FLOAT, Dequantize, Quantize
from bittrue._plan.device.options import DeviceOptions
from bittrue._plan.plan import State
from bittrue._plan.recipe import DeviceSettings
from bittrue._support.errors import InputError
from bittrue._support.extras import has_module, tflite_schema
from bittrue._writers.c.files import Footprint, c_side_files, check_c_name, footprint, write_c
from bittrue._writers.c.ops import KERNELS
from bittrue._writers.c.output.banner import is_generated
from bittrue._writers.c.output.class_names import class_names
from bittrue._writers.c.output.library_files import library_files
from bittrue._writers.c.output.self_test import synthetic_inputs
from bittrue._writers.tflite.firmware import write_firmware
from bittrue._writers.tflite.ops import WRITERS


class DeviceFormat(FileFormat):
    operations: ClassVar[Collection[type]]  # the program operations that its writer has entries for
    has_float_kernels: ClassVar[bool]
    is_loadable: ClassVar[bool] = False  # whether an interpreter loads the file as it is

    def __init__(self, runtime: DeviceRuntime) -> None:
        self.runtime = runtime

    def owns(self, side_file: Path, path: Path, device: DeviceSettings) -> bool:
        return is_generated(side_file)

    def check_graph(self, model: ir.Model, names: Mapping[str, str]) -> None:
        """Refuse a prepared graph that the format cannot hold. `names` gives each tensor's name in the user's file."""

    def check_program(self, program: Program) -> None:
        """Raise any exception if a program from a run file cannot be written."""


class TfliteFile(DeviceFormat):
    name = payload = "tflite"
    operations = WRITERS
    has_float_kernels = is_loadable = True

    @property
    def is_available(self) -> bool:
        return has_module("ai_edge_litert")

    def check_path(self, path: Path, protected: Iterable[Path]) -> None:
        tflite_schema()

    def content(self, state: State) -> bytes:
        return self.runtime.tflite(self.runtime.program(state), state)

    def write(self, state: State, path: Path) -> None:
        path.write_bytes(self.content(state))

    def memory_use(self, state: State) -> MemoryUse:
        return MemoryUse(len(content := self.content(state)), arena_size(content).bytes)

    def build(self, state: State) -> AbstractContextManager[Artifact]:
        content = self.runtime.tflite(program := self.runtime.program(state), state)
        artifact = Artifact(
            len(content),
            lambda: self.runtime.deploy(program, state),
            lambda: self.footprint(program),
            lambda: self.portability(content, state),
            lambda: tflite_weight_share(content),
            self.payload,
            tuple(self.runtime.warnings(program, state)),
            _layouts(program),
        )
        return nullcontext(artifact)

    def footprint(self, program: Program) -> Footprint | None:
        return footprint(program) if _compiles_to_c(program) else None

    def portability(self, content: bytes, state: State) -> Portability:
        return Portability(oldest_release(content, self.runtime.target.name))


class CppArray(TfliteFile):
    """For TFLite Micro firmware. Its header has the operator resolver and the arena's size."""

    name = "cc"
    is_loadable = False

    def check_graph(self, model: ir.Model, names: Mapping[str, str]) -> None:
        check_micro_kernels(model, names)

    def check_path(self, path: Path, protected: Iterable[Path]) -> None:
        check_c_name(path)
        super().check_path(path, protected)

    def write(self, state: State, path: Path) -> None:
        content = self.runtime.tflite(program := self.runtime.program(state), state)
        write_firmware(content, program, arena_size(content), path)

    def side_files(self, path: Path, device: DeviceSettings, model: Callable[[], ir.Model]) -> Sequence[Path]:
        return [path.with_suffix(".h")]


class CSource(DeviceFormat):
    """A program with float kernels cannot be written as C. It is measured as .tflite, which its target also writes."""

    name = payload = "c"
    operations = KERNELS
    has_float_kernels = False
    is_compiled = True

    def check_path(self, path: Path, protected: Iterable[Path]) -> None:
        check_c_name(path)

    def check_program(self, program: Program) -> None:
        if _compiles_to_c(program):
            for feeds in synthetic_inputs(program)[:1]:
                execute(program, feeds)

    def write(self, state: State, path: Path) -> None:
        if not _compiles_to_c(program := self.runtime.program(state)):
            raise InputError(f"Cannot write {path}: C has no float kernels. Quantize with --integer-only.")
        names, is_library = class_names(state.model, program), DeviceOptions.of(state.model).library
        write_c(program, synthetic_inputs(program), path, names, is_library=is_library)

    def side_files(self, path: Path, device: DeviceSettings, model: Callable[[], ir.Model]) -> Sequence[Path]:
        return [*c_side_files(path), *(path.parent / name for name in library_files(path.stem) if device.library)]

    def owns(self, side_file: Path, path: Path, device: DeviceSettings) -> bool:
        text = library_files(path.stem).get(side_file.relative_to(path.parent).as_posix())
        return (
            is_generated(side_file)
            if text is None
            else side_file.read_bytes().splitlines() == text.encode().splitlines()
        )

    def code_bytes(self, state: State, cpu: str | None) -> int:
        program = self.runtime.program(state)
        return compiled_code_bytes(program, cpu) if cpu is not None and _compiles_to_c(program) else 0

    def memory_use(self, state: State) -> MemoryUse:
        if not _compiles_to_c(program := self.runtime.program(state)):
            return TfliteFile(self.runtime).memory_use(state)
        return MemoryUse((cost := footprint(program)).flash_bytes, cost.ram_bytes)

    def build(self, state: State) -> AbstractContextManager[Artifact]:
        if not _compiles_to_c(program := self.runtime.program(state)):
            return TfliteFile(self.runtime).build(state)

        def deploy() -> Deployment:
            # An interpreter gives the same bits as the C, but it does not run that file.
            return replace(self.runtime.deploy(program, state), verified_by="reference")

        def portability() -> Portability:
            """Of the same model as .tflite, which a saved run can be exported to."""
            twin = TfliteFile(self.runtime)
            can_write = TfliteFile in map(DEVICE_FORMATS.get, self.runtime.target.suffixes) and twin.is_available
            is_alone = program.has_front_end or not can_write
            return Portability() if is_alone else twin.portability(self.runtime.tflite(program, state), state)

        cost, warnings = footprint(program), tuple(self.runtime.warnings(program, state))
        artifact = Artifact(cost.flash_bytes, deploy, lambda: cost, portability, None, self.payload, warnings)
        return nullcontext(replace(artifact, layouts=_layouts(program)))

    def compile_and_run(self, state: State, samples: Samples | None, cpu: str | None) -> CompiledRun | None:
        program = self.runtime.program(state)
        return check_compiled(program, samples, cpu) if _compiles_to_c(program) else None


DEVICE_FORMATS: Mapping[str, type[DeviceFormat]] = {".tflite": TfliteFile, ".c": CSource, ".cc": CppArray}


def lowered_operators(suffixes: Iterable[str]) -> frozenset[str]:
    """The ONNX operators that can be written in integer to every one of these formats."""
    writable = [set(DEVICE_FORMATS[suffix].operations) for suffix in suffixes]
    return SPELT_OUT_OPS.union(
        name for name, lowering in LOWERINGS.items() if all(table >= set(lowering.emits) for table in writable)
    )


def _layouts(program: Program) -> list[Layout]:
    return [
        Layout(port.name, port.tensor.dtype.name, [*port.tensor.shape], [*port.order], port.is_transposed)
        for port in (*program.inputs, *program.outputs)
    ]


def _compiles_to_c(program: Program) -> bool:
    """Whether every operation has a C kernel. Only conversions, reshapes and transposes may touch floats."""
    on_floats = [op for op in program.ops if any(tensor.qparams is FLOAT for tensor in (*op.inputs, *op.outputs))]
    converts = all(isinstance(op, Quantize | Normalize | Dequantize | Reshape | Transpose) for op in on_floats)
    return converts and all(type(op) in KERNELS for op in program.ops)
