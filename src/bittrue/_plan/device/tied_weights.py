"""Weights that several layers use, as in an unrolled LSTM. A device's file must store them once."""

from collections import defaultdict

import numpy as np
import onnx_ir as ir

from bittrue._graph.core.access import name_of
from bittrue._graph.patterns.layers import Layer, all_layers

_KEY_VALUES = 16
_FEWEST_VALUES = 64  # smaller ones would save less than their layers lose


def tied_weights(model: ir.Model) -> set[str]:
    """Find them by their values, since the canonical form gave each use its own copy."""
    alike: dict[object, list[Layer]] = defaultdict(list)
    for layer in all_layers(model):
        if layer.weights.size >= _FEWEST_VALUES:
            alike[layer.weights.shape, layer.weights.flat[:_KEY_VALUES].tobytes()].append(layer)
    return {
        name_of(layer.weight)
        for layers in alike.values()
        for layer in layers
        if any(other is not layer and np.array_equal(other.weights, layer.weights) for other in layers)
    }
