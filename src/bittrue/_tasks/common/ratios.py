"""Ratios of sums that may be zero."""

import numpy as np

from bittrue._numerics.metrics import SQNR_LIMIT_DB
from bittrue._support.arrays import Array


def ratio(part: Array, whole: Array) -> Array:
    return np.asarray(part / np.where(whole > 0, whole, 1))


def decibels(signal: Array, noise: Array) -> Array:
    with np.errstate(all="ignore"):
        found = np.where(noise > 0, 10 * np.log10(np.maximum(signal, 0) / noise), SQNR_LIMIT_DB)
    return np.asarray(np.clip(found, -SQNR_LIMIT_DB, SQNR_LIMIT_DB))
