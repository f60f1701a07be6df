"""Insert no-op operators where ONNX Runtime's optimizer would break a valid quantized graph."""

import onnx_ir as ir

from bittrue._graph.core.access import attribute, input_at, rank_of, sole_reader
from bittrue._graph.core.editing import Editor
from bittrue._graph.core.traits import Kind, is_op, kind_of


def fence_off_input(editor: Editor, node: ir.Node) -> None:
    """Put a 1x1 pooling before a Resize, Pad or AveragePool that the NHWC rewrite or QDQ fusion gets wrong."""
    is_mishandled = (
        (is_op(node, "Resize") and (attribute(node, "mode") == "cubic" or "axes" in node.attributes))
        or (is_op(node, "Pad") and input_at(node, 3) is not None)
        or (is_op(node, "AveragePool") and "dilations" in node.attributes)
    )
    if is_mishandled and (source := node.inputs[0]) is not None and source.dtype == ir.DataType.FLOAT:
        rank = rank_of(source) or len(attribute(node, "kernel_shape", ())) + 2
        if 3 <= rank <= 5:
            window = [1] * (rank - 2)
            node.replace_input_with(
                0, editor.before(node, "AveragePool", [source], f"{node.name}_in", kernel_shape=window)
            )


def fence_off_clamp(editor: Editor, layer: ir.Node) -> None:
    """Hide a following clamp behind a one-input Sum. With no quantizer after it, the layer would run in float."""
    if is_op(sole_reader(layer.outputs[0]), "Relu", "Clip"):
        editor.append_to(layer.outputs[0], "Sum")


def fenced_off_indices(editor: Editor, reader: ir.Node, value: ir.Value) -> ir.Value:
    """Stop the optimizer from moving a quantizer before a MaxPool with indices, which ties would then change."""
    node = value.producer()
    while node is not None and kind_of(node) is Kind.MOVE and node.inputs[0] is not None:
        if is_op(node, "MaxPool") and len(node.outputs) > 1:
            return editor.before(reader, "Sum", [value], f"{value.name}_copy")
        node = node.inputs[0].producer()
    return value
