"""Read a WHILE that only counts, as Keras writes its recurrent layers, into a Loop."""

from collections.abc import Callable
from typing import Any

import numpy as np
import onnx_ir as ir

from bittrue._graph.canonical.form import canonicalize
from bittrue._graph.core.access import attribute, constant, name_of
from bittrue._graph.core.editing import prune
from bittrue._graph.core.traits import is_op
from bittrue._readers.tflite.builder import GraphBuilder, Operator
from bittrue._support import limits
from bittrue._tflite.layers import while_rounds

_MOST_ROUNDS = 256  # a device takes a recurrent layer of so many steps


def convert_while(graph: GraphBuilder, op: Operator, flat: Any, convert: Callable[[GraphBuilder], bool]) -> bool:
    """`convert` adds the operators that a builder's outputs need. False if the WHILE must pass through."""
    rounds, body = while_rounds(flat, flat.subgraphs[0], op.stored), graph.subgraph(op.options.bodySubgraphIndex)
    touched = [index for one in body.operators for index in one.outputs]
    if not rounds or rounds > _MOST_ROUNDS or any(map(body.is_quantized, touched)):
        return False
    rows = {at: row for at in range(len(op.inputs)) if (row := _appended_row(graph, op, body, at, rounds)) is not None}
    places = [at for at in range(len(op.inputs)) if at not in rows]
    body.outputs = [*(body.outputs[at] for at in places), *rows.values()]
    if not convert(body):
        return False
    prune(steps := body.finish().graph)
    if any(steps.inputs[at].uses() for at in rows):
        return False
    number, going = (ir.Value(type=ir.TensorType(ir.DataType[kind]), shape=ir.Shape([])) for kind in ("INT64", "BOOL"))
    carried = [steps.inputs[at] for at in places]
    steps.inputs.clear()
    steps.inputs.extend([number, going, *carried])
    written = dict(zip(dict.fromkeys(body.outputs), steps.outputs, strict=True))
    steps.outputs.clear()
    for value in (going, *map(written.__getitem__, body.outputs)):  # a copy each, since one can stand twice
        steps.append(copy := ir.node("Identity", [value], outputs=[ir.Value(type=value.type, shape=value.shape)]))
        steps.outputs.extend(copy.outputs)
    results = graph.add_loop(steps, rounds, [op.inputs[at] for at in places], op.outputs[0])
    for at, result in zip([*places, *rows], results, strict=True):
        index = op.outputs[at]
        graph.define(index, graph.reshape(result, graph.shape(index), index) if at in rows else result, first=False)
    return True


def unfit_loops(model: ir.Model) -> list[str]:
    """Those that are no recurrent layer, and are too long to unroll or would have a mask in each step."""
    if not any(is_op(node, "Loop") for node in model.graph):
        return []
    return [
        name_of(node)
        for node in canonicalize(model).graph
        if is_op(node, "Loop")
        if len(body := attribute(node, "body")) * np.asarray(constant(node.inputs[0])) > limits.UNROLLED_NODES
        or any(is_op(inner, "Where") for inner in body)
    ]


def _appended_row(graph: GraphBuilder, op: Operator, body: GraphBuilder, at: int, rounds: int) -> int | None:
    """The tensor that each round writes into its own row of a buffer, which is how TensorFlow's lists are converted."""
    makers = {index: one for one in body.operators for index in one.outputs}

    def ancestors(index: int) -> set[int]:
        return {index}.union(*map(ancestors, makers[index].inputs)) if index in makers else {index}

    if (join := makers.get(body.outputs[at])) is None or body.shape(body.inputs[at])[:1] != (rounds,):
        return None
    if join.kind == "DYNAMIC_UPDATE_SLICE" and join.inputs[0] == body.inputs[at]:
        row, place = join.inputs[1:]
    elif join.kind == "CONCATENATION" and len(join.inputs) == 3 and not join.options.axis:
        row, sides = join.inputs[1], [makers.get(index) for index in join.inputs[::2]]
        if not all(one and one.kind == "SLICE" and one.inputs[0] == body.inputs[at] for one in sides):
            return None
        place = makers[join.inputs[0]].inputs[2]
    else:
        return None
    is_plain = all(makers[one].kind in ("RESHAPE", "CONCATENATION", "PACK") for one in ancestors(place) & {*makers})
    counters = [op.inputs[side] for side, index in enumerate(body.inputs) if index in ancestors(place)]
    from_zero = len(counters) == 1 and np.array_equal(np.asarray(graph.stored(counters[0])), 0)
    if not (is_plain and from_zero and body.shape(row)[:1] == (1,)):
        return None
    return makers[row].inputs[0] if row in makers and makers[row].kind in ("RESHAPE", "EXPAND_DIMS") else row
