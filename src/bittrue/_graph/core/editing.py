"""Graph edits that keep names unique, and record the names of fused nodes so that recipes can still select them."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from bittrue._graph.core.access import all_nodes, all_values, name_of, reads, subgraphs
from bittrue._graph.core.annotations import Annotation
from bittrue._support.arrays import Array
from bittrue._support.files.mapping import mapping_of, release, spilled_if_large

_FORMER_NAMES = Annotation("former_names", list[str])
_FORMER_TYPE = Annotation("former_type", str)


class Names:
    """Generates unique names."""

    def __init__(self, taken: Iterable[str] = ()) -> None:
        self._taken = set(taken)
        self._next_suffix: dict[str, int] = {}

    def fresh(self, preferred: str) -> str:
        name = preferred
        while name in self._taken:
            self._next_suffix[preferred] = self._next_suffix.get(preferred, 0) + 1
            name = f"{preferred}_{self._next_suffix[preferred]}"
        self._taken.add(name)
        return name


class Editor:
    """Changes a model in place. All constants live in the main graph, where every scope can read them."""

    def __init__(self, model: ir.Model) -> None:
        self.model = model
        self.value_names = Names(map(name_of, all_values(model)))
        self.node_names = Names(map(name_of, all_nodes(model.graph)))

    def constant(self, name: str, array: Array) -> ir.Value:
        value = ir.Value(name=self.value_names.fresh(name))
        set_constant(value, array)
        self.model.graph.register_initializer(value)
        return value

    def node(self, op_type: str, inputs: Sequence[ir.Value | None], output: str, **attributes: Any) -> ir.Node:
        """Create a node with one output, without inserting it."""
        node = ir.node(op_type, inputs, attributes, name=self.node_names.fresh(output))
        node.outputs[0].name = self.value_names.fresh(output)
        return node

    def before(
        self, anchor: ir.Node, op_type: str, inputs: Sequence[ir.Value | None], output: str, **attributes: Any
    ) -> ir.Value:
        node = self.node(op_type, inputs, output, **attributes)
        anchor.prepend(node)
        return node.outputs[0]

    def place_after(self, value: ir.Value, node: ir.Node) -> None:
        if (producer := value.producer()) is not None:
            producer.append(node)
        else:
            assert value.graph is not None
            value.graph[0].prepend(node)

    def append_to(self, value: ir.Value, op_type: str, *operands: ir.Value, **attributes: Any) -> ir.Node:
        """Insert a node between a value and all its consumers.

        Its output takes the value's name, unless that is an input.
        """
        node = self.node(op_type, [None, *operands], f"{value.name}_{op_type.lower()}", **attributes)
        result, spare_name = node.outputs[0], node.outputs[0].name
        self.place_after(value, node)
        if value.producer() is not None:
            hand_over(value, result)
            value.name = spare_name
        else:
            for reader, index in list(value.uses()):
                reader.replace_input_with(index, result)
            result.type, result.shape = value.type, value.shape
        node.replace_input_with(0, value)
        return node

    def set_input(self, node: ir.Node, index: int, array: Array, name: str) -> None:
        """Give a node a constant input of its own, leaving other readers of the old one alone."""
        node.resize_inputs(max(len(node.inputs), index + 1))
        old = node.inputs[index]
        if old is not None and old.is_initializer() and len(old.uses()) == 1 and not old.is_graph_output():
            set_constant(old, array)
        else:
            node.replace_input_with(index, self.constant(name_of(old) if old is not None else name, array))


def set_constant(value: ir.Value, array: Array) -> None:
    """Set a constant's value. A large array that replaces a memory-mapped one is spilled to disk too."""
    old = value.const_value
    if isinstance(old, ir.Tensor) and mapping_of(old.numpy()) and (mapped := spilled_if_large(array)) is not array:
        array = mapped
        release(old.numpy())
    tensor = ir.tensor(np.asarray(array), name=value.name)
    value.const_value = tensor
    value.type, value.shape = ir.TensorType(tensor.dtype), ir.Shape(array.shape)


def hand_over(old: ir.Value, new: ir.Value) -> None:
    """Replace `old` by `new` in all consumers and graph outputs, and give `new` its name, type and shape."""
    old.replace_all_uses_with(new, replace_graph_outputs=True)
    new.name, new.type, new.shape, new.doc_string = old.name, old.type, old.shape, old.doc_string


def remove(node: ir.Node) -> None:
    assert node.graph is not None
    node.graph.remove(node, safe=True)


def absorb(keeper: ir.Node, follower: ir.Node) -> None:
    """Remove `follower`, which has been fused into `keeper`. Recipes can still name either."""
    remember(keeper, keeper)
    remember(keeper, follower)
    hand_over(follower.outputs[0], keeper.outputs[0])
    remove(follower)


def remember(node: ir.Node, *formers: ir.Node) -> None:
    """Record the names of `formers` as aliases of `node`. Each call copies the list, so pass a long chain at once."""
    names = dict.fromkeys(name for one in (node, *formers) for name in aliases(one))
    _FORMER_NAMES.set(node, list(names))


def retype(node: ir.Node, op_type: str) -> None:
    _FORMER_TYPE.set(node, node.op_type)
    node.op_type = op_type


def become(node: ir.Node, op_type: str, *inputs: ir.Value | None) -> None:
    """Change a node's type and inputs and clear its attributes. Its name and outputs stay."""
    retype(node, op_type)
    node.attributes.clear()
    node.resize_inputs(len(inputs))
    for index, value in enumerate(inputs):
        node.replace_input_with(index, value)


def aliases(node: ir.Node) -> list[str]:
    """Every name by which a user may know a node: its own, its outputs', and those it absorbed."""
    absorbed = _FORMER_NAMES.get(node) or []
    return [name for name in (name_of(node), *map(name_of, node.outputs), *absorbed) if name]


def op_types(node: ir.Node) -> list[str]:
    """A node's type, and the one it had in the user's file."""
    return [node.op_type, _FORMER_TYPE.get(node) or node.op_type]


def prune(graph: ir.Graph, spared: Sequence[ir.Value] = ()) -> None:
    """Remove the nodes and constants that neither a graph output nor one of `spared` depends on."""
    needed = {*graph.outputs, *spared}
    for node in reversed(list(graph)):
        if needed.isdisjoint(node.outputs):
            for inner in [node, *(inner for body in subgraphs(node) for inner in all_nodes(body))]:
                inner.resize_inputs(0)
            graph.remove(node)
            continue
        for body in subgraphs(node):
            prune(body, spared)
        needed.update(reads(node))
    for name, value in list(graph.initializers.items()):
        if value not in needed:
            del graph.initializers[name]
