"""Read any tensors of a graph while the runtime computes them, inside branches and loops too."""

from collections.abc import Iterable, Mapping

import onnx_ir as ir

from bittrue._execution.layerwise import open_model
from bittrue._execution.session import Optimization, uncomputable
from bittrue._graph.core.access import all_nodes, name_of, subgraphs, values_by_name
from bittrue._graph.core.editing import Editor, hand_over, prune
from bittrue._graph.core.traits import Trait, has
from bittrue._support.arrays import Array

Tapped = dict[str, list[Array]]


class Taps:
    """Gives a list for each tensor: empty if its branch was not taken, and with an entry for each loop iteration.

    A tensor that cannot be reached, inside a Scan or behind an unknown operator, always comes empty.
    """

    def __init__(self, model: ir.Model, names: Iterable[str], optimization: Optimization = "float") -> None:
        self._names = list(dict.fromkeys(names))
        self._outputs: dict[str, str] = {}
        model = model.clone()
        values, blocked, editor = values_by_name(model), uncomputable(model), Editor(model)
        owners = {body: node for node in all_nodes(model.graph) for body in subgraphs(node)}
        outputs = []
        for name in self._names:
            value = values[name]
            if name in blocked or value in model.graph.inputs:
                continue
            exposed = value if value.graph is model.graph else _collect(editor, value, owners)
            if exposed is not None:
                outputs.append(exposed)
                self._outputs[name] = name_of(exposed)
        model.graph.outputs.clear()
        model.graph.outputs.extend(outputs)
        prune(model.graph)
        self._session = open_model(model, optimization) if outputs else None

    def run(self, feeds: Mapping[str, Array]) -> Tapped:
        results = self._session.run(feeds) if self._session else {}
        tapped = {}
        for name in self._names:
            found = results[self._outputs[name]] if name in self._outputs else feeds.get(name, [])
            tapped[name] = found if isinstance(found, list) else [found]
        return tapped


def _collect(editor: Editor, value: ir.Value, owners: Mapping[ir.Graph, ir.Node]) -> ir.Value | None:
    """Thread a sequence from the main graph down to `value` and back. Its entries may differ in shape."""
    path: list[ir.Graph] = []
    graph = value.graph
    while isinstance(graph, ir.Graph) and graph in owners:
        path.insert(0, graph)
        graph = owners[graph].graph
    if not all(has(owners[body], Trait.PASSES_SEQUENCES) for body in path):
        return None
    dtype = value.dtype or ir.DataType.FLOAT
    sequence_type = ir.SequenceType(ir.TensorType(dtype))

    def fresh() -> ir.Value:
        return ir.Value(name=editor.value_names.fresh(f"{value.name}_seen"), type=sequence_type)

    def at_end(body: ir.Graph, op_type: str, *inputs: ir.Value) -> ir.Value:
        node = editor.node(op_type, inputs, f"{value.name}_seen")
        node.outputs[0].type = sequence_type
        body.append(node)
        return node.outputs[0]

    def thread(depth: int, sequence: ir.Value) -> ir.Value:
        if depth == len(path):
            return at_end(path[-1], "SequenceInsert", sequence, value)
        body, owner = path[depth], owners[path[depth]]
        position = len(owner.outputs)
        if has(owner, Trait.BRANCHES):
            for branch in subgraphs(owner):
                branch.outputs.append(
                    thread(depth + 1, sequence) if branch is body else at_end(branch, "Identity", sequence)
                )
        else:
            position = len(owner.inputs) - 2  # carried values come before the stacked ones
            owner.resize_inputs(len(owner.inputs) + 1)
            owner.replace_input_with(len(owner.inputs) - 1, sequence)
            body.inputs.append(fresh())
            body.outputs.insert(position + 1, thread(depth + 1, body.inputs[-1]))
        return _insert_output(owner, position, fresh())

    start = editor.before(owners[path[0]], "SequenceEmpty", [], f"{value.name}_seen", dtype=dtype)
    return thread(0, start)


def _insert_output(node: ir.Node, position: int, template: ir.Value) -> ir.Value:
    node.resize_outputs(len(node.outputs) + 1)
    for index in range(len(node.outputs) - 1, position, -1):
        hand_over(node.outputs[index - 1], node.outputs[index])
    output = node.outputs[position]
    output.name, output.type, output.shape = template.name, template.type, None
    return output
