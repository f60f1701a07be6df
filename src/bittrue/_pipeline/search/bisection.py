"""Find the first choice on a path from cheap to precise that is accurate enough, with few trials."""

from collections.abc import Callable, Sequence

import numpy as np

from bittrue._support.arrays import Array

_SAFETY = 0.8  # aim this far under the noise that the goal seems to allow

Drops = dict[int, float]  # by place on the path


def bisect_path(
    noises: Array,
    known: Drops,
    run: Callable[[Sequence[int]], Drops],
    allowed: float,
    *,
    refinements: int,
    width: int = 1,
    may_go_back: bool = False,
) -> None:
    """`noises` has what each place leaves, and `run` tries up to `width` places at once. `known` has the start."""
    drops, start, end = dict(known), max(known), len(noises) - 1
    while min(drops.values()) > allowed and (last := max(drops)) < end:
        # The drop is taken to grow with the noise. Each miss at least doubles the distance gone.
        wanted = noises[last] * _SAFETY * max(allowed / drops[last], 0.25)
        guess = max(int(np.searchsorted(-noises, -wanted)), last + max(last - start, 1))
        drops |= run(sorted({min(last + (guess - last) * 2**step, end) for step in range(width)}))
    for _ in range(refinements):
        high = min((at for at, drop in drops.items() if drop <= allowed), default=0)
        low = max((at for at in drops if at < high), default=-1 if may_go_back else high)
        drops |= run(sorted({round(at) for at in np.linspace(low, high, width + 2)} - {low, high}))
