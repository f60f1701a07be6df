"""Cut a model at named tensors, and suggest cuts that leave unsupported operators out."""

from collections.abc import Collection, Sequence

import onnx_ir as ir

from bittrue._graph.core.access import constant, name_of, reads, values_by_name
from bittrue._graph.core.editing import prune
from bittrue._graph.core.extract import ancestors, places
from bittrue._graph.core.shapes import infer_shapes
from bittrue._graph.patterns.layers import weight_values
from bittrue._support.errors import InputError, suggest


def cut_model(source: ir.Model, starts: Sequence[str], stops: Sequence[str]) -> ir.Model:
    """`stops` replace the outputs that depend on them, and `starts` the inputs that nothing needs any more."""
    model = source.clone()
    infer_shapes(model)
    graph = model.graph
    known = {name: one for name, one in values_by_name(model).items() if one.graph is graph and constant(one) is None}
    for name in (name for name in (*starts, *stops) if name not in known):
        raise InputError(f"The model has no tensor {name!r} to cut at. {suggest(name, known)}")
    for value in (known[name] for name in (*starts, *stops) if known[name].type is None):
        value.type = ir.TensorType(ir.DataType.FLOAT)  # behind an operator that ONNX cannot infer
    behind = _descendants(graph, [known[name] for name in stops])
    outputs = [*(known[name] for name in stops), *(value for value in graph.outputs if value not in behind)]
    graph.outputs.clear()
    graph.outputs.extend(dict.fromkeys(outputs))
    for old in (known[name] for name in dict.fromkeys(starts) if known[name].producer() is not None):
        if old.is_graph_output():
            raise InputError(f"The cut would leave nothing between {old.name!r} and itself. Start earlier.")
        name, old.name = name_of(old), f"{old.name}_cut_off"
        graph.inputs.append(new := ir.Value(name=name, type=old.type, shape=old.shape))
        old.replace_all_uses_with(new)
    prune(graph)
    for value in [value for value in graph.inputs if not value.uses() and not value.is_graph_output()]:
        if value.name in starts:
            raise InputError(f"No output of the cut model depends on {value.name!r}. Start earlier, or stop later.")
        graph.inputs.remove(value)
    return model


def cut_advice(graph: ir.Graph, unwanted: Collection[ir.Node], names: Collection[str]) -> tuple[list[str], list[str]]:
    """The start and stop tensors of a cut that excludes `unwanted` and keeps most of the weights, or two empty lists.

    `names` are the tensors of the user's own file, the only ones that a cut may name.
    """
    order = places(graph)

    def size(nodes: Collection[ir.Node]) -> int:
        return sum(array.size for node in nodes for array in map(constant, weight_values(node)) if array is not None)

    def before(node: ir.Node) -> set[ir.Node]:
        return {node, *ancestors(order, reads(node), ())}

    def after(node: ir.Node) -> set[ir.Node]:
        return {node, *filter(None, (value.producer() for value in _descendants(graph, node.outputs)))}

    front, back = set[ir.Node](), set[ir.Node]()
    for node in unwanted:
        if node not in front and node not in back:
            earlier, later = before(node), after(node)
            (front if size(earlier) < size(later) else back).update(earlier if size(earlier) < size(later) else later)
    while True:  # move the cut off tensors that only exist after a rewrite
        kept = [node for node in graph if node not in front and node not in back]
        starts = [value for node in kept for value in reads(node) if value.producer() in front]
        stops = [value for node in kept for value in node.outputs if not back.isdisjoint(value.consumers())]
        made = [value for value in (*starts, *stops) if value.name not in names]
        if not made:
            break
        for value in made:
            if value in starts:
                front.update(value.consumers())
            elif (producer := value.producer()) is not None:
                back.update(after(producer))
    if 2 * size(kept) <= size(order):
        return [], []
    return list(dict.fromkeys(map(name_of, starts))), list(dict.fromkeys(map(name_of, stops)))


def _descendants(graph: ir.Graph, values: Collection[ir.Value]) -> set[ir.Value]:
    found = set(values)
    for node in graph:
        if not found.isdisjoint(reads(node)):
            found.update(node.outputs)
    return found
