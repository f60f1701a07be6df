"""Where TensorRT's documentation wants quantizers."""

from collections.abc import Collection
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from bittrue._graph.core.access import sole_reader
from bittrue._graph.core.traits import is_op
from bittrue._graph.patterns.layers import Layer
from bittrue._numerics.formats import Format
from bittrue._numerics.rounding import Rounding
from bittrue._plan.plan import Mode, Placement
from bittrue._plan.target import Target

_LAYERS = frozenset({"Conv", "ConvTranspose", "Gemm", "MatMul"})
_SMALLEST_BLOCK, _LARGEST_BLOCK = 64, 128  # its INT4 kernels have these two


class _TensorRt(Target):
    """Only the inputs of layers are quantized. Its compiler moves the quantizers from there, and quantizes biases."""

    def bias_format(self, *, per_channel: bool) -> None:
        return None

    def weight_layout(self, form: Format, layer: Layer, placement: Placement, block: int) -> Format:
        """INT4 is only for the matrices beside float activations, in whole blocks."""
        if layer.is_transposed and layer.weight_axis == 0:
            return replace(form, axis=None)  # its scales must lie along the second axis, and a depthwise one has one
        size = int(np.clip(block, _SMALLEST_BLOCK, _LARGEST_BLOCK))
        has_kernel = form.bits == 4 and placement.mode is Mode.WEIGHTS and not layer.is_convolution
        if block and has_kernel and form.axis is not None and layer.input_channels % size == 0:
            return replace(form, axis=1 - form.axis, block=size, narrow=False)
        return form

    def quantizes_result(self, result: ir.Value, *, read_as_integer: bool) -> bool:
        return _is_projection_shortcut(result)

    def place_leftover(self, node: ir.Node, in_integer: Collection[ir.Value]) -> Placement | None:
        """Quantize a residual Add's other operand, without which TensorRT does not fuse it into the convolution."""
        if not is_op(node, "Add") or not any(map(_is_convolved, node.inputs)):
            return None
        quantized = (value in in_integer or _is_projection_shortcut(value) for value in node.inputs if value)
        return Placement(Mode.RESIDUAL) if any(quantized) else None


def _is_convolved(value: ir.Value | None) -> bool:
    return value is not None and is_op(value.producer(), "Conv") and sole_reader(value) is not None


def _is_projection_shortcut(value: ir.Value) -> bool:
    """Of two summed convolutions, whether this is the shortcut: it reads the block's input, or else comes second."""
    adder = sole_reader(value)
    if adder is None or not is_op(adder, "Add") or not all(map(_is_convolved, adder.inputs)):
        return False

    def readers_of_input(operand: ir.Value | None) -> int:
        convolution = operand.producer() if operand is not None else None
        return len(source.consumers()) if convolution and (source := convolution.inputs[0]) else 0

    return value is max(adder.inputs[::-1], key=readers_of_input)


TARGET = _TensorRt(
    name="tensorrt",
    description="TensorRT: symmetric QDQ with float biases. Its accuracy is estimated on ONNX Runtime",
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
