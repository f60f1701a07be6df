"""The .onnx format. A model over 2 GB keeps its weights in a side file, NAME.onnx.data."""

import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import onnx_ir as ir

from bittrue._backends.deployment import Artifact
from bittrue._backends.file_format import FileFormat
from bittrue._graph.core.serial import is_huge, load
from bittrue._plan.plan import State
from bittrue._plan.recipe import DeviceSettings
from bittrue._readers.onnx.checks import external_tensors
from bittrue._support.files.output import check_output
from bittrue._writers.onnx.qdq import write_onnx


@dataclass
class OnnxFile(FileFormat):
    name = payload = "onnx"

    lower: Callable[[State], ir.Model]
    open_artifact: Callable[[State, Path, int], Artifact]  # takes the written file and its size

    def check_path(self, path: Path, protected: Iterable[Path]) -> None:
        check_output(weights_file(path), (), protected)

    def write(self, state: State, path: Path) -> None:
        write_onnx(self.lower(state), path, side_file=is_huge(state.model))

    def side_files(self, path: Path, device: DeviceSettings, model: Callable[[], ir.Model]) -> Sequence[Path]:
        return [weights] if (weights := weights_file(path)).exists() and is_huge(model()) else []

    def owns(self, side_file: Path, path: Path, device: DeviceSettings) -> bool:
        """It must hold the integer weights of the model that is being replaced."""
        try:
            tensors = [*external_tensors(load(path))]
        except Exception:  # it is missing or no model, for which protobuf has errors of its own
            return False
        return any(tensor.location == side_file.name and tensor.dtype.bitwidth <= 8 for tensor in tensors)

    @contextmanager
    def temporary(self, state: State) -> Iterator[Path]:
        with tempfile.TemporaryDirectory(prefix="bittrue-", ignore_cleanup_errors=True) as folder:
            self.write(state, path := Path(folder, "model.onnx"))
            yield path

    @contextmanager
    def build(self, state: State) -> Iterator[Artifact]:
        with self.temporary(state) as path:
            yield self.open_artifact(state, path, sum(file.stat().st_size for file in path.parent.iterdir()))


def weights_file(path: Path) -> Path:
    return path.with_name(f"{path.name}.data")
