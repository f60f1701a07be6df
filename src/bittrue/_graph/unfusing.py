"""Spell out the layers inside ONNX Runtime's fused operators, so that they are quantized."""

from typing import Any

import numpy as np
import onnx_ir as ir

from bittrue._graph.access import all_nodes, attribute, constant, input_at, rank_of
from bittrue._graph.editing import Editor, retype
from bittrue._graph.traits import RUNTIME_DOMAIN

# What a fused activation's parameters mean, in order.
_PARAMETERS = {
    **dict.fromkeys(("Relu", "Sigmoid", "Tanh", "Softplus", "Softsign"), ()),
    **dict.fromkeys(("LeakyRelu", "Elu", "ThresholdedRelu"), ("alpha",)),
    "HardSigmoid": ("alpha", "beta"),
    "Selu": ("alpha", "gamma"),
}


def unfuse_layers(model: ir.Model) -> None:
    editor = Editor(model)
    for node in all_nodes(model.graph):
        if node.domain == RUNTIME_DOMAIN and node.op_type in _UNFUSERS:
            _UNFUSERS[node.op_type](editor, node)


def _convolution(editor: Editor, node: ir.Node) -> None:
    activation, numbers = attribute(node, "activation", ""), attribute(node, "activation_params", ())
    if activation == "Clip":
        limits = [editor.constant(f"{node.name}_limit", np.array(limit, np.float32)) for limit in numbers]
        editor.append_to(node.outputs[0], "Clip", *limits)
    elif not _activate(editor, node, dict(zip(_PARAMETERS.get(activation, ()), numbers, strict=False))):
        return
    if (residual := input_at(node, 3)) is not None:
        editor.append_to(node.outputs[0], "Add", residual)
    node.resize_inputs(min(len(node.inputs), 3))
    _make_standard(node, "Conv", "activation", "activation_params")


def _gemm(editor: Editor, node: ir.Node) -> None:
    names = _PARAMETERS.get(attribute(node, "activation", ""), ())
    if _activate(editor, node, {name: attribute(node, f"activation_{name}") for name in names}):
        _make_standard(node, "Gemm", *(name for name in node.attributes if name.startswith("activation")))


def _activate(editor: Editor, node: ir.Node, parameters: dict[str, Any]) -> bool:
    """Put the node's activation after it, if it is a known one."""
    if (activation := attribute(node, "activation", "")) in _PARAMETERS:
        editor.append_to(node.outputs[0], activation, **parameters)
    return not activation or activation in _PARAMETERS


def _product(editor: Editor, node: ir.Node) -> None:
    weights = constant(node.inputs[1])
    if weights is None or weights.ndim != 2:
        return
    if not any(attribute(node, name) for name in ("transA", "transBatchA", "transBatchB")):
        weights = (weights.T if attribute(node, "transB") else weights) * attribute(node, "alpha", 1.0)
        editor.set_input(node, 1, np.ascontiguousarray(weights), f"{node.name}_weight")
        _make_standard(node, "MatMul", *node.attributes)


def _attention(editor: Editor, node: ir.Node) -> None:
    """The projection becomes a layer, and the rest stays fused. Forms that only Attention has keep it whole."""
    source, weights, bias, mask, past, offsets = (input_at(node, index) for index in range(6))
    maker = None if mask is None else mask.producer()
    is_lengths = (
        maker is not None and maker.op_type == "EmbedLayerNormalization" and not attribute(node, "unidirectional")
    )
    if (matrix := constant(weights)) is None or past is not None or attribute(node, "do_rotary"):
        return
    if any(value.name for value in node.outputs[1:]) or not (mask is None or is_lengths or rank_of(mask) == 2):
        return
    joined = editor.before(node, "MatMul", [source, weights], f"{node.name}_qkv")
    joined = joined if bias is None else editor.before(node, "Add", [joined, bias], f"{node.name}_qkv_bias")
    widths = np.array(attribute(node, "qkv_hidden_sizes", [matrix.shape[1] // 3] * 3), np.int64)
    split = editor.node("Split", [joined, editor.constant(f"{node.name}_widths", widths)], f"{node.name}_split", axis=2)
    split.resize_outputs(3)
    for value, part in zip(split.outputs, "qkv", strict=True):
        value.name = editor.value_names.fresh(f"{node.name}_{part}")
    node.prepend(split)
    retype(node, "MultiHeadAttention")
    node.resize_inputs(6)
    node.resize_outputs(1)
    for index, operand in enumerate([*split.outputs, None, mask, offsets]):
        node.replace_input_with(index, operand)
    for name in node.attributes.keys() - {"num_heads", "scale", "mask_filter_value", "unidirectional"}:
        del node.attributes[name]


def _make_standard(node: ir.Node, op_type: str, *dropped: str) -> None:
    retype(node, op_type)
    node.domain = ""
    for name in dropped:
        node.attributes.pop(name, None)


_UNFUSERS = {
    "FusedConv": _convolution,
    "FusedGemm": _gemm,
    "FusedMatMul": _product,
    "TransposeMatMul": _product,
    "Attention": _attention,
}
