"""Error measures between a float tensor and its quantized counterpart."""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np

from bittrue._support.arrays import Array

# JSON has no infinity, so an exact match and a total loss are reported as these many decibels.
SQNR_LIMIT_DB = 200.0


def noise_ratio(sqnr_db: float) -> float:
    """The noise-to-signal power ratio of an SQNR."""
    return 10 ** (-sqnr_db / 10)


@dataclass(frozen=True)
class Energy:
    """Sums of squares of a reference and of the error against it."""

    signal: float = 0.0
    noise: float = 0.0

    @classmethod
    def between(cls, reference: Array, actual: Array) -> Self:
        """Where the shapes differ, or a finite value became NaN or infinite, all of the signal is lost."""
        wanted = np.asarray(reference, np.float64)
        finite = np.isfinite(wanted)
        signal = float(np.square(wanted[finite]).sum())
        if reference.shape != actual.shape or not np.isfinite(actual[finite]).all():
            return cls(signal, signal or 1.0)
        return cls(signal, float(np.square(wanted[finite] - actual[finite]).sum()))

    def __add__(self, other: Self) -> Self:
        return type(self)(self.signal + other.signal, self.noise + other.noise)

    @property
    def sqnr_db(self) -> float:
        if self.noise == 0 or self.signal == 0:
            return -SQNR_LIMIT_DB if self.noise else SQNR_LIMIT_DB
        return max(-SQNR_LIMIT_DB, min(SQNR_LIMIT_DB, 10 * math.log10(self.signal / self.noise)))
