"""Load, time and audit a file on OpenVINO."""

import tempfile
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from bittrue._backends.deployment import Deployment
from bittrue._backends.onnx_common.backend import OnnxBackend, open_unfused
from bittrue._backends.onnxruntime.lowering.dialect import OnnxRuntimeLowering
from bittrue._backends.openvino.runtime import OpenVinoModel, openvino, openvino_name
from bittrue._backends.openvino.target import TARGET
from bittrue._execution.session import Runner
from bittrue._graph.core import serial
from bittrue._graph.core.access import name_of
from bittrue._graph.patterns.watched_tensors import with_outputs
from bittrue._plan.plan import State
from bittrue._readers.source import SourceModel
from bittrue._writers.onnx.qdq import write_onnx


class OpenVino(OnnxBackend):
    target = TARGET
    dialect = OnnxRuntimeLowering  # so that the file runs well there too

    def require(self) -> None:
        openvino()

    def deploy(self, state: State, path: Path) -> Deployment:
        model = OpenVinoModel(path, [*map(name_of, state.model.graph.outputs)])
        return Deployment(
            model,
            openvino_name(),
            model.kernels(),
            lambda feeds: partial(model.run, feeds),
            open_unfused(path),
            verified_by="file",
        )

    def open_candidate(self, state: State, tensors: Sequence[str]) -> Runner | None:
        if serial.is_huge(state.model) or (model := with_outputs(self.lower(state, tensors), tensors)) is None:
            return None
        with tempfile.TemporaryDirectory(prefix="bittrue-", ignore_cleanup_errors=True) as folder:
            write_onnx(model, path := Path(folder, "candidate.onnx"), side_file=False)
            return OpenVinoModel(path, [*map(name_of, model.graph.outputs)])

    def open_baseline(self, source: SourceModel) -> Runner:
        outputs = [*map(name_of, source.model.graph.outputs)]
        if isinstance(source.loadable, Path):
            return OpenVinoModel(source.loadable, outputs)
        with tempfile.TemporaryDirectory(prefix="bittrue-", ignore_cleanup_errors=True) as folder:
            serial.save(source.loadable.clone(), path := Path(folder, "float.onnx"))
            return OpenVinoModel(path, outputs)


BACKEND = OpenVino()
