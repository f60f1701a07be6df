"""How a target turns a real factor into a multiplier and a shift. `ops/` has the rules of single operators."""

from dataclasses import dataclass

from numpy.typing import ArrayLike

from bittrue._numerics.fixed_point import Scaling, short_scaling, split_factor, twice_rounding


@dataclass(frozen=True)
class Tflite:
    """The reference kernels of TFLite Micro."""

    # Functions for which the runtime has an integer kernel that TFLite Micro lacks.
    more_functions: frozenset[str] = frozenset()
    long_indices: bool = False  # whether class numbers and token ids can be int64

    def scaling(self, factor: ArrayLike) -> Scaling:
        return twice_rounding(*split_factor(factor))


@dataclass(frozen=True)
class FixedPoint:
    """A short multiplier and a shift, rounded once and half up. Between powers of two the multiplier is one."""

    multiplier_bits: int

    def scaling(self, factor: ArrayLike) -> Scaling:
        return short_scaling(factor, self.multiplier_bits)


Arithmetic = Tflite | FixedPoint
