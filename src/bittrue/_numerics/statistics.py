"""Streaming calibration statistics. They merge exactly, so neither sample order nor sharding changes a plan."""

import functools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Self, TypeVar

import numpy as np

from bittrue._support.arrays import Array

_HALF_BINS = 4096
_LOWEST_EXPONENT = -100  # of the bin width, for tensors that are all but zero
# Per sample. Larger tensors are subsampled, since binning all values costs more than running MobileNetV2.
_HISTOGRAM_VALUES = 6000
_DIGIT_BITS = 30  # 2**33 such digits add up within int64
_Mergeable = TypeVar("_Mergeable", "TensorStatistics", "ExactMean")


@dataclass(frozen=True, eq=False)
class Subsample:
    """A strided subsample of a flattened array, in which each channel occupies `run` consecutive values."""

    values: Array
    start: int
    stride: int
    run: int

    def channels(self, count: int) -> Array:
        """The channel of each value."""
        runs = np.arange(self.start, self.start + self.stride * len(self.values), self.stride) // self.run
        return np.asarray(runs - runs // count * count)  # NumPy divides several times as fast as it takes remainders


SubsampleReader = Callable[[], Iterator[list[Subsample]]]


@dataclass(frozen=True, eq=False)
class Sketch:
    """One array's per-channel extremes and subsample. Binning many of these at once is far cheaper than singly."""

    low: Array
    high: Array
    subsample: Subsample
    finite: bool = True

    @classmethod
    def of(
        cls, values: Array, channel_axis: int | None = None, phase: int = 0, frames: int = 1, *, rectified: bool = False
    ) -> Self:
        """`phase` shifts the subsample's start, and an array that joins several `frames` keeps more values.

        If `rectified`, the minimum is taken to be zero, which saves a pass over the array.
        """
        others, run = None, values.size
        if channel_axis is not None and -values.ndim <= channel_axis < values.ndim:
            others = tuple(axis for axis in range(values.ndim) if axis != channel_axis % values.ndim)
            run = math.prod(values.shape[channel_axis % values.ndim + 1 :])
        high = np.atleast_1d(values.max(axis=others))
        low = np.zeros(high.shape, high.dtype) if rectified else np.atleast_1d(values.min(axis=others))
        if not (math.isfinite(high.max()) and (rectified or math.isfinite(low.min()))):
            finite = np.nan_to_num(values, posinf=0, neginf=0)
            return replace(cls.of(finite, channel_axis, phase, frames), finite=False)
        stride = _subsampling_stride(values.size, frames)
        start = phase // frames % stride
        return cls(low, high, Subsample(values.reshape(-1)[start::stride].copy(), start, stride, run))


@dataclass(frozen=True, eq=False)
class Histogram:
    """Counts of non-zero values in bins of width 2**exponent, with zero at the middle edge."""

    exponent: int
    counts: Array
    zeros: int

    @classmethod
    def of(cls, parts: Sequence[Subsample], magnitude: float) -> Self:
        """`magnitude` bounds the values."""
        needed = math.frexp(magnitude / _HALF_BINS)[1] if magnitude else _LOWEST_EXPONENT
        exponent = max(needed, _LOWEST_EXPONENT)
        counts, zeros = np.zeros(2 * _HALF_BINS, np.int64), 0
        for stride in {part.stride for part in parts}:
            kept = np.concatenate([part.values for part in parts if part.stride == stride], dtype=np.float64)
            zeros += stride * int(np.count_nonzero(kept == 0))
            kept *= 2.0**-exponent
            bins = np.floor(kept, out=kept).astype(np.intp)
            bins += _HALF_BINS
            counts += stride * np.bincount(bins, minlength=len(counts))
        counts[_HALF_BINS] -= zeros
        return cls(exponent, counts, zeros)

    @property
    def width(self) -> float:
        return 2.0**self.exponent

    @property
    def centres(self) -> Array:
        return (np.arange(-_HALF_BINS, _HALF_BINS) + 0.5) * self.width

    def merge(self, other: Self) -> Self:
        exponent = max(self.exponent, other.exponent)
        return type(self)(exponent, self._at(exponent) + other._at(exponent), self.zeros + other.zeros)

    def clipped(self, low: float, high: float) -> Self:
        """The histogram of the values clamped to [low, high]."""
        first, last = np.clip(np.floor(np.array([low, high]) / self.width) + _HALF_BINS, 0, len(self.counts) - 1)
        bins = np.arange(len(self.counts)).clip(int(first), int(last))
        return replace(self, counts=np.bincount(bins, self.counts, len(bins)).astype(np.int64))

    def _at(self, exponent: int) -> Array:
        if exponent == self.exponent:
            return self.counts
        joined = self.counts
        for _ in range(min(exponent - self.exponent, _HALF_BINS.bit_length() - 1)):
            joined = joined[0::2] + joined[1::2]
        counts = np.zeros_like(self.counts)
        counts[_HALF_BINS - len(joined) // 2 : _HALF_BINS + len(joined) // 2] = joined
        return counts


@functools.lru_cache(maxsize=1024)
def _subsampling_stride(size: int, frames: int) -> int:
    """A stride that is coprime with every axis, so that no channel or column is favoured."""
    stride = max(1, size // (frames * _HISTOGRAM_VALUES))
    while stride > 1 and math.gcd(stride, size) > 1:
        stride += 1
    return stride


@dataclass(frozen=True, eq=False)
class TensorStatistics:
    """The per-channel extremes and the histogram of a tensor's finite values."""

    low: Array
    high: Array
    histogram: Histogram
    finite: bool = True

    @classmethod
    def of(cls, sketches: Sequence[Sketch]) -> Self:
        low, high = _extremes([sketch.low for sketch in sketches], [sketch.high for sketch in sketches])
        histogram = Histogram.of([sketch.subsample for sketch in sketches], float(max(-low.min(), high.max())))
        return cls(low, high, histogram, all(sketch.finite for sketch in sketches))

    @property
    def extremes(self) -> tuple[float, float]:
        return float(self.low.min()), float(self.high.max())

    def clipped(self, low: Array, high: Array) -> Self:
        """The statistics after clamping each channel. The shared histogram uses the widest limits."""
        lows, highs = self.low.clip(low, high), self.high.clip(low, high)
        if (ends := (float(lows.min()), float(highs.max()))) == self.extremes:
            return replace(self, low=lows, high=highs)
        return type(self)(lows, highs, self.histogram.clipped(*ends), self.finite)

    def merge(self, other: Self) -> Self:
        low, high = _extremes([self.low, other.low], [self.high, other.high])
        return type(self)(low, high, self.histogram.merge(other.histogram), self.finite and other.finite)


def _extremes(lows: Sequence[Array], highs: Sequence[Array]) -> tuple[Array, Array]:
    """Per-channel minima and maxima, or overall ones if the number of channels varies."""
    if len({low.shape for low in lows}) == 1:
        return np.min(lows, axis=0), np.max(highs, axis=0)
    return np.concatenate(lows).min(keepdims=True), np.concatenate(highs).max(keepdims=True)


@dataclass(frozen=True, eq=False)
class ExactMean:
    """A mean of arrays whose sum is kept as integer digits, because float addition is not associative."""

    digits: Mapping[int, Array]  # by place: a digit is worth 2**(30 * place)
    count: int

    @classmethod
    def of(cls, sums: Sequence[tuple[Array, int]]) -> Self:
        """From (sum, count) pairs. Sums are rounded to float32, and those that are not finite are left out."""
        rest = np.array([total for total, _ in sums], np.float32).astype(np.float64)
        finite = np.asarray(np.isfinite(rest).reshape(len(rest), -1).all(axis=1))
        rest[~finite] = 0
        place = math.frexp(float(np.abs(rest).max()))[1] // _DIGIT_BITS
        digits: dict[int, Array] = {}
        while not digits or rest.any():
            worth = 2.0 ** (_DIGIT_BITS * place)
            digit = np.trunc(rest / worth)
            digits[place] = digit.sum(axis=0).astype(np.int64)
            rest -= digit * worth
            place -= 1
        return cls(digits, sum(count for (_, count), kept in zip(sums, finite, strict=True) if kept))

    @property
    def value(self) -> Array:
        parts = [digit * 2.0 ** (_DIGIT_BITS * place) for place, digit in sorted(self.digits.items())]
        return np.asarray(sum(parts) / max(self.count, 1))

    def scaled(self, factors: Array) -> Self:
        return self.of([(self.value * factors * self.count, self.count)])

    def merge(self, other: Self) -> Self:
        digits = dict(self.digits)
        for place, digit in other.digits.items():
            digits[place] = digits[place] + digit if place in digits else digit
        return type(self)(digits, self.count + other.count)


@dataclass(frozen=True, eq=False)
class Statistics:
    """The float model's calibration statistics. A tensor that was always empty, or never computed, is absent."""

    tensors: Mapping[str, TensorStatistics] = field(default_factory=dict)
    patches: Mapping[str, ExactMean] = field(default_factory=dict)  # mean input patch, by layer
    moments: Mapping[str, ExactMean] = field(default_factory=dict)  # [mean, mean square] x channel, by tensor
    subsamples: Mapping[str, SubsampleReader] = field(default_factory=dict)  # behind the histograms, while steps run

    def merge(self, *others: Self) -> Self:
        parts = [self, *others]
        return type(self)(
            _merged(part.tensors for part in parts),
            _merged(part.patches for part in parts),
            _merged(part.moments for part in parts),
            {name: read for part in parts for name, read in part.subsamples.items()},
        )


def _merged(mappings: Iterable[Mapping[str, _Mergeable]]) -> dict[str, _Mergeable]:
    total: dict[str, _Mergeable] = {}
    for mapping in mappings:
        for name, value in mapping.items():
            total[name] = total[name].merge(value) if name in total else value
    return total


def channel_sums(values: Array, axis: int) -> tuple[Array, int]:
    """The sums of each channel's values and of their squares, and how many values each has."""
    channels = values.shape[axis]
    blocks = values.reshape(-1, channels, math.prod(values.shape[axis:]) // channels)
    if blocks.shape[2] == 1:
        sums = blocks.sum(axis=(0, 2), dtype=np.float64), np.einsum("ncp,ncp->c", blocks, blocks, dtype=np.float64)
    else:
        sums = (blocks @ np.ones(blocks.shape[2], np.float32)).sum(axis=0), np.vecdot(blocks, blocks).sum(axis=0)
    return np.array(sums), values.size // channels
