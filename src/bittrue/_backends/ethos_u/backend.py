"""TFLite files for Ethos-U NPUs, whose results equal those of TFLite Micro's reference kernels."""

from collections.abc import Callable, Collection, Sequence
from pathlib import Path

import onnx_ir as ir

from bittrue._backends.deployment import Portability
from bittrue._backends.device_common.backend import DeviceBackend
from bittrue._backends.device_common.formats import TfliteFile
from bittrue._backends.device_common.preparation import PreparationPolicy
from bittrue._backends.device_common.runtime import DeviceRuntime
from bittrue._backends.ethos_u import vela
from bittrue._backends.litert.target import TfliteTarget
from bittrue._device.program.arithmetic import Tflite
from bittrue._device.program.program import Program
from bittrue._graph.core.access import is_static, static_shape
from bittrue._graph.core.editing import retype
from bittrue._graph.core.traits import is_op
from bittrue._plan.device.options import DeviceOptions
from bittrue._plan.plan import State
from bittrue._plan.recipe import DeviceSettings
from bittrue._support.errors import InputError, listing
from bittrue._support.extras import tflite_schema

_LONGEST_POOL_SIDE = 256
_VELA_FUNCTIONS = frozenset({"Exp", "Gelu", "Log"})  # it makes a table on the NPU for each


class EthosU(DeviceRuntime):
    def require(self) -> None:
        tflite_schema()


class VelaFile(TfliteFile):
    """For a named accelerator, Vela's compiled file goes beside the .tflite file, under the name that Vela gives."""

    def write(self, state: State, path: Path) -> None:
        super().write(state, path)
        if (accelerator := DeviceOptions.of(state.model).accelerator) is not None:
            vela.check_accelerator(accelerator)
            compiled, _ = vela.compile_for(accelerator, path.read_bytes())
            _compiled_file(path).write_bytes(compiled)

    def side_files(self, path: Path, device: DeviceSettings, model: Callable[[], ir.Model]) -> Sequence[Path]:
        return [] if device.accelerator is None else [_compiled_file(path)]

    def owns(self, side_file: Path, path: Path, device: DeviceSettings) -> bool:
        """It must be what Vela's defaults make of the file that is being replaced."""
        accelerators = sorted(vela.ACCELERATORS, key=lambda name: name != device.accelerator)
        try:
            return any(vela.compile_for(name, path.read_bytes())[0] == side_file.read_bytes() for name in accelerators)
        except (InputError, OSError):
            return False

    def footprint(self, program: Program) -> None:
        """None, since the footprint of the C says nothing about an NPU."""

    def portability(self, content: bytes, state: State) -> Portability:
        if not vela.is_installed():
            remedy = "In Bittrue's folder, run: pip install '.[ethos-u]'"
            return Portability(warnings=(f"Vela is not installed, so the file was not checked for the NPU. {remedy}",))
        accelerator = DeviceOptions.of(state.model).accelerator or vela.DEFAULT_ACCELERATOR
        try:
            _, npu = vela.compile_for(accelerator, content)
        except InputError as error:
            return Portability(warnings=(str(error),))
        left = (
            f"Vela leaves {listing(list(npu.cpu_operators))} to the CPU, which its cycles do not count. Cut that "
            "part off with --start-at or --stop-at, or register those kernels in the firmware."
        )
        return Portability(npu=npu, warnings=(left,) if npu.cpu_operators else ())


def _compiled_file(path: Path) -> Path:
    return path.with_stem(f"{path.stem}_vela")


def _global_pools_as_windows(model: ir.Model, preset: Collection[str]) -> None:
    """Replace global pooling by AveragePool, which takes half the cycles of what Vela makes of a MEAN."""
    for node in model.graph:
        if is_op(node, "GlobalAveragePool") and node.outputs[0].name not in preset:
            area = static_shape(source)[2:] if (source := node.inputs[0]) and is_static(source) else ()
            if len(area) == 2 and max(area) <= _LONGEST_POOL_SIDE:
                retype(node, "AveragePool")
                node.attributes.add(ir.AttrInt64s("kernel_shape", area))


class _VelaTarget(TfliteTarget):
    def is_byte_only(self, node: ir.Node) -> bool:
        return super().is_byte_only(node) or is_op(node, "Gelu", "Sqrt")


_TARGET = _VelaTarget(
    "ethos-u", "Arm's Ethos-U NPUs through Vela: int8, or int16 activations with int8 weights", (".tflite",)
)
BACKEND = DeviceBackend(
    EthosU(_TARGET, Tflite(_VELA_FUNCTIONS)),
    PreparationPolicy(rewrites=(_global_pools_as_windows,)),
    format_types={".tflite": VelaFile},
    accelerator_check=vela.check_accelerator,
)
