"""Find the layers whose result is rounded to a tensor's length, as a voice's durations of phonemes are."""

from collections.abc import Sequence

import onnx_ir as ir

from bittrue._graph.core.access import reads
from bittrue._graph.core.traits import Kind, Trait, has, kind_of
from bittrue._graph.patterns.layers import weight_values

# Piper's have 43% of its weights. Where they are most of a model, there would be nothing left to quantize.
_LARGEST_SHARE = 2 / 3


def length_predictors(nodes: Sequence[ir.Node]) -> set[ir.Node]:
    """`nodes` are in execution order. One wrong rounding would shift all that follows."""
    counted: set[ir.Value | None] = set()
    rounded: set[ir.Value | None] = set()
    found = set()
    for node in reversed(nodes):
        if kind_of(node) is Kind.SHAPE or has(node, Trait.PICKS):
            continue
        if is_counted := has(node, Trait.COUNTS) or not counted.isdisjoint(node.outputs):
            counted.update(reads(node))
        if (is_counted and has(node, Trait.ROUNDS)) or not rounded.isdisjoint(node.outputs):
            rounded.update(reads(node))
            found.add(node)
    return found if found and _weight_count(found) <= _LARGEST_SHARE * _weight_count(nodes) else set()


def _weight_count(nodes: Sequence[ir.Node] | set[ir.Node]) -> int:
    return sum(one.const_value.size for node in nodes for one in weight_values(node) if one.const_value is not None)
