"""The channel factors that leave the least quantization noise in an equalization group.

A shared scale grows with the largest scaled channel, and its noise then weighs on every channel by that channel's
importance. So each source of noise has the form

    sum over rows r of (max over c of peaks[r, c] * s[c]**e)**2 * weights[r]  *  sum over c of loads[c] * s[c]**(-2 e)

with e = 1 for activations and the weights that write them, and e = -1 for the weights that read them. The total is
convex in log s. Classic cross-layer equalization, s = sqrt(r2 / r1), balances the two weight terms alone.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from bittrue._support.arrays import Array

# The maximum is approximated by this p-norm, which also leaves channels some headroom. Heuristic.
_POWER = 8
_ITERATIONS = 30  # of the multiplicative update; heuristic
_WIDEST_FACTOR = 1e8  # whose power still fits float64


@dataclass(frozen=True)
class NoiseSource:
    """One term of the sum above. Its groups, as in a grouped convolution, hold consecutive channels."""

    exponent: int
    peaks: Array  # [group, row, channel]
    weights: Array  # [group, row]
    loads: Array  # [group, channel]
    places: Array  # of its channels among all that have a factor

    @cached_property
    def _row_peaks(self) -> Array:
        return np.asarray(np.maximum(self.peaks.max(axis=2), 1e-30), np.float64)

    @cached_property
    def _powers(self) -> Array:
        return np.asarray(np.square(self.peaks / self._row_peaks[..., None]) ** (_POWER // 2))

    def noise_and_slopes(self, factors: Array) -> tuple[float, Array, Array]:
        """The noise, and the positive and the negative part of its gradient in log s."""
        scaled = factors[self.places].reshape(self.loads.shape) ** self.exponent
        sums = np.maximum(self._powers @ scaled[..., None] ** _POWER, 1e-300)[..., 0]
        steps = self.weights * self._row_peaks**2 * sums ** (2 / _POWER)
        burdens = self.loads / scaled**2
        step, burden = steps.sum(axis=1, keepdims=True), burdens.sum(axis=1, keepdims=True)
        widening = ((steps / sums)[:, None] @ self._powers)[:, 0] * scaled**_POWER * burden
        slopes = [np.bincount(self.places, part.ravel(), len(factors)) for part in (widening, step * burdens)]
        return float((step * burden).sum()), slopes[self.exponent < 0], slopes[self.exponent > 0]


def total_noise(sources: Sequence[NoiseSource], factors: Array) -> float:
    return sum(source.noise_and_slopes(factors)[0] for source in sources)


def balance(sources: Sequence[NoiseSource], channels: int, low: Array | float, high: Array | float) -> Array:
    """Minimize the total noise with factors in [low, high]. A channel without any effect keeps a factor of one."""
    factors = np.ones(channels)
    for _ in range(_ITERATIONS):
        rising, falling = np.sum([source.noise_and_slopes(factors)[1:] for source in sources], axis=0)
        known = (rising > 0) & (falling > 0)
        ratio = np.divide(falling, rising, out=np.ones(channels), where=known)
        factors = np.clip(factors * ratio ** (1 / (_POWER + 2)), low, high).clip(1 / _WIDEST_FACTOR, _WIDEST_FACTOR)
    return factors
