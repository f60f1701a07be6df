"""The OpenVINO runtime on the CPU, in float32 wherever it is not in integer."""

import sys
import threading
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

from bittrue._backends.deployment import Kernels
from bittrue._execution.session import RuntimeRefusalError
from bittrue._support.arrays import Array, Tensors
from bittrue._support.errors import InputError, one_line
from bittrue._support.extras import require
from bittrue._support.process.shared_change import SharedChange
from bittrue._support.process.threads import first_call_alone

_LAYERS = ("Convolution", "Deconvolution", "FullyConnected", "RNNSeq", "RNNCell")
_IDLE = ("Input", "Output", "Const", "Reorder", "Reshape", "Transpose", "Concatenation", "ShapeOf", "Gather", "Convert")


@contextmanager
def _without_telemetry() -> Iterator[None]:
    blocked = sys.modules.setdefault("openvino_telemetry", None) is None  # type: ignore[arg-type]
    try:
        yield
    finally:
        if blocked:
            del sys.modules["openvino_telemetry"]


_NO_TELEMETRY = SharedChange(_without_telemetry)


def openvino() -> Any:
    # Its model converter reports its own import over the network, and only the runtime is needed here.
    with _NO_TELEMETRY if "openvino" not in sys.modules else nullcontext():
        return require("openvino", "openvino", "The target openvino")


def openvino_name() -> str:
    return f"OpenVINO {openvino().__version__.split('-')[0]}"


class OpenVinoModel:
    def __init__(self, path: Path, outputs: list[str]) -> None:
        settings = {"INFERENCE_NUM_THREADS": 1, "INFERENCE_PRECISION_HINT": "f32", "ENABLE_CPU_PINNING": False}
        try:
            self._model = openvino().Core().compile_model(str(path), "CPU", settings)
        except RuntimeError as error:
            raise InputError(
                f"OpenVINO cannot load the model: {one_line(error)}. Use the target onnxruntime."
            ) from error
        self._outputs, self._local = outputs, threading.local()

    @first_call_alone
    def run(self, feeds: Mapping[str, Array]) -> Tensors:
        if not hasattr(self._local, "request"):
            self._local.request = self._model.create_infer_request()
        try:
            return dict(zip(self._outputs, self._local.request.infer(dict(feeds)).to_tuple(), strict=True))
        except RuntimeError as error:
            raise RuntimeRefusalError(one_line(error)) from error

    def kernels(self) -> Kernels:
        integer, floating, conversions = Counter[str](), Counter[str](), 0
        for node in self._model.get_runtime_model().get_ordered_ops():
            kind, precision = (node.get_rt_info()[key].astype(str) for key in ("layerType", "runtimePrecision"))
            if kind == "FakeQuantize":
                conversions += 1
            elif kind not in _IDLE:
                (integer if precision.lower() in ("u8", "i8") else floating)[kind] += 1
        counts = [sum(found[kind] for kind in _LAYERS) for found in (integer, floating)]
        return Kernels(sum(counts), counts[0], dict(integer.most_common()), dict(floating.most_common()), conversions)
