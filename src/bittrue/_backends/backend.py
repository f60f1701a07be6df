"""What the rest of Bittrue may ask of a runtime."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import onnx_ir as ir

from bittrue._backends.deployment import Artifact, CompiledRun, Deployment, Kernels, MemoryUse, Runnable
from bittrue._backends.onnxruntime.releases import require_release
from bittrue._data.samples.samples import Samples
from bittrue._execution.running import open_user_model
from bittrue._execution.session import Optimization, Runner, unknown_nodes
from bittrue._graph.canonical.form import canonicalize
from bittrue._graph.core.random_ops import draws_noise
from bittrue._graph.patterns.quantizers import PresetQuantizer
from bittrue._plan.plan import State
from bittrue._plan.recipe import Recipe
from bittrue._plan.target import Target
from bittrue._readers.source import SourceModel
from bittrue._support.errors import InputError, listing
from bittrue._tflite.passthrough import is_passthrough
from bittrue._writers.onnx.qdq import QdqLowering


class Backend(ABC):
    target: Target
    # The steps measure a plan as QDQ on ONNX Runtime. Its integer kernels would saturate where other runtimes' do not.
    dialect: type[QdqLowering] = QdqLowering
    optimization: Optimization = "float"
    warnings: tuple[str, ...] = ()  # for every summary

    def require(self) -> None:  # noqa: B027 (most need nothing)
        """Fail, before any work is done, if a library is missing."""

    def check_job(self, model: ir.Model, recipe: Recipe) -> None:
        """Refuse, before any work is done, what only the targets that write TFLite or C can do."""
        if kinds := [f"{node.op_type} (at {node.name})" for node in model.graph if is_passthrough(node)]:
            raise InputError(
                f"The model has TFLite operators that ONNX lacks: {listing(kinds, 8)}. Cut them off with --start-at or "
                "--stop-at, or write a .tflite file, to which they pass through."
            )
        for key in sorted(recipe.device.model_fields_set - {"budget_for"}):
            if getattr(recipe.device, key):
                raise InputError(
                    f"--{key.replace('_', '-')} is for TFLite and C, and {self.target.name} writes ONNX. Drop it."
                )

    def check_accelerator(self, name: str) -> None:
        raise InputError(
            f"{self.target.name} compiles for no accelerator. Drop --accelerator, or choose another target."
        )

    def specialize(self, model: ir.Model, samples: Samples) -> None:
        """Change the canonical graph to suit what all samples have in common."""
        return

    def prepare(
        self, model: ir.Model, shapes: Mapping[str, tuple[int, ...]], recipe: Recipe
    ) -> tuple[ir.Model, dict[str, PresetQuantizer]]:
        """The graph to plan, from the canonical one and a sample's shapes; and the quantizers taken out of it."""
        return model, {}

    def adapt_inputs(self, model: ir.Model, samples: Samples, recipe: Recipe) -> dict[str, PresetQuantizer]:
        """Change the prepared graph to suit the samples' preprocessing, and give the quantizers that this needs."""
        return {}

    def memory_use(self, state: State, form: str) -> MemoryUse:
        """As "c" or as "tflite". Only a backend that takes budgets is asked."""
        raise NotImplementedError

    def lower(self, state: State, watched: Sequence[str] = ()) -> ir.Model:
        require_release(model := self.dialect(state, watched).model)
        return model

    def open_candidate(self, state: State, tensors: Sequence[str]) -> Runner | None:
        """The state on the target's own arithmetic, giving these tensors too. None leaves it to `lower`'s graph."""
        return None

    def open_reference(self, source: SourceModel) -> Runner | None:
        """The user's model, against which errors are taken. None if the runtime lacks one of its operators."""
        if unknown_nodes(source.model):
            return None
        loadable = canonicalize(source.model) if draws_noise(source.model) else source.loadable
        return open_user_model(loadable, source.name, "float" if source.rounds else "all")

    def open_baseline(self, source: SourceModel) -> Runner | None:
        """The user's model for timing, where that is not the reference."""
        return None

    @abstractmethod
    def build(self, state: State) -> AbstractContextManager[Artifact]:
        """Write the model to a place of its own, which lasts for the block."""

    @abstractmethod
    def check_export(self, path: Path, protected: Iterable[Path]) -> None:
        """Refuse a path for reasons of this runtime. Its suffix is one of the target's."""

    @abstractmethod
    def export(self, state: State, path: Path) -> None: ...

    @abstractmethod
    def side_files(self, path: Path, recipe: Recipe, model: Callable[[], ir.Model]) -> Sequence[Path]:
        """The files beside `path` that an export would replace, so that they are checked before any work."""

    @abstractmethod
    def wrote(self, side_file: Path, path: Path, recipe: Recipe) -> bool:
        """Whether an existing side file is from an earlier export to `path`, and was not edited since."""

    @abstractmethod
    def runnable(self, state: State) -> Runnable: ...

    def run_compiled(self, state: State, recipe: Recipe, samples: Samples | None) -> CompiledRun | None:
        """For a model that is written as source code."""
        return None

    def check_loaded(self, state: State) -> None:
        """Raise anything if a run file's state cannot be exported."""
        self.dialect(state)

    def layer_formats(self, state: State) -> list[dict[str, Any]]:
        """The formats inside each operation, where Bittrue chooses them."""
        return []

    def claims(self, path: Path) -> bool:
        """Whether a file says that it is for this runtime, rather than for its suffix's default."""
        return False

    def open_file(self, path: Path) -> Runnable:
        """Any tool's file. Only a suffix's default backend, or one that claims the file, is asked."""
        raise NotImplementedError

    def deploy_file(self, source: SourceModel, planned: Kernels) -> Deployment:
        """`planned` is what the file's formats suggest, for a runtime that does not tell its kernels."""
        raise NotImplementedError
