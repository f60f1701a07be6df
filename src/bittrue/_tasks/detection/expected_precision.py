"""A detector's loss of mAP, estimated without labels."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np

from bittrue._data.samples.samples import Batch
from bittrue._support.arrays import Array
from bittrue._tasks.common.loss_scorer import OutputPair, SummedLoss
from bittrue._tasks.common.ratios import ratio
from bittrue._tasks.detection.boxes import Boxes
from bittrue._tasks.detection.heads import USUAL_THRESHOLD

_LEAST_PROBABILITY = 0.05
# Fitted to the labelled mAP of YOLOX-nano and of a small YOLO, at several formats; see docs/benchmarks/verdicts.md.
_PLACE_COST, _SCORE_COST = 6.0, 0.6


@dataclass
class ExpectedPrecision(SummedLoss):
    """The two models' boxes are matched, and a box without a match is paired with a score of zero.

    mAP has no threshold, so scores cost as far as they lose their correlation. A box that moves costs the square of the
    IoU that it loses, since that adds to the float model's own error, and more for a sure box, whose error is smaller.
    """

    name, title = "map", "mAP"
    threshold: float  # the head's usual one
    decode: Callable[[Mapping[str, Array], Batch, float], list[Boxes]]
    overlaps: Callable[[Boxes, Boxes], tuple[Array, Array]]

    def record(self, pair: OutputPair) -> Array:
        """The products of the scores: float with float, float with other, other with other; and the moves."""
        # Scores become probabilities by the power that makes the head's threshold the usual one.
        power, sums = np.log(USUAL_THRESHOLD) / np.log(self.threshold), np.zeros(4)
        found = (self.decode(one, pair.batch, _LEAST_PROBABILITY ** (1 / power)) for one in (pair.wanted, pair.actual))
        for wanted, actual in zip(*found, strict=True):
            taken, overlaps = self.overlaps(wanted, actual)
            ours, theirs = (one.scores.astype(np.float64) ** power for one in (wanted, actual))
            moves = np.sum(ours**3 * np.square(1 - overlaps), where=taken >= 0)
            sums += ours @ ours, ours @ np.append(theirs, 0)[taken], theirs @ theirs, moves
        return sums

    def loss(self, sums: Array) -> Array:
        ours, both, theirs, moves = sums.T
        unexplained = (1 - ratio(np.square(both), ours * theirs)).clip(0)
        by_scores = unexplained * (_SCORE_COST + (1 - _SCORE_COST) * unexplained)
        return np.asarray(1 - (1 - by_scores) * np.exp(-_PLACE_COST * ratio(moves, ours)))

    @property
    def units(self) -> int:
        return super().units if len(self.sums) and self.sums.total[0] else 0
