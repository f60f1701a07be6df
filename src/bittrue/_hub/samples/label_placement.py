"""Find out how an image processor resizes, crops and pads, so that boxes and masks can follow the image."""

from typing import Any

import numpy as np

from bittrue._data.decoders.geometry import placement
from bittrue._data.samples.preprocessing import Preprocessing
from bittrue._hub.samples.processors import Processor, size_and_crop

_PICTURES = ((300, 420), (420, 300))  # a wide and a tall one
_MARK = np.array([[0.35, 0.35], [0.6, 0.6]])  # the corners of a white box, as shares of the height and the width
_TOLERANCE_PIXELS, _TOLERANCE_SHARE = 1, 0.005  # for rounding: a pixel, plus this share of the input's longer side


def placing_options(processor: Processor, channels: int) -> dict[str, Any] | None:
    """The preprocessing options that put a white test box where the processor does, or None if none do."""
    seen = []
    for shape in _PICTURES:
        (top, left), (bottom, right) = np.rint(_MARK * shape).astype(int)
        black, marked = np.zeros((2, *shape, channels), np.uint8)
        marked[top:bottom, left:right] = 255
        before, after = (processor(one, "a test picture")[processor.main_output] for one in (black, marked))
        if before.ndim != 3 or before.shape != after.shape:
            return None
        if not (change := np.abs(after - before.astype(float))[0]).any():
            return None
        pixels = np.argwhere(change >= change.max() / 2)
        seen.append((shape, change.shape, np.array([pixels.min(axis=0), pixels.max(axis=0) + 1])))

    def miss(options: dict[str, Any]) -> float:
        """In units of the tolerance."""
        misses = []
        for shape, area, corners in seen:
            place = placement(*shape, area, Preprocessing.parse(**options))
            expected = _MARK * (place.height, place.width) + (place.top, place.left)
            misses.append(np.abs(expected - corners).max() / (_TOLERANCE_PIXELS + _TOLERANCE_SHARE * max(area)))
        return float(max(misses))

    padded = [{"letterbox": 0, "letterbox_align": align} for align in ("top-left", "center")]
    best = min([{}, size_and_crop(processor.instance), *padded], key=miss)
    return best if miss(best) <= 1 else None
