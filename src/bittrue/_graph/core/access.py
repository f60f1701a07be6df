"""Read-only queries on nodes and values. Names in a canonical graph are unique across all scopes, so they are keys."""

from collections.abc import Iterator
from typing import Any

import onnx_ir as ir

from bittrue._support.arrays import Array


def name_of(item: ir.Value | ir.Node) -> str:
    return item.name or ""


def input_at(node: ir.Node, index: int) -> ir.Value | None:
    return node.inputs[index] if index < len(node.inputs) else None


def constant(value: ir.Value | None) -> Array | None:
    if value is None or value.const_value is None:
        return None
    return value.const_value.numpy()


def attribute(node: ir.Node, name: str, default: Any = None) -> Any:
    return node.attributes[name].value if name in node.attributes else default


def rank_of(value: ir.Value | None) -> int | None:
    return None if value is None or value.shape is None else len(value.shape)


def holds_indices(value: ir.Value) -> bool:
    return value.dtype in (ir.DataType.INT32, ir.DataType.INT64)


def is_static(value: ir.Value) -> bool:
    return value.shape is not None and all(isinstance(size, int) and size > 0 for size in value.shape)


def static_shape(value: ir.Value | None) -> tuple[int, ...]:
    assert value is not None
    assert value.shape is not None
    return tuple(value.shape.numpy())


def reduces_nothing(node: ir.Node) -> bool:
    """Whether a reduction is a no-op: it has `noop_with_empty_axes` and names no axis."""
    axes = input_at(node, 1)
    return bool(attribute(node, "noop_with_empty_axes")) and (axes is None or axes.shape == ir.Shape([0]))


def sole_reader(value: ir.Value) -> ir.Node | None:
    """The only node that uses a value, if it is in the same scope and no graph returns the value."""
    uses = value.uses()
    if len(uses) != 1 or value.is_graph_output():
        return None
    reader = next(iter(uses)).node
    return reader if reader.graph is value.graph else None


def subgraphs(node: ir.Node) -> Iterator[ir.Graph]:
    for attr in node.attributes.values():
        if attr.type == ir.AttributeType.GRAPH:
            yield attr.as_graph()
        elif attr.type == ir.AttributeType.GRAPHS:
            yield from attr.as_graphs()


def all_nodes(graph: ir.Graph) -> list[ir.Node]:
    """Nodes in execution order; the nodes of a branch or loop body come just before their owner."""
    nodes: list[ir.Node] = []
    for node in graph:
        for body in subgraphs(node):
            nodes += all_nodes(body)
        nodes.append(node)
    return nodes


def all_values(model: ir.Model) -> Iterator[ir.Value]:
    for graph in model.graphs():
        yield from graph.inputs
        yield from graph.initializers.values()
        for node in graph:
            yield from node.outputs


def values_by_name(model: ir.Model) -> dict[str, ir.Value]:
    return {name_of(value): value for value in all_values(model) if value.name}


def reads(node: ir.Node) -> list[ir.Value]:
    """All values that a node depends on: its inputs, and the outer values that its subgraphs use."""
    values = [value for value in node.inputs if value is not None]
    for body in subgraphs(node):
        values += [value for inner in body for value in reads(inner) if value.graph is not body]
    return values
