"""Match the rows of outputs whose order comes from a TopK, so that a change of places does not count as noise."""

from collections.abc import Collection

import numpy as np

from bittrue._support.arrays import Array, Tensors

# A row that is this many times further from its nearest one than is usual has dropped out of the top. Heuristic.
_STRAY_RATIO, _MOST_STRAYS = 4.0, 0.25


def listed_rows(tensors: Tensors, counts: Collection[int]) -> Tensors:
    """The tensors that are [sample, row, ...], with one of these numbers of rows."""
    listed = {name: one for name, one in tensors.items() if one.ndim > 2 and one.shape[1] in counts}
    first = next(iter(listed.values()), None)
    return {name: one for name, one in listed.items() if first is not None and one.shape[:2] == first.shape[:2]}


def in_float_order(tensors: Tensors, wanted: Tensors) -> Tensors:
    """Put the nearest row in the place of each of `wanted`. A few rows that have none get the float values."""
    if not wanted or any(name not in tensors or tensors[name].shape != one.shape for name, one in wanted.items()):
        return tensors

    def joined(arrays: Tensors) -> Array:
        parts = [arrays[name].reshape(*one.shape[:2], -1) / (one.std() or 1) for name, one in wanted.items()]
        return np.concatenate(parts, axis=2, dtype=np.float64)

    ours, theirs = joined(wanted), joined(tensors)
    if not np.isfinite(ours).all() or not np.isfinite(theirs).all():
        return tensors
    distances = np.square(theirs).sum(axis=2)[:, None] - 2 * ours @ theirs.swapaxes(1, 2)
    nearest = np.arange(len(ours))[:, None], distances.argmin(axis=2)
    errors = np.square(theirs[nearest] - ours).sum(axis=2)
    is_stray = errors > max(_STRAY_RATIO**2 * np.median(errors), np.quantile(errors, 1 - _MOST_STRAYS))
    ordered = {name: tensors[name][nearest] for name in wanted}
    for name, array in ordered.items():
        array[is_stray] = wanted[name][is_stray]
    return tensors | ordered
