"""The base class of the back ends that write QDQ ONNX."""

from abc import abstractmethod
from pathlib import Path

import onnx_ir as ir

from bittrue._backends.backend import Backend, refuse_device_options
from bittrue._backends.deployment import Artifact, Deployment, Portability, Runnable
from bittrue._backends.onnx_common.file_format import OnnxFile, weights_file
from bittrue._backends.weight_share import integer_weight_share
from bittrue._data.samples.inputs import model_inputs
from bittrue._execution.layerwise import LayerwiseSession
from bittrue._execution.session import Runner, Session
from bittrue._graph.core.access import name_of
from bittrue._graph.core.random_ops import draws_noise, with_fixed_noise
from bittrue._graph.core.serial import is_huge
from bittrue._plan.plan import State
from bittrue._plan.recipe import Recipe
from bittrue._readers.onnx.file import read_onnx
from bittrue._support.errors import InputError, listing
from bittrue._tflite.passthrough import is_passthrough
from bittrue._writers.onnx.qdq import write_onnx


class OnnxBackend(Backend):
    device_options: frozenset[str] = frozenset({"budget_for"})  # the keys of the recipe's [device] that it accepts

    def __init__(self) -> None:
        self._file = OnnxFile(self.lower_for_file, self.open_artifact)
        self.formats = {".onnx": self._file}

    @abstractmethod
    def deploy(self, state: State, path: Path) -> Deployment:
        """Load the file that was written for this state."""

    def portability(self, path: Path) -> Portability:
        return Portability()

    def check_job(self, model: ir.Model, recipe: Recipe) -> None:
        super().check_job(model, recipe)
        if kinds := [f"{node.op_type} (at {node.name})" for node in model.graph if is_passthrough(node)]:
            raise InputError(
                f"The model has TFLite operators that ONNX lacks: {listing(kinds, 8)}. Cut them off with --start-at or "
                "--stop-at, or write a .tflite file, to which they pass through."
            )
        refuse_device_options(recipe, self.device_options, f"{self.target.name} writes ONNX")

    def lower_for_file(self, state: State) -> ir.Model:
        """Unlike `lower`, this may fuse float operators, since no step reads tensors from inside a file."""
        return self.lower(state)

    def open_artifact(self, state: State, path: Path, size: int) -> Artifact:
        return Artifact(
            size,
            lambda: self.deploy(state, _with_fixed_noise(state, path)),
            portability=lambda: self.portability(path),
            weight_share=lambda: integer_weight_share(read_onnx(path).model),
        )

    def runnable(self, state: State) -> Runnable:
        with self._file.temporary(state) as path:
            return as_runnable(state.model, self.deploy(state, path).runner)


def _with_fixed_noise(state: State, path: Path) -> Path:
    """The file to verify. For a model with random operators, a copy with the same noise as the float model."""
    if not draws_noise(state.model):
        return path
    copy = path.with_name("fixed-noise.onnx")
    write_onnx(with_fixed_noise(read_onnx(path).model), copy, side_file=is_huge(state.model))
    return copy


def as_runnable(model: ir.Model, runner: Runner) -> Runnable:
    return Runnable(model_inputs(model), [*map(name_of, model.graph.outputs)], runner.run)


def open_unfused(written: Path | ir.Model) -> Runner:
    """Load without graph optimizations. A huge model runs by layers, or all its weights would be float at once."""
    has_side_file = isinstance(written, Path) and weights_file(written).exists()
    return LayerwiseSession(read_onnx(written).model, "none") if has_side_file else Session(written, "none")
