"""Read class scores as probabilities. The float model's stand in for the labels in most estimates of a loss."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from bittrue._support.arrays import Array
from bittrue._tasks.common.maps import softmax

TYPICAL_GAP = 0.3  # in probability, between the two answers where slight noise changes one
_LEAST_PROBABILITY = 1e-6
_MOST_SHARPNESS, _MOST_SURENESS = 1e6, 0.95


@dataclass(frozen=True)
class Confidence:
    are_probabilities: bool
    sharpness: float = 1.0  # an inverse temperature

    @classmethod
    def of(cls, rows: Array, *, are_probabilities: bool) -> Self:
        """From the float model's [decision, class].

        By its own probabilities, a model that is unsure of everything has nothing to lose. So they are sharpened until
        the best class is, on average, halfway from chance to certainty; and further the less sure the model is, until
        nearly every changed answer counts.
        """
        logits, sharpness = cls(are_probabilities).logits(rows), 1.0
        chance = 1 / logits.shape[1]

        def sureness() -> float:
            return float(softmax(sharpness * logits).max(axis=1).mean() - chance) / (1 - chance) if len(rows) else 1

        wanted = np.clip(1 - 2 * sureness(), 0.5, _MOST_SURENESS)
        while sharpness < _MOST_SHARPNESS and sureness() < wanted:
            sharpness *= 1.25
        return cls(are_probabilities, sharpness)

    def logits(self, rows: Array) -> Array:
        """A single column is the score of the second of two classes."""
        rows = rows.astype(np.float32)
        if rows.shape[1] == 1:
            rows = np.hstack([1 - rows if self.are_probabilities else 0 * rows, rows])
        logits = np.log(np.maximum(rows, _LEAST_PROBABILITY)) if self.are_probabilities else np.maximum(rows, -1e30)
        return np.asarray(self.sharpness * logits)

    def probabilities(self, rows: Array) -> Array:
        return softmax(self.logits(rows))


def chosen(probabilities: Array, scores: Array) -> Array:
    """For each row, the probability of the class that `scores` put first."""
    return np.asarray(probabilities[np.arange(len(scores)), scores.argmax(axis=1)], np.float64)
