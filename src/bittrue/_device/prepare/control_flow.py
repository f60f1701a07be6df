"""Inline branches with constant conditions and unroll loops of fixed length, so that their layers can be quantized."""

from collections.abc import Iterable, Sequence
from itertools import pairwise

import numpy as np
import onnx_ir as ir

from bittrue._graph.canonical.constants import gather_constants
from bittrue._graph.canonical.loops.counting import counted_rounds
from bittrue._graph.canonical.loops.recurrent import replace_recurrent_loops
from bittrue._graph.core.access import (
    all_nodes,
    attribute,
    constant,
    holds_indices,
    input_at,
    is_static,
    name_of,
    reads,
    static_shape,
)
from bittrue._graph.core.annotations import Annotation
from bittrue._graph.core.editing import Editor, prune, remember
from bittrue._graph.core.insertion import Inserter
from bittrue._graph.core.naming import name_everything
from bittrue._graph.core.traits import is_op
from bittrue._support import limits
from bittrue._support.arrays import Array, Tensors

_FIXED_SWITCHES = Annotation("fixed_switches", dict[str, bool | int])


def fix_switches(model: ir.Model, samples: Iterable[Tensors]) -> None:
    """Replace each scalar input that controls an If or a Loop by a constant, if all samples have the same value."""
    switches = {value for node in all_nodes(model.graph) for value in _deciding_inputs(node)}
    seen: dict[ir.Value, list[Array]] = {value: [] for value in model.graph.inputs if value in switches}
    for feeds in samples if seen else ():
        for value, arrays in seen.items():
            arrays.append(np.asarray(feeds[name_of(value)]))
    fixed = {}
    for value, (first, *others) in seen.items():
        if first.size == 1 and all(np.array_equal(first, other) for other in others):
            value.replace_all_uses_with(Editor(model).constant(f"{value.name}_fixed", first))
            fixed[name_of(value)] = first.item()
    if fixed:
        _FIXED_SWITCHES.set(model, fixed)


def fixed_switches(model: ir.Model) -> dict[str, int]:
    return _FIXED_SWITCHES.get(model) or {}


def _deciding_inputs(node: ir.Node) -> set[ir.Value]:
    """The model inputs that an If's condition or a Loop's length depends on, if all are scalar integers or flags."""
    waiting = list(filter(None, node.inputs[: 1 if is_op(node, "If") else 2 if is_op(node, "Loop") else 0]))
    visited = set[ir.Value]()
    while waiting:
        if (value := waiting.pop()) not in visited and constant(value) is None:
            visited.add(value)
            waiting += reads(maker) if (maker := value.producer()) is not None else []
    inputs = {value for value in visited if value.producer() is None}
    are_flags = all((holds_indices(one) or one.dtype == ir.DataType.BOOL) and _is_single(one) for one in inputs)
    return inputs if are_flags and not any(one.is_graph_output() for one in inputs) else set()


def _is_single(value: ir.Value) -> bool:
    return value.shape is not None and all(size == 1 for size in value.shape)


def flatten_control_flow(model: ir.Model) -> bool:
    """Inline each branch with a constant condition and unroll each loop of fixed length. False if there was none."""
    if replace_recurrent_loops(model):
        return True
    editor = Editor(model)
    for node in reversed(all_nodes(model.graph)):  # an owner first, which may drop the nodes inside it
        flatten = None if node.domain else _FLATTENERS.get(node.op_type)
        if flatten is not None and (results := flatten(add := _Paster(editor, node), node)) is not None:
            add.replace_by(*results)
            prune(model.graph)
            name_everything(model)
            gather_constants(model)
            flatten_control_flow(model)
            return True
    return False


class _Paster(Inserter):
    """Also inserts copies of subgraphs."""

    def paste(self, body: ir.Graph, arguments: Sequence[ir.Value | Array]) -> list[ir.Value]:
        copy = body.clone(allow_outer_scope_values=True)
        outputs, nodes = list(copy.outputs), list(copy)
        copy.outputs.clear()
        bound = dict(zip(copy.inputs, map(self.value, arguments), strict=True))
        bound |= {one: self.value(array) for one in copy.initializers.values() if (array := constant(one)) is not None}
        for formal, actual in bound.items():
            formal.replace_all_uses_with(actual)
        copy.remove(nodes)
        self._anchor.prepend(nodes)
        for node in nodes:
            remember(node, self._anchor)
        return [bound.get(value, value) for value in outputs]

    def stacked(self, steps: Sequence[ir.Value], axis: int) -> ir.Value:
        return self("Concat", *(self("Unsqueeze", step, [axis]) for step in steps), axis=axis)

    def count_rounds(self, body: ir.Graph) -> int:
        return len(counted_rounds(self._anchor, self._editor.model.opset_imports[""], _most_rounds(body)) or ())


