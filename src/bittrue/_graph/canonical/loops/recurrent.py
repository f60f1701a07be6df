"""Replace a Loop or a Scan whose body is a recurrent cell by an LSTM, a GRU or an RNN."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from bittrue._graph.canonical.loops.cells import Cell, agrees, find_cell
from bittrue._graph.canonical.loops.counting import counted_rounds
from bittrue._graph.canonical.loops.terms import Source, Term, trace
from bittrue._graph.core.access import all_nodes, attribute, constant, is_static, rank_of, static_shape
from bittrue._graph.core.editing import Editor, prune
from bittrue._graph.core.insertion import Inserter
from bittrue._graph.core.traits import is_op
from bittrue._support import limits


@dataclass(frozen=True)
class _Walk:
    """How a loop goes through a sequence of [step, batch, feature]."""

    sequence: ir.Value
    row: ir.Value  # in the body
    backwards: bool
    carried: list[tuple[ir.Value, ir.Value, ir.Value]]  # the first value, and the body's input and output
    stacked: Sequence[ir.Value]  # the body's other outputs


def replace_recurrent_loops(model: ir.Model) -> bool:
    """False if there was none."""
    loops = [node for node in all_nodes(model.graph) if is_op(node, "Loop", "Scan") and _may_be_cell(node)]
    walks = {loop: _of_scan(loop) if is_op(loop, "Scan") else _of_loop(loop, model.opset_imports[""]) for loop in loops}
    if replaced := [loop for loop, walk in walks.items() if walk and _replace(Editor(model), loop, walk)]:
        prune(model.graph)
    return bool(replaced)


def _may_be_cell(loop: ir.Node) -> bool:
    return any(is_op(node, "Tanh") for node in attribute(loop, "body"))


def _of_scan(scan: ir.Node) -> _Walk | None:
    body, states = attribute(scan, "body"), len(scan.inputs) - 1
    options = ("input_axes", "output_axes", "output_directions")
    if attribute(scan, "num_scan_inputs") != 1 or any(any(attribute(scan, f"scan_{one}", ())) for one in options):
        return None
    *first, sequence = filter(None, scan.inputs)
    carried = [*zip(first, body.inputs, body.outputs, strict=False)]
    backwards = any(attribute(scan, "scan_input_directions", ()))
    return _Walk(sequence, body.inputs[-1], backwards, carried, body.outputs[states:])


def _of_loop(loop: ir.Node, opset: int) -> _Walk | None:
    body = attribute(loop, "body")
    carried = [*zip(filter(None, loop.inputs[2:]), body.inputs[2:], body.outputs[1:], strict=False)]
    unchanged = {before: first for first, before, after in carried if _is_copy(after, before)}
    rounds = counted_rounds(loop, opset, limits.UNROLLED_NODES)
    for node in (node for node in body if is_op(node, "Gather") and not attribute(node, "axis") and rounds):
        table, index = filter(None, node.inputs)
        places = [np.asarray(known.get(index, -1)).tolist() for known in rounds or ()]
        sequence, steps = unchanged.get(table, table), [*range(len(places))]
        is_whole = sequence.graph is not body and sequence.shape and sequence.shape[0] == len(steps)
        if is_whole and places in (steps, steps[::-1]):
            return _Walk(sequence, node.outputs[0], places != steps, carried, body.outputs[1 + len(carried) :])
    return None


def _is_copy(value: ir.Value | None, source: ir.Value) -> bool:
    maker = value.producer() if value is not None else None
    return value is source or (maker is not None and is_op(maker, "Identity") and _is_copy(maker.inputs[0], source))


def _width(*values: ir.Value) -> int:
    sizes = [value.shape[-1] for value in values if value.shape and value.dtype == ir.DataType.FLOAT]
    return next((size for size in sizes if isinstance(size, int)), 0)


def _replace(editor: Editor, loop: ir.Node, walk: _Walk) -> bool:
    states = {Source(): one for one in walk.carried if 2 in map(rank_of, one) and _width(*one)}
    row = Source()
    widths = {row: _width(walk.sequence, walk.row)} | {source: _width(*one) for source, one in states.items()}
    if rank_of(walk.sequence) != 3 or not widths[row]:
        return False
    terms = {walk.row: Term.of(row, widths[row])} | {one[1]: Term.of(at, widths[at]) for at, one in states.items()}
    sources = trace(attribute(loop, "body"), terms)
    updates = {source: terms[after] for source, (_, _, after) in states.items() if after in terms}
    if (found := find_cell(sources, row, widths, updates)) is None:
        return False
    (cell, probes), add = found, Inserter(editor, loop)
    sequence, *last = _layer(add, cell, walk, [states[source][0] for source in cell.states])
    results = []
    ends = [*walk.carried, *((None, None, after) for after in walk.stacked)]
    for output, (first, before, after) in zip(loop.outputs, ends, strict=False):
        same = [after in terms and agrees(terms[after], wanted, probes) for wanted in cell.step(probes)]
        if before is not None and _is_copy(after, before):
            results.append(add("Identity", first))
        elif first is not None and any(same):
            shape = [*static_shape(first)] if is_static(first) else add("Shape", first)
            results.append(add("Reshape", last[same.index(True)], shape))
        elif first is None and same[0] and rank_of(after) in (2, None):
            in_order = add("Slice", sequence, [-1], [-(2**62)], [0], [-1]) if walk.backwards else sequence
            results.append(add("Squeeze", in_order, [1]))
        elif output.uses() or output.is_graph_output():
            return False
        else:
            results.append(sequence)  # nothing reads it
    add.replace_by(*results)
    return True


def _layer(add: Inserter, cell: Cell, walk: _Walk, first: list[ir.Value]) -> Sequence[ir.Value]:
    weights, recurrent, biases = cell.parameters()
    options: dict[str, object] = {"linear_before_reset": 1} if cell.linear_before_reset else {}
    options |= {"hidden_size": recurrent.shape[-1]} | ({"direction": "reverse"} if walk.backwards else {})
    states = [None] * len(first) if all(map(_is_zero, first)) else [add("Unsqueeze", one, [0]) for one in first]
    return add.several(
        1 + len(first), cell.op_type, walk.sequence, weights, recurrent, biases, None, *states, **options
    )


def _is_zero(value: ir.Value) -> bool:
    if (maker := value.producer()) is not None and is_op(maker, "ConstantOfShape"):
        return "value" not in maker.attributes or not attribute(maker, "value").numpy().any()
    return (array := constant(value)) is not None and not array.any()
