"""Select frames of a stream. They come in stretches of consecutive rows, over which the model carries its state."""

from collections.abc import Container, Sequence
from itertools import pairwise

import numpy as np

_FRAMES_PER_SAMPLE = 16  # consecutive frames that count as one sample, since neighbours are much alike
_SHORTEST_STRETCH = 24  # frames, over which an error in the state can build up


def even_stretches(rows: Sequence[int], count: int) -> Sequence[int]:
    """The rows of `count` short stretches at even distances, or all rows if there are no more than that."""
    if len(rows) <= count * _FRAMES_PER_SAMPLE:
        return rows
    starts = np.linspace(0, len(rows) - _FRAMES_PER_SAMPLE, count).astype(int)
    return [row for start in starts for row in rows[start : start + _FRAMES_PER_SAMPLE]]


def random_stretches(rows: Sequence[int], frames: int, seed: int) -> list[int]:
    """About `frames` rows: the stream is cut into equal parts, and each gives one stretch at a random place."""
    rng, drawn, stretches = np.random.default_rng(seed), list[int](), max(1, frames // _SHORTEST_STRETCH)
    for part in np.array_split(rows, stretches):
        start = rng.integers(len(part) - frames // stretches + 1)
        drawn += part[start : start + frames // stretches].tolist()
    return drawn


def unbroken_stretches(rows: Sequence[int], clip_starts: Container[int]) -> list[Sequence[int]]:
    """Split the rows wherever a frame is missing or a clip starts."""
    starts = [at for at, row in enumerate(rows) if not at or row != rows[at - 1] + 1 or row in clip_starts]
    return [rows[start:end] for start, end in pairwise([*starts, len(rows)])]
