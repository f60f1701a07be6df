"""With labels, each model's own score at its task: accuracy, mAP, mean IoU or the character error rate."""

import contextlib
import io
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx_ir as ir

from bittrue._data.labels.annotations import BoxLabels, MaskLabel, TextLabel
from bittrue._data.labels.classes import UNLABELLED
from bittrue._data.samples.samples import Batch
from bittrue._support.arrays import Array
from bittrue._support.errors import InputError
from bittrue._support.extras import require
from bittrue._support.process.shared_change import SharedChange
from bittrue._tasks.boxes import Boxes, iou, match
from bittrue._tasks.classification import Classification
from bittrue._tasks.detection import Detection
from bittrue._tasks.evidence import frame_of
from bittrue._tasks.segmentation import Segmentation
from bittrue._tasks.task import Task, ratio
from bittrue._tasks.transcription import Transcription, edit_distance

_NO_PRINTING = SharedChange(lambda: contextlib.redirect_stdout(io.StringIO()))
_LEAST_SCORE, _MOST_BOXES = 0.01, 100  # of the boxes that count for mAP; the second is COCO's own limit
_SAME_OBJECT = 0.5  # the IoU from which a found box is a labelled one
_UNLABELLED_PIXEL = 255  # as in Pascal VOC and Cityscapes


@dataclass(frozen=True)
class Score:
    """Against the labels."""

    name: str
    float_value: float
    quantized_value: float


class LabelScorer(ABC):
    name: str

    def __init__(self, task: Task[Any]) -> None:
        self.task = task
        self.sums: Any = 0  # [model, sum]

    def add(self, batch: Batch, wanted: Mapping[str, Array], actual: Mapping[str, Array]) -> None:
        self.sums = self.sums + np.array([self.tally(batch, outputs) for outputs in (wanted, actual)], np.float64)

    @abstractmethod
    def tally(self, batch: Batch, outputs: Mapping[str, Array]) -> Sequence[float]: ...

    def value(self, sums: Array) -> float:
        return float(ratio(sums[0], sums[1]))

    def score(self) -> Score | None:
        return Score(self.name, *map(self.value, self.sums)) if np.ndim(self.sums) else None


class AccuracyScorer(LabelScorer):
    """Of several labels, it is the share of all answers that are right."""

    name = "accuracy"
    task: Classification
    gained = lost = 0  # answers that are right only after quantization, and only before

    def add(self, batch: Batch, wanted: Mapping[str, Array], actual: Mapping[str, Array]) -> None:
        super().add(batch, wanted, actual)
        before, after = self.right(batch, wanted), self.right(batch, actual)
        self.gained += int(np.sum(after & ~before))
        self.lost += int(np.sum(before & ~after))

    def tally(self, batch: Batch, outputs: Mapping[str, Array]) -> Sequence[float]:
        right = self.right(batch, outputs)
        return right.sum(), right.size

    def right(self, batch: Batch, outputs: Mapping[str, Array]) -> Array:
        """Of the samples that have a label."""
        assert batch.labels is not None
        right = self.compared(batch, outputs)
        return right[batch.labels != UNLABELLED] if right.size and batch.labels.ndim == 1 else right

    def compared(self, batch: Batch, outputs: Mapping[str, Array]) -> Array:
        """Empty if the labels do not fit the decisions."""
        assert batch.labels is not None
        decided, labels = self.task.decode(outputs, batch), batch.labels.reshape(len(batch.labels), -1)
        if labels.dtype.hasobject:
            labels = np.array([[label.text] for label in labels[:, 0]])
        if labels.shape[1] == 1 < decided.shape[1]:  # a sigmoid for each class, of which one is right
            decided = replace(self.task, form="scores").decode(outputs, batch)
        if decided.shape != labels.shape or (decided.dtype.kind == "U") != (labels.dtype.kind == "U"):
            return np.zeros(0, bool)
        return np.asarray(decided == labels)


class MeanIou(LabelScorer):
    name = "miou"
    task: Segmentation

    def tally(self, batch: Batch, outputs: Mapping[str, Array]) -> Sequence[float]:
        assert batch.labels is not None
        sums = np.zeros(3 * self.task.classes)
        for label, mask in zip(batch.labels, self.task.decode(outputs, batch), strict=False):
            frame = frame_of(batch.feeds)
            area = (frame.height, frame.width) if frame else mask.shape
            truth = label.read(*area) if isinstance(label, MaskLabel) else label.squeeze().astype(np.int64)
            rows, columns = (
                (np.arange(size) * 2 + 1) * other // (2 * size)
                for size, other in zip(truth.shape, mask.shape, strict=True)
            )
            # With two classes, a mask of black and white is meant as it looks.
            truth = np.minimum(truth, 1) if self.task.classes == 2 and not np.any(truth == 1) else truth
            known = (truth >= 0) & (truth != _UNLABELLED_PIXEL)
            if np.any(truth[known] >= self.task.classes):
                raise InputError(
                    f"The mask of {batch.name} has class {truth[known].max()}, but the model has {self.task.classes} "
                    "classes. Give masks whose pixels are class numbers."
                )
            sums += self.task.tally(truth[known], mask[rows][:, columns][known])
        return list(sums)

    def value(self, sums: Array) -> float:
        both, truth, found = np.split(sums, 3)
        return float(ratio(ratio(both, truth + found - both).sum(), np.asarray(np.count_nonzero(truth + found))))


