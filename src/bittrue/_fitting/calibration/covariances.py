"""Draw input patches of layers from a walk, and sum up their covariances."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from bittrue._data.sources.columns import Spool
from bittrue._fitting.calibration.walk import StoredTensor, Walk
from bittrue._graph.patterns.layers import Layer
from bittrue._graph.patterns.patches import Patches
from bittrue._support.arrays import Array
from bittrue._support.process.progress import Progress

_LOUDEST_ROW = 2.0  # times the median; tried on the benchmark's transformers
# Of a picture's positions, this many tell about as much as one independent patch. Counting every patch overfitted the
# 7x7 layers of int4 MobileNetV2 by 1.5 dB. On it, MobileNetV1-0.25 and ResNet-18, twice this number does as well.
_ALIKE_POSITIONS = 16
_CHUNK_VALUES = 1 << 22


@dataclass(frozen=True)
class DrawnPatches:
    chunks: Iterator[Array]  # [group, patch, reduction]
    independent: float  # about how many independent patches they are worth


@dataclass(frozen=True)
class Covariances:
    """Sums over the patches, for each block of columns. An input's error is its exact value less its real one."""

    inputs: list[Array]
    with_errors: Sequence[Array | None]
    mean_error: Array | None  # [group, reduction]
    count: int


def draw_patches(
    walk: Walk, layers: Sequence[Layer], counts: Sequence[int], seed: int, progress: Progress
) -> list[DrawnPatches]:
    """In units of each input's step, since rounding does not depend on the scale of the covariance."""
    readings, geometries = [walk.reading(layer) for layer in layers], [Patches(layer) for layer in layers]

    def draw(index: int, tapped: list[list[Array]]) -> list[tuple[int, Array, float]]:
        rng, drawn = np.random.default_rng([seed, index]), []
        for at, arrays in enumerate(tapped):
            # Samples take turns, so that no more are looked at than there are patches to draw.
            share = (index + 1) * counts[at] // walk.batches - index * counts[at] // walk.batches
            for array in arrays if share else ():
                patches = geometries[at].sample(array, share, rng, readings[at].zero_point)
                if patches.dtype.kind != "f" or np.isfinite(patches).all():
                    worth = max(len(array), geometries[at].count(array.shape) / _ALIKE_POSITIONS)
                    drawn.append((at, patches, worth if layers[at].is_convolution else np.inf))
        return drawn

    spool, places, independent = Spool(), [list[int]() for _ in layers], [0.0] * len(layers)
    results = walk.read(readings, draw)
    for drawn in progress.track(results, "Drawing patches", walk.batches) if len(layers) > 1 else results:
        for at, patches, worth in drawn:
            places[at].append(len(spool))
            independent[at] += min(patches.shape[1], worth)
            spool.append(patches)
    return [
        DrawnPatches(_chunks(layer, reading, map(spool.__getitem__, own)), worth)
        for layer, reading, own, worth in zip(layers, readings, places, independent, strict=True)
    ]


def sum_covariances(
    chunks: Iterator[Array], exact: Iterator[Array] | None, blocks: list[Array], *, centred: bool
) -> Covariances:
    """`exact` has the same patches from the float graph. They are centred where a bias takes care of the mean."""
    zero = np.zeros((), np.float32)
    sums, crosses, count = list[Array]([zero] * len(blocks)), list[Array]([zero] * len(blocks)), 0
    origin = drift = lack = zero
    for patches in chunks:
        wanted = None if exact is None else next(exact, None)
        if wanted is None or wanted.shape != patches.shape:  # one graph dropped patches that were not finite
            exact = None
        errors = None if exact is None or wanted is None else np.subtract(wanted, patches, out=wanted)
        if centred and not count:  # a rough mean first, so that float32 keeps the small differences
            origin = _total(patches) / patches.shape[1]
        patches -= origin
        count, drift = count + patches.shape[1], drift + _total(patches)
        lack = lack if errors is None else lack + _total(errors)
        for index, columns in enumerate(blocks):
            part = patches if len(blocks) == 1 else patches.take(columns, axis=2)
            sums[index] = sums[index] + part.mT @ part
            if errors is not None:
                crosses[index] = crosses[index] + part.mT @ (errors if len(blocks) == 1 else errors.take(columns, 2))
    for total, cross, columns in zip(sums, crosses, blocks, strict=True) if centred and count else ():
        total -= drift[..., columns].mT * drift[..., columns] / count
        if exact is not None:
            cross -= drift[..., columns].mT * lack[..., columns] / count
    if exact is None or not count:
        return Covariances(sums, [None] * len(blocks), None, count)
    return Covariances(sums, crosses, lack[:, 0] / count, count)


def _total(patches: Array) -> Array:
    """A product is many times faster than NumPy's sum over so short a last axis as a depthwise kernel's."""
    return np.asarray(np.ones((1, patches.shape[1]), np.float32) @ patches)


def _chunks(layer: Layer, reading: StoredTensor, patches: Iterator[Array]) -> Iterator[Array]:
    for chunk in _joined(patches):
        chunk -= reading.zero_point
        if layer.works_on_rows:  # a few tokens can be a hundred times louder than the rest, and would decide alone
            sizes = np.sqrt(np.vecdot(chunk, chunk))[..., None]
            chunk /= np.maximum(sizes / (_LOUDEST_ROW * np.median(sizes) or np.inf), 1)
        yield chunk


def _joined(pieces: Iterator[Array]) -> Iterator[Array]:
    """One product over many samples is far faster than one for each."""
    waiting: list[Array] = []
    for piece in pieces:
        waiting.append(piece)
        if len(waiting) * piece.size >= _CHUNK_VALUES:
            yield np.concatenate(waiting, axis=1, dtype=np.float32)
            waiting.clear()
    if waiting:
        yield np.concatenate(waiting, axis=1, dtype=np.float32)
