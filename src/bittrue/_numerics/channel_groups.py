"""Find output channels of small magnitude, whose error a per-tensor SQNR would hide."""

from collections.abc import Sequence

import numpy as np

from bittrue._support.arrays import Array

# Channels this many times smaller than the next larger one hold another quantity, like scores beside boxes.
_MAGNITUDE_GAP = 8.0  # heuristic
_DEAD_RATIO = 1e5  # a channel this many times smaller than the largest is ignored
_MOST_CHANNELS = 1024  # a longer axis is taken to hold one quantity; heuristic


def weak_channels(arrays: Sequence[Array]) -> Array | None:
    """A broadcastable mask of the small channels, if one axis has two groups of very different magnitude."""
    arrays = [array for array in arrays if array.size and array.dtype.kind == "f"]
    best, widest = None, _MAGNITUDE_GAP
    for axis in range(-1, -min((array.ndim for array in arrays), default=0), -1):
        sizes = {array.shape[axis] for array in arrays}
        if len(sizes) > 1 or not 2 <= (size := sizes.pop()) <= _MOST_CHANNELS:
            continue
        rows = np.concatenate([np.moveaxis(array, axis, -1).reshape(-1, size) for array in arrays])
        peaks = np.abs(np.nan_to_num(rows, posinf=0, neginf=0)).max(axis=0).astype(np.float64)
        live = np.sort(peaks[peaks * _DEAD_RATIO > peaks.max()])
        gaps = live[1:] / live[:-1]
        # In a few rows of probabilities, the classes that happened to win would pass for another kind.
        if len(gaps) and gaps.max() > widest and peaks.max() > 1:
            widest = gaps.max()
            best = ((peaks >= live[0]) & (peaks <= live[gaps.argmax()])).reshape(-1, *[1] * (-1 - axis))
    return best


def spread_mask(mask: Array | None, array: Array) -> Array:
    """Broadcast the mask to the array's shape. It is all false if it does not fit."""
    spans = mask is not None and array.ndim >= mask.ndim and array.shape[-mask.ndim] == len(mask)
    return np.broadcast_to(mask if mask is not None and spans else False, array.shape)
