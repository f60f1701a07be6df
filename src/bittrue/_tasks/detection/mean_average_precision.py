"""A detector's mean average precision (mAP) against labelled boxes, computed by pycocotools."""

import contextlib
import io
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from bittrue._data.labels.annotations import BoxLabels
from bittrue._data.samples.samples import Batch
from bittrue._support.arrays import Array
from bittrue._support.extras import require
from bittrue._support.process.shared_change import SharedChange
from bittrue._tasks.common.evidence import find_image_input
from bittrue._tasks.common.loss_scorer import LabelScorer, OutputPair, Score
from bittrue._tasks.common.ratios import ratio
from bittrue._tasks.detection.boxes import MATCH_IOU, Boxes, iou, match

_NO_PRINTING = SharedChange(lambda: contextlib.redirect_stdout(io.StringIO()))
_LEAST_SCORE, _MOST_BOXES = 0.01, 100  # of the boxes that count for mAP; the second is COCO's own limit


class _Picture(NamedTuple):
    truth: BoxLabels
    found: tuple[Boxes, Boxes]  # by the float model, and by the other


class MeanAveragePrecision(LabelScorer[list[_Picture]]):
    """COCO's mAP over IoUs from 0.5 to 0.95, in pixels of the model's input."""

    name, title, draws = "map", "mAP", 100

    def __init__(self, decode: Callable[[Mapping[str, Array], Batch, float], list[Boxes]]) -> None:
        self._decode = decode
        self._pictures: list[_Picture] = []
        self._evaluations: list[Any] = []

    def record(self, pair: OutputPair) -> list[_Picture]:
        batch, frame = pair.batch, find_image_input(pair.batch.feeds)
        assert batch.labels is not None
        truth = [label.placed(frame.height, frame.width) if frame else label for label in batch.labels]
        found = [map(_best_boxes, self._decode(one, batch, _LEAST_SCORE)) for one in (pair.wanted, pair.actual)]
        return [*map(_Picture, truth, zip(*found, strict=True))]

    def add(self, record: list[_Picture]) -> None:
        self._pictures += record
        self._evaluations = []

    @property
    def units(self) -> int:
        return len(self._pictures) if (score := self.score()) and score.float_value else 0

    def losses(self, weights: Array) -> Array:
        """pycocotools has matched the boxes. Only the curves are drawn again, for the change from its own figure."""
        score, weights = self.score(), np.vstack([np.ones(weights.shape[1]), weights])
        assert score is not None
        before, after = (_weighted_precision(one.evalImgs, weights) for one in self._evaluations)
        kept = ratio(after, before)
        return np.asarray(1 - score.quantized_value / score.float_value + kept[0] - kept[1:])

    def score(self) -> Score | None:
        if not any(len(one.truth.classes) for one in self._pictures):
            return None
        if not self._evaluations:
            numbers = self._numbering()
            self._evaluations = [self._evaluated([one.found[at] for one in self._pictures], numbers) for at in (0, 1)]
        tables = [one.eval["precision"] for one in self._evaluations]
        return Score(self.name, *(float(one[one >= 0].mean()) if np.any(one >= 0) else 0.0 for one in tables))

    def _numbering(self) -> Array:
        """Map the labels' classes to the model's: counted from zero, from one, or by COCO's id.

        The numbering that agrees most with the float model's detections is chosen.
        """
        votes: Counter[tuple[int, int]] = Counter()
        for label, (found, _) in self._pictures:
            best = match(iou(found.corners, label.corners), MATCH_IOU)
            votes.update(zip(label.classes[best[best >= 0]].tolist(), found.classes[best >= 0].tolist(), strict=True))
        first = self._pictures[0].truth
        count = 1 + max(int(label.classes.max(initial=0)) for label, _ in self._pictures)
        choices = [np.arange(count), np.arange(count) + 1, np.array(first.categories or range(count))]
        if not first.numbered:
            choices.append(_most_voted(votes, count))
        return max(choices, key=lambda numbers: sum(votes[pair] for pair in enumerate(numbers.tolist())))

    def _evaluated(self, found: Sequence[Boxes], numbers: Array) -> Any:
        coco, cocoeval = (require(f"pycocotools.{name}", "coco", "Scoring boxes") for name in ("coco", "cocoeval"))
        images = [{"id": at} for at in range(len(found))]
        categories = [{"id": int(number)} for number in numbers]

        def dataset(rows: list[tuple[int, Array, int, dict[str, Any]]]) -> Any:
            annotations = [
                {"id": at + 1, "image_id": image, "category_id": int(number), **more}
                | {"bbox": [*box[:2], *(box[2:] - box[:2])], "area": float(np.prod(box[2:] - box[:2]))}
                for at, (image, box, number, more) in enumerate(rows)
            ]
            made = coco.COCO()
            made.dataset = {"images": images, "categories": categories, "annotations": annotations}
            made.createIndex()
            return made

        truth = [
            (image, box, numbers[number], {"iscrowd": int(crowd)})
            for image, (label, _) in enumerate(self._pictures)
            for box, number, crowd in zip(label.corners, label.classes, label.crowds, strict=True)
        ]
        detected = [
            (image, box.astype(np.float64), number, {"score": float(score)})
            for image, boxes in enumerate(found)
            for box, number, score in zip(boxes.corners, boxes.classes, boxes.scores, strict=True)
        ]
        with _NO_PRINTING:  # it prints its progress
            evaluation = cocoeval.COCOeval(dataset(truth), dataset(detected), "bbox")
            evaluation.params.areaRng, evaluation.params.maxDets = [[0, np.inf]], [_MOST_BOXES]
            evaluation.evaluate()
            evaluation.accumulate()
        return evaluation


def _best_boxes(boxes: Boxes) -> Boxes:
    return replace(boxes, extras=np.zeros((len(boxes), 0))).select(np.arange(min(len(boxes), _MOST_BOXES)))


def _weighted_precision(results: Sequence[dict[str, Any] | None], weights: Array) -> Array:
    """The sum of the classes' average precisions, for each row of the pictures' weights."""
    by_class, total = defaultdict(list), np.zeros(len(weights))
    for result in filter(None, results):
        by_class[result["category_id"]].append(result)
    for some in by_class.values():
        objects = sum(weights[:, one["image_id"]] * np.sum(one["gtIgnore"] == 0) for one in some)
        order = np.argsort(-np.concatenate([one["dtScores"] for one in some]), kind="stable")
        own = weights[:, np.concatenate([np.full(len(one["dtScores"]), one["image_id"]) for one in some])[order]]
        tables = (np.hstack([one[key] for one in some])[:, order] > 0 for key in ("dtMatches", "dtIgnore"))
        for is_match, is_ignored in zip(*tables, strict=True):  # at each IoU
            counted, is_hit = own[:, ~is_ignored], is_match[~is_ignored]
            precision = counted[:, is_hit].cumsum(axis=1) / counted.cumsum(axis=1)[:, is_hit]
            envelope = np.maximum.accumulate(precision[:, ::-1], axis=1)[:, ::-1]
            total += ratio((envelope * counted[:, is_hit]).sum(axis=1), np.asarray(objects))
    return total


def _most_voted(votes: Counter[tuple[int, int]], count: int) -> Array:
    """Number named classes by the float model's detections. One that it never finds gets a negative number."""
    numbers = -1 - np.arange(count)
    for (labelled, found), _ in votes.most_common():
        if numbers[labelled] < 0 and found not in numbers:
            numbers[labelled] = found
    return numbers
