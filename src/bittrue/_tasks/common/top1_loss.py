"""The loss of top-1 accuracy, estimated without labels."""

import numpy as np

from bittrue._support.arrays import Array
from bittrue._tasks.common.confidence import chosen
from bittrue._tasks.common.loss_scorer import SummedLoss
from bittrue._tasks.common.maps import softmax
from bittrue._tasks.common.ratios import ratio

_SOFT_CHOICE = 2.0  # the inverse temperature at which a softmax stands for the choice of a class


def top1_sums(wanted: Array, actual: Array) -> Array:
    """The accuracy lost, the float model's accuracy, the squared changes of its margins, and the decisions.

    Both are logits, as [decision, class]. A changed answer loses the gap between the float model's probabilities of
    the two classes. Few answers change, so that is averaged with a smooth form. It has the same mean where the noise is
    small, and every sample near a tie adds to it.
    """
    ours, theirs = softmax(wanted), softmax(actual)
    best = chosen(ours, wanted)
    shift = softmax(_SOFT_CHOICE * wanted) - softmax(_SOFT_CHOICE * actual)
    lost = (np.sum(best - chosen(ours, actual)) + np.sum((ours - theirs) * shift) / 2) / 2
    rivals = np.take_along_axis(actual - wanted, np.argpartition(wanted, -2)[:, -2:], axis=1)
    return np.array([lost, best.sum(), np.square(np.diff(rivals).clip(-10, 10)).sum(), len(wanted)], np.float64)


class Top1Loss(SummedLoss):
    """Its records are from `top1_sums`."""

    name = title = "accuracy"

    def loss(self, sums: Array) -> Array:
        return ratio(sums[:, 0], sums[:, 1])

    def unseen_loss(self) -> float:
        """An answer changes only where its margin is within the noise."""
        _, right, changes, decisions = self.sums.total
        return float(np.tanh(np.sqrt(changes / max(decisions, 1)) / 2) / max(right, 1))
