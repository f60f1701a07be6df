"""Operations that turn an input, as a sensor gives it, into what the network takes."""

from dataclasses import dataclass

from bittrue._device.program.operation import Computation, Op
from bittrue._numerics.front_ends.fixed_point import Finishing, Spectrum
from bittrue._support.arrays import Array


@dataclass(frozen=True, eq=False)
class Normalize(Computation):
    """Quantizes (x + offset) * gain, in float32. In that order no compiler fuses the two into one rounding."""

    offsets: Array  # both broadcast against the input
    gains: Array

    computes = False

    def run(self, *inputs: Array) -> Array:
        return self.output.qparams.quantize((inputs[0] + self.offsets) * self.gains)


@dataclass(frozen=True, eq=False)
class Spectrogram(Op):
    spectrum: Spectrum

    computes = True

    def run(self, *inputs: Array) -> Array:
        return self.spectrum.levels(*inputs)


@dataclass(frozen=True, eq=False)
class Features(Computation):
    finishing: Finishing

    def run(self, *inputs: Array) -> Array:
        return self.finishing.codes(*inputs) + self.output.zero_point
