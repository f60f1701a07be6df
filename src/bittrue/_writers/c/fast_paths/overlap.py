"""In-place sliding windows: how far before its input the output must start, to overwrite only what has been read."""

import math

import numpy as np

from bittrue._device.program.operation import Op
from bittrue._graph.patterns.windows import Window
from bittrue._support.arrays import Array


def overlap_lead(op: Op, window: Window, starts: Array, pixels: int, *, copies_input: bool) -> int | None:
    """In bytes, for a kernel that writes `pixels` output pixels from each of `starts` in turn.

    If it `copies_input`, it has read all that those pixels need before it writes any of them.
    """
    source, result = op.inputs[0], op.output
    if result.size != math.prod(window.stops) * result.shape[-1]:  # several images
        return None
    tops, lefts = (
        np.maximum(np.arange(window.stops[axis]) * window.strides[axis] - window.before[axis], 0) for axis in (0, 1)
    )
    first_read = np.add.outer(tops * window.area[1], lefts).ravel() * source.shape[-1] * source.dtype.itemsize
    still_needed = np.minimum.accumulate(first_read[::-1])[::-1][starts]
    written = (starts + pixels) * result.shape[-1] * result.dtype.itemsize
    return int(np.max(written[:-1] - still_needed[1:] if copies_input else written - still_needed, initial=0))
