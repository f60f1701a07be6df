"""The raw heads of the YOLO families: a grid of cells for each stride, whose boxes are still to be decoded."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from bittrue._support.arrays import Array
from bittrue._tasks.common.evidence import Evidence, ImageInput, in_unit_range, sums_to_one
from bittrue._tasks.common.maps import MapLayout, map_layout, sigmoid, softmax
from bittrue._tasks.detection.boxes import Boxes, corners_of
from bittrue._tasks.detection.heads import DetectionHead, Scores, bounded_exp, separate_by_anchor

Coding = Literal["exponent", "distances", "bins", "anchors", "fractions"]
_CODINGS: dict[Coding, str] = {
    "exponent": "offsets and logarithmic sizes as in YOLOX",
    "distances": "distances to the sides as in FCOS",
    "bins": "bins of distances to the sides as in YOLOv8",
    "anchors": "offsets from unknown anchors as in YOLOv3 to v7",
    "fractions": "offsets and shares of the picture as in FastestDet",
}

_FINEST_STRIDES, _MOST_LEVELS = (8, 4, 16, 32, 2), 5  # the most common first
_FEWEST_CELLS = 16
_RARE_LOGIT = -1.5  # nearly every cell is background, so a score's median logit is under this
_LARGEST_RAW = 20.0  # of a box's numbers in cells; decoded ones are in pixels
_ANCHORS_PER_CELL = (3, 5, 2, 4)  # the most common first
_FASTESTDET_THRESHOLD, _FASTESTDET_POWERS = 0.65, (0.6, 0.4)  # as its own demo has them


class Source(NamedTuple):
    """An output, seen as [sample, cell, channel]."""

    output: str
    layout: MapLayout | None = None  # None if the cells of all levels lie along one axis
    transposed: bool = False

    def read(self, outputs: Mapping[str, Array]) -> Array:
        array = outputs[self.output]
        if array.ndim == 5:  # [sample, anchor, height, width, channel]
            return array.transpose(0, 2, 3, 1, 4).reshape(len(array), array.shape[2] * array.shape[3], -1)
        if self.layout is not None:
            array = self.layout.arranged(array)
            return array.reshape(*array.shape[:2], -1).swapaxes(1, 2)
        return array.swapaxes(1, 2) if self.transposed else array


@dataclass(frozen=True)
class RawHead(DetectionHead):
    levels: tuple[tuple[Source, ...], ...]  # the sources of a level are joined along the channels
    strides: tuple[float, ...]
    coding: Coding
    box: slice
    score_columns: slice
    scores: Scores
    anchors: int = 1

    @property
    def threshold(self) -> float:
        return _FASTESTDET_THRESHOLD if self.coding == "fractions" else super().threshold

    @property
    def description(self) -> tuple[str, str]:
        strides = ", ".join(f"{stride:g}" for stride in self.strides)
        scores = "a mean of objectness and class scores" if self.coding == "fractions" else self.scores.description
        return f"{_CODINGS[self.coding]}, on a grid of stride {strides}", scores

    @property
    def is_in_pixels(self) -> bool:
        return self.coding != "anchors"

    def boxes(self, outputs: Mapping[str, Array], sample: int, frame: ImageInput | None, threshold: float) -> Boxes:
        assert frame is not None
        rows = _cells(self.levels, outputs)[sample]
        rows = rows.reshape(len(rows) * self.anchors, -1)
        scores, classes = self.scores.best(rows[:, self.score_columns])
        if self.coding == "fractions":
            scores = rows[:, 0].clip(0) ** _FASTESTDET_POWERS[0] * scores.clip(0) ** _FASTESTDET_POWERS[1]
        kept = np.flatnonzero(scores > threshold)
        corners = self._corners(rows[kept, self.box], kept, frame, len(rows))
        return Boxes(corners, scores[kept], classes[kept], np.zeros((len(kept), 0))).best_first()

    def _corners(self, values: Array, kept: Array, frame: ImageInput, count: int) -> Array:
        if self.coding == "anchors":  # of about four cells
            return separate_by_anchor(
                corners_of(2 * sigmoid(values[:, :2]), 4 * np.square(2 * sigmoid(values[:, 2:]))), kept
            )
        grid = _grid(frame, self.strides, count)[kept]
        cells, strides = grid[:, :2], grid[:, 2:]
        if self.coding == "exponent":
            return corners_of((values[:, :2] + cells) * strides, bounded_exp(values[:, 2:]) * strides)
        if self.coding == "fractions":
            sizes = sigmoid(values[:, 2:]) * [frame.width, frame.height]
            return corners_of((np.tanh(values[:, :2]) + cells) * strides, sizes)
        if self.coding == "bins":
            bins = values.shape[1] // 4
            values = softmax(values.reshape(-1, 4, bins)) @ np.arange(bins)
        return np.hstack([cells + 0.5 - values[:, :2], cells + 0.5 + values[:, 2:]]) * strides


def find_raw_head(evidence: Evidence, name: str, *, forced: bool) -> RawHead | None:
    for levels, strides in _arrangements(evidence, name):
        rows = np.concatenate([_cells(levels, outputs)[0] for outputs in evidence.outputs[:4]])
        names = tuple(source.output for level in levels for source in level)
        # One map could as well be a mask's logits, so it must be coarse. Several leave no such doubt.
        if len(levels) == len(strides) == 1 and strides[0] < 8 and not forced:
            continue
        if (
            found := _read_channels(rows, len(rows) // len(evidence.outputs[:4]), several=len(strides) > 1 or forced)
        ) is not None:
            return RawHead(names, levels, strides, *found)
    return None


def resembles_raw_head(evidence: Evidence, name: str) -> list[str]:
    """The outputs that are arranged as the levels of a detector are, whatever their channels mean."""
    for levels, strides in _arrangements(evidence, name):
        if len(strides) > 1 or (len(levels[0]) > 2 and strides[0] >= 4):
            return [source.output for level in levels for source in level]
    return []


def _cells(levels: Sequence[Sequence[Source]], outputs: Mapping[str, Array]) -> Array:
    joined = [_joined([source.read(outputs) for source in level], 2) for level in levels]
    return _joined(joined, 1)


def _joined(arrays: Sequence[Array], axis: int) -> Array:
    return arrays[0] if len(arrays) == 1 else np.concatenate(arrays, axis)


def _grid(frame: ImageInput, strides: Sequence[float], count: int) -> Array:
    """[cell, (column, row, stride)]. Sides that a stride does not divide are rounded up, or else down."""
    for rounding in (np.ceil, np.floor):
        parts = []
        for stride in strides:
            height, width = rounding(np.round([frame.height / stride, frame.width / stride], 3)).astype(int)
            rows, columns = np.indices((height, width)).reshape(2, -1)
            parts.append(np.stack([columns, rows, np.full(len(rows), stride)], axis=1))
        if sum(map(len, parts)) == count:
            break
    return np.resize(np.concatenate(parts), (count, 3))


def _arrangements(evidence: Evidence, name: str) -> Iterator[tuple[tuple[tuple[Source, ...], ...], tuple[float, ...]]]:
    """The ways to read this output and its siblings as a detector's levels, each with its strides."""
    frame, shape = evidence.image_input, evidence.first(name).shape
    if frame is None or not evidence.is_float(name) or not all(shape):
        return
    if len(shape) == 3:
        for transposed in (False, True):
            if strides := _strides_of(frame, count := shape[1 + transposed]):
                alike = [one for one in evidence.names if evidence.first(one).ndim == 3 and evidence.is_float(one)]
                sources = [
                    Source(one, None, evidence.first(one).shape[1] != count)
                    for one in alike
                    if count in evidence.first(one).shape[1:]
                ]
                sources = [Source(name, None, transposed)] if len(sources) == 1 else sources
                yield (_box_first(evidence, sources),), strides
        return
    by_stride = defaultdict(list)
    for other in filter(evidence.is_float, evidence.names):
        found = evidence.first(other).shape
        if len(found) == 5 and found[2] > 1 and abs(found[2] * frame.width / frame.height - found[3]) < 1:
            by_stride[frame.height / found[2]].append(Source(other))
        elif len(found) == 4 and (layout := map_layout(evidence, other)) is not None and layout.stride >= 2:
            by_stride[layout.stride].append(Source(other, layout))
    levels = {stride: _box_first(evidence, sources) for stride, sources in sorted(by_stride.items())}
    widths = {stride: _cells([level], evidence.outputs[0]).shape[2] for stride, level in levels.items()}
    own = next((stride for stride, level in levels.items() if name in [source.output for source in level]), None)
    if own is not None:
        strides = tuple(stride for stride in levels if widths[stride] == widths[own])
        yield tuple(levels[stride] for stride in strides), strides


