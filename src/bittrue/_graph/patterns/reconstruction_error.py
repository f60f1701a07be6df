"""Recognise an output that is the error between an input and its reconstruction, as an anomaly score is."""

import onnx_ir as ir

from bittrue._graph.core.access import reads
from bittrue._graph.core.traits import Kind, Trait, has, kind_of

_LAYERS = (Kind.LINEAR, Kind.RECURRENT)


def error_tensors(model: ir.Model) -> list[list[ir.Value]]:
    """For each output that is such an error, the tensors from the difference to it."""
    return [[node.outputs[0] for node in path] for path in map(_error_nodes, model.graph.outputs) if path]


def _error_nodes(output: ir.Value) -> list[ir.Node]:
    """The operators from the subtraction to the output, or none. A reduction must be among them."""
    path, node = [], output.producer()
    while node is not None and kind_of(node) not in _LAYERS:
        path.append(node)
        operands = list(dict.fromkeys(value for value in reads(node) if not _is_constant(value)))
        if has(node, Trait.SUBTRACTS) and sorted(map(_follows_a_layer, operands)) == [False, True]:
            return path[::-1] if any(has(one, Trait.REDUCES) for one in path) else []
        if len(operands) > 1:
            operands = [value for value in operands if _follows_a_layer(value)]
        node = operands[0].producer() if len(operands) == 1 else None
    return []


def _follows_a_layer(value: ir.Value) -> bool:
    waiting, seen = [value], {value}
    while waiting:
        if (node := waiting.pop().producer()) is not None:
            if kind_of(node) in _LAYERS:
                return True
            waiting += (fresh := set(reads(node)) - seen)
            seen |= fresh
    return False


def _is_constant(value: ir.Value) -> bool:
    node = value.producer()
    return value.is_initializer() or (node is not None and not node.inputs)
