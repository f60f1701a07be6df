"""Weights that reach their layer through a lookup or through arithmetic: tables of experts, and modulated kernels."""

import math
from collections.abc import Callable

import onnx_ir as ir

from bittrue._graph.core.access import all_nodes, constant
from bittrue._graph.core.annotations import Annotation
from bittrue._graph.core.traits import Kind, Trait, has, kind_of

_INPUT = Annotation("indirect_weights", int)  # which input of a node they are; negative for none
_FEWEST = 64  # values; the scales and operators cost what fewer would save


def indirect_weights(node: ir.Node) -> dict[int, int | None]:
    """As `weight_inputs` gives them."""
    index = _INPUT.get(node)
    array = None if index is None or not 0 <= index < len(node.inputs) else constant(node.inputs[index])
    if index is None or array is None or not (axes := [at for at, size in enumerate(array.shape) if size > 1]):
        return {}
    return {index: axes[0]}


def mark_indirect_weights(model: ir.Model, takes: Callable[[ir.Node, ir.Node], bool] = lambda *_: True) -> None:
    """`takes` is asked with the constant's reader and the layer. Marks that it declines are removed."""
    for node in all_nodes(model.graph):
        layer = None if (index := _candidate(node)) is None else _layer_after(node)
        if index is not None and layer is not None and takes(node, layer):
            _INPUT.set(node, index)
        elif _INPUT.get(node) is not None:
            _INPUT.set(node, -1)


def _candidate(node: ir.Node) -> int | None:
    """In arithmetic, a weight is larger than its other operand, and a table of positions or a mask is not."""
    is_lookup = has(node, Trait.LOOKS_UP | Trait.LOOKS_UP_BY_TUPLES)
    for index, value in enumerate(node.inputs[: 1 if is_lookup else 2 * has(node, Trait.MULTIPLIES | Trait.ADDS)]):
        array, other = constant(value), node.inputs[1 - index]
        if array is None or array.dtype.name != "float32" or array.size < _FEWEST or other is None:
            continue
        known = None if other.shape is None else [size for size in other.shape[1:] if isinstance(size, int)]
        is_larger = known is not None and len(known) >= len(other.shape or ()) - 1 and math.prod(known) < array.size
        if sum(size > 1 for size in array.shape) > 1 + is_lookup and (is_lookup or is_larger or array.ndim > 4):
            return index
    return None


def _layer_after(node: ir.Node) -> ir.Node | None:
    """The layer that takes the node's result as its second operand, or failing that a lookup's as its first."""
    waiting, seen = [node], {node}
    while waiting:
        for reader, index in (maker := waiting.pop()).outputs[0].uses():
            if kind_of(reader) is Kind.LINEAR and (
                index == 1 or (maker is node and constant(reader.inputs[1]) is None)
            ):
                return reader
            if reader not in seen and (kind_of(reader) is Kind.MOVE or has(reader, Trait.MULTIPLIES | Trait.DIVIDES)):
                seen.add(reader)
                waiting.append(reader)
    return None
