"""Decompose normalizations, divisions and powers into means, products and a reciprocal square root."""

import math
from collections.abc import Callable, Collection, Iterable

import numpy as np
import onnx_ir as ir

from bittrue._device.prepare.decomposition import Decomposer
from bittrue._graph.core.access import attribute, constant, input_at, is_static, rank_of, sole_reader, static_shape
from bittrue._graph.core.editing import become
from bittrue._graph.core.traits import RESHAPES, data_inputs, is_op
from bittrue._graph.patterns.clamps import clamp_limits, clamps_after
from bittrue._plan.device.wide_values import mark_inside_table, mark_wide

_RSQRT = -0.5  # ONNX has no such operator, so it is a Pow
_MEANS = ("ReduceMean", "ReduceSum", "GlobalAveragePool")
_LEAST_SQUARED_NORM = 1e-12  # where a vector is zero, so is the result


def exponent_of(power: ir.Node) -> float:
    """A Pow's exponent, or NaN unless it is a constant scalar that does not change the shape."""
    exponent, base = constant(power.inputs[1]), power.inputs[0]
    fits = exponent is not None and exponent.size == 1 and exponent.ndim <= (rank_of(base) or 0)
    return float(exponent.item()) if exponent is not None and fits else math.nan


def is_rsqrt(node: ir.Node) -> bool:
    return is_op(node, "Pow") and exponent_of(node) == _RSQRT


def _standardized(
    graph: Decomposer, node: ir.Node, source: ir.Value | None, axes: Iterable[int]
) -> list[ir.Value | None]:
    """The centred input and its reciprocal standard deviation, whose product is the normalized value."""
    over = graph.sizes(node, *axes)
    if not is_op(node, "RMSNormalization"):
        source = graph.before(node, "Sub", source, graph.before(node, "ReduceMean", source, over))
    variance = graph.before(node, "ReduceMean", graph.before(node, "Mul", source, source), over)
    variance = graph.before(node, "Add", variance, *graph.numbers(node, attribute(node, "epsilon", 1e-5)))
    return [source, graph.before(node, "Pow", variance, *graph.numbers(node, _RSQRT))]


def _finish(
    graph: Decomposer, node: ir.Node, op_type: str, inputs: list[ir.Value | None], spatial_axes: int = 0
) -> None:
    """Turn the node into `op_type` followed by its gain and bias, leaving out those that are neutral."""
    for step, neutral, value in (("Mul", 1, input_at(node, 1)), ("Add", 0, input_at(node, 2))):
        array = constant(value)
        if value is None or (array is not None and (array == neutral).all()):
            continue
        operand = value
        if spatial_axes:
            operand = graph.before(node, "Reshape", value, graph.sizes(node, -1, *[1] * spatial_axes))
        op_type, inputs = step, [graph.before(node, op_type, *inputs), operand]
    become(node, op_type, *inputs)


def _layer_norm(graph: Decomposer, node: ir.Node) -> None:
    if not any(value.uses() or value.is_graph_output() for value in node.outputs[1:]):
        rank = len(static_shape(node.inputs[0]))
        node.resize_outputs(1)
        axes = range(attribute(node, "axis", -1) % rank, rank)
        _finish(graph, node, "Mul", _standardized(graph, node, node.inputs[0], axes))


def _instance_norm(graph: Decomposer, node: ir.Node) -> None:
    rank = len(static_shape(node.inputs[0]))
    _finish(graph, node, "Mul", _standardized(graph, node, node.inputs[0], range(2, rank)), rank - 2)


