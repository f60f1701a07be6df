"""OCR and speech recognition by CTC. The metric is the character error rate (CER) of the greedy decoding."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from bittrue._data.labels.annotations import TextLabel
from bittrue._data.samples.samples import Batch
from bittrue._support.arrays import Array
from bittrue._support.errors import InputError
from bittrue._tasks.common.confidence import TYPICAL_GAP, Confidence, chosen
from bittrue._tasks.common.drawing import Panel, symbols_panel
from bittrue._tasks.common.evidence import Evidence, is_named, sums_to_one
from bittrue._tasks.common.loss_scorer import LabelScorer, LossScorer, OutputPair, SummedLoss, SummedScorer
from bittrue._tasks.common.ratios import ratio
from bittrue._tasks.task import Task

_FEWEST_FRAMES, _FEWEST_SYMBOLS = 8, 8
_BLANK_SHARE = 0.2  # of the frames. PP-OCR's recognizer has about half.


@dataclass(frozen=True)
class Transcription(Task[list[Array]]):
    name, metric, good, broken, counts_hits = "transcription", "cer", 0.02, 0.15, True
    legend = "The numbers of the symbols that each model reads."

    blank: int
    time_first: bool  # as PyTorch's CTC loss has it
    has_scores: bool
    confidence: Confidence | None = None  # of the scores
    alphabet: tuple[str, ...] = ()  # from the metadata, where PaddleOCR keeps it

    @classmethod
    def recognise(cls, evidence: Evidence, name: str, *, forced: bool) -> Self | None:
        shape, frame, has_scores = evidence.first(name).shape, evidence.image_input, evidence.is_float(name)
        if not evidence.is_number(name) or len(shape) != 2 + has_scores or not all(shape):
            return None
        count = len(evidence.batches[0].rows)
        time_first = shape[0] != count and shape[1] == count
        best = np.concatenate(
            [(array.argmax(axis=-1) if has_scores else array).ravel() for array in evidence.arrays(name)]
        )
        last = shape[2] - 1 if has_scores else int(best.max())
        blank = max((0, last), key=lambda symbol: np.sum(best == symbol))
        if not forced:
            if evidence.reads_tokens or shape[not time_first] < _FEWEST_FRAMES or last + 1 < _FEWEST_SYMBOLS:
                return None
            is_scores = not has_scores or evidence.is_distribution(name) or evidence.last_layer(name) is not None
            is_line = frame is not None and frame.width >= 2 * frame.height and has_scores
            if not is_scores or not (is_line or is_named(name, "ctc") or np.mean(best == blank) >= _BLANK_SHARE):
                return None
        alphabet = evidence.model.metadata_props.get("character", "").removesuffix("\n").split("\n")
        frames = evidence.first(name).reshape(-1, shape[-1])
        confidence = Confidence.of(frames, are_probabilities=sums_to_one(frames)) if has_scores else None
        return cls((name,), blank, time_first, has_scores, confidence, tuple(alphabet))

    @classmethod
    def matches_config(cls, config: Mapping[str, Any]) -> bool:
        return "ForCTC" in str(config.get("architectures"))

    def decode(self, outputs: Mapping[str, Array], batch: Batch) -> list[Array]:
        """The symbols of each sample."""
        array = outputs[self.outputs[0]]
        best = array.argmax(axis=-1) if self.has_scores else array
        lines = (best.T if self.time_first else best)[: len(batch.rows)]
        return [line[(np.diff(line, prepend=-1) != 0) & (line != self.blank)] for line in lines]

    def tally(self, wanted: list[Array], actual: list[Array]) -> Array:
        return np.array([sum(map(edit_distance, wanted, actual)), sum(map(len, wanted))], np.float64)

    def why_uninformative(self, sums: Array) -> str | None:
        return None if sums[1] else "the float model reads no text. Check the preprocessing, and what the samples hold"

    def loss_estimator(self) -> LossScorer[Any] | None:
        return None if self.confidence is None else ExpectedCharacterErrors(self.outputs[0], self.confidence)

    def label_scorer(self, batch: Batch, outputs: Mapping[str, Array]) -> LabelScorer[Any] | None:
        assert batch.labels is not None
        if not isinstance(label := batch.labels[0], TextLabel):
            return None
        return CharacterErrors(self, label.alphabet or self.alphabet, outputs[self.outputs[0]].shape[-1])

    def draw(self, batch: Batch, own: list[Array], other: list[Array], wanted: list[Array]) -> Panel:
        return symbols_panel(batch, own[0])


@dataclass
class ExpectedCharacterErrors(SummedLoss):
    """A changed character is an error as far as the float model was sure, in the frames that changed."""

    name, title = "cer", "character accuracy"
    output: str
    confidence: Confidence

    def record(self, pair: OutputPair) -> Array:
        wanted, actual = (one[self.output].reshape(-1, one[self.output].shape[-1]) for one in pair[1:3])
        changed, gap = np.flatnonzero(wanted.argmax(axis=1) != actual.argmax(axis=1)), 0.0
        if len(changed):
            probabilities = self.confidence.probabilities(wanted[changed])
            gap = np.mean(probabilities.max(axis=1) - chosen(probabilities, actual[changed]))
        return np.array([gap * pair.tally[0], pair.tally[1]])

    def loss(self, sums: Array) -> Array:
        return ratio(sums[:, 0], sums[:, 1])

    def unseen_loss(self) -> float:
        return TYPICAL_GAP / max(float(self.sums.total[1]), 1)


class CharacterErrors(SummedScorer):
    name, title = "cer", "character accuracy"

    def __init__(self, task: Transcription, alphabet: Sequence[str], symbols: int) -> None:
        """The alphabet may leave out the blank and, as PaddleOCR's does, a final space."""
        self.task = task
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

    def lost(self, before: Array, after: Array) -> Array:
        return super().lost(1 - before, 1 - after)


def edit_distance(first: Array, second: Array) -> int:
    """The Levenshtein distance, computed one row of the table at a time."""
    if np.array_equal(first, second):
        return 0
    steps = costs = np.arange(len(second) + 1)
    for symbol in first:
        costs = np.append(costs[0] + 1, np.minimum(costs[1:] + 1, costs[:-1] + (second != symbol)))
        costs = np.minimum.accumulate(costs - steps) + steps
    return int(costs[-1])
