"""Data augmentation for block reconstruction. It needs no labels, since the float graph gives the targets."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch

from bittrue._data.sources.columns import Spool
from bittrue._support.arrays import Array

_SHORTEST_SIDE = 16  # of what counts as a picture; CIFAR-10, the smallest in the benchmark, has 32
_SMALLEST_CROP = 0.5  # of each side; the four-bit benchmark is measured with this value only


def vary_pictures(spool: Spool, rows: Sequence[int], count: int, seed: int) -> Iterator[Array]:
    """Random resized crops and flips of the given rows. It yields nothing unless all are colour images."""
    axes = {_colour_axis(spool.shape(row)) for row in rows}
    if len(axes) != 1 or (axis := axes.pop()) is None or spool[rows[0]].dtype != np.float32:
        return
    rng = np.random.default_rng(seed)
    for at in range(count):
        picture = torch.tensor(spool[rows[at % len(rows)]]).movedim(axis, 1)
        size = np.array(picture.shape[2:])
        height, width = (size * rng.uniform(_SMALLEST_CROP, 1, 2)).astype(int)
        top, left = rng.integers(size - (height, width) + 1)
        crop = picture[:, :, top : top + height, left : left + width]
        crop = torch.nn.functional.interpolate(crop, picture.shape[2:], mode="bicubic")
        crop = crop.clamp(picture.min(), picture.max())
        yield (crop.flip(3) if rng.random() < 0.5 else crop).movedim(1, axis).numpy()


def _colour_axis(shape: tuple[int, ...]) -> int | None:
    """None unless there are three channels. One channel could be a spectrogram, which must not be flipped."""
    if len(shape) == 4 and 3 in (shape[1], shape[3]) and sorted(shape[1:])[1] >= _SHORTEST_SIDE:
        return 1 if shape[1] == 3 else 3
    return None
