"""Top-1 classes and agreement, as the classification task, the summary and `tune` all count them."""

import math

import numpy as np

from bittrue._support.arrays import Array


def squeezed(scores: Array) -> Array:
    """Drop the trailing axes of size one that a convolution leaves on its scores."""
    return scores.reshape(scores.shape[:2]) if scores.ndim > 2 and math.prod(scores.shape[2:]) == 1 else scores


def top_classes(scores: Array) -> Array:
    """The best class of each row, as a flat array."""
    return np.ravel(squeezed(scores).argmax(axis=-1))


def top1_agreement(wanted: Array, actual: Array) -> Array | None:
    """Whether each row has the same best class. None unless both are shaped as class scores: NxC, NxCx1x1 or NxTxC."""
    shape, are_float = squeezed(wanted).shape, wanted.dtype.kind == actual.dtype.kind == "f"
    if wanted.shape != actual.shape or not are_float or not 1 <= len(shape) <= 3 or shape[-1] < 2:
        return None
    return np.asarray(top_classes(wanted) == top_classes(actual))
