"""Files that follow TensorRT's documentation. It needs a GPU, so they are measured on ONNX Runtime."""

from collections import Counter
from collections.abc import Collection
from pathlib import Path

import onnx_ir as ir

from bittrue._backends.deployment import Deployment, Kernels
from bittrue._backends.onnx_backend import OnnxBackend
from bittrue._backends.onnxruntime.dialect import OnnxRuntimeLowering
from bittrue._execution.session import Session, runtime_name
from bittrue._graph.layers import all_layers
from bittrue._graph.traits import is_op
from bittrue._numerics.rounding import Rounding
from bittrue._plan.plan import Mode, Placement, State
from bittrue._plan.target import Target

_LAYERS = frozenset({"Conv", "ConvTranspose", "Gemm", "MatMul"})


class _Rules(Target):
    """Only the inputs of layers are quantized. Its compiler moves the quantizers from there, and quantizes biases."""

    def bias_format(self, *, per_channel: bool) -> None:
        return None

    def quantizes_result(self, result: ir.Value, *, read_as_integer: bool) -> bool:
        return False

    def place_leftover(self, node: ir.Node, in_integer: Collection[ir.Value]) -> Placement | None:
        is_residual = is_op(node, "Add") and any(value in in_integer for value in node.inputs)
        return Placement(Mode.RESIDUAL) if is_residual else None


class TensorRt(OnnxBackend):
    target = _Rules(
        name="tensorrt",
        description="TensorRT: symmetric QDQ with float biases. It is verified on ONNX Runtime, not on TensorRT",
        suffixes=(".onnx",),
        integer_ops=_LAYERS,
        modes=frozenset({Mode.INTEGER, Mode.WEIGHTS, Mode.FLOAT}),
        widest_bits=8,
        widest_weight_bits=8,
        kernel_bits=8,
        demands={
            "activations.rounding": Rounding.HALF_EVEN,
            "activations.symmetric": True,
            "activations.narrow": False,
            "activations.format": "int8",
            "weights.symmetric": True,
        },
        float_output_ops=_LAYERS,
    )
    dialect = OnnxRuntimeLowering
    warnings = ("This file was not run on TensorRT. Its accuracy was measured on ONNX Runtime's float kernels.",)

    def deploy(self, state: State, path: Path) -> Deployment:
        """The kernels are those of the plan."""
        layers = all_layers(state.model)
        integer = Counter(layer.node.op_type for layer in layers if state.plan.mode(layer.name) is Mode.INTEGER)
        kernels = Kernels(len(layers), integer.total(), dict(integer), {}, 0)
        return Deployment(Session(path, "float"), runtime_name(), kernels, None, verified_by="estimate")


BACKEND = TensorRt()