def _box_first(evidence: Evidence, sources: Sequence[Source]) -> tuple[Source, ...]:
    """Order a level's outputs: the box, then the objectness if there is one, then the classes."""

    def place(source: Source) -> tuple[bool, int]:
        values = source.read(evidence.outputs[0])[0]
        return bool(_are_scores(values).all()), values.shape[1]

    return tuple(sorted(sources, key=place)) if len(sources) > 1 else tuple(sources)


def _strides_of(frame: ImageInput, count: int) -> tuple[float, ...]:
    """The strides whose grids have this many cells in all."""
    for finest in _FINEST_STRIDES:
        cells = 0
        for level in range(_MOST_LEVELS):
            stride = finest << level
            cells += -(-frame.height // stride) * -(-frame.width // stride)
            if cells == count and count >= _FEWEST_CELLS:
                return tuple(float(finest << at) for at in range(level + 1))
    return ()


def _are_scores(rows: Array) -> Array:
    return np.asarray(in_unit_range(rows.min(axis=0), rows.max(axis=0)) | (np.median(rows, axis=0) < _RARE_LOGIT))


def _read_channels(rows: Array, cells: int, *, several: bool) -> tuple[Coding, slice, slice, Scores, int] | None:
    """Infer the box coding and the score columns from the float model's [cell, channel], `cells` rows a sample."""
    width, medians = rows.shape[1], np.median(rows, axis=0)
    is_unit = in_unit_range(rows.min(axis=0), rows.max(axis=0))
    is_score = is_unit | (medians < _RARE_LOGIT)
    if width < 5:
        return None
    if is_unit[0] and not is_unit[1:5].any() and (sums_to_one(rows[:, 5:]) or (width == 6 and is_unit[5])):
        return "fractions", slice(1, 5), slice(5, None), Scores("none"), 1
    for anchors in _ANCHORS_PER_CELL:
        if width % anchors == 0 and width // anchors >= 6:
            each = medians.reshape(anchors, -1)
            if (each[:, 4] < _RARE_LOGIT).all() and (each[:, :2] > _RARE_LOGIT).all() and (each[:, :4] < 3).all():
                return "anchors", slice(4), slice(4, None), Scores("sigmoid", objectness=True), anchors
    for bins in (16, 17, 8, 4):
        for box, scores in ((slice(4 * bins), slice(4 * bins, None)), (slice(-4 * bins, None), slice(-4 * bins))):
            # The far bins of a side are as unlikely as a class is, but each side has some likely bin.
            if width > 4 * bins and is_score[scores].all() and not is_score[box].reshape(4, bins).all(axis=1).any():
                return "bins", box, scores, Scores("none" if is_unit[scores].all() else "sigmoid"), 1
    values = rows[:, :4]
    if not is_score[4] or is_score[:4].any() or np.percentile(np.abs(values), 90) > _LARGEST_RAW:
        return None
    activation: Literal["none", "sigmoid"] = "none" if is_unit[4] else "sigmoid"
    if (is_unit[4] and not is_unit[4:].all()) or not (several or is_score[4:].all()):
        return None
    if np.mean(values[:, :2] < 0) > 0.02:
        return "exponent", slice(4), slice(4, None), Scores(activation, objectness=width > 5), 1
    # Decoded centres, unlike distances, grow down the grid.
    finest = values[: max(2 * cells // 3, 2), 1]
    is_decoded = np.corrcoef(np.arange(len(finest)), finest).min() > 0.5
    return (
        None if is_decoded or not is_score[4:].all() else ("distances", slice(4), slice(4, None), Scores(activation), 1)
    )
