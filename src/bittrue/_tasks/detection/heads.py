"""The base class of detection heads, and the decoding of their scores."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal, Self

import numpy as np

from bittrue._support.arrays import Array
from bittrue._tasks.common.evidence import ImageInput, in_unit_range, sums_to_one
from bittrue._tasks.common.maps import sigmoid, softmax
from bittrue._tasks.detection.boxes import Boxes

USUAL_THRESHOLD = 0.25  # the score from which YOLO's tools show a box


@dataclass(frozen=True)
class DetectionHead(ABC):
    outputs: tuple[str, ...]

    @abstractmethod
    def boxes(self, outputs: Mapping[str, Array], sample: int, frame: ImageInput | None, threshold: float) -> Boxes:
        """Decode the boxes of one sample of the batch that score over the threshold, before any NMS."""

    @property
    @abstractmethod
    def description(self) -> tuple[str, str]:
        """How the boxes and the scores are read."""

    @property
    def needs_suppression(self) -> bool:
        return self.is_in_pixels

    @property
    def threshold(self) -> float:
        return USUAL_THRESHOLD

    @property
    def is_in_pixels(self) -> bool:
        """False if the boxes are relative to anchors, which the model file does not hold."""
        return True


@dataclass(frozen=True)
class Scores:
    """How a detector's score columns become one probability for each class."""

    activation: Literal["none", "sigmoid", "softmax"]
    objectness: bool = False  # whether the first column multiplies the others
    background: int | None = None  # the column that means no object

    @classmethod
    def of(cls, rows: Array, *, objectness: bool = False) -> Self:
        """Infer it from the float model's [candidate, column]. A background column wins for most candidates."""
        are_probabilities = bool(in_unit_range(rows.min(), rows.max()))
        plain: Literal["none", "sigmoid"] = "none" if are_probabilities else "sigmoid"
        if objectness or rows.shape[1] == 1:
            return cls(plain, objectness and rows.shape[1] > 1)
        wins = np.bincount(rows.argmax(axis=1), minlength=rows.shape[1]) / len(rows)
        column = 0 if wins[0] >= wins[-1] else rows.shape[1] - 1
        if sums_to_one(rows):
            return cls("none", background=column if wins[column] > 0.5 else None)
        is_background = wins[column] > 0.5 and np.median(rows[:, column]) > (0.5 if are_probabilities else 0)
        if not is_background:
            return cls(plain)
        return cls("none" if are_probabilities else "softmax", background=column)

    @property
    def description(self) -> str:
        text = "objectness times class scores" if self.objectness else "class scores"
        text += "" if self.activation == "none" else f" after a {self.activation}"
        return text + ("" if self.background is None else f", with the background in column {self.background}")

    def best(self, rows: Array) -> tuple[Array, Array]:
        """Each candidate's score and class."""
        rows = softmax(rows) if self.activation == "softmax" else rows
        classes = rows[:, self.objectness :]
        if self.background is not None:
            classes = classes[:, 1:] if self.background == 0 else classes[:, :-1]
        chosen = classes.argmax(axis=1)
        factors = [classes[np.arange(len(rows)), chosen], *([rows[:, 0]] if self.objectness else [])]
        factors = [sigmoid(factor) if self.activation == "sigmoid" else factor for factor in factors]
        return np.prod(factors, axis=0), chosen + (self.background == 0)


def separate_by_anchor(corners: Array, anchors: Array) -> Array:
    """Shift anchor-relative boxes so that only those of the same anchor can overlap.

    IoU does not change when an axis is scaled, so two boxes of one anchor compare exactly without knowing its size.
    """
    return np.asarray(corners.astype(np.float64).clip(-400, 400) + 1000.0 * anchors[:, None] * [1, 0, 1, 0])


def bounded_exp(values: Array) -> Array:
    return np.asarray(np.exp(np.minimum(values, 10)))
