"""COCO's object keypoint similarity (OKS): against labels, and its loss estimated without them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from bittrue._data.labels.annotations import BoxLabels
from bittrue._data.samples.samples import Batch
from bittrue._support.arrays import Array
from bittrue._tasks.common.confidence import chosen
from bittrue._tasks.common.evidence import find_image_input
from bittrue._tasks.common.loss_scorer import OutputPair, SummedLoss, SummedScorer
from bittrue._tasks.common.maps import MapLayout
from bittrue._tasks.common.ratios import ratio

# How far COCO's annotators differ on each of a person's 17 points, as a share of its size. Other points get the mean.
_SIGMAS = np.array([26, 25, 25, 35, 35, 79, 79, 72, 72, 62, 62, 107, 107, 87, 87, 89, 89]) / 1000
_FILLED_SHARE = 0.53  # of its box, by a person in COCO
_FLOAT_SIMILARITY = 0.75  # the OKS that the float model is taken to have


class Points(NamedTuple):
    positions: Array  # [object, point, 2], as x and y where the order is known
    visible: Array  # [object, point]
    extent: tuple[float, float] | None  # the input picture's width and height in the same units, if known


Decode = Callable[[Mapping[str, Array], Batch], Points]


@dataclass
class ExpectedHeat(SummedLoss):
    """A heat map is trained to be the expected similarity of each place to the true one."""

    name, title = "oks", "OKS"
    output: str
    layout: MapLayout

    def record(self, pair: OutputPair) -> Array:
        maps = [self.layout.arranged(one[self.output]) for one in (pair.wanted, pair.actual)]
        wanted, actual = (one.reshape(one.shape[0] * one.shape[1], -1) for one in maps)
        return np.array([chosen(wanted, one).clip(0).sum() for one in (wanted, actual)])

    def loss(self, sums: Array) -> Array:
        return ratio(sums[:, 0] - sums[:, 1], sums[:, 0])


@dataclass
class ExpectedSimilarity(SummedLoss):
    """The OKS against the float model's points. Their own error widens its Gaussian."""

    name, title = "oks", "OKS"
    decode: Decode

    def record(self, pair: OutputPair) -> Array:
        wanted, actual = (self.decode(one, pair.batch) for one in (pair.wanted, pair.actual))
        areas = np.ptp(wanted.positions, axis=1).prod(axis=1)
        whole = np.prod(wanted.extent) if wanted.extent else np.square(wanted.positions).sum(axis=2).mean(axis=1)
        kept = _similarities(wanted.positions, actual.positions, np.where(areas > 0, areas, whole) / _FLOAT_SIMILARITY)
        return np.array([np.sum(1 - kept[wanted.visible]), wanted.visible.sum()])

    def loss(self, sums: Array) -> Array:
        return ratio(sums[:, 0], sums[:, 1])


@dataclass
class KeypointSimilarity(SummedScorer):
    """The mean OKS of each sample's first object, against the largest labelled one."""

    name, title = "oks", "OKS"
    decode: Decode
    count: int  # of the points
    y_first: bool = False  # as MoveNet has them

    @classmethod
    def of(cls, decode: Decode, batch: Batch, outputs: Mapping[str, Array]) -> Self | None:
        """None unless the labels hold as many points as the model gives."""
        assert batch.labels is not None
        count, label = decode(outputs, batch).positions.shape[1], batch.labels[0]
        if isinstance(label, BoxLabels):
            fits = label.keypoints.shape[1] == count if label.keypoints is not None else not len(label.corners)
        else:
            fits = isinstance(label, np.ndarray) and label.size in (2 * count, 3 * count)
        if not fits or find_image_input(batch.feeds) is None:
            return None
        orders = cls(decode, count), cls(decode, count, y_first=True)
        return max(orders, key=lambda one: one.tally(batch, outputs)[0])

    def tally(self, batch: Batch, outputs: Mapping[str, Array]) -> Sequence[float]:
        frame, points, scores = find_image_input(batch.feeds), self.decode(outputs, batch), []
        assert frame is not None
        assert batch.labels is not None
        size = np.array([frame.width, frame.height])
        positions = points.positions[
            :: max(len(points.positions) // len(batch.rows), 1), :, :: -1 if self.y_first else 1
        ]
        positions = positions * size / points.extent if points.extent else _in_pixels(positions, size)
        for label, found in zip(batch.labels, positions, strict=False):
            truth, area = self._truth(label, size)
            if area > 0:
                scores.append(
                    _similarities(truth[None, :, :2], found[None], np.array([area]))[0, truth[:, 2] > 0].mean()
                )
        return sum(scores), len(scores)

    def _truth(self, label: BoxLabels | Array, size: Array) -> tuple[Array, float]:
        """[point, x and y and whether it is labelled], and the area of the object's box, or 0 for none."""
        if isinstance(label, BoxLabels):
            placed = label.placed(size[1], size[0])
            if placed.keypoints is None or placed.keypoints.shape[1] != self.count or not len(placed.corners):
                return np.zeros(0), 0.0
            areas = (placed.corners[:, 2:] - placed.corners[:, :2]).prod(axis=1) * placed.keypoints[..., 2].any(axis=1)
            return placed.keypoints[areas.argmax()], areas.max()
        rows = np.nan_to_num(label.reshape(self.count, -1))
        truth = np.column_stack([_in_pixels(rows[:, :2], size), rows[:, 2] if rows.shape[1] > 2 else rows.any(axis=1)])
        known = truth[truth[:, 2] > 0, :2]
        return truth, np.ptp(known, axis=0).prod() or size.prod() if len(known) else 0.0


def _in_pixels(positions: Array, size: Array) -> Array:
    return positions * size if np.abs(positions).max() < 2 else positions


def _similarities(wanted: Array, actual: Array, box_areas: Array) -> Array:
    """[object, point]"""
    sigmas = _SIGMAS if wanted.shape[1] == len(_SIGMAS) else _SIGMAS.mean()
    variances = _FILLED_SHARE * box_areas[:, None] * np.square(2 * sigmas)
    return np.asarray(np.exp(-ratio(np.square(wanted - actual).sum(axis=2), 2 * variances)))
