"""Keypoints, as coordinates, heat maps or SimCC bins. The metric is the percentage of correct keypoints (PCK)."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from PIL import ImageDraw

from bittrue._data.samples.samples import Batch
from bittrue._support.arrays import Array
from bittrue._tasks.common.drawing import MATCHED, SIDE, UNMATCHED, Panel, canvas
from bittrue._tasks.common.evidence import Evidence, find_image_input, in_unit_range, is_named
from bittrue._tasks.common.loss_scorer import LabelScorer, LossScorer
from bittrue._tasks.common.maps import MapLayout, map_layout
from bittrue._tasks.keypoints.similarity import ExpectedHeat, ExpectedSimilarity, KeypointSimilarity, Points
from bittrue._tasks.task import Task

_NAMES = "keypoint|key_point|kpt|kps|landmark|lmk|joint|heat|simcc"
_TOLERANCE = 0.05  # of the diagonal of the box around the float model's points
_LEAST_TOLERANCE = 1.5  # cells or bins, so that a peak may move to a neighbour
_VISIBLE = 0.2  # the confidence under which the float model itself does not know where a point is
_FEWEST_BINS = 16  # of a SimCC axis
_FEWEST_POINTS = 4
_PEAK_AREA = 0.03  # of a heat map, over half of its peak. A Gaussian of 2 cells covers 0.6% of 64x48.


@dataclass(frozen=True)
class Keypoints(Task[Points]):
    name, metric, good, broken, counts_hits = "keypoints", "pck", 0.95, 0.80, True
    legend = "Red points lie too far from the float model's."
    shares_summary_row = True

    heat_maps: MapLayout | None = None
    columns: int = 0  # of each point, if coordinates are given
    least_confidence: float = -np.inf

    @classmethod
    def recognise(cls, evidence: Evidence, name: str, *, forced: bool) -> Self | None:
        shape, is_hinted = evidence.first(name).shape, forced or is_named(name, _NAMES)
        if (
            not evidence.is_float(name)
            or not all(shape)
            or not shape
            or (evidence.image_input is None and not is_hinted)
        ):
            return None
        if (other := _other_axis(evidence, name, is_hinted=is_hinted)) is not None:
            return cls((name, other))
        if len(shape) == 4 and shape[-1] > 3 and (layout := map_layout(evidence, name, forced=is_hinted)) is not None:
            low, high = evidence.span(name)
            is_bounded = low > -0.5 and 2 * _VISIBLE < high < 2
            if not is_hinted and not (is_bounded and _has_peaks(evidence, name, layout)):
                return None
            return cls((name,), layout, least_confidence=_VISIBLE if is_bounded else -np.inf)
        if len(shape) > 2 and shape[-1] in (2, 3) and (is_hinted or _are_coordinates(evidence, name)):
            rows = evidence.rows(name)
            is_confidence = shape[-1] == 3 and in_unit_range(rows[:, 2].min(), rows[:, 2].max())
            return cls((name,), None, shape[-1], _VISIBLE if is_confidence else -np.inf)
        count = int(np.prod(shape[1:]))
        columns = next((size for size in (2, 3) if count % size == 0), 0)
        return cls((name,), None, columns) if is_hinted and columns and count in shape else None

    def decode(self, outputs: Mapping[str, Array], batch: Batch) -> Points:
        array = outputs[self.outputs[0]]
        if self.heat_maps is not None:
            maps = self.heat_maps.arranged(array)
            flat, (height, width) = maps.reshape(*maps.shape[:2], -1), maps.shape[2:]
            rows, columns = np.divmod(flat.argmax(axis=2), width)
            visible = flat.max(axis=2) > self.least_confidence
            return Points(np.stack([columns, rows], axis=2) + 0.5, visible, (width, height))
        if not self.columns:
            bins = [outputs[name] for name in self.outputs]
            positions = np.stack([scores.argmax(axis=2) for scores in bins], axis=2) + 0.5
            return Points(positions, np.ones(positions.shape[:2], bool), (bins[0].shape[2], bins[1].shape[2]))
        count = array.shape[-2] if array.ndim > 2 and array.shape[-1] == self.columns else array[0].size // self.columns
        points = array.reshape(-1, count, self.columns).astype(np.float64)
        return Points(points[..., :2], points[..., -1] > self.least_confidence, None)

    def tally(self, wanted: Points, actual: Points) -> Array:
        return np.array([np.sum(self.near(wanted, actual) & wanted.visible), wanted.visible.sum()], np.float64)

    @staticmethod
    def near(wanted: Points, actual: Points) -> Array:
        """Whether each point lies within the PCK tolerance of the float model's."""
        diagonals = np.linalg.norm(np.ptp(wanted.positions, axis=1), axis=1, keepdims=True)
        if wanted.positions.shape[1] == 1:
            diagonals = np.linalg.norm(wanted.extent or wanted.positions[:, 0], axis=-1, keepdims=True)
        tolerance = np.maximum(_TOLERANCE * diagonals, 0 if wanted.extent is None else _LEAST_TOLERANCE)
        return np.asarray(np.linalg.norm(wanted.positions - actual.positions, axis=2) <= tolerance)

    def why_uninformative(self, sums: Array) -> str | None:
        if sums[1]:
            return None
        return "the float model finds no keypoints. Check the preprocessing, and what the samples show"

    def loss_estimator(self) -> LossScorer[Any]:
        if self.heat_maps is not None and self.least_confidence == _VISIBLE:
            return ExpectedHeat(self.outputs[0], self.heat_maps)
        return ExpectedSimilarity(self.decode)

    def label_scorer(self, batch: Batch, outputs: Mapping[str, Array]) -> LabelScorer[Any] | None:
        return KeypointSimilarity.of(self.decode, batch, outputs)

    def draw(self, batch: Batch, own: Points, other: Points, wanted: Points) -> Panel:
        picture, frame = canvas(batch), find_image_input(batch.feeds)
        in_pixels = (frame.width, frame.height) if frame else (wanted.positions.max(),) * 2
        extent = own.extent or (in_pixels if wanted.positions.max() > 2 else (1, 1))
        pen = ImageDraw.Draw(picture)
        for (x, y), is_near in zip(
            (own.positions[0] / extent * picture.size).clip(0, SIDE)[wanted.visible[0]],
            self.near(wanted, own)[0][wanted.visible[0]],
            strict=True,
        ):
            pen.ellipse((x - 3, y - 3, x + 3, y + 3), MATCHED if is_near else UNMATCHED, (0, 0, 0))
        return Panel(picture)


