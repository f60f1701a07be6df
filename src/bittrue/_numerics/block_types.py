"""llama.cpp's block types: their grids, and the search for each block's scale.

A weight is `level * scale - offset`. Scales and offsets are float16, or in a K type small integers times a float16 that
a super-block of 256 weights shares. Matrices here are [input, output], with the blocks along the inputs.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import product

import numpy as np

from bittrue._support.arrays import Array

SUPER_BLOCK = 256
_TILE_OUTPUTS = 512  # with a super-block of inputs, the arrays of a search stay in the cache
_LARGEST_HALF = float(np.finfo(np.float16).max)
# Where a block's peak is tried, in steps beyond the last level: on the side that has one level more, and on the other.
_OVERSHOOTS, _OTHER_OVERSHOOTS = np.linspace(-1.1, 1.9, 11), np.linspace(-0.3, 0.9, 4)
_RANGE_OVERSHOOTS = tuple(product((-0.4, 0.0, 0.4, 0.9), repeat=2))  # at both ends of a block with an offset


@dataclass(frozen=True)
class BlockType:
    name: str
    bits: int
    lowest: int
    highest: int
    bytes: int  # of `stored_together` weights
    block: int = 32  # weights per scale
    has_offset: bool = False
    top_multiple: int | None = None  # of a K type: the integer that the largest scale of a super-block gets
    table: tuple[int, ...] = ()  # the levels, if they are not evenly spaced

    @property
    def stored_together(self) -> int:
        """A row's length must be a multiple of this."""
        return SUPER_BLOCK if self.top_multiple else self.block

    def nearest(self, steps: Array) -> Array:
        """The nearest levels, as floats. `steps` is overwritten."""
        np.minimum(np.maximum(steps, self.lowest, out=steps), self.highest, out=steps)
        if not self.table:
            return np.rint(steps, out=steps)
        steps -= self.lowest
        steps += steps
        return self._by_half_step.take(steps.astype(np.intp))

    @cached_property
    def _by_half_step(self) -> Array:
        """The border between two whole levels is a multiple of a half."""
        table, middles = np.array(self.table, np.float32), np.arange(self.lowest + 0.25, self.highest + 0.5, 0.5)
        return np.asarray(table[np.abs(middles[:, None] - table).argmin(axis=1)])

    def factored(self, numbers: Array) -> tuple[Array, Array]:
        """A K type's scales or offsets, [block, output], as a float16 for each super-block and integers."""
        assert self.top_multiple is not None
        grouped = numbers.reshape(-1, SUPER_BLOCK // self.block, numbers.shape[1])
        unit = to_half(_peaks(grouped) / self.top_multiple)
        return unit, np.rint(grouped * reciprocal(unit))


_NON_LINEAR = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
BLOCK_TYPES = {
    kind.name: kind
    for kind in (
        BlockType("q4_0", 4, -8, 7, 18),
        BlockType("iq4_nl", 4, -127, 113, 18, table=_NON_LINEAR),
        BlockType("q4_k", 4, 0, 15, 144, has_offset=True, top_multiple=63),
        BlockType("q5_0", 5, -16, 15, 22),
        BlockType("q5_1", 5, 0, 31, 24, has_offset=True),
        BlockType("q5_k", 5, 0, 31, 176, has_offset=True, top_multiple=63),
        BlockType("q6_k", 6, -32, 31, 210, block=16, top_multiple=-128),
        BlockType("q8_0", 8, -127, 127, 34),
    )
}
MIXES = {"q4_k_m": "q4_k", "q5_k_m": "q5_k"}  # the type of most tensors; some get `WIDE_IN_A_MIX`
WIDE_IN_A_MIX = "q6_k"
_FALLBACKS = {"q4_k": "q5_0", "q5_k": "q5_1", "q6_k": "q8_0"}


def type_for_rows(name: str, length: int) -> BlockType:
    """Rows that are no multiple of a super-block fall back to blocks of 32, as in llama.cpp."""
    name = MIXES.get(name, name)
    return BLOCK_TYPES[_FALLBACKS.get(name, name) if length % SUPER_BLOCK else name]


def to_half(numbers: Array) -> Array:
    return np.clip(numbers, -_LARGEST_HALF, _LARGEST_HALF).astype(np.float16).astype(np.float32)


def reciprocal(numbers: Array) -> Array:
    """Zero for the scale of a block that holds nothing."""
    return np.asarray(np.divide(1, numbers, out=np.zeros_like(numbers), where=np.abs(numbers) > 1e-30))


def round_to_nearest(kind: BlockType, weights: Array, importance: Array | None = None) -> tuple[Array, Array, Array]:
    """The scales and offsets of least squared error, weighted by each input's `importance`, and the levels."""
    scales, offsets = (np.zeros((len(weights) // kind.block, weights.shape[1]), np.float32) for _ in range(2))
    levels = np.empty_like(weights, np.int8)
    loads = np.ones(len(weights), np.float32) if importance is None else np.float32(importance / importance.max())
    for start, first in product(range(0, len(weights), SUPER_BLOCK), range(0, weights.shape[1], _TILE_OUTPUTS)):
        rows, columns = slice(start, start + SUPER_BLOCK), slice(first, first + _TILE_OUTPUTS)
        tile = np.ascontiguousarray(weights[rows, columns])
        blocks = tile.reshape(-1, kind.block, tile.shape[1])
        scale, offset = _search(kind, blocks, np.reshape(np.asarray(loads)[rows], (-1, 1, kind.block)))
        place = slice(start // kind.block, (start + SUPER_BLOCK) // kind.block), columns
        scales[place], levels[rows, columns] = scale[:, 0], _levels(kind, blocks, scale, offset).reshape(tile.shape)
        if kind.has_offset:
            offsets[place] = offset[:, 0]
    return scales, offsets, levels


def _peaks(blocks: Array) -> Array:
    """The value of greatest magnitude in each block, with its sign."""
    low, high = blocks.min(axis=1, keepdims=True), blocks.max(axis=1, keepdims=True)
    return np.asarray(np.where(high > -low, high, low))


def _levels(kind: BlockType, blocks: Array, scale: Array, offset: Array) -> Array:
    return kind.nearest((blocks + offset if kind.has_offset else blocks) * reciprocal(scale))


def _search(kind: BlockType, blocks: Array, loads: Array) -> tuple[Array, Array]:
    """`blocks` is [block, weight, output], and `loads` [block, 1, weight]."""
    if kind.bits == 8:
        return (scale := to_half(np.abs(_peaks(blocks)) / kind.highest)), np.zeros_like(scale)
    sums = _Sums(kind, blocks, loads)
    scale, offset = _least_error(sums.regression(*start) for start in _starts(kind, blocks))
    if kind.top_multiple is None:
        return to_half(scale), to_half(offset)
    pairs = product(_multiples(kind, scale), _multiples(kind, offset) if kind.has_offset else [offset])
    return _least_error(sums.error(*pair) for pair in pairs)


def _starts(kind: BlockType, blocks: Array) -> Iterator[tuple[Array, Array]]:
    if kind.has_offset:
        low, high = np.minimum(blocks.min(axis=1, keepdims=True), 0), blocks.max(axis=1, keepdims=True)
        for below, above in _RANGE_OVERSHOOTS:
            scale = (high - low) / (kind.highest + below + above)
            yield scale, -low - below * scale
        return
    peaks, step = _peaks(blocks), (kind.highest - kind.lowest) / (2**kind.bits - 1)
    for end in (*(kind.lowest - step * _OVERSHOOTS), *(kind.highest + step * _OTHER_OVERSHOOTS)):
        yield peaks / float(end), np.zeros_like(peaks)


def _multiples(kind: BlockType, numbers: Array) -> list[Array]:
    """The storable numbers on either side. The largest of a super-block stays, so that `factored` finds the unit."""
    assert kind.top_multiple is not None
    unit, top = kind.factored(numbers[:, 0])[0], kind.top_multiple
    grouped = numbers.reshape(len(unit), -1, numbers.shape[2])
    exact, is_top = grouped * reciprocal(unit), grouped == _peaks(grouped)
    limits = (0, top) if top > 0 else (top, -top - 1)
    sides = (np.where(is_top, top, np.clip(side(exact), *limits)) for side in (np.floor, np.ceil))
    return [(side * unit).astype(np.float32).reshape(numbers.shape) for side in sides]


def _least_error(candidates: Iterator[tuple[Array, Array, Array]]) -> tuple[Array, Array]:
    errors, scales, offsets = map(np.stack, zip(*candidates, strict=True))
    best = errors.argmin(axis=0)[None]
    return np.take_along_axis(scales, best, 0)[0], np.take_along_axis(offsets, best, 0)[0]


class _Sums:
    """Each method returns the weighted squared error up to a constant, the scale and the offset."""

    def __init__(self, kind: BlockType, blocks: Array, loads: Array) -> None:
        self._kind, self._blocks, self._loads = kind, blocks, loads
        self._count, self._total = loads.sum(axis=2, keepdims=True), loads @ blocks

    def error(self, scale: Array, offset: Array) -> tuple[Array, Array, Array]:
        errors = _levels(self._kind, self._blocks, scale, offset) * scale - offset - self._blocks
        return self._loads @ np.square(errors, out=errors), scale, offset

    def regression(self, scale: Array, offset: Array) -> tuple[Array, Array, Array]:
        """Fit both by least squares to the levels that they give."""
        levels, loads = _levels(self._kind, self._blocks, scale, offset), self._loads
        cross, square = loads @ (levels * self._blocks), loads @ np.square(levels)
        if not self._kind.has_offset:
            scale = cross * reciprocal(square)
            return -scale * cross, scale, offset
        count, total, first = self._count, self._total, loads @ levels
        slope = (count * cross - first * total) * reciprocal(count * square - first**2)
        offset = np.maximum((slope * first - total) / count, 0)  # a K type cannot store a negative one
        scale = np.maximum((cross + offset * first) * reciprocal(square), 0)
        return offset * (count * offset + 2 * total) - scale * (cross + offset * first), scale, offset
