"""Find tied weights, which a model uses in several places and a file should store once."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from bittrue._graph.core.access import all_nodes, constant
from bittrue._graph.patterns.layers import Layer, is_embedding
from bittrue._support.arrays import Array
from bittrue._support.files.mapping import release

_FITTED_ROWS = 64
_TOLERANCE = 1e-4  # far above float32's rounding, and far below a step of 8 bits


def layers_by_storage(layers: Sequence[Layer]) -> list[list[Layer]]:
    """Group the layers that share one weight array, as the two branches of a merged decoder do."""
    found = defaultdict(list)
    for layer in layers:
        weights = layer.weights
        found[weights.ctypes.data, weights.shape, weights.strides, layer.weight_axis].append(layer)
    return list(found.values())


def tied_embeddings(model: ir.Model, layers: Sequence[Layer]) -> dict[ir.Node, tuple[Layer, Array]]:
    """The embeddings whose table is a layer's weights, with that layer and the per-column factors from smoothing."""
    found = {}
    for node in filter(is_embedding, all_nodes(model.graph)):
        table = constant(node.inputs[0])
        assert table is not None
        for layer in layers:
            fits = not layer.is_convolution and (layer.output_channels, layer.input_channels) == table.shape
            if fits and (factors := _column_factors(table, layer.to_matrix(layer.weights)[0])) is not None:
                found[node] = layer, factors
                break
    return found


def _column_factors(table: Array, rows: Array) -> Array | None:
    some, others = (array[:: -(-len(table) // _FITTED_ROWS)].astype(np.float64) for array in (table, rows))
    factors = ((some * others).sum(axis=0) / np.maximum(np.square(others).sum(axis=0), 1e-300)).astype(np.float32)
    direction = np.random.default_rng(0).normal(size=len(factors)).astype(np.float32)  # checks every row in one pass
    with np.errstate(all="ignore"):
        wanted, found = table @ direction, rows @ (direction * factors)
        release(table, rows)
        return factors if np.abs(wanted - found).max() <= _TOLERANCE * np.abs(wanted).max() else None
