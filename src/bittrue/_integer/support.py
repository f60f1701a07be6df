"""Which operators, in which forms, the integer program can express."""

import math
from collections import defaultdict

import numpy as np
import onnx_ir as ir

from bittrue._graph.access import attribute, constant, input_at, is_static, name_of, static_shape
from bittrue._graph.clamps import clamp_limits
from bittrue._graph.editing import op_types
from bittrue._graph.layers import as_layer
from bittrue._graph.traits import RESHAPES, Kind, data_inputs, is_op, kind_of
from bittrue._graph.windows import sampling_of, window_of
from bittrue._integer.arithmetic import Arithmetic, Tflite
from bittrue._plan.integer_only import behind_cast, edge_casts
from bittrue._plan.target import Target
from bittrue._support import limits
from bittrue._support.errors import InputError, listing

_MOST_AXES = 5
_LONGEST_SOFTMAX = 65535

# Rewritten into the others before planning, where their operands allow it.
SPELT_OUT_OPS = frozenset({"MatMul", "BatchNormalization", "Div", "Neg", "Sum", "HardSigmoid", "Gather", "ReduceMax"})
PROGRAM_OPS = SPELT_OUT_OPS.union(
    {"Conv", "ConvTranspose", "Gemm", "Add", "Sub", "Mul", "Softmax"},
    {"Relu", "Clip", "Min", "LeakyRelu", "PRelu", "Sigmoid", "Tanh", "HardSwish"},
    {"MaxPool", "AveragePool", "GlobalAveragePool", "GlobalMaxPool", "ReduceMean", "Resize"},
    {*RESHAPES, "Identity", "Transpose", "Slice", "Split", "Concat", "Pad", "DepthToSpace", "SpaceToDepth"},
)


def refuse_unsupported(model: ir.Model, target: Target, arithmetic: Arithmetic) -> None:
    names, casts = defaultdict(list), edge_casts(model.graph)
    for node in model.graph:
        if node not in casts and (what := _unsupported(node, target, arithmetic)) is not None:
            names[what].append(name_of(node))
    if names:
        faults = [f"{what} (at {listing(nodes, 2)})" for what, nodes in names.items()]
        raise InputError(
            f"{target.name} has no integer kernel for {listing(faults, 8)}. Cut that part off the model, or use the "
            "target onnxruntime, which leaves it in float. `bittrue targets --json` lists the operators."
        )
    for value in model.graph.inputs:
        if not behind_cast(value).uses():
            raise InputError(
                f"No operator reads the input {value.name!r}, so it has no scale. Remove it from the model."
            )
    for value in model.graph.outputs:
        if behind_cast(value).producer() is None or model.graph.outputs.count(value) > 1:
            raise InputError(f"The output {value.name!r} repeats an input, a constant or another output. Remove it.")


def _unsupported(node: ir.Node, target: Target, arithmetic: Arithmetic) -> str | None:
    kind = op_types(node)[1]
    if node.domain or node.op_type not in target.integer_ops:
        return kind
    if node.op_type in SPELT_OUT_OPS:
        return f"{kind} with these operands"
    values = [*data_inputs(node), *(value for value in node.outputs if value.name)]
    if any(value.dtype not in (ir.DataType.FLOAT, None) for value in values):
        return f"{kind} on other types than float"
    if not all(map(is_static, values)):
        return "operators whose shapes depend on the data"
    if any(math.prod(static_shape(value)) > limits.INPUT_VALUES for value in values):
        return f"{kind} on more than {limits.INPUT_VALUES:,} values"
    if not all(np.isfinite(array).all() for value in values if (array := constant(value)) is not None):
        return f"{kind} with NaN or infinity"
    detail = _unsupported_form(node, arithmetic, max(len(static_shape(value)) for value in values))
    return detail and f"{kind} {detail}"


def _unsupported_form(node: ir.Node, arithmetic: Arithmetic, rank: int) -> str | None:
    is_tflite = isinstance(arithmetic, Tflite)
    if kind_of(node) is Kind.LINEAR:
        layer = as_layer(node)
        if layer is None or not all(np.isfinite(constant(value)).all() for value in node.inputs[1:]):  # type: ignore[arg-type]
            return "without constant, finite weights"
        if layer.is_transposed and (layer.groups > 1 or max(attribute(node, "dilations", [1])) > 1):
            return "with dilation, or with groups of quantized weights"
    elif kind_of(node) is Kind.CLAMP:
        return None if clamp_limits(node) else "without constant limits"
    elif any(constant(value) is None for value in node.inputs[len(data_inputs(node)) :] if value is not None):
        return "with computed sizes or indices"
    if is_op(node, "Conv", "ConvTranspose", "MaxPool", "AveragePool", "GlobalMaxPool") and rank > 4:
        return "in three dimensions"
    if is_op(node, "MaxPool", "AveragePool"):
        if len(node.outputs) > 1 or max(window_of(node).dilations) > 1:
            return "with dilation or indices"
        if is_tflite and is_op(node, "AveragePool") and window_of(node).named_padding is None:
            return "that leaves uneven padding out of its count"
    if is_op(node, "Resize") and sampling_of(node) is None:
        return "other than nearest or bilinear, on rows and columns, as TFLite places them"
    if is_op(node, "Pad"):
        pads, fill = constant(node.inputs[1]), constant(input_at(node, 2))
        if attribute(node, "mode", "constant") != "constant" or np.any(fill) or (pads is not None and pads.min() < 0):
            return "that does not add zeros"
    if is_op(node, "ReduceMean") and attribute(node, "noop_with_empty_axes") and input_at(node, 1) is None:
        return "over no axis"
    if is_op(node, "Softmax") and static_shape(node.outputs[0])[attribute(node, "axis", -1)] > _LONGEST_SOFTMAX:
        return f"over more than {_LONGEST_SOFTMAX} values"
    strided = is_op(node, "Slice") and (steps := constant(input_at(node, 4))) is not None and (steps != 1).any()
    most = 4 if strided or is_op(node, "PRelu", "ReduceMean") else _MOST_AXES
    only_renames = kind_of(node) is Kind.MOVE and not is_op(node, "Slice", "Split", "Transpose")
    return f"on more than {most} axes" if is_tflite and rank > most and not only_renames else None
