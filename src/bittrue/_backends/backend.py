"""The interface between the rest of Bittrue and one target's runtime."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import onnx_ir as ir

from bittrue._backends.deployment import Artifact, Deployment, Kernels, Runnable, Timed
from bittrue._backends.file_format import FileFormat, OutputSpec
from bittrue._backends.onnxruntime.releases import adapt_to_release, require_release
from bittrue._data.labels.class_names import read_class_names
from bittrue._data.samples.samples import Samples
from bittrue._execution.running import open_user_model
from bittrue._execution.session import Optimization, Runner, unknown_nodes
from bittrue._graph.canonical.form import canonicalize
from bittrue._graph.core.random_ops import draws_noise
from bittrue._graph.patterns.quantizers import PresetQuantizer
from bittrue._numerics.front_ends.definition import FrontEnd
from bittrue._plan.plan import State
from bittrue._plan.recipe import Recipe
from bittrue._plan.target import Target
from bittrue._readers.source import SourceModel
from bittrue._support.arrays import Tensors
from bittrue._support.errors import InputError
from bittrue._writers.onnx.qdq import QdqLowering


class Backend(ABC):
    target: Target
    formats: Mapping[str, FileFormat]  # by the target's suffixes, in their order
    # The steps measure a plan as QDQ on ONNX Runtime. Its integer kernels would saturate where other runtimes' do not.
    dialect: type[QdqLowering] = QdqLowering
    optimization: Optimization = "float"
    warnings: tuple[str, ...] = ()  # added to every summary

    def format_of(self, path: Path) -> FileFormat:
        """The format that the path's suffix names, which must be one of the target's."""
        return self.formats[path.suffix.lower()]

    @property
    def restores_free_axes(self) -> bool:
        """Whether the graph that it plans has fixed shapes, while its file may take others."""
        return False

    def output_spec(self, recipe: Recipe) -> OutputSpec:
        """Decide what a run with this recipe writes. A format that the target lacks counts as not stated."""
        device, formats = recipe.device, self.formats.values()
        name = device.file_format or (device.budget_for if "budget_for" in device.model_fields_set else None)
        stated = next((one for one in formats if one.name == name), None)
        verified = stated if stated and stated.is_available else self._default_format
        return OutputSpec(self.target, device, verified, stated or self._source_format or verified)

    @property
    def _default_format(self) -> FileFormat:
        return max(self.formats.values(), key=lambda one: one.is_available)

    @property
    def _source_format(self) -> FileFormat | None:
        return next((one for one in self.formats.values() if one.is_compiled), None)

    def with_class_names(self, recipe: Recipe, classes: Any) -> Recipe:
        """Add the names from the option `classes` to the recipe, if the target writes a C header to list them in."""
        return recipe.with_device(class_names=read_class_names(classes)) if self._source_format else recipe

    def require(self) -> None:  # noqa: B027 (most need nothing)
        """Raise `InputError` if the runtime's package is missing."""

    def check_accelerator(self, name: str) -> None:
        raise InputError(
            f"{self.target.name} compiles for no accelerator. Drop --accelerator, or choose another target."
        )

    def with_defaults(self, model: ir.Model, recipe: Recipe) -> Recipe:
        """Fill in the formats that the recipe leaves open, if the target's are not int8."""
        return recipe

    def check_job(self, model: ir.Model, recipe: Recipe) -> None:
        """Refuse a model or device option that the target cannot serve, before any work is done."""
        if recipe.device.cpu is not None and self._source_format is None:
            raise InputError(
                f"--cpu runs generated C, which the target {self.target.name} does not write. Write a .c file."
            )
        if recipe.device.library:
            self.require_c("--library", recipe)

    def require_c(self, flag: str, recipe: Recipe) -> None:
        if not self.output_spec(recipe).budget_format.is_compiled or recipe.device.integer_only is False:
            raise InputError(f"{flag} is for generated C. Write a .c file, for a target such as tflite-micro.")

    def specialize(self, model: ir.Model, samples: Samples, recipe: Recipe) -> None:  # noqa: B027 (most need nothing)
        """Edit the canonical graph in place, by what its samples show."""

    def with_needed_format(self, model: ir.Model, samples: Samples, recipe: Recipe) -> Recipe:
        """Settle a file format that was left open, if only one can hold the user's model."""
        return recipe

    def split_front_end(self, model: ir.Model, samples: Samples, recipe: Recipe) -> tuple[FrontEnd, ir.Model] | None:
        """A front end of the canonical graph that the written file computes in its own way, and the rest."""
        return None

    def prepare(
        self, model: ir.Model, shapes: Mapping[str, tuple[int, ...]], recipe: Recipe
    ) -> tuple[ir.Model, dict[str, PresetQuantizer]]:
        """Rewrite the canonical graph for the target, given a sample's shapes.

        Returns the graph to plan, and the quantizers that were taken out of it, by tensor.
        """
        return model, {}

    def adapt_inputs(self, model: ir.Model, samples: Samples, recipe: Recipe) -> dict[str, PresetQuantizer]:
        """Fold the samples' preprocessing into the prepared graph, and return the quantizers that this needs."""
        return {}

    def lower(self, state: State, watched: Sequence[str] = ()) -> ir.Model:
        """The state as a QDQ graph, in which the `watched` tensors keep their names."""
        return self.lowering(state, watched).model

    def lowering(self, state: State, watched: Sequence[str] = ()) -> QdqLowering:
        """Lower the state for the installed ONNX Runtime, or refuse a format that it is too old for."""
        lowering = self.dialect(state, watched)
        adapt_to_release(lowering.model)
        require_release(lowering.model)
        return lowering

    def open_candidate(self, state: State, tensors: Sequence[str]) -> Runner | None:
        """Run the state in the target's own arithmetic, with `tensors` as extra outputs. None means: use `lower`."""
        return None

    def open_reference(self, source: SourceModel) -> Runner | None:
        """Open the user's model, against which errors are measured. None if the runtime lacks one of its operators."""
        if unknown_nodes(source.model):
            return None
        loadable = canonicalize(source.model) if draws_noise(source.model) else source.loadable
        return open_user_model(loadable, source.name, "float" if source.rounds else "all")

    def open_baseline(self, source: SourceModel) -> Runner | None:
        """Open the user's model for timing. None means: time the reference."""
        return None

    def estimated_seconds(self, state: State, feeds: Tensors) -> float | None:
        """The latency by a cost model. None for a target that does not run on a CPU like this one."""
        return None

    def timed_in_float(self, source: SourceModel, in_float: Callable[[], State]) -> Timed | None:
        """If the reference runs on another runtime, the float model on the target's. `in_float` makes its plan."""
        return None

    def build(self, state: State) -> AbstractContextManager[Artifact]:
        """For callers that only need the outputs, which are the same in all formats. Others ask the `OutputSpec`."""
        return self._default_format.build(state)

    def export(self, state: State, path: Path) -> None:
        self.format_of(path).write(state, path)

    @abstractmethod
    def runnable(self, state: State) -> Runnable:
        """Load the quantized model for `bittrue.run`."""

    def check_loaded(self, state: State) -> None:
        """Raise any exception if a state from a run file cannot be exported."""
        self.dialect(state)

    def layer_formats(self, state: State) -> list[dict[str, Any]]:
        """A row for each operation with its internal formats, on targets where Bittrue chooses them."""
        return []

    def claims(self, path: Path) -> bool:
        """Whether a file is marked as being for this runtime, rather than for its suffix's default."""
        return False

    def open_file(self, path: Path) -> Runnable:
        """Load a file from any tool. Only the default back end of its suffix, or one that claims it, is asked."""
        raise NotImplementedError

    def deploy_file(self, source: SourceModel, planned: Kernels) -> Deployment:
        """Load a file from any tool for verification. `planned` stands in if the runtime does not list its kernels."""
        raise NotImplementedError


def refuse_device_options(recipe: Recipe, accepted: Collection[str], reason: str) -> None:
    """For a target that writes neither TFLite nor C. `accepted` are keys of the recipe's [device]."""
    for key in sorted(recipe.device.model_fields_set.difference(accepted)):
        if getattr(recipe.device, key):
            raise InputError(f"--{key.replace('_', '-')} is for TFLite and C, and {reason}. Drop it.")
