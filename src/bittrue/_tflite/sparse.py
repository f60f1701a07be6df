"""Decode a constant that a TFLite file stores sparsely."""

from typing import Any

import numpy as np

from bittrue._support import limits
from bittrue._support.arrays import Array


def densified(values: Array, sparsity: Any, shape: tuple[int, ...]) -> Array:
    """Each level of the traversal is an axis or a block's axis, and is either dense or compressed by rows."""
    order, blocked = list(sparsity.traversalOrder), [] if sparsity.blockMap is None else list(sparsity.blockMap)
    if np.prod(shape, dtype=float) > limits.INPUT_VALUES:
        raise ValueError("a sparse constant is too large")
    paths = np.zeros((1, 0), np.int64)  # [stored value, level]
    for level in sparsity.dimMetadata:
        if level.arraySegments is None:
            counts, places = np.array(level.denseSize), np.tile(np.arange(level.denseSize), len(paths))
        else:
            counts, places = np.diff(level.arraySegments.values), np.asarray(level.arrayIndices.values)
        paths = np.column_stack([paths.repeat(counts, axis=0), places])
    indices = [paths[:, order.index(axis)] for axis in range(len(shape))]
    for at, axis in enumerate(blocked):
        level = order.index(len(shape) + at)
        indices[axis] = indices[axis] * sparsity.dimMetadata[level].denseSize + paths[:, level]
    dense = np.zeros(shape, values.dtype)
    dense[tuple(indices)] = values[: len(paths)]
    return dense
