"""A detector's mean average precision (mAP) against labelled boxes, computed by pycocotools."""

import contextlib
import io
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from bittrue._data.labels.annotations import BoxLabels
from bittrue._data.samples.samples import Batch
from bittrue._support.arrays import Array
from bittrue._support.extras import require
from bittrue._support.process.shared_change import SharedChange
from bittrue._tasks.common.evidence import find_image_input
from bittrue._tasks.common.loss_scorer import LabelScorer, OutputPair, Score
from bittrue._tasks.detection.boxes import MATCH_IOU, Boxes, iou, match

_NO_PRINTING = SharedChange(lambda: contextlib.redirect_stdout(io.StringIO()))
_LEAST_SCORE, _MOST_BOXES = 0.01, 100  # of the boxes that count for mAP; the second is COCO's own limit


class MeanAveragePrecision(LabelScorer[OutputPair]):
    """COCO's mAP over IoUs from 0.5 to 0.95, in pixels of the model's input."""

    name, title = "map", "mAP"

    def __init__(self, decode: Callable[[Mapping[str, Array], Batch, float], list[Boxes]]) -> None:
        self._decode = decode
        self._truth: list[BoxLabels] = []
        self._found: tuple[list[Boxes], list[Boxes]] = [], []

    def record(self, pair: OutputPair) -> OutputPair:
        return pair

    def losses(self, weights: Array) -> Array:
        raise NotImplementedError

    def add(self, record: OutputPair) -> None:
        batch, wanted, actual, _ = record
        assert batch.labels is not None
        frame = find_image_input(batch.feeds)
        self._truth += [label.placed(frame.height, frame.width) if frame else label for label in batch.labels]
        for found, outputs in zip(self._found, (wanted, actual), strict=True):
            decoded = self._decode(outputs, batch, _LEAST_SCORE)
            found += [
                replace(one, extras=one.extras[:, :0]).select(np.arange(min(len(one), _MOST_BOXES))) for one in decoded
            ]

    def score(self) -> Score | None:
        if not any(len(label.classes) for label in self._truth):
            return None
        numbers = self._numbering()
        return Score(self.name, *(self._precision(found, numbers) for found in self._found))

    def _numbering(self) -> Array:
        """Map the labels' classes to the model's: counted from zero, from one, or by COCO's id.

        The numbering that agrees most with the float model's detections is chosen.
        """
        votes: Counter[tuple[int, int]] = Counter()
        for label, found in zip(self._truth, self._found[0], strict=True):
            best = match(iou(found.corners, label.corners), MATCH_IOU)
            votes.update(zip(label.classes[best[best >= 0]].tolist(), found.classes[best >= 0].tolist(), strict=True))
        first = self._truth[0]
        count = 1 + max(int(label.classes.max(initial=0)) for label in self._truth)
        choices = [np.arange(count), np.arange(count) + 1, np.array(first.categories or range(count))]
        if not first.numbered:
            choices.append(_most_voted(votes, count))
        return max(choices, key=lambda numbers: sum(votes[pair] for pair in enumerate(numbers.tolist())))

    def _precision(self, found: Sequence[Boxes], numbers: Array) -> float:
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
            for image, label in enumerate(self._truth)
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
        precision = evaluation.eval["precision"]
        return float(precision[precision >= 0].mean()) if np.any(precision >= 0) else 0.0


def _most_voted(votes: Counter[tuple[int, int]], count: int) -> Array:
    """Number named classes by the float model's detections. One that it never finds gets a negative number."""
    numbers = -1 - np.arange(count)
    for (labelled, found), _ in votes.most_common():
        if numbers[labelled] < 0 and found not in numbers:
            numbers[labelled] = found
    return numbers
