"""Find the skip connection that a layer's output is added to."""

from collections.abc import Sequence

import onnx_ir as ir

from bittrue._graph.core.access import name_of, reads, sole_reader
from bittrue._graph.core.extract import ancestors, places
from bittrue._graph.core.traits import Trait, has
from bittrue._graph.patterns.layers import Layer


def residual_streams(graph: ir.Graph, layers: Sequence[Layer]) -> dict[str, str]:
    """By layer, the tensor that its input is computed from, and that its output is added to row by row."""
    order, found = places(graph), {}
    for layer in layers:
        adder = sole_reader(layer.output)
        if adder is None or not has(adder, Trait.ADDS):
            continue
        for value in adder.inputs:
            if value is None or value.producer() is None or value.shape is None or layer.output.shape is None:
                continue
            fits = len(value.shape) == len(layer.output.shape) and value.shape[-1] == layer.output_channels
            sizes = zip(value.shape, layer.output.shape, strict=False)
            if fits and all((own == 1) == (other == 1) for own, other in sizes):
                earlier = ancestors(order, [layer.input], [value])
                if any(value in reads(node) for node in earlier):
                    found[layer.name] = name_of(value)
    return found
