"""Detectors whose outputs list boxes: decoded ones, those after NMS or TopK, and SSD's offsets from anchors."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import numpy as np
import onnx_ir as ir

from bittrue._graph.core.access import all_nodes, name_of, reads, subgraphs
from bittrue._graph.core.traits import Kind, Trait, has, kind_of
from bittrue._support.arrays import Array
from bittrue._tasks.common.evidence import Evidence, ImageInput, in_unit_range, is_named
from bittrue._tasks.common.maps import map_layout
from bittrue._tasks.detection.boxes import Boxes, corners_of
from bittrue._tasks.detection.heads import USUAL_THRESHOLD, DetectionHead, Scores, bounded_exp, separate_by_anchor

Coding = Literal["corners", "centres", "offsets", "pixel offsets"]

_NEARLY_ALL = 0.98  # the share of rows that must fit a coding
_MOST_QUERIES = 1000  # of a DETR. A dense head has more candidates, and needs NMS.
_SSD_VARIANCES = (0.1, 0.2)  # of centres and sizes, as in the SSD paper's code
_WIDEST_OFFSETS = 12.0  # BlazeFace's are in pixels, and so larger
_FEWEST_ANCHORS, _LONGEST_LIST = 16, 300
# Of the picture: a typical box's side, which is 8 of 640 pixels at YOLO's finest stride; and a typical coordinate.
_SMALLEST_SHARE, _LEAST_MEDIAN_SHARE = 0.004, 0.03


class Columns(NamedTuple):
    """A part of an output, seen as [candidate, column]."""

    output: str
    width: int  # of the whole output
    transposed: bool = False
    start: int = 0
    stop: int | None = None

    def read(self, outputs: Mapping[str, Array]) -> Array:
        array = outputs[self.output]
        array = array.swapaxes(-1, -2) if self.transposed else array
        return array.reshape(-1, self.width)[:, self.start : self.stop]

    def part(self, start: int, stop: int | None = None) -> "Columns":
        return self._replace(start=start, stop=stop)


@dataclass(frozen=True)
class BoxList(DetectionHead):
    coordinates: Columns
    coding: Coding
    score_columns: Columns
    scores: Scores
    labels: Columns | None = None
    extras: tuple[Columns, ...] = ()
    is_normalized: bool = False
    y_first: bool = False
    is_final: bool = True  # whether the model has picked its boxes
    is_batched: bool = True

    @property
    def is_in_pixels(self) -> bool:
        return self.coding in ("corners", "centres")

    @property
    def needs_suppression(self) -> bool:
        return self.is_in_pixels and not self.is_final

    @property
    def description(self) -> tuple[str, str]:
        boxes = {"corners": "corners", "centres": "centres and sizes"}.get(self.coding, "offsets from unknown anchors")
        if self.is_in_pixels:
            boxes += f" {'as shares of the picture' if self.is_normalized else 'in pixels'}{', y first' * self.y_first}"
        return boxes, self.scores.description if self.labels is None else "a score and a class number"

    def boxes(self, outputs: Mapping[str, Array], sample: int, frame: ImageInput | None, threshold: float) -> Boxes:
        if self.is_batched:
            outputs = {name: np.atleast_1d(outputs[name])[sample : sample + 1] for name in self.outputs}
        elif sample:  # one list for the whole batch
            return Boxes(np.zeros((0, 4)), np.zeros(0), np.zeros(0, int), np.zeros((0, 0)))
        scores, classes = self.scores.best(self.score_columns.read(outputs))
        kept = np.flatnonzero(scores > threshold)
        classes = classes if self.labels is None else np.rint(self.labels.read(outputs)[:, 0]).astype(int)
        corners = self._corners(self.coordinates.read(outputs)[kept], kept, frame)
        extras = np.hstack([np.zeros((len(kept), 0)), *(part.read(outputs)[kept] for part in self.extras)])
        return Boxes(corners, scores[kept], classes[kept], extras).best_first()

    def _corners(self, values: Array, anchors: Array, frame: ImageInput | None) -> Array:
        if self.coding == "offsets":
            moves, growth = _SSD_VARIANCES
            return separate_by_anchor(corners_of(moves * values[:, :2], bounded_exp(growth * values[:, 2:])), anchors)
        corners = values if self.coding == "corners" else corners_of(values[:, :2], values[:, 2:])
        if self.coding == "pixel offsets":
            return separate_by_anchor(corners, anchors)
        corners = corners[:, [1, 0, 3, 2]] if self.y_first else corners
        return corners * np.tile([frame.width, frame.height], 2) if self.is_normalized and frame else corners


def find_box_list(evidence: Evidence, name: str) -> BoxList | None:
    """Recognise a list of boxes whose coordinates are in this output."""
    shape = evidence.first(name).shape
    if len(shape) < 2 or any(size > 1 for size in shape[1:-2]) or not evidence.is_number(name):
        return None
    if evidence.is_distribution(name) or _is_one_row_each(evidence, name) or _is_mask(evidence, name):
        return None
    forms = [Columns(name, shape[-1])] + [Columns(name, shape[-2], True)] * (
        len(shape) > 2 and shape[-1] >= _FEWEST_ANCHORS
    )
    for whole in sorted(forms, key=lambda form: form.width):
        if whole.width < 4 or any(array.shape[-1 - whole.transposed] != whole.width for array in evidence.arrays(name)):
            continue
        for found in (*_with_scores_inside(evidence, whole), *_with_separate_scores(evidence, whole)):
            if (head := _completed(evidence, found)) is not None:
                return head
    return None


def _is_one_row_each(evidence: Evidence, name: str) -> bool:
    """Whether there is one row for each sample, as a classifier gives and a list of boxes does not."""
    pairs = zip(evidence.arrays(name), evidence.batches, strict=True)
    return all(array.size == len(batch.rows) * array.shape[-1] for array, batch in pairs) and not is_named(
        name, "box|det"
    )


def _is_mask(evidence: Evidence, name: str) -> bool:
    """Or a grey picture, which may be enlarged."""
    layout, shape = map_layout(evidence, name), evidence.first(name).shape
    if layout is None or layout.channels > 1 or min(shape[-2:]) < _FEWEST_ANCHORS:
        return False
    return len(shape) == 4 or layout.stride % 1 == 0 or 1 / layout.stride % 1 == 0


def _look_like_boxes(values: Array, coding: Coding) -> bool:
    """Whether the values have plausible sizes and positions. Columns of probabilities mostly stay near zero."""
    if not len(values) or "offsets" in coding:
        return True
    sizes = values[:, 2:] - values[:, :2] if coding == "corners" else values[:, 2:]
    extent = max(1, np.percentile(np.abs(values), 95))
    return bool(np.median(sizes) > _SMALLEST_SHARE * extent and np.median(values) > _LEAST_MEDIAN_SHARE * extent)


def _gathered(evidence: Evidence, columns: Columns) -> Array:
    return np.concatenate([columns.read(outputs) for outputs in evidence.outputs])


def _with_scores_inside(evidence: Evidence, whole: Columns) -> Iterator[BoxList]:
    """Candidate readings with the scores in the same output as the boxes."""
    if whole.width < 5 or not len(rows := _gathered(evidence, whole)):
        return
    real = rows[~(rows == rows[:, :1]).all(axis=1)] if not whole.transposed else rows  # lists are padded with 0 or -1
    rows = real if len(real) else rows
    is_whole = (rows == np.rint(rows)).all(axis=0)
    is_unit = in_unit_range(rows.min(axis=0), rows.max(axis=0))
    # Where the box, the score and the class start: as most write them, then as Paddle, YOLOv7 and Caffe do.
    for box, score, label in ((0, 4, 5), (0, 5, 4), (2, 1, 0), (1, 6, 5), (3, 2, 1)):
        end = max(box + 4, score + 1, label + 1)
        if whole.width >= end and is_unit[score] and is_whole[label] and (box == 0 or whole.width == end):
            boxes, values, labels = whole.part(box, box + 4), whole.part(score, score + 1), whole.part(label, label + 1)
            yield BoxList((whole.output,), boxes, "corners", values, Scores("none"), labels, _rest(whole, end))
    if is_unit[4]:
        end = 4 + int(np.argmin(np.append(is_unit[4:], False)))
        scores = Scores.of(rows[:, 4:end], objectness=_has_objectness(evidence, whole, rows[:, 4:end]))
        yield BoxList((whole.output,), whole.part(0, 4), "corners", whole.part(4, end), scores, None, _rest(whole, end))


def _rest(whole: Columns, start: int) -> tuple[Columns, ...]:
    return (whole.part(start),) if start < whole.width else ()


def _has_objectness(evidence: Evidence, whole: Columns, scores: Array) -> bool:
    """Whether the first score column is an objectness.

    With one, class scores are not trained to be low on background. Without that sign, only YOLOv8's transposed layout
    is taken to have none.
    """
    if scores.shape[1] < 2:
        return False
    first, others = np.median(scores[:, 0]), np.median(scores[:, 1:].max(axis=1))
    if first < 0.01:
        is_dense = len(whole.read(evidence.outputs[0])) > _MOST_QUERIES * len(evidence.batches[0].rows)
        return bool(others > (0.02 if is_dense else 0.2))
    return not whole.transposed


def _companions(evidence: Evidence, whole: Columns) -> list[Columns]:
    """The other outputs that have something for each box."""
    counts, found = [len(whole.read(outputs)) for outputs in evidence.outputs], []
    candidates = evidence.first(whole.output).shape[-2 + whole.transposed]
    for name in evidence.names:
        shape, sizes = evidence.first(name).shape, [array.size for array in evidence.arrays(name)]
        width = max(sum(sizes) // max(sum(counts), 1), 1)
        fits = sizes == [width * count for count in counts] and candidates in shape
        if name != whole.output and evidence.is_number(name) and fits:
            transposed = len(shape) == 3 and shape[2] == candidates and (whole.transposed or shape[1] != candidates)
            found.append(Columns(name, width, transposed))
    return found


def _with_separate_scores(evidence: Evidence, whole: Columns) -> Iterator[BoxList]:
    """Candidate readings with the scores in another output."""
    others = [one for one in _companions(evidence, whole) if evidence.is_float(one.output)]
    others = [one for one in others if not evidence.is_whole(one.output) or is_named(one.output, "score|conf")]
    others.sort(key=lambda one: (not is_named(one.output, "score|conf|cl|logit"), not evidence.is_unit(one.output)))
    # Only BlazeFace's kind has more beside the box, and then it has one class.
    if not others or (whole.width > 4 and (others[0].width > 1 or whole.width % 2)):
        return
    if is_named(whole.output, "score|conf|cl|logit") or any(one.width == 4 < whole.width for one in others):
        return
    rows = _gathered(evidence, others[0])
    scores = Scores.of(rows) if len(rows) else Scores("none")
    yield BoxList(
        (whole.output, others[0].output), whole.part(0, 4), "corners", others[0], scores, None, _rest(whole, 4)
    )


def _completed(evidence: Evidence, head: BoxList) -> BoxList | None:
    """Add the box coding and the outputs that belong to the boxes. None if the values are not boxes."""
    whole, values = head.coordinates.part(0), _gathered(evidence, head.coordinates)
    scores, _ = head.scores.best(_gathered(evidence, head.score_columns))
    confident = values[scores > USUAL_THRESHOLD]
    candidates, count = evidence.first(whole.output).shape[-2 + whole.transposed], len(evidence.batches[0].rows)
    # The tail of a short list may hold anything, but every candidate of a dense head is a box.
    is_dense = candidates > _LONGEST_LIST
    typical = values[np.ptp(values, axis=1) > 0] if is_dense or len(confident) < _FEWEST_ANCHORS else confident
    coding, is_alone = _coding(typical, confident, is_dense=is_dense), len(head.outputs) == 1
    if not _look_like_boxes(typical, coding) or (is_alone and not len(typical)):
        return None
    # Where boxes are shares of the picture too, only rare scores or a class number tell them from other shares.
    is_doubtful = is_alone and head.labels is None and whole.width > 5 and evidence.is_unit(whole.output)
    if is_doubtful and (np.median(scores) > USUAL_THRESHOLD or np.median(values[:, :2]) < USUAL_THRESHOLD):
        return None
    if "offsets" in coding and (is_alone or candidates < _FEWEST_ANCHORS):
        return None
    others = [one for one in _companions(evidence, whole) if one.output not in head.outputs]
    labels = [
        one
        for one in others
        if one.width == 1 and (evidence.is_whole(one.output) or evidence.span(one.output) == (0, 0))
    ]
    label = head.labels or next(iter(labels), None)
    counts = [name for name in evidence.names if evidence.first(name).size == count and evidence.is_whole(name)]
    is_picked = (label is not None and candidates <= _MOST_QUERIES) or _is_picked(evidence, whole.output)
    is_normalized = bool(values.size) and np.percentile(np.abs(values), 90) < 2
    return replace(
        head,
        outputs=tuple(dict.fromkeys([*head.outputs, *(one.output for one in others), *counts])),
        coding=coding,
        labels=label,
        extras=(*head.extras, *(one for one in others if one not in labels)),
        is_normalized=bool(is_normalized),
        # TensorFlow's convention, whose detectors also take their pictures with the channels last.
        y_first=bool(
            is_normalized and coding == "corners" and evidence.image_input and evidence.image_input.channels_last
        ),
        is_final=is_picked or bool(is_normalized and candidates <= _MOST_QUERIES and coding == "centres"),
        is_batched=evidence.first(whole.output).ndim > 2 and len(evidence.first(whole.output)) == count,
    )


def _is_picked(evidence: Evidence, name: str) -> bool:
    """Whether an NMS, a TopK or a threshold lies between the last layers and this output."""
    waiting, seen = [value for value in evidence.model.graph.outputs if name_of(value) == name], set[ir.Node]()
    while waiting:
        node = waiting.pop().producer()
        if node is not None and node not in seen and kind_of(node) not in (Kind.LINEAR, Kind.SHAPE):
            seen.add(node)
            waiting += reads(node)
    inner = [one for node in seen for body in subgraphs(node) for one in all_nodes(body)]
    return any(has(node, Trait.PICKS) for node in (*seen, *inner))


def _coding(values: Array, confident: Array, *, is_dense: bool) -> Coding:
    if not len(values):
        return "corners"
    # Over a whole grid, places lie about the middle of the picture, and offsets about zero.
    are_positions = not is_dense or np.median(values[:, :2]) > 0.25 * np.median(np.abs(values[:, 2:]))
    if are_positions and np.mean((values[:, 2:] >= values[:, :2]).all(axis=1)) >= _NEARLY_ALL:
        return "corners"
    has_sizes = np.mean((values[:, 2:] >= 0).all(axis=1)) >= _NEARLY_ALL
    if are_positions and has_sizes and np.mean(values[:, :2] >= 0) > 0.8:
        return "centres"
    sizes = (confident if len(confident) else values)[:, 2:]
    return "pixel offsets" if np.median(sizes) > _WIDEST_OFFSETS else "offsets"
