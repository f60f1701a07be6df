"""Drawing helpers for the HTML report's pictures of the worst samples."""

from typing import NamedTuple

import numpy as np
from PIL import Image as Pillow

from bittrue._data.samples.samples import Batch
from bittrue._support.arrays import Array
from bittrue._tasks.common.evidence import find_image_input

SIDE = 320  # pixels of a picture's longer side
MATCHED, UNMATCHED = (40, 220, 110), (255, 70, 70)  # green and red
MOST_SHOWN = 40  # boxes, or symbols of a text


class Panel(NamedTuple):
    """What one model made of one sample."""

    picture: Pillow.Image | None
    text: str | None = None


def to_picture(pixels: Array) -> Pillow.Image:
    """Make an image from [channel, height, width] values between 0 and 1."""
    colours = np.repeat(pixels[:1], 3, axis=0) if len(pixels) < 3 else pixels[:3]
    picture = Pillow.fromarray(np.moveaxis(np.nan_to_num(colours).clip(0, 1) * 255, 0, -1).astype(np.uint8))
    scale = SIDE / max(picture.size)
    size = max(round(picture.width * scale), 1), max(round(picture.height * scale), 1)
    return picture.resize(size, Pillow.Resampling.NEAREST if scale > 2 else Pillow.Resampling.BILINEAR)


def _input_picture(batch: Batch) -> Pillow.Image | None:
    """The image as the model gets it, stretched from its darkest value to its brightest."""
    if (frame := find_image_input(batch.feeds)) is None:
        return None
    pixels = batch.feeds[frame.name][0].astype(np.float32)
    pixels = np.moveaxis(pixels, -1, 0) if frame.channels_last else pixels
    return to_picture((pixels - pixels.min()) / (np.ptp(pixels) or 1))


def canvas(batch: Batch) -> Pillow.Image:
    return _input_picture(batch) or Pillow.new("RGB", (SIDE, SIDE))


def symbols_panel(batch: Batch, symbols: Array) -> Panel:
    """The input picture, with class or symbol numbers under it."""
    return Panel(_input_picture(batch), " ".join(map(str, symbols.tolist()[:MOST_SHOWN])) or "nothing")
