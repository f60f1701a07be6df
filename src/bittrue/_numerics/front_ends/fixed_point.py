"""A front end in integers, bit for bit as in its C. A level is a logarithm to base 2, with 10 fraction bits."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from bittrue._numerics.front_ends import gain_control
from bittrue._numerics.front_ends.definition import PCM_SCALE, FrontEnd
from bittrue._support.arrays import Array

LEVEL_BITS = 10
_ONE = 1 << LEVEL_BITS
LARGEST_RADIX = 13  # a butterfly takes the square of this in products
_STEPS = np.arange(33) / 32
LOG2_TABLE = np.rint(np.log2(1 + _STEPS) * 2**15).astype(np.uint16)
EXP2_TABLE = np.rint((2**_STEPS - 1) * 2**15).astype(np.uint16)
# What a level gains from adding another that is lower by 0, 1/4, 2/4 and so on.
SUM_TABLE = np.rint(np.log2(1 + 2 ** -(np.arange(50) / 4)) * _ONE).astype(np.uint16)
# A magnitude is the largest projection on four directions of an octant, which is within 0.25%.
_ANGLES, _CENTRING = np.pi / 32 * np.arange(1, 8, 2), 2 / (1 + np.cos(np.pi / 32))
DIRECTIONS = np.rint(np.stack([np.cos(_ANGLES), np.sin(_ANGLES)], 1) * _CENTRING * 2**31).astype(np.int64)


def radices_of(fft: int) -> list[int] | None:
    """Of the complex FFT of half the size. None for a size that is odd or has a large prime factor."""
    left, found = fft // 2, list[int]()
    for radix in (4, *range(2, LARGEST_RADIX + 1)):
        while left > 1 and left % radix == 0:
            left, found = left // radix, [radix, *found]
    return found if left == 1 and fft % 2 == 0 else None


@dataclass(frozen=True, eq=False)
class Spectrum:
    """The first half: from PCM to the level of each band in each frame, and after them that of the frame's peak."""

    front_end: FrontEnd

    @cached_property
    def radices(self) -> list[int]:
        found = radices_of(self.front_end.fft)
        assert found is not None
        return found

    @property
    def headroom(self) -> int:
        """The bits by which values can grow. Each stage multiplies them by half its radix."""
        return math.ceil(math.log2(self.front_end.fft // 2) - len(self.radices))

    @cached_property
    def window(self) -> Array:
        """Of an even length."""
        window = np.array(self.front_end.window)
        return np.pad(np.rint(window / window.max() * 2**15), (0, len(window) % 2)).astype(np.uint16)

    @cached_property
    def circle(self) -> Array:
        """[angle, (cosine, sine)]"""
        angles = 2 * np.pi * np.arange(self.front_end.fft) / self.front_end.fft
        return np.asarray(np.rint(np.stack([np.cos(angles), np.sin(angles)], 1) * (2**31 - 1)), np.int32)

    @cached_property
    def places(self) -> Array:
        """Where each pair of samples starts in the FFT: its number with the digits reversed."""
        span, rest = self.front_end.fft // 2, np.arange(len(self.window) // 2)
        places = np.zeros_like(rest)
        for radix in reversed(self.radices):
            span //= radix
            places, rest = places + rest % radix * span, rest // radix
        return places.astype(np.uint16)

    @cached_property
    def _roots(self) -> Array:
        """For a power spectrum, a magnitude is weighted before it is squared."""
        weights = np.concatenate([band.weights for band in self.front_end.bands])
        return np.asarray(weights ** (1 / self.front_end.power))

    @cached_property
    def weights(self) -> Array:
        return np.asarray(np.rint(self._roots / self._roots.max() * 65535), np.uint16)

    @cached_property
    def spans(self) -> Array:
        """[band, (first bin, bins)]"""
        return np.array([(band.first_bin, len(band.weights)) for band in self.front_end.bands], np.uint16)

    @property
    def unit(self) -> float:
        """The logarithm to base 2 of the real energy that has level zero, for PCM at a scale of one."""
        power, halvings = self.front_end.power, self.headroom + len(self.radices) + 2
        magnitude = max(self.front_end.window) * 2.0 ** (halvings - 15) * self._roots.max() / 65535
        return power * math.log2(magnitude * 65536 ** (power - 1))

    def levels(self, pcm: Array) -> Array:
        front_end = self.front_end
        frames = front_end.framed(pcm).astype(np.int64)
        peaks = frames.max(axis=1).clip(1)
        peaks[-1] = max(
            peaks[-1], pcm.ravel()[front_end.start + (front_end.frames - 1) * front_end.hop :].max(initial=1)
        )
        windowed = np.pad(frames, ((0, 0), (0, frames.shape[1] % 2))) * self.window >> self.headroom
        values = np.zeros((2, len(frames), front_end.fft // 2), np.int64)
        values[:, :, self.places] = windowed[:, ::2], windowed[:, 1::2]
        bins = np.concatenate([np.arange(first, first + count) for first, count in self.spans.tolist()])
        weighted = self._magnitudes(self._transformed(values))[:, bins] * self.weights
        starts = np.cumsum([0, *self.spans[:-1, 1].tolist()])
        sums = np.add.reduceat(weighted if front_end.power == 1 else (weighted >> 16) ** 2, starts, axis=1)
        return level_of(np.column_stack([sums, peaks]))

    def _turned(self, values: Array, angles: Array) -> Array:
        """Times exp(-i angle) / 2. The first axis has the real and the imaginary parts."""
        cosine, sine = np.moveaxis(self.circle[angles % self.front_end.fft].astype(np.int64), -1, 0)
        products = [values[0] * cosine + values[1] * sine, values[1] * cosine - values[0] * sine]
        return np.asarray(np.stack(products) >> 32)

    def _transformed(self, values: Array) -> Array:
        span, size = 1, self.front_end.fft
        for radix in self.radices:
            parts = list(np.moveaxis(values.reshape(2, values.shape[1], -1, radix, span), 3, 0))
            angles = np.arange(span) * (size // (span * radix))
            if radix == 4:
                a, b, c, d = (self._turned(x, q * angles) if q and span > 1 else x >> 1 for q, x in enumerate(parts))
                turned = np.stack([b[1] - d[1], d[0] - b[0]])
                results = [a + c + b + d, a - c + turned, a + c - b - d, a - c - turned]
            else:
                results = [
                    np.sum([self._turned(x, q * (angles + k * size // radix)) for q, x in enumerate(parts)], axis=0)
                    for k in range(radix)
                ]
            values, span = np.stack(results, 3).reshape(values.shape), span * radix
        return values

    def _magnitudes(self, values: Array) -> Array:
        """Of the real signal's spectrum, from the FFT that took its even and odd samples as one complex signal."""
        bins = np.arange((half := self.front_end.fft // 2) + 1)
        own, mirrored = values[:, :, bins % half] >> 1, values[:, :, -bins % half] >> 1
        even = np.stack([own[0] + mirrored[0], own[1] - mirrored[1]])
        parts = np.abs((even >> 1) + self._turned(np.stack([own[1] + mirrored[1], mirrored[0] - own[0]]), bins))
        return np.asarray(np.max([(parts.max(0) * c + parts.min(0) * s) >> 32 for c, s in DIRECTIONS], axis=0))


def level_of(values: Array) -> Array:
    """Zero counts as one."""
    values = np.maximum(values, 1)
    whole = np.searchsorted(1 << np.arange(63), values, "right") - 1
    fraction = np.where(whole >= 16, values >> (whole - 16).clip(0), values << (16 - whole).clip(0)) & 0xFFFF
    return np.asarray((whole << LEVEL_BITS) + ((interpolate(LOG2_TABLE, fraction, 11) + 16) >> 5))


def value_of(levels: Array) -> Array:
    """Rounded down, and under 2 ** 31."""
    levels = levels.clip(-_ONE, 31 * _ONE - 1)
    return np.asarray((32768 + interpolate(EXP2_TABLE, levels & 1023, 5)) << 15 >> (30 - (levels >> LEVEL_BITS)))


def interpolate(table: Array, offsets: Array, bits: int) -> Array:
    first, following = (table[(offsets >> bits) + at].astype(np.int64) for at in (0, 1))
    return np.asarray(first + (((following - first) * (offsets & ((1 << bits) - 1))) >> bits))


@dataclass(frozen=True, eq=False)
class GainControl:
    """From levels of power to those of its result. Shares have 14 fraction bits, the noise 10 and a ratio 12."""

    front_end: FrontEnd

    shares = tuple(round(share * 2**14) for share in gain_control.SMOOTHING)
    least_kept, strength = round(gain_control.LEAST_KEPT * 2**14), round(gain_control.STRENGTH * 2**14)

    @property
    def step(self) -> int:
        return gain_control.amplitude_step(self.front_end.fft)

    @property
    def signal_bias(self) -> int:
        return round((Spectrum(self.front_end).unit - 2 * math.log2(self.step)) * _ONE)

    @property
    def offset(self) -> int:
        return round(gain_control.OFFSET / self.step * 2**10)

    @property
    def ratio_bias(self) -> int:
        return round((12 + math.log2(self.step) - gain_control.STRENGTH * (math.log2(self.step) - 10)) * _ONE)

    def levels(self, powers: Array) -> Array:
        signal, shares = value_of((powers + self.signal_bias) >> 1), np.resize(self.shares, powers.shape[1])
        noise = np.zeros_like(signal)
        for at, row in enumerate(signal):
            noise[at] = ((row << 10) * shares + noise[at - 1] * (2**14 - shares)) >> 14
        kept = np.maximum(((signal << 10) - noise) >> 10, signal * self.least_kept >> 14)
        gains = self.ratio_bias - (level_of(noise + self.offset) * self.strength >> 14)
        ratio = value_of(level_of(kept) + gains) * (kept > 0)
        return level_of(np.where(ratio < 2 << 12, ratio**2 >> 20, (ratio >> 6) - 64) * self.step)


@dataclass(frozen=True, eq=False)
class Finishing:
    """The second half: from an input's levels to the network's codes, less their zero point."""

    front_end: FrontEnd
    scale: float  # of the codes

    @cached_property
    def _unit(self) -> float:
        """As `Spectrum.unit`, for the input's own scale, or for its peak once that level is taken off."""
        if self.front_end.controls_gain:
            return 0.0
        scale = 1 if self.front_end.divides_by_peak else PCM_SCALE * self.front_end.full_scale
        return Spectrum(self.front_end).unit + self.front_end.power * math.log2(scale)

    @property
    def floor(self) -> int:
        return round((math.log2(self.front_end.floor) - self._unit) * _ONE)

    @property
    def depth(self) -> int | None:
        depth = self.front_end.depth
        return None if depth is None else round(depth / math.log(2) * _ONE)

    @property
    def exponent(self) -> int:
        """Without a logarithm: added to a level, it gives that of twice the code."""
        return round((1 + self._unit + math.log2(self.front_end.gain / self.scale)) * _ONE)

    @cached_property
    def matrix(self) -> Array | None:
        """[feature, band]"""
        real = self.front_end.matrix
        return None if real is None else np.rint(np.transpose(real) / self._weight_step).astype(np.int16)

    @property
    def _weight_step(self) -> float:
        return 1.0 if self.front_end.matrix is None else float(np.abs(self.front_end.matrix).max()) / 32767

    @cached_property
    def _factor(self) -> float:
        return self.front_end.gain * math.log(2) / _ONE * self._weight_step / self.scale

    @property
    def multiplier_and_shift(self) -> tuple[int, int]:
        fraction, exponent = math.frexp(self._factor)
        return round(fraction * 2**20), min(20 - exponent, 62)

    @cached_property
    def biases(self) -> Array:
        """For each feature, or one for all. They are added to the sums, or without a logarithm to the codes."""
        offset = self.front_end.offset / self.scale
        if not self.front_end.is_logarithmic:
            return np.array([round(offset)])
        totals = np.ones(1) if self.matrix is None else self.matrix.sum(axis=1, dtype=np.int64)
        return np.asarray(np.rint(totals * self._unit * _ONE + offset / self._factor), np.int64)

    def codes(self, levels: Array) -> Array:
        """[frame, feature]"""
        front_end, levels = self.front_end, levels.astype(np.int64)
        values = levels[:, :-1] - front_end.divides_by_peak * front_end.power * levels[:, -1].max()
        values = GainControl(front_end).levels(values) if front_end.controls_gain else values
        if not front_end.is_logarithmic:
            return np.asarray(((value_of(np.minimum(values + self.exponent, 17 * _ONE)) + 1) >> 1) + self.biases)
        gaps = np.abs(values - self.floor).clip(0, 12 << LEVEL_BITS)
        lowest = self.floor if self.depth is None else max(self.floor, int(values.max()) - self.depth)
        values = np.maximum(values, lowest) + (interpolate(SUM_TABLE, gaps, 8) if front_end.adds_floor else 0)
        multiplier, shift = self.multiplier_and_shift
        sums = (values if self.matrix is None else values @ self.matrix.T) + self.biases
        return np.asarray(np.right_shift(sums * multiplier + (1 << shift >> 1), shift))