class CharacterErrors(LabelScorer):
    name = "cer"
    task: Transcription

    def __init__(self, task: Transcription, alphabet: Sequence[str], symbols: int) -> None:
        """The alphabet may leave out the blank, and as PaddleOCR's does, a space at its end."""
        super().__init__(task)
        self._alphabet = [*alphabet, " "] if len(alphabet) == symbols - 2 else list(alphabet)
        if len(self._alphabet) == symbols - 1 or not task.has_scores:
            self._alphabet.insert(task.blank, "")
        if task.has_scores and len(self._alphabet) != symbols:
            raise InputError(
                f"The labels are texts, and the model has {symbols} symbols, of which {len(alphabet)} are named. "
                "Give its alphabet with --classes, one symbol on each line."
            )

    def tally(self, batch: Batch, outputs: Mapping[str, Array]) -> Sequence[float]:
        assert batch.labels is not None
        texts = [
            "".join(self._alphabet[at] for at in line if at < len(self._alphabet))
            for line in self.task.decode(outputs, batch)
        ]
        pairs = [
            [np.array([*map(ord, text)]) for text in (label.text, found)]
            for label, found in zip(batch.labels, texts, strict=False)
        ]
        return sum(edit_distance(*pair) for pair in pairs), sum(len(truth) for truth, _ in pairs)


class MeanAveragePrecision(LabelScorer):
    """COCO's, over IoUs from 0.5 to 0.95, in pixels of the model's input."""

    name = "map"
    task: Detection

    def __init__(self, task: Detection) -> None:
        super().__init__(task)
        self._truth: list[BoxLabels] = []
        self._found: tuple[list[Boxes], list[Boxes]] = [], []

    def add(self, batch: Batch, wanted: Mapping[str, Array], actual: Mapping[str, Array]) -> None:
        assert batch.labels is not None
        frame = frame_of(batch.feeds)
        self._truth += [label.placed(frame.height, frame.width) if frame else label for label in batch.labels]
        for found, outputs in zip(self._found, (wanted, actual), strict=True):
            decoded = self.task.decode(outputs, batch, _LEAST_SCORE)
            found += [
                replace(one, extras=one.extras[:, :0]).select(np.arange(min(len(one), _MOST_BOXES))) for one in decoded
            ]

    def tally(self, batch: Batch, outputs: Mapping[str, Array]) -> Sequence[float]:
        raise NotImplementedError("Precision does not add up over batches.")

    def score(self) -> Score | None:
        if not any(len(label.classes) for label in self._truth):
            return None
        numbers = self._numbering()
        return Score(self.name, *(self._precision(found, numbers) for found in self._found))

    def _numbering(self) -> Array:
        """The model's number for each class of the labels: from zero, from one, or COCO's id.

        The float model shows which, by what it calls the objects that it finds.
        """
        votes: Counter[tuple[int, int]] = Counter()
        for label, found in zip(self._truth, self._found[0], strict=True):
            best = match(iou(found.corners, label.corners), _SAME_OBJECT)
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
    """For classes that have only names. One that the model never finds gets a number that it never gives."""
    numbers = -1 - np.arange(count)
    for (labelled, found), _ in votes.most_common():
        if numbers[labelled] < 0 and found not in numbers:
            numbers[labelled] = found
    return numbers


def label_scorer(
    tasks: Sequence[Task[Any]], model: ir.Model, batch: Batch, outputs: Mapping[str, Array]
) -> LabelScorer | None:
    """For the first task that the labels fit."""
    if batch.labels is None:
        return None
    label = batch.labels[0]
    for task in tasks:
        if isinstance(task, Detection) and isinstance(label, BoxLabels) and task.head and task.head.is_placed:
            return MeanAveragePrecision(task)
        if isinstance(task, Segmentation) and (isinstance(label, MaskLabel) or np.squeeze(label).ndim == 2):
            return MeanIou(task)
        if isinstance(task, Transcription) and isinstance(label, TextLabel):
            alphabet = label.alphabet or model.metadata_props.get("character", "").removesuffix("\n").split("\n")
            return CharacterErrors(task, alphabet, outputs[task.outputs[0]].shape[-1])
        is_class = isinstance(label, TextLabel) or not batch.labels.dtype.hasobject
        if isinstance(task, Classification) and is_class and AccuracyScorer(task).compared(batch, outputs).size:
            return AccuracyScorer(task)
    return None
