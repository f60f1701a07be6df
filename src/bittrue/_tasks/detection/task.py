"""Object detection. The metric is the F1 score of boxes matched to the float model's, by class and IoU."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
from PIL import ImageDraw

from bittrue._data.labels.annotations import BoxLabels
from bittrue._data.samples.samples import Batch
from bittrue._support.arrays import Array
from bittrue._tasks.common.choices import Decoding, TaskChoices
from bittrue._tasks.common.drawing import MATCHED, MOST_SHOWN, SIDE, UNMATCHED, Panel, canvas
from bittrue._tasks.common.evidence import Evidence, find_image_input, is_named
from bittrue._tasks.common.loss_scorer import LabelScorer, LossScorer
from bittrue._tasks.detection.box_lists import find_box_list
from bittrue._tasks.detection.boxes import MATCH_IOU, Boxes, iou, match
from bittrue._tasks.detection.expected_precision import ExpectedPrecision
from bittrue._tasks.detection.heads import DetectionHead
from bittrue._tasks.detection.mean_average_precision import MeanAveragePrecision
from bittrue._tasks.detection.raw_heads import find_raw_head, resembles_raw_head
from bittrue._tasks.task import Task

_NAMES = "box|bbox|dets|detect|anchor|yolo"
_SURELY_PIXELS = 40  # the numbers of a raw head are in cells, and stay under this
_EXTRAS_TOLERANCE = 0.25  # a box's keypoints or mask may differ by this share of their own spread, which is 12 dB
_USUAL_NMS_IOU = 0.45  # as YOLO's demos have it
_FONT_SIZE = 15


@dataclass(frozen=True)
class Detection(Task[list[Boxes]]):
    name, metric, good, broken = "detection", "box_f1", 0.90, 0.60
    legend = "Each box has its class and score. Green boxes are in both models, and red ones in only one."
    counts_hits = shapes_may_differ = shares_summary_row = True

    head: DetectionHead | None  # None if the outputs look like a detector's, but cannot be decoded
    choices: TaskChoices = field(default_factory=TaskChoices, compare=False)

    @classmethod
    def recognise(cls, evidence: Evidence, name: str, *, forced: bool) -> Self | None:
        is_hinted = forced or is_named(name, _NAMES)
        if evidence.image_input is None and not is_hinted:
            return None
        for other in dict.fromkeys([name, *evidence.names]):
            head = _find_head(evidence, other, forced=forced)
            if head is not None and name in head.outputs:
                return cls(head.outputs, head, evidence.choices)
        is_list = evidence.first(name).ndim > 2 and evidence.image_input is not None
        names = resembles_raw_head(evidence, name) or [name] * (forced or (is_hinted and is_list))
        return cls(tuple(names), None) if names else None

    def decode(self, outputs: Mapping[str, Array], batch: Batch, least_score: float | None = None) -> list[Boxes]:
        """The boxes of each sample. `least_score` lowers the threshold, unless the user has set one."""
        if self.head is None or (decoding := self.decoding) is None:
            return []
        least = decoding.min_score if least_score is None or self.choices.min_score is not None else least_score
        frame = find_image_input(batch.feeds)
        found = [self.head.boxes(outputs, sample, frame, least) for sample in range(len(batch.rows))]
        return [boxes.after_nms(decoding.nms_iou) for boxes in found] if decoding.nms_iou else found

    def overlaps(self, ours: Boxes, theirs: Boxes) -> tuple[Array, Array]:
        """For each of our boxes, the one of theirs that it is matched with or -1, and the IoU of the two."""
        if not len(ours) or not len(theirs):
            return np.full(len(ours), -1), np.zeros(len(ours))
        overlaps = iou(ours.corners, theirs.corners) * (ours.classes[:, None] == theirs.classes)
        taken = match(overlaps, MATCH_IOU)
        return self._with_extras(ours, theirs, taken, overlaps[np.arange(len(ours)), taken] * (taken >= 0))

    def _with_extras(self, ours: Boxes, theirs: Boxes, taken: Array, overlaps: Array) -> tuple[Array, Array]:
        if ours.extras.shape[1] < 2:
            return taken, overlaps
        errors = np.sqrt(np.square(ours.extras - theirs.extras[taken]).mean(axis=1))
        agree = errors <= _EXTRAS_TOLERANCE * ours.extras.std(axis=1)
        return np.where(agree, taken, -1), overlaps * agree

    def tally(self, wanted: list[Boxes], actual: list[Boxes]) -> Array:
        """The boxes that match, the mean of both models' counts, and the float model's count."""
        before, after = sum(map(len, wanted)), sum(map(len, actual))
        matches = sum(np.sum(taken >= 0) for taken, _ in map(self.overlaps, wanted, actual))
        return np.array([matches, (before + after) / 2, before], np.float64)

    @property
    def is_decoded(self) -> bool:
        return self.head is not None

    @property
    def decoding(self) -> Decoding | None:
        if (head := self.head) is None:
            return None
        min_score, nms_iou = self.choices.min_score, self.choices.nms_iou
        return Decoding(
            *head.description,
            head.threshold if min_score is None else min_score,
            _USUAL_NMS_IOU * head.needs_suppression if nms_iou is None else nms_iou,
        )

    def loss_estimator(self) -> LossScorer[Any] | None:
        return None if self.head is None else ExpectedPrecision(self.head.threshold, self.decode, self.overlaps)

    def why_uninformative(self, sums: Array) -> str | None:
        if self.head is None:
            return (
                "it looks like a detector's head, in a form that cannot be decoded. Export the model with its box "
                "decoding, name another task with --task, or give tune your own metric"
            )
        return (
            None if sums[2] else "the float model detects nothing. Check the preprocessing, and what the samples show"
        )

    def label_scorer(self, batch: Batch, outputs: Mapping[str, Array]) -> LabelScorer[Any] | None:
        assert batch.labels is not None
        fits = self.head is not None and self.head.is_in_pixels and isinstance(batch.labels[0], BoxLabels)
        return MeanAveragePrecision(self.decode) if fits else None

    @classmethod
    def has_meaningful_sqnr(cls, *, holds_class_scores: bool) -> bool:
        return False  # boxes change places

    @property
    def is_drawable(self) -> bool:
        return self.head is not None and self.head.is_in_pixels

    def draw(self, batch: Batch, own: list[Boxes], other: list[Boxes], wanted: list[Boxes]) -> Panel:
        picture, boxes, frame = canvas(batch), own[0], find_image_input(batch.feeds)
        reach = max(float(one[0].corners.max(initial=1)) for one in (own, other))
        # Boxes far beyond the input are in the pixels of another picture.
        side = max(frame.width, frame.height) if frame and reach < 2 * max(frame.width, frame.height) else reach
        pen, shared = ImageDraw.Draw(picture), self.overlaps(boxes, other[0])[0] >= 0
        for at in sorted(range(min(len(boxes), MOST_SHOWN)), key=lambda at: not shared[at]):
            corners = (
                np.sort((boxes.corners[at] * SIDE / side).clip(0, SIDE - 1).reshape(2, 2), axis=0).ravel().tolist()
            )
            colour = MATCHED if shared[at] else UNMATCHED
            pen.rectangle(corners, outline=colour, width=2)
            label = f"{boxes.classes[at]}: {boxes.scores[at]:.2f}"
            left, top, right, bottom = pen.textbbox((corners[0] + 3, corners[1]), label, font_size=_FONT_SIZE)
            pen.rectangle((left - 3, top - 3, right + 2, bottom + 2), colour)
            pen.text((corners[0] + 3, corners[1]), label, (0, 0, 0), font_size=_FONT_SIZE)
        return Panel(picture)


def _find_head(evidence: Evidence, name: str, *, forced: bool) -> DetectionHead | None:
    listed = find_box_list(evidence, name)
    if listed is not None and listed.is_in_pixels and evidence.span(listed.coordinates.output)[1] > _SURELY_PIXELS:
        return listed
    return find_raw_head(evidence, name, forced=forced) or listed
