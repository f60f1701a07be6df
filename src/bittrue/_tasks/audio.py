"""Audio, as a waveform or complex spectra. The metric is the SNR of the mel spectrogram, which ignores phase."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache

import numpy as np
from PIL import Image as Pillow

from bittrue._data.samples.samples import Batch
from bittrue._graph.core.access import all_nodes
from bittrue._graph.core.traits import Trait, has
from bittrue._support.arrays import Array
from bittrue._tasks.common.drawing import SIDE, Panel
from bittrue._tasks.common.evidence import Evidence, is_named
from bittrue._tasks.common.ratios import decibels
from bittrue._tasks.task import Task

_SHORTEST, _SURELY_LONG = 64, 4096  # samples of a waveform
_WINDOW, _BANDS = 512, 64  # the STFT's window in samples, and the mel bands
_USUAL_RATE = 16000
_NYQUIST_HZ = 8000  # a model does not say its rate, which would only move the bands a little
_FEWEST_BINS = 65  # those of a 128-point FFT
_LOUDEST = 1.5  # a waveform lies within 1, and an unclamped one a little beyond
# Powers of a frame, relative to the sound's mean: under the first it is a pause, and under the second inaudible.
_PAUSE, _INAUDIBLE = 1e-3, 1e-6
_AUDIBLE_DB = 2.0  # of more noise in the pauses; listeners just notice about 1 dB
_SPECTRUM_DB = 60  # the dynamic range of a drawn spectrogram
_SPECTRUM_COLOURS = np.array([(0, 0, 4), (81, 18, 124), (183, 55, 121), (252, 137, 97), (252, 253, 191)])


@dataclass(frozen=True)
class Audio(Task[Array]):
    name, metric, good, broken, shapes_may_differ = "audio", "mel_snr_db", 20.0, 8.0, True
    legend = f"Mel spectrograms, over {_SPECTRUM_DB} dB."

    axis: int  # of time in a waveform, or of frequency in spectra
    are_spectra: bool
    sample_rate: int = _USUAL_RATE  # only to play it

    @classmethod
    def recognise(cls, evidence: Evidence, name: str, *, forced: bool) -> "Audio | None":
        array = evidence.first(name)
        if not evidence.is_number(name) or not array.ndim or not array.size:
            return None
        axis = int(np.argmax(array.shape))
        bins = [at for at, size in enumerate(array.shape[:-1]) if size >= _FEWEST_BINS and (size - 1).bit_count() == 1]
        may_be_sound = (
            forced or evidence.image_input is None or any(feed.shape == array.shape for feed in evidence.feeds)
        )
        kind = Enhancement if any(feed.shape == array.shape for feed in evidence.feeds) else Audio
        if array.ndim > 2 and array.shape[-1] == 2 and len(bins) == 1 and may_be_sound:
            return kind((name,), bins[0], True)
        rate = evidence.choices.sample_rate or _USUAL_RATE
        return kind((name,), axis, False, rate) if forced or _is_waveform(evidence, name, axis) else None

    def decode(self, outputs: Mapping[str, Array], batch: Batch) -> Array:
        """[channel, frame, band] of magnitudes."""
        array = outputs[self.outputs[0]].astype(np.float32)
        if self.are_spectra:
            spectra = np.moveaxis(np.hypot(array[..., 0], array[..., 1]), self.axis, -1)
            spectra = spectra.reshape(1, -1, spectra.shape[-1])
        else:
            waves = np.moveaxis(array, self.axis, -1)
            waves = waves.reshape(int(np.prod(waves.shape[:-1])), -1)
            padded = np.pad(waves, [(0, 0), (_WINDOW // 2, _WINDOW // 2)])
            frames = np.lib.stride_tricks.sliding_window_view(padded, _WINDOW, axis=1)[:, :: _WINDOW // 4]
            spectra = np.abs(np.fft.rfft(frames * np.hanning(_WINDOW).astype(np.float32)))
        return np.asarray(np.sqrt(np.square(spectra) @ _mel_filters(spectra.shape[-1])))

    def tally(self, wanted: Array, actual: Array) -> Array:
        """The signal and the noise, and each model's power in the float one's pauses."""
        signal, powers = np.square(wanted).sum(dtype=np.float64), np.square(wanted).sum(axis=2, dtype=np.float64)
        if wanted.shape != actual.shape:
            return np.array([signal, min(signal, sum(map(_warped_noise, wanted, actual))), 0, 0])
        mean = signal / max(powers.size, 1)
        pauses = [
            (np.square(one[powers < _PAUSE * mean]).sum(axis=1) + _INAUDIBLE * mean).sum() for one in (wanted, actual)
        ]
        return np.array([signal, np.square(wanted - actual).sum(dtype=np.float64), *pauses])

    def value(self, sums: Array) -> Array:
        return decibels(sums[..., 0], sums[..., 1])

    def defect(self, sums: Array) -> str | None:
        rise = decibels(sums[3], sums[2]) if sums[2] else 0
        return f"{rise:.1f} dB more noise in its pauses, where no sound masks it" if rise > _AUDIBLE_DB else None

    def why_uninformative(self, sums: Array) -> str | None:
        return None if sums[0] else "the float model gives only silence. Check the preprocessing, and the samples"

    def sound(self, outputs: Mapping[str, Array]) -> tuple[Array, int] | None:
        waves = np.moveaxis(outputs[self.outputs[0]], self.axis, -1)
        return None if self.are_spectra or not waves.size else (waves.reshape(-1, waves.shape[-1])[0], self.sample_rate)

    def draw(self, batch: Batch, own: Array, other: Array, wanted: Array) -> Panel:
        levels = (1 + 20 * np.log10(own[0].T[::-1] / (wanted.max() or 1) + 1e-9) / _SPECTRUM_DB).clip(0, 1)
        stops = np.linspace(0, 1, len(_SPECTRUM_COLOURS))
        pixels = np.dstack([np.interp(levels, stops, channel) for channel in _SPECTRUM_COLOURS.T])
        return Panel(Pillow.fromarray(pixels.astype(np.uint8)).resize((SIDE, SIDE // 2), Pillow.Resampling.BILINEAR))


class Enhancement(Audio):
    """Sound from sound of the same shape, as in a denoiser. Its score is a distance from the clean sound.

    At this threshold GTCRN and a masking net lose about 1% of their SI-SDR; see docs/benchmarks/verdicts.md.
    """

    good, broken = 32.0, 12.0

    def defect(self, sums: Array) -> str | None:
        """Its pauses keep some of the input's noise in float too, and its score counts that."""
        return None


