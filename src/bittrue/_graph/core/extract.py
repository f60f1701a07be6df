"""Extract some of a model's nodes as a model of their own."""

from collections.abc import Collection, Iterable, Mapping, Sequence

import onnx_ir as ir

from bittrue._graph.core.access import reads


def places(graph: ir.Graph) -> dict[ir.Node, int]:
    return {node: at for at, node in enumerate(graph)}


def ancestors(order: Mapping[ir.Node, int], outputs: Iterable[ir.Value], given: Collection[ir.Value]) -> list[ir.Node]:
    """The nodes that compute `outputs` from `given`, in execution order. `order` comes from `places`."""
    found: set[ir.Node] = set()
    waiting = list(outputs)
    while waiting:
        value = waiting.pop()
        node = value.producer()
        if node is not None and node not in found and value not in given:
            found.add(node)
            waiting += reads(node)
    return sorted((node for node in found if node in order), key=order.__getitem__)


def extract(model: ir.Model, nodes: Sequence[ir.Node], outputs: Sequence[ir.Value]) -> ir.Model:
    """Copy `nodes` into a new model. Each value that they read from outside becomes an input of the same name."""
    inside = {value for node in nodes for value in node.outputs}
    needed = dict.fromkeys([*(value for node in nodes for value in reads(node)), *outputs])
    outside = [value for value in needed if value not in inside]
    view = ir.GraphView(
        [value for value in outside if not value.is_initializer()],
        outputs,
        nodes=nodes,
        initializers=[value for value in outside if value.is_initializer()],
        opset_imports=dict(model.opset_imports),
        name="piece",
    )
    return ir.Model(view.clone(), ir_version=model.ir_version)
