"""TFLite in the forms that are fastest on an Ethos-U, whose results are those of TFLite Micro's reference kernels."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import onnx_ir as ir

from bittrue._backends.deployment import Artifact, Portability
from bittrue._backends.device_common.backend import ProgramBackend
from bittrue._backends.ethos_u import vela
from bittrue._backends.litert.target import TfliteTarget
from bittrue._device.program.arithmetic import Tflite
from bittrue._graph.core.access import is_static, static_shape
from bittrue._graph.core.editing import retype
from bittrue._graph.core.traits import is_op
from bittrue._graph.patterns.quantizers import PresetQuantizer
from bittrue._plan.plan import State
from bittrue._plan.recipe import Recipe
from bittrue._support.errors import InputError, listing, suggest
from bittrue._support.extras import require, tflite_schema

_ACCELERATOR = "bittrue.accelerator"  # in the model's metadata, and so in run files too
_LONGEST_POOL_SIDE = 256


class EthosU(ProgramBackend):
    target = TfliteTarget(
        "ethos-u", "Arm's Ethos-U NPUs through Vela: int8, or int16 activations with int8 weights", (".tflite",)
    )
    arithmetic = Tflite()

    def require(self) -> None:
        tflite_schema()

    def check_accelerator(self, name: str) -> None:
        if name not in vela.ACCELERATORS:
            raise InputError(f"Vela has no accelerator {name!r}. {suggest(name, vela.ACCELERATORS)}")
        require("ethosu.vela", "ethos-u", "Compiling for an accelerator")

    def prepare(
        self, model: ir.Model, shapes: Mapping[str, tuple[int, ...]], recipe: Recipe
    ) -> tuple[ir.Model, dict[str, PresetQuantizer]]:
        prepared, quantizers = super().prepare(model, shapes, recipe)
        for node in prepared.graph:
            if is_op(node, "GlobalAveragePool") and node.outputs[0].name not in quantizers:
                _pool_in_one_pass(node)
        if recipe.device.accelerator is not None:
            prepared.metadata_props[_ACCELERATOR] = recipe.device.accelerator
        return prepared, quantizers

    @contextmanager
    def build(self, state: State) -> Iterator[Artifact]:
        with super().build(state) as artifact:
            yield replace(artifact, footprint=lambda: None, portability=lambda: self._compiled(state))

    def export(self, state: State, path: Path) -> None:
        """For a named accelerator, the compiled file goes beside it, under the name that Vela gives."""
        super().export(state, path)
        if (accelerator := state.model.metadata_props.get(_ACCELERATOR)) is not None:
            self.check_accelerator(accelerator)
            compiled, _ = vela.compile_for(accelerator, path.read_bytes())
            _compiled_file(path).write_bytes(compiled)

    def side_files(self, path: Path, recipe: Recipe, model: Callable[[], ir.Model]) -> Sequence[Path]:
        return [] if recipe.device.accelerator is None else [_compiled_file(path)]

    def wrote(self, side_file: Path, path: Path, recipe: Recipe) -> bool:
        """It must be what Vela's defaults make of the file that is being replaced."""
        accelerators = sorted(vela.ACCELERATORS, key=lambda name: name != recipe.device.accelerator)
        try:
            return any(vela.compile_for(name, path.read_bytes())[0] == side_file.read_bytes() for name in accelerators)
        except (InputError, OSError):
            return False

    def _compiled(self, state: State) -> Portability:
        if not vela.is_installed():
            remedy = "In Bittrue's folder, run: pip install '.[ethos-u]'"
            return Portability(warnings=(f"Vela is not installed, so the file was not checked for the NPU. {remedy}",))
        accelerator = state.model.metadata_props.get(_ACCELERATOR, vela.DEFAULT_ACCELERATOR)
        try:
            _, npu = vela.compile_for(accelerator, self.tflite(self.program(state), state))
        except InputError as error:
            return Portability(warnings=(str(error),))
        left = (
            f"Vela leaves {listing(list(npu.cpu_operators))} to the CPU, which its cycles do not count. Cut that "
            "part off with --start-at or --stop-at, or register those kernels in the firmware."
        )
        return Portability(npu=npu, warnings=(left,) if npu.cpu_operators else ())


def _compiled_file(path: Path) -> Path:
    return path.with_stem(f"{path.stem}_vela")


def _pool_in_one_pass(node: ir.Node) -> None:
    """Vela makes a MEAN a depthwise convolution and a product, which take twice the cycles of a pooling."""
    area = static_shape(source)[2:] if (source := node.inputs[0]) and is_static(source) else ()
    if len(area) == 2 and max(area) <= _LONGEST_POOL_SIDE:
        retype(node, "AveragePool")
        node.attributes.add(ir.AttrInt64s("kernel_shape", area))


BACKEND = EthosU()
