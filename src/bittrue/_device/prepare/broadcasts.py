"""Rewrite Expand, Tile and constant masks with operators that have integer kernels."""

import math

import numpy as np
import onnx_ir as ir

from bittrue._graph.core.access import attribute, constant, is_static, name_of, sole_reader, static_shape
from bittrue._graph.core.editing import Editor, become
from bittrue._graph.core.insertion import Inserter
from bittrue._graph.core.traits import is_op

_BROADCASTING = ("Add", "Sub", "Mul", "Div", "And", "Or", "Not", "Where")
_MASKED = -1000  # a logit under this is a mask's
_NO_CHANCE = -1e9
_LEAK = 6  # masked places get at most exp(-this) of a row together, which is under an 8-bit step


def broadcast_late(model: ir.Model) -> None:
    """Let an elementwise operator read what an Expand or a Tile repeats, and repeat its result if need be."""
    editor = Editor(model)
    for node in [node for node in model.graph if is_op(node, *_BROADCASTING)]:
        operands = [_unrepeated(value) for value in node.inputs if value is not None]
        if operands == [*node.inputs] or not all(map(is_static, (*operands, *node.outputs))):
            continue
        result, shape = node.outputs[0], np.broadcast_shapes(*map(static_shape, operands))
        for index, operand in enumerate(operands):
            node.replace_input_with(index, operand)
        if shape != static_shape(result):
            editor.append_to(result, "Expand", editor.constant(f"{node.name}_sizes", np.array(static_shape(result))))
            result.shape = ir.Shape(shape)


def _unrepeated(value: ir.Value) -> ir.Value:
    maker = value.producer()
    source = maker.inputs[0] if maker is not None and is_op(maker, "Expand", "Tile") else None
    if source is None or not (is_static(source) and is_static(value)):
        return value
    pairs = zip(static_shape(source)[::-1], static_shape(value)[::-1], strict=False)
    return _unrepeated(source) if all(old in (1, new) for old, new in pairs) else value


def repeat_by_concat(add: Inserter, node: ir.Node) -> None:
    """By doubling, so that no Concat has many inputs."""
    value, wanted = node.inputs[0], static_shape(node.outputs[0])
    if value is None or value.dtype != ir.DataType.FLOAT:
        return
    shape = (1,) * (len(wanted) - len(static_shape(value))) + static_shape(value)
    value = value if shape == static_shape(value) else add("Reshape", value, shape)
    for axis, count in enumerate(np.floor_divide(wanted, shape).tolist()):
        once = value
        for bit in f"{count:b}"[1:]:
            value = add("Concat", value, value, *[once] * int(bit), axis=axis)
    become(node, "Identity", value)


def mask_by_arithmetic(add: Inserter, node: ir.Node) -> None:
    """Before a Softmax, a constant mask becomes `x * kept + fill`. `soften_mask` then makes the fill small."""
    if not is_op(sole_reader(node.outputs[0]), "Softmax"):
        return
    *tests, first, second = (constant(value) for value in node.inputs)
    if (fill := second if first is None else first) is None or (first is None) == (second is None):
        return
    source = node.inputs[-2 if first is None else -1]
    if tests and (tests[0] is None or fill.max() > _MASKED):
        return
    fill = np.where(tests[0] == (second is None), fill, 0) if tests else fill
    if source is not None and fill.min() < _MASKED and source.shape == node.outputs[0].shape:
        kept = add("Mul", source, (fill > _MASKED).astype(np.float32))
        become(node, "Add", kept, add.value(np.where(fill > _MASKED, fill, _NO_CHANCE).astype(np.float32)))


def masked_logits(model: ir.Model) -> dict[str, ir.Node]:
    """The Add of each mask, by the name of the logits that it reads."""
    adders = [node for node in model.graph if is_op(node, "Add") and is_op(sole_reader(node.outputs[0]), "Softmax")]
    masks = [node for node in adders if (fill := constant(node.inputs[1])) is not None and fill.min() == _NO_CHANCE]
    return {name_of(node.inputs[0] or node): node for node in masks}


def soften_mask(editor: Editor, node: ir.Node, lowest: float) -> None:
    """Fill with just enough below the lowest logit, so that one scale holds both."""
    fill, softmax = np.asarray(constant(node.inputs[1])), sole_reader(node.outputs[0]) or node
    lowest += float(fill.min(where=fill > _MASKED, initial=0))
    length = static_shape(node.outputs[0])[attribute(softmax, "axis", -1)]
    editor.set_input(node, 1, np.maximum(fill, np.float32(lowest - _LEAK - math.log(length))), f"{node.name}_mask")
