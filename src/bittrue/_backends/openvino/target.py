"""What OpenVINO compiles to integer kernels."""

from dataclasses import replace

import onnx_ir as ir

from bittrue._backends.onnx_common.target import OnnxCpuTarget
from bittrue._graph.core.traits import RESHAPES, Channelwise, Kind, kind_of, traits_of
from bittrue._graph.patterns.layers import Layer
from bittrue._numerics.formats import Format
from bittrue._numerics.pairs import PAIR_LIMIT
from bittrue._numerics.rounding import Rounding
from bittrue._plan.plan import Mode, Placement


class _OpenVino(OnnxCpuTarget):
    def weight_layout(self, form: Format, layer: Layer, placement: Placement, block: int) -> Format:
        """OpenVINO pads channels itself, except in groups: an odd-sized group is one product over all positions."""
        grouped = layer.groups > 1 and not layer.is_transposed
        return replace(form, pairs_by_position=not grouped and form.pair_limit is not None)

    def quantizes_result(self, result: ir.Value, *, read_as_integer: bool) -> bool:
        """Also quantize before a pooling, past which OpenVINO would move a matrix product's per-column scales."""
        return read_as_integer or _reaches_window(result)


def _reaches_window(value: ir.Value) -> bool:
    """Whether a pooling or a resizing reads it, with only moves and clamps in between."""
    pending, seen = list(value.consumers()), set[ir.Node]()
    while pending:
        seen.add(node := pending.pop())
        if traits_of(node).channelwise is Channelwise.SECOND_AXIS:
            return True
        if kind_of(node) in (Kind.MOVE, Kind.JOIN, Kind.CLAMP):
            pending += [reader for output in node.outputs for reader in output.consumers() if reader not in seen]
    return False


TARGET = _OpenVino(
    name="openvino",
    description="OpenVINO on a CPU: QDQ that it compiles to integer kernels",
    suffixes=(".onnx",),
    # Mul, Sigmoid and LeakyRelu are fused into the layer before them.
    integer_ops=frozenset(
        {"Conv", "ConvTranspose", "Gemm", "MatMul", "Add", "Concat"}
        | {"AveragePool", "GlobalAveragePool", "MaxPool", "Resize", "DepthToSpace", "SpaceToDepth"}
        | {*RESHAPES, "Transpose", "Slice", "Split"}
    ),
    modes=frozenset({Mode.INTEGER, Mode.WEIGHTS, Mode.FLOAT}),
    widest_bits=8,
    widest_weight_bits=8,
    kernel_bits=8,
    demands={"activations.rounding": Rounding.HALF_EVEN},
    signed_activations=False,
    pair_limit=PAIR_LIMIT,
    float_output_ops=frozenset({"Gemm", "MatMul"}),
)
