"""Stable names that are unique across all scopes."""

from collections import Counter
from collections.abc import Sequence

import onnx_ir as ir

from bittrue._graph.core.access import all_nodes, all_values, name_of
from bittrue._graph.core.editing import Names


def name_everything(model: ir.Model) -> None:
    """Keep the user's names where they are unique. An unnamed node becomes `Conv_0`, `Conv_1` and so on."""
    interface = [*model.graph.inputs, *model.graph.outputs]
    values = list(dict.fromkeys([*interface, *all_values(model)]))
    # An output without a name or a reader is an optional one that was left out.
    values = [value for value in values if value.name or value.uses() or value.is_graph_output()]
    _make_unique(values, [name_of(value) or "value" for value in values])

    nodes = all_nodes(model.graph)
    numbers: Counter[str] = Counter()
    preferred_names = []
    for node in nodes:
        preferred_names.append(node.name or f"{node.op_type}_{numbers[node.op_type]}")
        numbers[node.op_type] += 1
    _make_unique(nodes, preferred_names)


def _make_unique(items: Sequence[ir.Value | ir.Node], preferred_names: list[str]) -> None:
    names = Names(name_of(item) for item in items)
    seen = {""}
    for item, preferred in zip(items, preferred_names, strict=True):
        if name_of(item) in seen:
            item.name = names.fresh(preferred)
        seen.add(name_of(item))
