"""Helpers that the converters of all operator families share."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from bittrue._graph.patterns.windows import Window
from bittrue._readers.tflite.builder import TO_LAST, GraphBuilder, Operator

Converter = Callable[[GraphBuilder, Operator], None]

CLAMPS = {"RELU6": (0, 6), "RELU_N1_TO_1": (-1, 1), "RELU_0_TO_1": (0, 1)}
UNARY = {"LOGISTIC": "Sigmoid", "TANH": "Tanh", "HARD_SWISH": "HardSwish", "RELU": "Relu", "ELU": "Elu"}
UNARY |= {"ABS": "Abs", "EXP": "Exp", "LOG": "Log", "NEG": "Neg", "SQRT": "Sqrt", "SIN": "Sin", "COS": "Cos"}


def option(op: Operator, name: str, default: Any = 0) -> Any:
    return getattr(op.options, name, default)


def activate(graph: GraphBuilder, value: ir.Value, kind: str, index: int) -> ir.Value:
    if kind in CLAMPS:
        return graph.node(
            "Clip", [value, *(graph.constant(index, np.array(end, np.float32)) for end in CLAMPS[kind])], index
        )
    return value if kind == "NONE" else graph.node(UNARY[kind], [value], index)


def finish(
    graph: GraphBuilder, op: Operator, op_type: str, inputs: Sequence[ir.Value | None], first: bool, **attributes: Any
) -> None:
    (result,) = op.outputs
    value = graph.node(op_type, inputs, result, **attributes)
    fused = graph.activations[option(op, "fusedActivationFunction")]
    graph.define(result, activate(graph, value, fused, result), first=first)


def source_of(graph: GraphBuilder, op: Operator, position: int = 0) -> tuple[ir.Value, bool]:
    """An input in the layout in which it was computed, and whether that is channels-first."""
    first = graph.is_first(op.inputs[position])
    return graph.value(op.inputs[position], first=first), first


def sizes(graph: GraphBuilder, op: Operator, numbers: Any) -> ir.Value:
    return graph.constant(op.outputs[0], np.array(numbers, np.int64).ravel())


def axis_in(axis: int, first: bool) -> int:
    return TO_LAST[axis] if first else int(axis)


def window_of(
    graph: GraphBuilder, op: Operator, area: int, stops: int, kernel: tuple[int, ...]
) -> tuple[Window, list[int]]:
    strides = op.options.strideH, op.options.strideW
    shape = graph.shape(area)[1:3], graph.shape(stops)[1:3], kernel, strides
    dilations = option(op, "dilationHFactor", 1), option(op, "dilationWFactor", 1)
    window = Window(*shape, dilations, Window(*shape, dilations).centred())
    return window, [*window.before, *window.after]
