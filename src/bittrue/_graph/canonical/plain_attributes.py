"""Remove attributes of newer opsets, such as `axes`, that ONNX Runtime's integer kernels and optimizers do not take."""

import numpy as np
import onnx_ir as ir

from bittrue._graph.core.access import attribute, constant, input_at, rank_of
from bittrue._graph.core.editing import Editor
from bittrue._graph.core.traits import is_op
from bittrue._support.arrays import Array


def normalize_attributes(editor: Editor, node: ir.Node) -> None:
    if is_op(node, "AveragePool") and set(attribute(node, "dilations", ())) == {1}:
        del node.attributes["dilations"]
    elif is_op(node, "Pad") and (rank := rank_of(node.inputs[0])):
        pads, axes = constant(input_at(node, 1)), constant(input_at(node, 3))
        if pads is not None and axes is not None:
            editor.set_input(node, 1, _on_all_axes(pads, axes, np.zeros((2, rank), np.int64)), f"{node.name}_pads")
            node.resize_inputs(3)
    elif is_op(node, "Resize") and "axes" in node.attributes and (rank := rank_of(node.inputs[0])):
        _resize_all_axes(editor, node, rank)


def _resize_all_axes(editor: Editor, node: ir.Node, rank: int) -> None:
    axes = np.array(attribute(node, "axes")) % rank
    region, scales, sizes = (constant(input_at(node, index)) for index in (1, 2, 3))
    if attribute(node, "keep_aspect_ratio_policy", "stretch") != "stretch":
        return  # the policy applies to exactly those axes
    if input_at(node, 1) is not None and (region is None or region.size):
        return
    if scales is not None and scales.size:
        editor.set_input(node, 2, _on_all_axes(scales, axes, np.ones((1, rank), np.float32)), f"{node.name}_scales")
    elif sizes is not None:
        others = editor.before(node, "Shape", node.inputs[:1], f"{node.name}_shape")
        places = editor.constant(f"{node.name}_axes", axes.astype(np.int64))
        node.replace_input_with(
            3, editor.before(node, "ScatterElements", [others, places, node.inputs[3]], f"{node.name}_sizes")
        )
    else:
        return
    del node.attributes["axes"]


def _on_all_axes(given: Array, axes: Array, neutral: Array) -> Array:
    neutral[:, axes] = given.reshape(len(neutral), -1)
    return neutral.ravel()
