"""The pair bound, which keeps x86's 8-bit multiply-add (VPMADDUBSW) from saturating.

Without VNNI, x86 multiplies unsigned activations by signed weights two at a time and saturates each sum
at 16 bits. No sum saturates if the weights at positions 2i and 2i+1 of the reduction axis never add up
to more than 128 in magnitude, since 255 * 128 < 32768. Weights of opposite sign cannot break the bound.
Every function here takes the reduction axis last.
"""

import numpy as np

from bittrue._support.arrays import Array

PAIR_LIMIT = 128


def worst_pair(weights: Array) -> Array:
    """The largest magnitude of a pair's sum, in each row."""
    first, second = _halves(weights)
    sums = np.add(first, second, dtype=np.result_type(weights, np.int16))
    return np.asarray(np.abs(sums).max(axis=-1, initial=0))


def bound_pairs(codes: Array, limit: int) -> Array:
    """Shrink both members of every pair that breaks the bound, by equal amounts."""
    if worst_pair(codes).max(initial=0) <= limit:
        return codes
    wide = codes.astype(np.int16)
    first, second = _halves(wide)
    sums = first + second
    excess = sums - np.clip(sums, -limit, limit)
    share = excess // 2
    first -= share
    second -= excess - share
    return wide.astype(codes.dtype)


def _halves(weights: Array) -> tuple[Array, Array]:
    paired = weights.shape[-1] // 2 * 2
    return weights[..., 0:paired:2], weights[..., 1:paired:2]