def _branch(add: _Paster, node: ir.Node) -> list[ir.Value] | None:
    if (condition := constant(node.inputs[0])) is None:
        return None
    return add.paste(attribute(node, "then_branch" if condition.all() else "else_branch"), [])


def _loop(add: _Paster, node: ir.Node) -> list[ir.Value] | None:
    body, carried, steps = attribute(node, "body"), list(filter(None, node.inputs[2:])), []
    for step in range(add.count_rounds(body)):
        _, *results = add.paste(body, [np.array(step), np.array(True), *carried])
        steps.append(results[len(carried) :])
        carried = results[: len(carried)]
    return [*carried, *(add.stacked(rows, 0) for rows in zip(*steps, strict=True))] if steps else None


def _scan(add: _Paster, node: ir.Node) -> list[ir.Value] | None:
    body, split = attribute(node, "body"), len(node.inputs) - attribute(node, "num_scan_inputs")
    carried, scanned = list(filter(None, node.inputs[:split])), list(filter(None, node.inputs[split:]))

    def settings(side: str, count: int) -> list[tuple[int, int]]:
        axes, directions = (attribute(node, f"scan_{side}_{what}", [0] * count) for what in ("axes", "directions"))
        return list(zip(axes, directions, strict=True))

    inputs, outputs = settings("input", len(scanned)), settings("output", len(node.outputs) - split)
    if not is_static(scanned[0]) or (count := static_shape(scanned[0])[inputs[0][0]]) > _most_rounds(body):
        return None
    steps = []
    for step in range(count):
        slices = [
            add("Gather", value, count - 1 - step if backwards else step, axis=axis)
            for value, (axis, backwards) in zip(scanned, inputs, strict=True)
        ]
        results = add.paste(body, [*carried, *slices])
        steps.append(results[split:])
        carried = results[:split]
    columns = zip(zip(*steps, strict=True), outputs, strict=True)
    return [*carried, *(add.stacked(rows[:: -1 if backwards else 1], axis) for rows, (axis, backwards) in columns)]


def _most_rounds(body: ir.Graph) -> int:
    return limits.UNROLLED_NODES // max(len(all_nodes(body)), 1)


def _elements(add: _Paster, sequence: ir.Value | None) -> list[ir.Value] | None:
    """The tensors of a sequence, if constants tell which they are."""
    edits = []
    while (maker := sequence.producer() if sequence is not None else None) is not None:
        if not is_op(maker, "Identity", "SequenceInsert", "SequenceErase"):
            break
        sequence = maker.inputs[0]
        edits += [] if is_op(maker, "Identity") else [maker]
    if maker is None or (found := _first_elements(add, maker)) is None:
        return None
    for edit in reversed(edits):
        tensor = edit.inputs[1] if is_op(edit, "SequenceInsert") else None
        if (place := constant(stated := input_at(edit, 1 if tensor is None else 2))) is None and stated is not None:
            return None
        if tensor is None:
            del found[-1 if place is None else place.item()]
        else:
            found.insert(len(found) if place is None else place.item(), tensor)
    return found


def _first_elements(add: _Paster, maker: ir.Node) -> list[ir.Value] | None:
    if is_op(maker, "SequenceEmpty", "SequenceConstruct"):
        return list(filter(None, maker.inputs))
    whole, axis, sizes = input_at(maker, 0), attribute(maker, "axis", 0), constant(input_at(maker, 1))
    if not is_op(maker, "SplitToSequence") or whole is None or not is_static(whole):
        return None
    length = static_shape(whole)[axis]
    if input_at(maker, 1) is None:
        return [
            add("Gather", whole, [at] if attribute(maker, "keepdims", 1) else at, axis=axis) for at in range(length)
        ]
    if sizes is None:
        return None
    starts = [0, *np.cumsum(sizes).tolist()] if sizes.ndim else [*range(0, length, sizes.item()), length]
    return [add("Slice", whole, [start], [end], [axis]) for start, end in pairwise(starts)]


def _read_sequence(add: _Paster, node: ir.Node) -> list[ir.Value] | None:
    if not (tensors := _elements(add, node.inputs[0])):
        return None
    if is_op(node, "SequenceAt"):
        return None if (place := constant(node.inputs[1])) is None else [tensors[place.item()]]
    if is_op(node, "SequenceLength"):
        return [add.value(len(tensors))]
    axis = attribute(node, "axis")
    return [add.stacked(tensors, axis) if attribute(node, "new_axis") else add("Concat", *tensors, axis=axis)]


_FLATTENERS = {"If": _branch, "Loop": _loop, "Scan": _scan}
_FLATTENERS |= dict.fromkeys(("ConcatFromSequence", "SequenceAt", "SequenceLength"), _read_sequence)
