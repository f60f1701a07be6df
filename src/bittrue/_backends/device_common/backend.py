"""The back end of every target that writes TFLite or C. It is composed of a runtime, a policy and file formats."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import onnx_ir as ir

from bittrue._backends.backend import Backend
from bittrue._backends.deployment import Deployment, Kernels, Runnable, Timed
from bittrue._backends.device_common.compiled.emulator import check_core
from bittrue._backends.device_common.formats import DEVICE_FORMATS, DeviceFormat
from bittrue._backends.device_common.front_ends import split_front_end
from bittrue._backends.device_common.preparation import PreparationPolicy
from bittrue._backends.device_common.runtime import DeviceRuntime
from bittrue._backends.device_common.streaming import as_stream
from bittrue._backends.litert.interpreter import open_source
from bittrue._data.samples.inputs import ModelInput
from bittrue._data.samples.samples import Samples
from bittrue._device.prepare.broadcasts import masked_logits, soften_mask
from bittrue._device.prepare.control_flow import fix_switches
from bittrue._device.prepare.pixels import fold_normalization
from bittrue._device.prepare.raw_units import normalize_at_input
from bittrue._device.program.unquantized import is_quantized
from bittrue._execution.session import FunctionRunner, Runner, unknown_nodes
from bittrue._execution.taps import Taps
from bittrue._graph.canonical.form import canonicalize
from bittrue._graph.core.access import name_of
from bittrue._graph.core.editing import Editor
from bittrue._graph.core.traits import is_op
from bittrue._graph.core.variables import variable_names
from bittrue._graph.patterns.quantizers import PresetQuantizer
from bittrue._graph.patterns.watched_tensors import with_outputs
from bittrue._numerics.front_ends.definition import FrontEnd
from bittrue._plan.plan import State
from bittrue._plan.recipe import Recipe
from bittrue._readers.source import SourceModel
from bittrue._support.arrays import Tensors
from bittrue._support.errors import InputError
from bittrue._tflite.extras import Extras
from bittrue._writers.onnx.qdq import QdqLowering


@dataclass(eq=False)
class DeviceBackend(Backend):
    runtime: DeviceRuntime
    policy: PreparationPolicy = field(default_factory=PreparationPolicy)
    format_types: Mapping[str, type[DeviceFormat]] = field(default_factory=lambda: DEVICE_FORMATS)  # by suffix
    dialect: type[QdqLowering] = QdqLowering
    accelerator_check: Callable[[str], None] | None = None  # for a target that compiles for accelerators
    formats: Mapping[str, DeviceFormat] = field(init=False)

    def __post_init__(self) -> None:
        self.target = self.runtime.target
        self.formats = {suffix: self.format_types[suffix](self.runtime) for suffix in self.target.suffixes}

    def require(self) -> None:
        self.runtime.require()

    @property
    def restores_free_axes(self) -> bool:
        return self.policy.dynamic_shapes

    def check_accelerator(self, name: str) -> None:
        (self.accelerator_check or super().check_accelerator)(name)

    def check_job(self, model: ir.Model, recipe: Recipe) -> None:
        super().check_job(model, recipe)
        device, name = recipe.device, self.target.name
        if device.integer_only is False and not any(one.has_float_kernels for one in self.formats.values()):
            raise InputError(f"{name} writes only C, which has no float kernels. Drop --no-integer-only.")
        if device.cpu is not None:
            if device.integer_only is False or not self.output_spec(recipe).budget_format.is_compiled:
                raise InputError("--cpu runs the model as C. Write a .c file without --no-integer-only, or drop --cpu.")
            check_core(device.cpu)
        if device.max_ram is not None and self.policy.dynamic_shapes:
            raise InputError(f"{name} has no arena of a fixed size. Drop --max-ram, or use tflite-micro.")

    def specialize(self, model: ir.Model, samples: Samples, recipe: Recipe) -> None:
        fix_switches(model, (batch.feeds for batch in samples.batches()))
        device = recipe.device
        if device.input_type == "float32" or not (device.input_type or device.integer_only):
            float_fallback = self.policy.falls_back(device)
            for port in [port for port in model.graph.inputs if port.name not in samples.state_map.values()]:
                arrays = (batch.feeds[name_of(port)] for batch in samples.batches() if port.name in batch.feeds)
                normalize_at_input(model, port, arrays, float_fallback=float_fallback)

    def with_needed_format(self, model: ir.Model, samples: Samples, recipe: Recipe) -> Recipe:
        output, as_c = self.output_spec(recipe), recipe.with_device(file_format="c")
        is_open = output.budget_format.is_compiled and not output.file_format.is_compiled
        may_have = is_open and any(is_op(node, "Log") for node in model.graph)
        return as_c if may_have and self.split_front_end(canonicalize(model), samples, as_c) else recipe

    def split_front_end(self, model: ir.Model, samples: Samples, recipe: Recipe) -> tuple[FrontEnd, ir.Model] | None:
        is_c = self.output_spec(recipe).file_format.is_compiled and not self.policy.falls_back(recipe.device)
        return split_front_end(model, samples) if is_c else None

    def prepare(
        self, model: ir.Model, shapes: Mapping[str, tuple[int, ...]], recipe: Recipe
    ) -> tuple[ir.Model, dict[str, PresetQuantizer]]:
        file_format = self.output_spec(recipe).file_format
        assert isinstance(file_format, DeviceFormat)
        return self.policy.prepare(model, shapes, recipe, self.runtime, file_format)

    def adapt_inputs(self, model: ir.Model, samples: Samples, recipe: Recipe) -> dict[str, PresetQuantizer]:
        if recipe.widest_activations and (masks := masked_logits(model)):
            taps = Taps(model, masks)
            found = [
                {name: arrays[0].min() for name, arrays in taps.run(one.feeds).items()} for one in samples.batches()
            ]
            for name, node in masks.items():
                soften_mask(Editor(model), node, float(min(one[name] for one in found)))
        return fold_normalization(model, samples, recipe) if recipe.device.input_type == "uint8" else {}

    def open_candidate(self, state: State, tensors: Sequence[str]) -> Runner | None:
        outputs = {name_of(value) for value in state.model.graph.outputs}
        if variable_names(state.model) or Extras.of(state.model).subgraphs:
            return None
        if set(tensors) - outputs - state.plan.specs.keys() or (model := with_outputs(state.model, tensors)) is None:
            return None
        program = self.runtime.program(state := replace(state, model=model))
        is_slow = sum(layer.macs for layer in program.layers) > self.runtime.max_guard_macs
        return None if is_slow else self.runtime.load(program, state)

    def open_reference(self, source: SourceModel) -> Runner | None:
        """Run a float TFLite file on LiteRT, so that speeds compare, unless its variables must be readable."""
        if source.tflite and not (source.rounds or variable_names(source.model) or unknown_nodes(source.model)):
            return FunctionRunner(open_source(source).run_in_sequence)
        return super().open_reference(source)

    def open_baseline(self, source: SourceModel) -> Runner | None:
        return open_source(source) if source.tflite and not source.rounds and variable_names(source.model) else None

    def estimated_seconds(self, state: State, feeds: Tensors) -> float | None:
        return self.runtime.estimated_seconds(state)

    def timed_in_float(self, source: SourceModel, in_float: Callable[[], State]) -> Timed | None:
        return None if source.tflite and not source.rounds else self.runtime.timed_in_float(in_float)

    def runnable(self, state: State) -> Runnable:
        device = self.runtime.load(program := self.runtime.program(state), state)
        inputs = [(port, port.qparams if is_quantized(port.tensor) else None) for port in program.inputs]
        runnable = Runnable(
            [ModelInput(port.name, port.tensor.dtype, device.shapes[port.name], qparams) for port, qparams in inputs],
            [port.name for port in program.outputs],
            device.run_codes,
            lambda outputs: {port.name: port.to_device(outputs[port.name]) for port in program.outputs},
        )
        return as_stream(runnable) if variable_names(state.model) else runnable

    def check_loaded(self, state: State) -> None:
        program = self.runtime.program(state)
        for file_format in self.formats.values():
            file_format.check_program(program)

    def layer_formats(self, state: State) -> list[dict[str, Any]]:
        return self.runtime.layer_formats(state)

    def claims(self, path: Path) -> bool:
        file_format = self.formats.get(path.suffix.lower())
        return file_format is not None and file_format.is_loadable and self.runtime.claims(path)

    def open_file(self, path: Path) -> Runnable:
        return self.runtime.open_file(path)

    def deploy_file(self, source: SourceModel, planned: Kernels) -> Deployment:
        return self.runtime.deploy_file(source, planned)
