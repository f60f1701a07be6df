"""The noise reduction and per-channel automatic gain (PCAN) of TFLite Micro's front end, with its usual settings.

It cuts values to whole numbers in three places. Quiet bands depend on that, so every form of it here does the same.
"""

import numpy as np

from bittrue._support.arrays import Array

SMOOTHING = (0.025, 0.06)  # the share of a new frame in the noise of even and of odd bands
LEAST_KEPT = 0.05  # of a band, when its noise is subtracted
STRENGTH, OFFSET = 0.95, 80.0  # gain = (noise + OFFSET) ** -STRENGTH
RESULT_STEPS = 64  # in a signal-to-noise ratio of one


def amplitude_step(fft: int) -> int:
    """In units of the PCM."""
    return fft // 64


def noise_filters(frames: int) -> Array:
    """[parity of the band, frame, earlier frame]"""
    age, share = np.arange(frames)[:, None] - np.arange(frames), np.reshape(SMOOTHING, (2, 1, 1))
    return np.asarray(share * (1 - share) ** age.clip(0) * (age >= 0))


def controlled(amplitudes: Array, fft: int) -> Array:
    """[frame, band], from the root of each band's power in units of the PCM."""
    step = amplitude_step(fft)
    signal = np.floor(amplitudes / step)
    even, odd = noise_filters(len(signal)) @ signal
    noise = np.asarray(np.where(np.arange(signal.shape[1]) % 2, odd, even))
    ratio = np.floor(np.maximum(signal - noise, LEAST_KEPT * signal)) * step * (noise * step + OFFSET) ** -STRENGTH
    return np.asarray(np.floor(RESULT_STEPS * np.where(ratio < 2, ratio**2 / 4, ratio - 1)) * step)
