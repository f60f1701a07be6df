"""Inline branches with constant conditions and unroll loops of fixed length, so that their layers can be quantized."""

from collections.abc import Iterable, Sequence

import numpy as np
import onnx_ir as ir

from bittrue._graph.canonical.constants import gather_constants
from bittrue._graph.core.access import (
    all_nodes,
    attribute,
    constant,
    holds_indices,
    input_at,
    is_static,
    name_of,
    reads,
)
from bittrue._graph.core.annotations import Annotation
from bittrue._graph.core.editing import Editor, hand_over, prune, remember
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
    for node in reversed(all_nodes(model.graph)):  # an owner first, which may drop the nodes inside it
        flatten = None if node.domain else _FLATTENERS.get(node.op_type)
        if flatten is not None and (results := flatten(paster := _Paster(Editor(model), node), node)) is not None:
            for value, result in zip(node.outputs, results, strict=True):
                if value.name:
                    hand_over(value, paster.add("Identity", result))
            prune(model.graph)
            name_everything(model)
            gather_constants(model)
            flatten_control_flow(model)
            return True
    return False


class _Paster:
    """Inserts nodes, and copies of subgraphs, before the control-flow node that they replace."""

    def __init__(self, editor: Editor, owner: ir.Node) -> None:
        self._editor, self._owner = editor, owner

    def add(self, op_type: str, *inputs: ir.Value | Array, **attributes: int) -> ir.Value:
        name = f"{self._owner.name}_{op_type.lower()}"
        return self._editor.before(self._owner, op_type, list(map(self._value, inputs)), name, **attributes)

    def paste(self, body: ir.Graph, arguments: Sequence[ir.Value | Array]) -> list[ir.Value]:
        copy = body.clone(allow_outer_scope_values=True)
        outputs, nodes = list(copy.outputs), list(copy)
        copy.outputs.clear()
        bound = dict(zip(copy.inputs, map(self._value, arguments), strict=True))
        bound |= {one: self._value(array) for one in copy.initializers.values() if (array := constant(one)) is not None}
        for formal, actual in bound.items():
            formal.replace_all_uses_with(actual)
        copy.remove(nodes)
        self._owner.prepend(nodes)
        for node in nodes:
            remember(node, self._owner)
        return [bound.get(value, value) for value in outputs]

    def stacked(self, steps: Sequence[ir.Value], axis: int) -> ir.Value:
        return self.add("Concat", *(self.add("Unsqueeze", step, np.array([axis])) for step in steps), axis=axis)

    def _value(self, one: ir.Value | Array) -> ir.Value:
        return one if isinstance(one, ir.Value) else self._editor.constant(f"{self._owner.name}_constant", one)


def _branch(paster: _Paster, node: ir.Node) -> list[ir.Value] | None:
    if (condition := constant(node.inputs[0])) is None:
        return None
    return paster.paste(attribute(node, "then_branch" if condition.all() else "else_branch"), [])


def _loop(paster: _Paster, node: ir.Node) -> list[ir.Value] | None:
    body, count, carried = attribute(node, "body"), constant(input_at(node, 0)), list(filter(None, node.inputs[2:]))
    conditions = [] if input_at(node, 1) is None else [node.inputs[1], body.outputs[0]]
    if count is None or not _is_short(body, count.item()) or not all(_is_true(one, body) for one in conditions):
        return None
    steps = []
    for step in range(count.item()):
        _, *results = paster.paste(body, [np.array(step), np.array(True), *carried])
        steps.append(results[len(carried) :])
        carried = results[: len(carried)]
    return [*carried, *(paster.stacked(rows, 0) for rows in zip(*steps, strict=True))]


def _is_true(value: ir.Value | None, body: ir.Graph) -> bool:
    """Whether a loop's condition holds in every iteration, given that it holds in the first."""
    if value is None or value is body.inputs[1]:
        return True
    if (maker := value.producer()) is not None and is_op(maker, "Identity", "Cast"):
        return _is_true(maker.inputs[0], body)
    tensor = ir.convenience.get_const_tensor(value)
    return tensor is not None and bool(tensor.numpy().all())


def _scan(paster: _Paster, node: ir.Node) -> list[ir.Value] | None:
    body, split = attribute(node, "body"), len(node.inputs) - attribute(node, "num_scan_inputs")
    carried, scanned = list(filter(None, node.inputs[:split])), list(filter(None, node.inputs[split:]))

    def settings(side: str, count: int) -> list[tuple[int, int]]:
        axes, directions = (attribute(node, f"scan_{side}_{what}", [0] * count) for what in ("axes", "directions"))
        return list(zip(axes, directions, strict=True))

    inputs, outputs = settings("input", len(scanned)), settings("output", len(node.outputs) - split)
    if not is_static(scanned[0]) or not _is_short(body, count := scanned[0].shape.numpy()[inputs[0][0]]):  # type: ignore[union-attr]
        return None
    steps = []
    for step in range(count):
        slices = [
            paster.add("Gather", value, np.array(count - 1 - step if backwards else step), axis=axis)
            for value, (axis, backwards) in zip(scanned, inputs, strict=True)
        ]
        results = paster.paste(body, [*carried, *slices])
        steps.append(results[split:])
        carried = results[:split]
    columns = zip(zip(*steps, strict=True), outputs, strict=True)
    return [*carried, *(paster.stacked(rows[:: -1 if backwards else 1], axis) for rows, (axis, backwards) in columns)]


def _is_short(body: ir.Graph, steps: int) -> bool:
    return 0 < steps * max(len(all_nodes(body)), 1) <= limits.UNROLLED_NODES


_FLATTENERS = {"If": _branch, "Loop": _loop, "Scan": _scan}