def _group_norm(graph: Decomposer, node: ir.Node) -> None:
    shape, groups = static_shape(node.inputs[0]), attribute(node, "num_groups")
    grouped = graph.before(node, "Reshape", node.inputs[0], graph.sizes(node, shape[0], groups, shape[1] // groups, -1))
    result = graph.before(node, "Mul", *_standardized(graph, node, grouped, (2, 3)))
    _finish(graph, node, "Reshape", [result, graph.sizes(node, *shape)], len(shape) - 2)


def _l2_norm(graph: Decomposer, node: ir.Node) -> None:
    if attribute(node, "p", 2) == 2:
        source, axis = node.inputs[0], graph.sizes(node, attribute(node, "axis", -1))
        total = graph.before(node, "ReduceSum", graph.before(node, "Mul", source, source), axis)
        total = graph.before(node, "Clip", total, *graph.numbers(node, _LEAST_SQUARED_NORM))
        become(node, "Mul", source, graph.before(node, "Pow", total, *graph.numbers(node, _RSQRT)))


def _length(graph: Decomposer, node: ir.Node) -> None:
    squares = graph.before(node, "Mul", node.inputs[0], node.inputs[0])
    attributes = {name: one.value for name, one in node.attributes.items()}
    become(node, "Sqrt", graph.before(node, "ReduceSum", squares, *node.inputs[1:], **attributes))


def _power(graph: Decomposer, node: ir.Node) -> None:
    exponent, base = exponent_of(node), node.inputs[0]
    if exponent == 2:
        become(node, "Mul", base, base)
    elif exponent == 0.5:
        become(node, "Sqrt", base)


def _reciprocal(graph: Decomposer, node: ir.Node) -> None:
    """Turn 1 / sqrt(x), with or without a lower clamp, into one reciprocal square root."""
    maker, low = _producer(node.inputs[0]), 0.0
    if maker is not None and (limits := clamp_limits(maker)) and limits[0] >= 0 and np.isinf(limits[1]).all():
        maker, low = _producer(maker.inputs[0]), float(limits[0])
    if maker is not None and is_op(maker, "Sqrt"):
        square = graph.before(node, "Clip", maker.inputs[0], *graph.numbers(node, low**2)) if low else maker.inputs[0]
        become(node, "Pow", square, *graph.numbers(node, _RSQRT))


def _divide(graph: Decomposer, node: ir.Node) -> None:
    dividend, divisor = node.inputs
    if divisor is None or divisor.dtype != ir.DataType.FLOAT:
        return
    if (numbers := constant(divisor)) is not None:
        if numbers.all():
            become(node, "Mul", dividend, *graph.numbers(node, 1 / numbers))
        return
    maker = divisor.producer()
    if maker is not None and is_op(maker, "Expand") and static_shape(dividend) == static_shape(node.outputs[0]):
        divisor = maker.inputs[0]
    inverse = graph.before(node, "Reciprocal", divisor)
    _reciprocal(graph, inverse.producer() or node)
    become(node, "Mul", dividend, inverse)


def _maximum(graph: Decomposer, node: ir.Node) -> None:
    for source, limit in (node.inputs, node.inputs[::-1]) if len(node.inputs) == 2 else ():
        low = constant(limit)
        fits = source is not None and is_static(source) and source.shape == node.outputs[0].shape
        if low is not None and low.size == 1 and low.dtype == np.float32 and fits:
            become(node, "Clip", source, *graph.numbers(node, low.reshape(())))
            return


DECOMPOSITIONS: dict[str, Callable[[Decomposer, ir.Node], None]] = {
    **dict.fromkeys(("LayerNormalization", "RMSNormalization"), _layer_norm),
    "InstanceNormalization": _instance_norm,
    "GroupNormalization": _group_norm,
    "LpNormalization": _l2_norm,
    "ReduceL2": _length,
    "Pow": _power,
    "Reciprocal": _reciprocal,
    "Div": _divide,
    "Max": _maximum,
}


def widen_normalizations(graph: ir.Graph, quantized: Collection[str]) -> None:
    """Mark the tensors around each variance as 16-bit: squares have twice the dynamic range of their roots."""
    for root in graph:
        if not is_rsqrt(root) or root.outputs[0].name in quantized or not (chain := _variance_before(root)):
            continue
        source, wide = chain[-1].inputs[0], {node.outputs[0] for node in (root, *chain)}
        centring = _producer(source)
        if centring is not None and is_op(centring, "Sub") and is_op(mean := _producer(centring.inputs[1]), *_MEANS):
            source = centring.inputs[0]
            wide.update(mean.outputs if mean else ())
        for node in graph:
            operands = {value for value in node.inputs if constant(value) is None} - {source}
            if is_op(node, "Add", "Sub", "Mul") and operands and operands <= wide:
                wide.add(node.outputs[0])
        for value in wide:
            for one in (value, *(clamp.outputs[0] for clamp in clamps_after(value))):
                mark_wide(one)


def span_reciprocals(graph: ir.Graph, quantized: Collection[str]) -> None:
    """Merge the elementwise functions before a Reciprocal into its table, since it magnifies their rounding errors."""
    for node in (node for node in graph if is_op(node, "Reciprocal")):
        value = node.inputs[0]
        while value is not None and value.name not in quantized and sole_reader(value) and (maker := value.producer()):
            operands = [one for one in maker.inputs if (array := constant(one)) is None or array.size > 1]
            fits = len(operands) == 1 and operands[0] is not None and operands[0].shape == value.shape
            if not (fits and is_op(maker, "Add", "Sub", "Mul", "Sigmoid", "Tanh")):
                break
            mark_inside_table(value)
            value = operands[0]


def _variance_before(root: ir.Node) -> list[ir.Node]:
    """The nodes from a root back to the square, if the root reads a mean or a sum of squares."""
    chain, node = [], _producer(root.inputs[0])
    while node is not None and is_op(node, "Add", "Clip", "Mul", *_MEANS, *RESHAPES):
        chain.append(node)
        operands = [value for value in data_inputs(node) if constant(value) is None]
        if len(operands) != 1:
            is_square = is_op(node, "Mul") and len(set(operands)) == 1
            return chain if is_square and any(is_op(one, *_MEANS) for one in chain) else []
        node = operands[0].producer()
    return []


def _producer(value: ir.Value | None) -> ir.Node | None:
    return None if value is None else value.producer()
