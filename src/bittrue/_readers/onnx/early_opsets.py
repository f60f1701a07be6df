"""Bring a model of opset 1 to 6 up to 7, the first that ONNX Runtime runs and ONNX's converter handles well."""

import numpy as np
import onnx_ir as ir

from bittrue._graph.core.access import all_nodes, attribute, constant, rank_of
from bittrue._graph.core.editing import Editor
from bittrue._graph.core.insertion import Inserter
from bittrue._graph.core.naming import name_everything
from bittrue._graph.core.traits import is_op

_FIRST_RUNNABLE = 7
_DROPPED = ("consumed_inputs", "is_test", "broadcast", "output_sequence")
_BINARY = ("Add", "Sub", "Mul", "Div", "Pow", "And", "Or", "Xor", "Equal", "Greater", "Less")


def upgrade_early_opset(model: ir.Model) -> bool:
    """False if the model is newer."""
    if model.opset_imports.get("", _FIRST_RUNNABLE) >= _FIRST_RUNNABLE:
        return False
    name_everything(model)
    editor = Editor(model)
    for node in (node for node in all_nodes(model.graph) if not node.domain):
        _upgrade(Inserter(editor, node), node)
        for name in _DROPPED:
            node.attributes.pop(name, None)
    model.opset_imports[""] = _FIRST_RUNNABLE
    return True


def _upgrade(add: Inserter, node: ir.Node) -> None:
    attributes = node.attributes
    if is_op(node, *_BINARY) and "axis" in attributes:
        _align(add, node, attributes.pop("axis").as_int())
    elif is_op(node, "PRelu") and rank_of(node.inputs[1]) == 1 and np.size(np.asarray(constant(node.inputs[1]))) > 1:
        _align(add, node, 1)
    elif is_op(node, "Reshape") and "shape" in attributes:
        node.resize_inputs(2)
        node.replace_input_with(1, add.value(attributes.pop("shape").as_ints()))
    elif is_op(node, "Cast") and isinstance(attribute(node, "to"), str):
        attributes.add(ir.AttrInt64("to", ir.DataType[attribute(node, "to")]))
    elif is_op(node, "Concat"):
        attributes.add(ir.AttrInt64("axis", attribute(node, "axis", 1)))
    elif is_op(node, "Pad") and "paddings" in attributes:
        attributes.add(ir.AttrInt64s("pads", attributes.pop("paddings").as_ints()))
    elif is_op(node, "Upsample") and "height_scale" in attributes:
        factors = [attributes.pop(f"{side}_scale").as_float() for side in ("height", "width")]
        attributes.add(ir.AttrFloat32s("scales", [1.0, 1.0, *factors]))
        attributes.add(ir.AttrString("mode", attribute(node, "mode", "nearest").removeprefix("bi")))
    elif is_op(node, "Gemm"):
        node.replace_input_with(0, add("Flatten", node.inputs[0]))  # Caffe2 left that to the layer
    elif is_op(node, "BatchNormalization", "Dropout") and not any(value.uses() for value in node.outputs[1:]):
        node.resize_outputs(1)


def _align(add: Inserter, node: ir.Node, axis: int) -> None:
    """Give the second operand the trailing axes that broadcasting now needs."""
    first, second = (_rank(value) for value in node.inputs)
    if trailing := [*range(second, first - axis)]:
        node.replace_input_with(1, add("Unsqueeze", node.inputs[1], axes=trailing))


def _rank(value: ir.Value | None) -> int:
    """ONNX infers no shapes for these opsets, so the rank is followed back through the operators."""
    maker = value.producer() if value is not None else None
    if (rank := rank_of(value)) is not None or maker is None:
        return rank or 0
    if is_op(maker, "Constant"):
        return len(attribute(maker, "value").shape)
    if is_op(maker, "Reshape") and (shape := maker.inputs[1]) is not None:
        tensor = ir.convenience.get_const_tensor(shape)
        return tensor.size if tensor is not None else _rank(maker.inputs[0])
    if is_op(maker, "Gemm", "Flatten"):
        return 2
    if is_op(maker, "Conv", "ConvTranspose"):
        return _rank(maker.inputs[1])
    count = len(attribute(maker, "axes", ()))
    drops = is_op(maker, "Squeeze") or not attribute(maker, "keepdims", 1)
    return _rank(maker.inputs[0]) + (count if is_op(maker, "Unsqueeze") else -count * drops)
