"""Count the kernels that really run, from the runtime's optimized graph. QDQ nodes in a file do not prove fusion."""

from collections import Counter
from pathlib import Path

import onnx_ir as ir

from bittrue._backends.deployment import Kernels
from bittrue._backends.onnxruntime.lowering.elementwise import is_channel_factor
from bittrue._graph.core import serial
from bittrue._graph.core.access import all_nodes, attribute
from bittrue._graph.core.traits import Kind, kind_of

INTEGER_LAYERS = {"QLinearConv", "QLinearMatMul", "QGemm", "ConvInteger", "MatMulInteger"}
INTEGER_LAYERS |= {"MatMulIntegerToFloat", "DynamicQuantizeMatMul", "DynamicQuantizeLSTM", "MatMulNBits"}
_FLOAT_LAYERS = {"Conv", "FusedConv", "ConvTranspose", "Gemm", "FusedGemm", "MatMul", "FusedMatMul"}
_FLOAT_LAYERS |= {"LSTM", "GRU", "RNN", "MatMulNBits", "DeformConv"}
CONVERSIONS = {"QuantizeLinear", "DequantizeLinear", "DynamicQuantizeLinear"}
_LAYOUT = {"ReorderInput", "ReorderOutput", "Cast"}
_GIVES_INTEGERS = {"QuantizeLinear", "DynamicQuantizeLinear", "Shape", "Size", "NonZero", "ArgMax", "ArgMin"}
_GIVES_INTEGERS |= {"Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual"}


def audit(optimized_copy: Path) -> Kernels:
    model = serial.load(optimized_copy)
    model.graph.sort()
    integer: Counter[str] = Counter()
    floating: Counter[str] = Counter()
    conversions = weightless = 0
    fixed: set[ir.Value] = set()  # computed from constants alone
    integer_values: set[ir.Value] = set()

    def is_integer(value: ir.Value | None) -> bool:
        return value is None or value in integer_values or bool(value.dtype and not value.dtype.is_floating_point())

    for node in all_nodes(model.graph):
        name = "QLinearMul" if is_channel_factor(node) else node.op_type
        constants = [value.is_initializer() or value in fixed for value in node.inputs if value is not None]
        fixed.update(node.outputs if all(constants) else ())
        weightless += name in ("MatMul", "FusedMatMul") and not any(constants)  # as in attention
        unpacks = name == "MatMulNBits" and attribute(node, "accuracy_level") != 4
        quantized = (name.startswith("QLinear") or name in INTEGER_LAYERS) and not unpacks
        reads_integers = all(map(is_integer, node.inputs[: 1 if kind_of(node) is Kind.MOVE else None]))
        if name == "Cast":
            gives_integers = not ir.DataType(attribute(node, "to")).is_floating_point()
        elif name == "QGemm":
            gives_integers = len(node.inputs) > 7 and node.inputs[7] is not None
        else:
            gives_integers = name.startswith("QLinear") or name in _GIVES_INTEGERS or reads_integers
        if gives_integers:
            integer_values.update(node.outputs)

        idle = kind_of(node) in (Kind.MOVE, Kind.JOIN, Kind.SHAPE, Kind.CONTROL) and "Pool" not in name
        if name in CONVERSIONS:
            conversions += 1
        elif quantized or (reads_integers and "Pool" in name):
            integer[name] += 1
        elif not (idle or reads_integers or name in _LAYOUT):
            floating[name] += 1
    integer_layers = sum(integer[name] for name in INTEGER_LAYERS)
    layers = integer_layers + sum(floating[name] for name in _FLOAT_LAYERS) - weightless
    return Kernels(layers, integer_layers, dict(integer.most_common()), dict(floating.most_common()), conversions)
