"""Operators that TFLite has no kernel for, in terms of those that it has."""

import math
from collections.abc import Callable

import numpy as np
import onnx_ir as ir

from bittrue._graph.core.access import attribute, constant, input_at, is_static, static_shape
from bittrue._graph.core.editing import Editor
from bittrue._graph.core.insertion import Inserter
from bittrue._graph.core.traits import is_op

_REDUCTIONS = {"mul": ("Mul", 1), "max": ("Max", -np.inf), "min": ("Min", np.inf)}  # with the neutral value
_MOST_SPATIAL_AXES = 3


def rewrite_rare_operators(model: ir.Model) -> bool:
    """False if there was none. Each rewrite returns nothing for a form that it lacks."""
    editor, changed = Editor(model), False
    for node in [node for node in model.graph if is_op(node, *_REWRITES)]:
        if all(is_static(value) for value in node.inputs if value is not None):
            add = Inserter(editor, node)
            add.replace_by(*(results := _REWRITES[node.op_type](add, node)))
            changed |= bool(results)
    return changed


def _dropout(add: Inserter, node: ir.Node) -> list[ir.Value]:
    if input_at(node, 2) is not None and ((training := constant(node.inputs[2])) is None or training.any()):
        return []
    return [add("Identity", node.inputs[0]), add.value(np.ones(static_shape(node.inputs[0]), bool))]


def _global_norm(add: Inserter, node: ir.Node) -> list[ir.Value]:
    power, axes = float(attribute(node, "p", 2)), [*range(2, len(static_shape(node.inputs[0])))]
    return [add("Pow", add("ReduceSum", add("Pow", add("Abs", node.inputs[0]), power), axes), 1 / power)]


def _reverse_sequences(add: Inserter, node: ir.Node) -> list[ir.Value]:
    shape, time = static_shape(node.inputs[0]), attribute(node, "time_axis", 0)
    steps = np.indices(shape[:2])[time]
    lengths = add("Unsqueeze", node.inputs[1], [time])
    places = add("Where", add("Less", steps, lengths), add("Sub", lengths, steps + 1), steps)
    spread = add("Expand", add("Reshape", places, [*shape[:2], *[1] * (len(shape) - 2)]), shape)
    return [add("GatherElements", node.inputs[0], spread, axis=time)]


def _quantized_layer(add: Inserter, node: ir.Node) -> list[ir.Value]:
    is_convolution, inputs = is_op(node, "QLinearConv"), node.inputs
    axis = 0 if is_convolution else -1
    operands = [add("DequantizeLinear", *inputs[:3]), add("DequantizeLinear", *inputs[3:6], axis=axis)]
    if input_at(node, 8) is not None:
        operands.append(add("Mul", add("Cast", inputs[8], to=ir.DataType.FLOAT), add("Mul", inputs[1], inputs[4])))
    options = {name: attr.value for name, attr in node.attributes.items()}
    return [add("QuantizeLinear", add("Conv" if is_convolution else "MatMul", *operands, **options), *inputs[6:8])]


def _blockwise(add: Inserter, node: ir.Node) -> list[ir.Value]:
    """Each value gets its block's scale, and is then converted with a scale of one."""
    if not (size := attribute(node, "block_size")) or constant(node.inputs[0]) is not None:
        return []
    axis, source, real = attribute(node, "axis", 1), node.inputs[0], ir.DataType.FLOAT
    blocks = np.arange(static_shape(source)[axis]) // size
    scale, *offsets = (add("Gather", add("Cast", one, to=real), blocks, axis=axis) for one in node.inputs[1:] if one)
    if is_op(node, "DequantizeLinear"):
        return [add("Mul", add("Sub", add("Cast", source, to=real), offsets[0] if offsets else 0.0), scale)]
    steps = add("Add", add("Round", add("Div", source, scale)), offsets[0] if offsets else 0.0)
    kind = node.outputs[0].dtype
    return [add("QuantizeLinear", steps, 1.0, np.zeros((), kind.numpy()))] if kind else []


