"""What the backends that write ONNX share."""

import tempfile
from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import onnx_ir as ir

from bittrue._backends.backend import Backend
from bittrue._backends.deployment import Artifact, Deployment, Portability, Runnable
from bittrue._data.samples.inputs import model_inputs
from bittrue._execution.layerwise import LayerwiseSession
from bittrue._execution.session import Runner, Session
from bittrue._graph.core.access import name_of
from bittrue._graph.core.random_ops import draws_noise, with_fixed_noise
from bittrue._graph.core.serial import is_huge, load
from bittrue._plan.plan import State
from bittrue._plan.recipe import Recipe
from bittrue._readers.onnx.checks import external_tensors
from bittrue._readers.onnx.file import read_onnx
from bittrue._support.files.output import check_output
from bittrue._writers.onnx.qdq import write_onnx


class OnnxBackend(Backend):
    @abstractmethod
    def deploy(self, state: State, path: Path) -> Deployment:
        """Load the file that was written for this state."""

    def portability(self, path: Path) -> Portability:
        return Portability()

    @contextmanager
    def build(self, state: State) -> Iterator[Artifact]:
        with tempfile.TemporaryDirectory(prefix="bittrue-", ignore_cleanup_errors=True) as folder:
            self.export(state, path := Path(folder, "model.onnx"))
            size = sum(file.stat().st_size for file in path.parent.iterdir())
            yield Artifact(
                size,
                lambda: self.deploy(state, _comparable(state, path)),
                portability=lambda: self.portability(path),
                graph=lambda: read_onnx(path).model,
            )

    def check_export(self, path: Path, protected: Iterable[Path]) -> None:
        check_output(_weights_file(path), (), protected)

    def side_files(self, path: Path, recipe: Recipe, model: Callable[[], ir.Model]) -> Sequence[Path]:
        return [weights] if (weights := _weights_file(path)).exists() and is_huge(model()) else []

    def wrote(self, side_file: Path, path: Path, recipe: Recipe) -> bool:
        """It must hold the integer weights of the model that is being replaced."""
        try:
            tensors = [*external_tensors(load(path))]
        except Exception:  # it is missing or no model, for which protobuf has errors of its own
            return False
        return any(tensor.location == side_file.name and tensor.dtype.bitwidth <= 8 for tensor in tensors)

    def export(self, state: State, path: Path) -> None:
        write_onnx(self.lower_for_file(state), path, side_file=is_huge(state.model))

    def lower_for_file(self, state: State) -> ir.Model:
        """May also fuse float operators, since no step looks into a file."""
        return self.lower(state)

    def runnable(self, state: State) -> Runnable:
        with tempfile.TemporaryDirectory(prefix="bittrue-", ignore_cleanup_errors=True) as folder:
            self.export(state, path := Path(folder, "model.onnx"))
            return as_runnable(state.model, self.deploy(state, path).runner)


def _comparable(state: State, path: Path) -> Path:
    """The file; or if it draws random numbers, a copy that draws the same ones as the float model."""
    if not draws_noise(state.model):
        return path
    copy = path.with_name("fixed-noise.onnx")
    write_onnx(with_fixed_noise(read_onnx(path).model), copy, side_file=is_huge(state.model))
    return copy


def as_runnable(model: ir.Model, runner: Runner) -> Runnable:
    return Runnable(model_inputs(model), [*map(name_of, model.graph.outputs)], runner.run)


def open_unfused(written: Path | ir.Model) -> Runner:
    """Without fusion, the runtime may turn all weights into floats at once."""
    has_side_file = isinstance(written, Path) and _weights_file(written).exists()
    return LayerwiseSession(read_onnx(written).model, "none") if has_side_file else Session(written, "none")


def _weights_file(path: Path) -> Path:
    return path.with_name(f"{path.name}.data")
