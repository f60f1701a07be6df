"""Recognize the inputs of a decoder's key-value cache. They need no samples, since they can start empty."""

import onnx_ir as ir

from bittrue._graph.core.access import attribute, constant, input_at, name_of
from bittrue._graph.core.traits import Trait, has


def is_cache(value: ir.Value, graph: ir.Graph) -> bool:
    """Judged by name, shape and outputs together, since a forecaster's `past_values` is ordinary data."""
    name, sizes = name_of(value).lower(), list(value.shape or ())
    grows = len(sizes) > 2 and any(not isinstance(size, int) or size <= 0 for size in sizes[1:])
    returned = any(name_of(output).lower().startswith("present") for output in graph.outputs)
    return name.startswith("past") and grows and len(graph.inputs) > 1 and (returned or "key" in name or "kv" in name)


def head_sizes(cache: ir.Value) -> dict[int, int]:
    """The cache's number of heads and head size, by axis.

    Exporters may leave them dynamic, but attention checks them.
    """
    for reader in cache.consumers():
        heads = attribute(reader, "num_heads") or attribute(reader, "q_num_heads")
        if heads and len(cache.shape or ()) == 4 and (width := _width(reader.inputs[0])):
            cached = attribute(reader, "kv_num_heads", heads)
            is_packed = input_at(reader, 1) is None  # queries, keys and values in one tensor
            return {1: cached, 3: width // (heads + 2 * cached * is_packed)}
    return {}


def _width(value: ir.Value | None) -> int | None:
    """The length of the last axis: as stated, or from the nearest layer or Reshape before it."""
    while value is not None:
        if value.shape and isinstance(size := value.shape[-1], int) and size > 0:
            return size
        if (node := value.producer()) is None:
            return None
        operand = constant(input_at(node, 1))
        if "N" in node.attributes:  # a product with packed weights
            return int(attribute(node, "N"))
        if operand is not None and has(node, Trait.TAKES_SHAPE) and operand[-1] > 0 and len(operand) < 4:
            return int(operand[-1])
        if operand is not None and has(node, Trait.NO_BIAS_INPUT):
            return int(operand.shape[-1])
        value = input_at(node, 0)
    return None