def _is_waveform(evidence: Evidence, name: str, axis: int) -> bool:
    array, (low, high) = evidence.first(name), evidence.span(name)
    length, channels = array.shape[axis], array.size // array.shape[axis] // len(evidence.batches[0].rows)
    if (
        length < _SHORTEST
        or channels > 8
        or not low < 0 < high
        or (evidence.image_input is not None and array.ndim < 3)
    ):
        return False
    if is_named(name, "audio|wav|speech|pcm"):
        return True
    if array.ndim < 3 and length < _SURELY_LONG and evidence.last_layer(name) is not None:
        return False  # a row of scores or features
    nodes = all_nodes(evidence.model.graph)
    is_upsampled = any(has(node, Trait.TRANSPOSED | Trait.RESIZES) for node in nodes) and all(
        length > max(feed.shape, default=0) for feed in evidence.feeds
    )
    return channels <= 2 and max(-low, high) <= _LOUDEST and (is_upsampled or length >= _SURELY_LONG)


@cache
def _mel_filters(bins: int) -> Array:
    """[bin, band]: triangles that are evenly spaced in mels."""
    mels = np.log1p(np.linspace(0, _NYQUIST_HZ, bins) / 700)
    places = mels / mels[-1] * (_BANDS - 1)
    return np.asarray(np.maximum(0, 1 - np.abs(places[:, None] - np.arange(_BANDS))), np.float32)


def _warped_noise(wanted: Array, actual: Array) -> float:
    """The squared error after dynamic time warping, at up to twice the speed, for sounds of different lengths."""
    costs = np.full(len(actual), np.inf)
    costs[:1] = 0
    for frame in wanted:
        before = np.pad(costs, (2, 0), constant_values=np.inf)
        costs = np.minimum(costs, np.minimum(before[1:-1], before[:-2])) + np.square(actual - frame).sum(axis=1)
    # A sound of a wholly different length cannot be the same one.
    return float(costs[-1]) if 2 * len(actual) > len(wanted) else np.inf
