"""Run the part of a Loop that depends on constants alone: its counters, and the condition that ends it."""

import numpy as np
import onnx_ir as ir

from bittrue._graph.canonical.constants import evaluate
from bittrue._graph.core.access import attribute, constant, input_at, name_of
from bittrue._graph.core.traits import traits_of
from bittrue._support.arrays import Array

Counters = dict[ir.Value, Array]


def counted_rounds(loop: ir.Node, opset: int, most: int) -> list[Counters] | None:
    """The integers and flags known in each round. None if the data ends the loop, or it has over `most` rounds."""
    body, limit, going = attribute(loop, "body"), input_at(loop, 0), input_at(loop, 1)
    if any(one is not None and constant(one) is None for one in (limit, going)):
        return None
    count = most + 1 if (stated := constant(limit)) is None else stated.item()
    carried, rounds = [*map(_integers, loop.inputs[2:])], list[Counters]()
    goes_on = np.array(True) if going is None else constant(going)
    while len(rounds) < count and goes_on is not None and goes_on.all():
        if len(rounds) == most or (going is None and count > most):
            return None
        given = zip(body.inputs, [np.array(len(rounds)), goes_on, *carried], strict=True)
        rounds.append(known := {value: array for value, array in given if array is not None})
        for node in body:
            _compute(node, known, opset)
        flag, *results = (known.get(value, _integers(value)) for value in body.outputs)
        carried, goes_on = results[: len(carried)], goes_on if going is None else flag
    return None if goes_on is None else rounds


def _integers(value: ir.Value | None) -> Array | None:
    tensor = None if value is None else ir.convenience.get_const_tensor(value)
    return tensor.numpy() if tensor is not None and tensor.numpy().dtype.kind in "iub" else None


def _compute(node: ir.Node, known: Counters, opset: int) -> None:
    operands = {name_of(value): known.get(value, _integers(value)) for value in node.inputs if value is not None}
    arrays = {name: array for name, array in operands.items() if array is not None}
    if arrays and len(arrays) == len(operands) and traits_of(node).foldable:
        known.update(zip(node.outputs, evaluate(node, arrays, opset) or (), strict=False))
