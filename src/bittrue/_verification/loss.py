"""A task's loss with its 95% interval, and the correction for samples that the model was fitted on."""

from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from bittrue._tasks.common.loss_scorer import LabelScorer, LossScorer, LossUnit
from bittrue._verification.scoring import CONFIDENCE

_FEWEST_TO_COMPARE = 4  # samples on each side
_CHANCE = 2.0  # standard errors, up to which a difference counts as none
_MOST_WEIGHTS = 1 << 20  # in memory at once


@dataclass(frozen=True)
class Loss:
    """The share of the float model's own score that is lost, or the decibels. `low` to `high` is a 95% interval."""

    value: float
    low: float
    high: float
    unit: LossUnit
    source: Literal["labels", "estimate"]

    def text(self) -> str:
        value, low, high = (loss_text(one, self.unit) for one in (self.value, self.low, self.high))
        return f"{value} ({low} to {high})"


def loss_text(loss: float, unit: LossUnit) -> str:
    return f"{round(loss, 2) + 0.0:.2f} dB" if unit == "db" else f"{round(loss, 3) + 0.0:.1%}"


def loss_of(scorer: LossScorer[Any], correction: float = 1.0) -> Loss | None:
    """By Rubin's Bayesian bootstrap. `correction` multiplies what is lost."""
    if not (units := scorer.units):
        return None
    rng = np.random.default_rng(0)
    parts = np.array_split(np.arange(scorer.draws), -(-scorer.draws * units // _MOST_WEIGHTS))
    with np.errstate(all="ignore"):
        value = float(scorer.losses(np.ones((1, units)))[0])
        draws = np.concatenate([scorer.losses(rng.exponential(size=(len(part), units))) for part in parts])
        unseen = scorer.unseen_loss() * rng.gamma(0.5, size=len(draws))  # Jeffreys' prior
    if not np.isfinite(value) or not (usable := np.isfinite(draws)).any():
        return None
    is_measured = isinstance(scorer, LabelScorer)
    # Against labels, a changed answer can also be a gain.
    low = np.quantile((draws - is_measured * unseen)[usable], 1 - CONFIDENCE)
    high = np.quantile((draws + unseen)[usable], CONFIDENCE)
    most = 1.0 if scorer.unit == "share" else np.inf
    value, low, high = (
        float(min(max(one, one * correction), max(one, most))) for one in (value, min(low, value), max(high, value))
    )
    return Loss(value, low, high, scorer.unit, "labels" if is_measured else "estimate")


@dataclass
class Optimism:
    """How much less noise the calibration samples have than others, since ranges and weights were fitted to them."""

    _logs: tuple[list[float], list[float]] = field(default_factory=lambda: ([], []))  # held out, and fitted

    def add(self, noise: float, *, is_fitted: bool) -> None:
        if 0 < noise < np.inf:
            self._logs[is_fitted].append(float(np.log(noise)))

    @property
    def ratio(self) -> float:
        """Of the held-out samples' noise to the fitted ones'. What chance explains is shrunk away."""
        if min(map(len, self._logs)) < _FEWEST_TO_COMPARE:
            return 1.0
        difference = np.mean(self._logs[0]) - np.mean(self._logs[1])
        variance = sum(np.var(logs, ddof=1) / len(logs) for logs in self._logs)
        return float(np.exp(max(difference - _CHANCE**2 * variance / difference, 0))) if difference > 0 else 1.0

    @property
    def correction(self) -> float:
        """The factor by which a loss over all samples reads low, if it grows as the noise does."""
        held_out, fitted = map(len, self._logs)
        return (held_out + fitted) / (held_out + fitted / self.ratio) if held_out else 1.0
