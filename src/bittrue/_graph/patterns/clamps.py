"""Recognize clamps (Relu, Clip, Min), which can be fused into the operator before them."""

import numpy as np
import onnx_ir as ir

from bittrue._graph.core.access import constant, input_at, sole_reader
from bittrue._graph.core.editing import op_types
from bittrue._graph.core.traits import Kind, is_op, kind_of
from bittrue._support.arrays import Array

_UNBOUNDED = np.asarray(np.inf, np.float32)


def clamp_limits(node: ir.Node) -> tuple[Array, Array] | None:
    """The lowest and highest value that a node lets through, if it is a clamp with constant limits."""
    if kind_of(node) is not Kind.CLAMP:
        return None
    if is_op(node, "Relu"):
        return np.zeros((), np.float32), _UNBOUNDED
    if is_op(node, "Min"):
        # Only a cap for each channel is sure to leave the tensor's shape alone.
        cap = constant(input_at(node, 1)) if len(node.inputs) == 2 else None
        source = node.inputs[0]
        same_shape = source is not None and source.shape is not None and source.shape == node.outputs[0].shape
        fits = cap is not None and (same_shape or cap.ndim == 0 or "Clip" in op_types(node))
        return (-_UNBOUNDED, cap) if cap is not None and fits else None
    lower, upper = input_at(node, 1), input_at(node, 2)
    low = -_UNBOUNDED if lower is None else constant(lower)
    high = _UNBOUNDED if upper is None else constant(upper)
    return None if low is None or high is None else (low.reshape(()), high.reshape(()))


def is_rectifier(node: ir.Node) -> bool:
    limits = clamp_limits(node)
    if limits is not None and is_op(node, "Min") and node.inputs[0] and (before := node.inputs[0].producer()):
        return bool((limits[1] >= 0).all()) and is_rectifier(before)
    return limits is not None and bool(limits[0] == 0)


def clamps_after(value: ir.Value) -> list[ir.Node]:
    """The chain of clamps after a value, each the only consumer of the one before."""
    chain = []
    while (reader := sole_reader(value)) and reader.inputs[0] is value and clamp_limits(reader):
        chain.append(reader)
        value = reader.outputs[0]
    return chain


def past_clamps(value: ir.Value) -> ir.Value:
    """The output of the last of `clamps_after`, or the value itself."""
    return chain[-1].outputs[0] if (chain := clamps_after(value)) else value
