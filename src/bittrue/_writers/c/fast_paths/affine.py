"""Replace a bytewise operation's rescaling by one multiply per operand and one shift, if the result is identical.

TFLite's addition rounds five times, but has only 65,536 pairs of inputs, so a cheaper form can be checked on them all.
"""

from functools import lru_cache
from itertools import product
from typing import NamedTuple

import numpy as np

from bittrue._device.program.operation import Computation
from bittrue._numerics.fixed_point import Scaling

_SHIFTS = range(24, 15, -1)  # the kernel narrows to 16 bits without saturating
_NUDGES = sorted(product(range(-3, 4), repeat=2), key=lambda pair: abs(pair[0]) + abs(pair[1]))
_CODES = np.arange(-128, 128)


class AffineForm(NamedTuple):
    """`(first * a + second * b + offset) >> shift`, clamped."""

    first: int
    second: int
    offset: int
    shift: int
    low: int
    high: int


def real_factor(scaling: Scaling) -> float:
    return float(scaling.multiplier.item() * 2.0 ** (scaling.left.item() - scaling.right.item() - 31 * scaling.twice))


@lru_cache(maxsize=256)
def find_affine_form(op: Computation, factors: tuple[float, ...]) -> AffineForm | None:
    """None if there is no exact one. `factors` are the real rescaling factors of the one or two inputs."""
    if any(tensor.dtype != np.int8 or tensor.shape != op.output.shape for tensor in (*op.inputs, op.output)):
        return None
    grids = [grid.ravel() for grid in np.meshgrid(*[_CODES] * len(factors))]
    (low, high), wanted = op.limits, np.clip(op.run(*grids), *op.limits)
    above, below = wanted > low, wanted < high
    if not (above.any() and below.any()):
        return None
    for shift in _SHIFTS:
        if 128 * sum(map(abs, factors)) * 2**shift >= 1 << 31:
            continue
        for nudges in _NUDGES:
            slopes = [round(factor * 2**shift) + nudge for factor, nudge in zip(factors, nudges, strict=False)]
            least_offsets = (wanted << shift) - sum(map(np.multiply, grids, slopes))
            offset = int(least_offsets[above].max())
            if offset >= least_offsets[below].min() + (1 << shift):
                continue
            if 128 * sum(map(abs, slopes)) + abs(offset) >= 1 << 31:
                break
            return AffineForm(slopes[0], sum(slopes[1:]), offset, shift, low, high)
    return None
