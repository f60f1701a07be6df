"""Shorten the names that quantization adds, where they would be much of a small model's file."""

import onnx_ir as ir

from bittrue._graph.core.access import all_nodes, name_of
from bittrue._graph.core.editing import Editor
from bittrue._graph.core.serial import constant_bytes
from bittrue._graph.core.traits import Trait, has

_LEAST_BYTES, _LEAST_SHARE = 30_000, 0.1  # of names, and that against the constants; SINet's were half of its file


def shorten_names(lowered: ir.Model) -> None:
    """The user's own operators, tensors and weights keep theirs."""
    conversions = [node for node in all_nodes(lowered.graph) if has(node, Trait.QUANTIZES | Trait.DEQUANTIZES)]
    added: dict[ir.Value | None, None] = {}
    for node in conversions:
        is_inner = has(node, Trait.QUANTIZES) or (node.inputs[0] is not None and node.inputs[0].is_initializer())
        added |= dict.fromkeys(
            [*(one for one in node.inputs[1:] if one and one.is_initializer()), *node.outputs[:is_inner]]
        )
    values = [value for value in added if value is not None and not value.is_graph_output()]
    saved = sum(len(name_of(node)) for node in conversions) + sum(len(name_of(v)) * (1 + len(v.uses())) for v in values)
    if saved < max(_LEAST_BYTES, _LEAST_SHARE * constant_bytes(lowered)):
        return
    editor = Editor(lowered)
    for node in conversions:
        node.name = editor.node_names.fresh("q")
    for value in values:
        value.name = editor.value_names.fresh("q")
