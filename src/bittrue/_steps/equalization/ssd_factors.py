"""The four candidate channel factors of SSD equalization (Meller et al., "Same, Same But Different")."""

import numpy as np

from bittrue._support.arrays import Array

_TINY = 1e-8
_QUIETEST_ACTIVATION = 0.01


def candidate_factors(first: Array, second: Array, activations: Array, channel_ratio: float) -> list[Array]:
    """From each channel's largest weight in the layer that writes it and the one that reads it, and its peak."""

    def room(peaks: Array) -> Array:
        floored = np.maximum(peaks, channel_ratio * peaks.max())
        return np.asarray((floored.max() + _TINY) / (floored + _TINY))

    writing, reading, between = room(first), room(second), room(np.maximum(activations, _QUIETEST_ACTIVATION))
    two_step = np.minimum(np.minimum(writing, between) / reading, 8)
    return [
        np.sqrt((second + _TINY) / (first + _TINY)).clip(0.1, 10),
        np.minimum(writing, between),
        (two_step / two_step.min()).clip(1, 2),
        np.sqrt(between * np.sqrt(writing / reading)).clip(1, 2),
    ]
