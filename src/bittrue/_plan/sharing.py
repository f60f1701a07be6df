"""Tensors that are copies of one another share quantization parameters, so moving them needs no arithmetic."""

from collections.abc import Collection, Mapping, Sequence

import onnx_ir as ir

from bittrue._graph.core.access import constant
from bittrue._graph.core.traits import Kind, blends_neighbours, copies_values, data_inputs, fills_beyond_zero, kind_of
from bittrue._plan.placement import written_values
from bittrue._plan.plan import Placement


def sharing_groups(
    integer: Mapping[ir.Node, Placement],
    values: list[ir.Value],
    settled: Collection[ir.Value],
    ties: Sequence[tuple[ir.Value, ir.Value]],
    *,
    strict: bool,
) -> list[tuple[list[ir.Value], list[ir.Value]]]:
    """Group the tensors that share parameters. Each group comes with its sinks: members that are computed with.

    Only sinks set the range, so values that a MaxPool or a Slice drops do not widen it. No group has two members whose
    parameters are `settled`. With `strict`, averaging kernels keep their input's parameters too.
    """
    groups = {value: [value] for value in values}
    passed_on: set[ir.Value] = set()

    def join(first: ir.Value, second: ir.Value) -> bool:
        ours, theirs = groups[first], groups[second]
        if ours is theirs or all(any(value in settled for value in group) for group in (ours, theirs)):
            return False
        larger, smaller = sorted((ours, theirs), key=len, reverse=True)
        larger += smaller
        groups.update(dict.fromkeys(smaller, larger))
        return True

    for node, placement in integer.items():
        blends = blends_neighbours(node)
        if not copies_values(node) and not (blends and strict):
            continue
        for source in data_inputs(node):
            only_copied = set(source.consumers()) == {node} and not source.is_graph_output() and not blends
            # Sharing would force this node's range on the input's other readers, or a fixed range on this node.
            alters_range = kind_of(node) is Kind.JOIN or bool(placement.fused) or fills_beyond_zero(node)
            is_bound = strict and any(value in settled for value in groups[source])
            if constant(source) is not None or (alters_range and (is_bound or not only_copied)):
                continue
            for result in written_values(node, placement):
                if join(source, result) and only_copied:
                    passed_on.add(source)
    for pair in ties:
        join(*pair)
    distinct = {id(group): group for group in groups.values()}.values()
    return [(group, [value for value in group if value not in passed_on]) for group in distinct]
