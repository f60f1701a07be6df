"""A front end as numbers: framing, window, FFT, filterbank, logarithm and DCT."""

from dataclasses import dataclass

import numpy as np

from bittrue._numerics.front_ends.gain_control import controlled
from bittrue._support.arrays import Array

PCM_SCALE = 2.0**-15


@dataclass(frozen=True)
class Band:
    first_bin: int
    weights: list[float]


@dataclass(frozen=True)
class FrontEnd:
    """features = gain * ln(floor + bands @ |FFT(window * frame)| ** power) @ matrix + offset"""

    samples: int  # of one input
    start: int  # of the first frame, which is negative where the input is padded
    frames: int
    hop: int
    window: list[float]
    fft: int
    bands: list[Band]
    shape: list[int]  # of the features, as the network takes them
    time_first: bool = True
    reflects: bool = False  # else the padding is zeros
    power: int = 2
    full_scale: float = 1.0  # the real value of 32,768 in the PCM
    divides_by_peak: bool = False
    controls_gain: bool = False  # before the logarithm, as `gain_control.py` does
    is_logarithmic: bool = True
    floor: float = 0.0
    adds_floor: bool = True  # else it is a lower limit
    depth: float | None = None  # under the largest logarithm of an input, at which the others are cut off
    gain: float = 1.0
    matrix: list[list[float]] | None = None  # [band, feature]
    offset: float = 0.0

    @property
    def padding(self) -> tuple[int, int]:
        end = self.start + (self.frames - 1) * self.hop + len(self.window)
        return max(-self.start, 0), max(end - self.samples, 0)

    def filterbank(self) -> Array:
        """[bin, band]"""
        matrix = np.zeros((self.fft // 2 + 1, len(self.bands)))
        for at, band in enumerate(self.bands):
            matrix[band.first_bin : band.first_bin + len(band.weights), at] = band.weights
        return matrix

    def framed(self, signal: Array) -> Array:
        """[frame, sample]"""
        padded = np.pad(signal.ravel(), self.padding, "reflect" if self.reflects else "constant")[max(self.start, 0) :]
        return np.lib.stride_tricks.sliding_window_view(padded, len(self.window))[:: self.hop][: self.frames]

    def features(self, signal: Array) -> Array:
        """In double precision, from real values."""
        peak = max(float(signal.max()), PCM_SCALE * self.full_scale) if self.divides_by_peak else 1
        spectra = np.abs(np.fft.rfft(self.framed(signal.astype(np.float64) / peak) * self.window, self.fft))
        values = spectra**self.power @ self.filterbank()
        if self.controls_gain:
            values = controlled(np.sqrt(values) / (PCM_SCALE * self.full_scale), self.fft)
        if self.is_logarithmic:
            values = np.log(values + self.floor if self.adds_floor else np.maximum(values, self.floor))
            values = values if self.depth is None else np.maximum(values, values.max() - self.depth)
        values = self.gain * (values if self.matrix is None else values @ self.matrix) + self.offset
        return np.asarray(values if self.time_first else values.T).reshape(self.shape)


def bands_of(filterbank: Array) -> list[Band]:
    """From [bin, band]. An empty band keeps one weight of zero."""
    spans = [np.flatnonzero(column) if column.any() else np.zeros(1, int) for column in filterbank.T]
    return [Band(int(at[0]), filterbank[at[0] : at[-1] + 1, band].tolist()) for band, at in enumerate(spans)]
