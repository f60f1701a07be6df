"""Sound as the feature extractors of Whisper and Wav2Vec2 prepare it."""

import functools

import numpy as np

from bittrue._folders.configuration import SoundSettings
from bittrue._support.arrays import Array

_LINEAR_HZ, _HZ_PER_MEL, _MELS_PER_LOG = 1000.0, 200 / 3, 27 / np.log(6.4)  # Slaney's scale
_WHISPER_TOP_HZ = 8000
_WHISPER_DECADES = 8  # of power, below a clip's peak


def sound_features(wave: Array, settings: SoundSettings) -> Array:
    wave = wave.ravel().astype(np.float64)
    if settings.normalized:
        wave = (wave - wave.mean()) / np.sqrt(wave.var() + 1e-7)
    if settings.mel is None:
        return wave.astype(np.float32)
    samples, window, hop, bands = settings.mel
    padded = np.pad(np.pad(wave[:samples], (0, max(0, samples - len(wave)))), window // 2, "reflect")
    frames = np.lib.stride_tricks.sliding_window_view(padded, window)[::hop][:-1]
    power = np.abs(np.fft.rfft(frames * np.hanning(window + 1)[:-1])) ** 2
    levels = np.log10(np.maximum(_mel_filters(bands, window, settings.rate) @ power.T, 1e-10))
    return np.asarray((np.maximum(levels, levels.max() - _WHISPER_DECADES) + 4) / 4, np.float32)


@functools.cache
def _mel_filters(bands: int, window: int, rate: int) -> Array:
    """[band, frequency]: triangles of equal area."""
    knee = _LINEAR_HZ / _HZ_PER_MEL
    mels = np.linspace(0, knee + _MELS_PER_LOG * np.log(_WHISPER_TOP_HZ / _LINEAR_HZ), bands + 2)
    corners = np.where(mels < knee, mels * _HZ_PER_MEL, _LINEAR_HZ * np.exp((mels - knee) / _MELS_PER_LOG))
    frequencies = np.fft.rfftfreq(window, 1 / rate)
    return np.array(
        [
            np.interp(frequencies, three := corners[at : at + 3], (0, 2 / (three[2] - three[0]), 0))
            for at in range(bands)
        ]
    )
