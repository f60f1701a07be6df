"""Files that follow TensorRT's documentation. It needs a GPU, so they are measured on ONNX Runtime."""

from collections import Counter
from collections.abc import Mapping
from pathlib import Path

import onnx_ir as ir

from bittrue._backends.deployment import Deployment, Kernels, Portability
from bittrue._backends.onnx_common.backend import OnnxBackend
from bittrue._backends.tensorrt.dialect import TensorRtLowering, without_forbidden_quantizers
from bittrue._backends.tensorrt.rules import broken_rules
from bittrue._backends.tensorrt.target import TARGET
from bittrue._execution.session import Session, runtime_name
from bittrue._graph.core import serial
from bittrue._graph.patterns.layers import all_layers
from bittrue._graph.patterns.quantizers import PresetQuantizer
from bittrue._plan.plan import Mode, State
from bittrue._plan.recipe import Recipe
from bittrue._support.errors import listing


class TensorRt(OnnxBackend):
    target = TARGET
    dialect = TensorRtLowering
    warnings = ("This file was not run on TensorRT. Its accuracy was measured on ONNX Runtime's float kernels.",)

    def prepare(
        self, model: ir.Model, shapes: Mapping[str, tuple[int, ...]], recipe: Recipe
    ) -> tuple[ir.Model, dict[str, PresetQuantizer]]:
        return without_forbidden_quantizers(model)

    def portability(self, path: Path) -> Portability:
        if not (faults := broken_rules(serial.load(path))):
            return Portability()
        remedy = "Export the float model without that, or give TensorRT a plugin for it."
        return Portability(warnings=(f"By its documentation, TensorRT refuses {listing(faults)}. {remedy}",))

    def deploy(self, state: State, path: Path) -> Deployment:
        """Run on ONNX Runtime's float kernels. The kernel counts come from the plan."""
        layers = all_layers(state.model)
        integer = Counter(layer.node.op_type for layer in layers if state.plan.mode(layer.name) is Mode.INTEGER)
        kernels = Kernels(len(layers), integer.total(), dict(integer), {}, 0)
        return Deployment(Session(path, "float"), runtime_name(), kernels, None, verified_by="estimate")


BACKEND = TensorRt()