def _other_axis(evidence: Evidence, name: str, *, is_hinted: bool) -> str | None:
    """SimCC scores each point's bins along x in one output, and those along y in another."""
    shape, frame = evidence.first(name).shape, evidence.image_input
    if len(shape) != 3 or shape[2] < _FEWEST_BINS:
        return None
    for other in evidence.names:
        found = evidence.first(other).shape
        if other == name or len(found) != 3 or found[:2] != shape[:2] or found[2] < _FEWEST_BINS:
            continue
        if is_hinted or (frame and shape[2] * frame.height == found[2] * frame.width and shape[2] >= frame.width):
            return other
    return None


def _has_peaks(evidence: Evidence, name: str, layout: MapLayout) -> bool:
    maps = np.concatenate([layout.arranged(array).reshape(layout.channels, -1) for array in evidence.arrays(name)[:1]])
    peaks = maps.max(axis=1, keepdims=True)
    is_sparse = np.mean(maps > peaks / 2, axis=1) < max(_PEAK_AREA, 5 / maps.shape[1])
    is_flat = np.median(np.abs(maps), axis=1) < 0.1 * peaks[:, 0]
    return layout.channels >= _FEWEST_POINTS and bool(np.mean(is_sparse & is_flat) > 0.5)


def _are_coordinates(evidence: Evidence, name: str) -> bool:
    """Whether the output is a short list of x and y inside the image, and not pairs of probabilities."""
    shape, frame = evidence.first(name).shape, evidence.image_input
    assert frame is not None
    if (
        map_layout(evidence, name) is not None
        or not _FEWEST_POINTS <= shape[-2] <= 1000
        or evidence.is_distribution(name)
    ):
        return False
    places = evidence.rows(name)[:, :2]
    side = 1 if places.max() < 2 else max(frame.height, frame.width)
    return bool(np.mean((places > -0.1 * side) & (places < 1.1 * side)) > 0.95)
