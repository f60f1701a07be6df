"""Spatial maps over the input image, such as masks, heat maps and a detector's feature levels."""

from dataclasses import dataclass

import numpy as np

from bittrue._support.arrays import Array
from bittrue._tasks.common.evidence import Evidence


@dataclass(frozen=True)
class MapLayout:
    channels_last: bool
    channels: int
    stride: float  # input pixels for each cell

    def arranged(self, array: Array) -> Array:
        """Transpose to [sample, channel, height, width]."""
        array = array.reshape(-1, 1, *array.shape[-2:]) if array.ndim < 4 else array
        return np.moveaxis(array, -1, 1) if self.channels_last else array


def map_layout(evidence: Evidence, name: str, *, forced: bool = False) -> MapLayout | None:
    """Find two axes of the output with the input image's aspect ratio. If `forced`, guess where there are none."""
    shape, frame = evidence.first(name).shape, evidence.image_input
    if not evidence.is_number(name) or len(shape) not in (3, 4) or not all(shape):
        return None
    forms = [(False, 1, *shape[1:])] if len(shape) == 3 else [(False, *shape[1:]), (True, shape[3], *shape[1:3])]
    if frame is not None:
        for last, channels, height, width in sorted(forms, key=lambda form: form[0] != frame.channels_last):
            # A padded or cropped side is a cell off.
            if min(height, width) > 1 and abs(height * frame.width / frame.height - width) < 1:
                return MapLayout(bool(last), channels, frame.height / height)
    last, channels, *_ = min(forms, key=lambda form: form[1])
    return MapLayout(bool(last), channels, 1) if forced else None


def sigmoid(logits: Array) -> Array:
    return np.asarray(0.5 + 0.5 * np.tanh(0.5 * logits))


def softmax(logits: Array, axis: int = -1) -> Array:
    powers = np.exp(logits - logits.max(axis=axis, keepdims=True))
    return np.asarray(powers / powers.sum(axis=axis, keepdims=True))
