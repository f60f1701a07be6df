"""What the HTP computes in integer."""

from dataclasses import replace

import numpy as np
import onnx_ir as ir

from bittrue._graph.core.access import attribute, name_of
from bittrue._graph.core.traits import RESHAPES, is_op
from bittrue._numerics.formats import Format, QParams
from bittrue._numerics.rounding import Rounding
from bittrue._plan.plan import Mode, Plan, State
from bittrue._plan.recipe import Activations
from bittrue._plan.target import FullIntegerTarget
from bittrue._support.errors import InputError

NORMALIZATIONS = frozenset({"LayerNormalization", "InstanceNormalization"})
_FUNCTIONS = "Relu Clip Min LeakyRelu PRelu Elu Gelu HardSwish HardSigmoid Sigmoid Tanh Softmax LogSoftmax Softplus"
_ARITHMETIC = "Add Sub Mul Abs Neg Exp Log Sqrt Reciprocal"
_REDUCTIONS = "AveragePool GlobalAveragePool MaxPool GlobalMaxPool ReduceMean ReduceMax ReduceMin ReduceSum"
_MOVES = "Concat Split Slice Gather Pad Transpose Expand Tile Identity Resize DepthToSpace SpaceToDepth"


class _Htp(FullIntegerTarget):
    def activation_format(self, settings: Activations, node: str) -> Format:
        form = super().activation_format(settings, node)
        if form.bits not in (8, 16):
            raise InputError(f"qnn has no {settings.format} activations (at {node}). Choose int8 or int16.")
        return replace(form, symmetric=settings.symmetric)

    def has_integer_kernel(self, node: ir.Node) -> bool:
        is_cubic = is_op(node, "Resize") and attribute(node, "mode") == "cubic"
        gives_indices = is_op(node, "MaxPool") and len(node.outputs) > 1
        return super().has_integer_kernel(node) and not is_cubic and not gives_indices

    def output_qparams(self, node: ir.Node, form: Format) -> QParams | None:
        """The fixed output range of kernels that ignore the one in the file."""
        if not is_op(node, "Softmax", "Sigmoid", "Tanh"):
            return None
        form, signed = replace(form, symmetric=False, power_of_two=False), is_op(node, "Tanh")
        scale = np.asarray(2.0 ** (signed - form.bits), np.float32)
        return QParams(form, scale, np.asarray(form.middle * signed, form.dtype))

    def reads_type_of_output(self, node: ir.Node) -> bool:
        return True

    def legalize_scales(self, state: State) -> Plan:
        """A lookup cannot requantize, so its table is stored at the scale of its result."""
        specs = state.plan.specs
        lookups = [
            (node.inputs[0], specs.get(name_of(node.outputs[0]))) for node in state.model.graph if is_op(node, "Gather")
        ]
        return state.plan.with_specs(
            {
                name_of(table): replace(specs[name_of(table)], format=result.format, qparams=result.qparams)
                for table, result in lookups
                if table is not None and result is not None and table.is_initializer() and table.name in specs
            }
        )


TARGET = _Htp(
    name="qnn",
    description="Qualcomm's NPU (HTP) through ONNX Runtime: uint8 or uint16 activations, int8 or int4 weights",
    suffixes=(".onnx",),
    integer_ops=frozenset(
        {"Conv", "ConvTranspose", "Gemm", "MatMul", *RESHAPES, *NORMALIZATIONS}
        | {*f"{_FUNCTIONS} {_ARITHMETIC} {_REDUCTIONS} {_MOVES}".split()}
    ),
    modes=frozenset({Mode.INTEGER}),
    widest_bits=16,
    widest_weight_bits=8,
    kernel_bits=16,
    demands={"activations.rounding": Rounding.HALF_EVEN, "activations.narrow": False, "weights.symmetric": True},
    signed_activations=False,
)