def _pointwise_convolution(add: Inserter, node: ir.Node) -> list[ir.Value]:
    shape, kernel = static_shape(node.inputs[0]), static_shape(node.inputs[1])
    if len(shape) <= 2 + _MOST_SPATIAL_AXES or max(kernel[2:]) > 1 or not is_static(node.outputs[0]):
        return []
    if static_shape(node.outputs[0])[2:] != shape[2:] or any(attribute(node, "pads", ())):
        return []
    line, taps = add("Reshape", node.inputs[0], [*shape[:2], -1]), add("Reshape", node.inputs[1], [*kernel[:2], 1])
    result = add("Conv", line, taps, *node.inputs[2:], group=attribute(node, "group", 1))
    return [add("Reshape", result, static_shape(node.outputs[0]))]


def _scatter(add: Inserter, node: ir.Node) -> list[ir.Value]:
    """With constant indices: the first update of each place, then the second, and so on."""
    indices, shape = constant(node.inputs[1]), static_shape(node.inputs[0])
    if (reduction := attribute(node, "reduction")) not in _REDUCTIONS or indices is None:
        return []
    (op_type, neutral), flat = _REDUCTIONS[reduction], np.arange(math.prod(shape)).reshape(shape)
    where = [*np.moveaxis(indices, -1, 0)] if is_op(node, "ScatterND") else [*np.indices(indices.shape)]
    if is_op(node, "ScatterElements"):
        where[attribute(node, "axis", 0)] = indices
    places, result = flat[tuple(where)].ravel(), add("Identity", node.inputs[0])
    updates = add("Concat", add("Reshape", node.inputs[2], [-1]), add("CastLike", [neutral], result), axis=0)
    waiting = np.arange(places.size)
    while waiting.size:
        hit, first = np.unique(places[waiting], return_index=True)
        chosen = np.full(flat.size, places.size)
        chosen[hit], waiting = waiting[first], np.delete(waiting, first)
        result = add(op_type, result, add("Gather", updates, chosen.reshape(shape)))
    return [result]


def _batch_statistics(add: Inserter, node: ir.Node) -> list[ir.Value]:
    """A batch norm that was exported in training mode."""
    if not attribute(node, "training_mode"):
        return []
    (source, gain, shift, *running), rank = node.inputs, len(static_shape(node.inputs[0]))
    axes, spread, kept = [0, *range(2, rank)], [-1, *[1] * (rank - 2)], attribute(node, "momentum", 0.9)
    centred = add("Sub", source, mean := add("ReduceMean", source, axes))
    variance = add("ReduceMean", add("Mul", centred, centred), axes)
    plain = add("Div", centred, add("Sqrt", add("Add", variance, attribute(node, "epsilon", 1e-5))))
    results = [add("Add", add("Mul", plain, add("Reshape", gain, spread)), add("Reshape", shift, spread))]
    for old, new in zip(running, (mean, variance), strict=True):
        results.append(add("Add", add("Mul", old, kept), add("Mul", add("Reshape", new, [-1]), 1 - kept)))
    return results


def _optional(add: Inserter, node: ir.Node) -> list[ir.Value]:
    if (source := input_at(node, 0)) is None or not isinstance(source.type, ir.TensorType):
        return []
    return [source if is_op(node, "OptionalGetElement") else add.value(True)]


_REWRITES: dict[str, Callable[[Inserter, ir.Node], list[ir.Value]]] = {
    "BatchNormalization": _batch_statistics,
    "Conv": _pointwise_convolution,
    "Dropout": _dropout,
    "GlobalLpPool": _global_norm,
    "ReverseSequence": _reverse_sequences,
    **dict.fromkeys(("OptionalGetElement", "OptionalHasElement"), _optional),
    **dict.fromkeys(("QLinearConv", "QLinearMatMul"), _quantized_layer),
    **dict.fromkeys(("QuantizeLinear", "DequantizeLinear"), _blockwise),
    **dict.fromkeys(("ScatterElements", "ScatterND"), _scatter),
}
