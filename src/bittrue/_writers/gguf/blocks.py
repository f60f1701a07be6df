"""Pack levels, scales and offsets into the bytes of llama.cpp's block types."""

import numpy as np

from bittrue._numerics.block_types import BlockType
from bittrue._support.arrays import Array


def pack_rows(kind: BlockType, levels: Array, scales: Array, offsets: Array) -> Array:
    """The arguments have a row for each output, and so have the returned bytes."""
    shifted = np.searchsorted(kind.table, levels) if kind.table else levels - kind.lowest * (kind.bits < 8)
    codes = shifted.astype(np.uint8).reshape(-1, kind.stored_together)
    if kind.top_multiple is None:
        parts = [_half(scales), *([_half(-offsets)] if kind.has_offset else [])]
        parts += [np.packbits(codes >> 4, axis=1, bitorder="little")] if kind.bits == 5 else []
        parts.append(codes if kind.bits == 8 else _interleaved(codes & 15, 4, 16))
    elif kind.has_offset:
        (unit, multiples), (offset_unit, offset_multiples) = _factored(kind, scales), _factored(kind, offsets)
        parts = [unit, offset_unit, _six_bit_pairs(multiples, offset_multiples)]
        parts += [_interleaved(codes >> 4, 1, 32)] if kind.bits == 5 else []
        parts.append(_interleaved(codes & 15, 4, 32))
    else:
        unit, multiples = _factored(kind, scales)
        parts = [_interleaved(codes & 15, 4, 64), _interleaved(codes >> 4, 2, 32), multiples, unit]
    return np.concatenate(parts, axis=1).reshape(len(levels), -1)


def _half(numbers: Array) -> Array:
    return np.ascontiguousarray(numbers.reshape(-1, 1), "<f2").view(np.uint8)


def _factored(kind: BlockType, numbers: Array) -> tuple[Array, Array]:
    """The bytes of each super-block's unit, and of its multiples."""
    unit, multiples = kind.factored(numbers.reshape(-1, 1))
    return _half(unit), multiples[..., 0].astype(np.int8).view(np.uint8)


def _interleaved(codes: Array, bits: int, distance: int) -> Array:
    """Codes that lie `distance` apart share a byte, the first in its lowest bits."""
    shifts = np.arange(0, 8, bits, dtype=np.uint8)[:, None]
    shifted = codes.reshape(len(codes), -1, len(shifts), distance) << shifts
    return np.asarray(np.bitwise_or.reduce(shifted, axis=2).reshape(len(codes), -1))


def _six_bit_pairs(scales: Array, offsets: Array) -> Array:
    """The first four of each have a byte, whose two spare bits are the top ones of the last four."""
    first = [numbers[:, :4] | numbers[:, 4:] >> 4 << 6 for numbers in (scales, offsets)]
    return np.concatenate([*first, scales[:, 4:] & 15 | offsets[:, 4:] << 4], axis=1)
