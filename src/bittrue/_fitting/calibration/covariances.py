"""Sample layers' input patches in the quantized graph, and accumulate their covariances (GPTQ's Hessians)."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from bittrue._data.sources.columns import Spool
from bittrue._fitting.calibration.sequential import SequentialPass, StoredTensor
from bittrue._graph.patterns.layers import Layer
from bittrue._graph.patterns.patches import Patches
from bittrue._support.arrays import Array
from bittrue._support.process.progress import Progress

_LARGEST_TOKEN = 2.0  # a token's norm is capped at this many times the median; tried on the benchmark's transformers
# This many positions of a picture count as one independent patch. Counting every patch overfitted the 7x7 layers of
# int4 MobileNetV2 by 1.5 dB. On it, MobileNetV1-0.25 and ResNet-18, twice this number does as well.
_ALIKE_POSITIONS = 16
_CHUNK_VALUES = 1 << 22  # bounds memory


@dataclass(frozen=True)
class DrawnPatches:
    chunks: Iterator[Array]  # [group, patch, reduction]
    independent: float  # their effective sample size


@dataclass(frozen=True)
class Covariances:
    """Sums over the patches, for each block of columns. An input's error is its float minus its quantized value."""

    inputs: list[Array]
    with_errors: Sequence[Array | None]
    mean_error: Array | None  # [group, reduction]
    count: int


def draw_patches(
    walk: SequentialPass,
    layers: Sequence[Layer],
    counts: Sequence[int],
    seed: int,
    progress: Progress,
    residual: str | None = None,
) -> list[DrawnPatches]:
    """Sample patches in units of each input's scale, since GPTQ does not depend on the covariance's magnitude.

    The rows of `residual`, a tensor that is added to a single layer's output, come as further columns.
    """
    inputs, geometries = [walk.stored(layer) for layer in layers], [Patches(layer) for layer in layers]

    def draw(index: int, tapped: list[list[Array]]) -> list[tuple[int, Array, float]]:
        rng, drawn = np.random.default_rng([seed, index]), []
        if residual is not None:
            tapped = [[np.concatenate(pair, axis=-1) for pair in zip(*tapped, strict=True)]]
        for at, arrays in enumerate(tapped):
            # Spread the patches evenly over the batches. With fewer patches than batches, some are skipped.
            share = (index + 1) * counts[at] // walk.batches - index * counts[at] // walk.batches
            for array in arrays if share else ():
                patches = geometries[at].sample(array, share, rng, inputs[at].zero_point)
                if patches.dtype.kind != "f" or np.isfinite(patches).all():
                    worth = max(len(array), geometries[at].count(array.shape) / _ALIKE_POSITIONS)
                    drawn.append((at, patches, worth if layers[at].is_convolution else np.inf))
        return drawn

    spool, places, independent = Spool(), [list[int]() for _ in layers], [0.0] * len(layers)
    results = walk.read([*inputs, *([walk.stored(layers[0], residual)] if residual else [])], draw)
    for drawn in progress.track(results, "Drawing patches", walk.batches) if len(layers) > 1 else results:
        for at, patches, worth in drawn:
            places[at].append(len(spool))
            independent[at] += min(patches.shape[1], worth)
            spool.append(patches)
    return [
        DrawnPatches(_chunks(stored, map(spool.__getitem__, own)), worth)
        for stored, own, worth in zip(inputs, places, independent, strict=True)
    ]


def sum_covariances(
    chunks: Iterator[Array], exact: Iterator[Array] | None, blocks: list[Array], layer: Layer
) -> Covariances:
    """`exact` has the same patches from the float graph."""
    centred = layer.bias is not None and not layer.works_on_rows  # the bias absorbs the mean
    width = sum(map(len, blocks))
    zero = np.zeros((), np.float32)
    sums, crosses, count = list[Array]([zero] * len(blocks)), list[Array]([zero] * len(blocks)), 0
    origin = offset = missing = zero
    for patches in chunks:
        wanted = None if exact is None else next(exact, None)
        if wanted is None or wanted.shape != patches.shape:  # one graph dropped patches that were not finite
            exact = None
        errors = None if exact is None or wanted is None else np.subtract(wanted, patches, out=wanted)
        if layer.works_on_rows:  # a few tokens can be a hundred times larger than the rest, and would dominate
            sizes = np.sqrt(np.vecdot(patches[..., :width], patches[..., :width]))[..., None]
            excess = np.maximum(sizes / (_LARGEST_TOKEN * np.median(sizes) or np.inf), 1)
            for array in (patches, errors) if errors is not None else (patches,):
                array /= excess
        if centred and not count:  # a rough mean first, so that float32 keeps the small differences
            origin = _total(patches) / patches.shape[1]
        patches -= origin
        count, offset = count + patches.shape[1], offset + _total(patches)
        missing = missing if errors is None else missing + _total(errors)
        for index, columns in enumerate(blocks):
            part = patches[..., :width] if len(blocks) == 1 else patches.take(columns, axis=2)
            sums[index] = sums[index] + part.mT @ part
            if errors is not None:
                own = errors if len(blocks) == 1 else errors.take(np.r_[columns, width : errors.shape[2]], axis=2)
                crosses[index] = crosses[index] + part.mT @ own
    for total, cross, columns in zip(sums, crosses, blocks, strict=True) if centred and count else ():
        total -= offset[..., columns].mT * offset[..., columns] / count
        if exact is not None:
            cross -= offset[..., columns].mT * missing[..., columns] / count
    if exact is None or not count:
        return Covariances(sums, [None] * len(blocks), None, count)
    for cross, columns in zip(crosses, blocks, strict=True):
        cross[..., len(columns) :] /= len(blocks)  # they share the residual's error
    return Covariances(sums, crosses, missing[:, 0, :width] / count, count)


def _total(patches: Array) -> Array:
    """Sum over the patches. On a last axis as short as a depthwise kernel's, a product is far faster than `sum`."""
    return np.asarray(np.ones((1, patches.shape[1]), np.float32) @ patches)


def _chunks(stored: StoredTensor, patches: Iterator[Array]) -> Iterator[Array]:
    for chunk in _joined(patches):
        if stored.zero_point:
            chunk -= stored.zero_point
        yield chunk


def _joined(pieces: Iterator[Array]) -> Iterator[Array]:
    """Concatenate patches into large chunks, since one large matrix product is far faster than many small ones."""
    waiting: list[Array] = []
    for piece in pieces:
        waiting.append(piece)
        if len(waiting) * piece.size >= _CHUNK_VALUES:
            yield np.concatenate(waiting, axis=1, dtype=np.float32)
            waiting.clear()
    if waiting:
        yield np.concatenate(waiting, axis=1, dtype=np.float32)
