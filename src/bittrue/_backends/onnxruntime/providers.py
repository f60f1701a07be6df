"""Which execution providers run a file's layers in integer, by ONNX Runtime's list of kernels (OperatorKernels.md)."""

import onnx_ir as ir

from bittrue._backends.deployment import Kernels
from bittrue._backends.onnxruntime.audit import INTEGER_LAYERS
from bittrue._graph.core.access import all_nodes
from bittrue._graph.core.traits import RUNTIME_DOMAIN

# CUDA and WebGPU are left out: they have MatMulNBits, which they compute in float, and none of these on uint8 inputs.
_LAYER_KERNELS = {"CPU": INTEGER_LAYERS, "DirectML": INTEGER_LAYERS - {"QGemm", "DynamicQuantizeLSTM", "MatMulNBits"}}


def integer_providers(kernels: Kernels) -> list[str]:
    used = INTEGER_LAYERS.intersection(kernels.integer)
    return [name for name, known in _LAYER_KERNELS.items() if used and used <= known]


def contrib_operators(model: ir.Model) -> list[str]:
    return sorted({node.op_type for node in all_nodes(model.graph) if node.domain == RUNTIME_DOMAIN})
