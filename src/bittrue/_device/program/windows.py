"""Padding for the operations that slide a window over NHWC images."""

import numpy as np

from bittrue._graph.patterns.windows import Window
from bittrue._support.arrays import Array


def padded(images: Array, window: Window, fill: int = 0) -> Array:
    sides = list(zip(window.before, window.after, strict=True))
    return np.pad(images, [(0, 0), *sides, (0, 0)], constant_values=fill) if np.any(sides) else images
