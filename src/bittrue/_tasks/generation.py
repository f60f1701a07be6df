"""Generated text, as of a translator or of Whisper. The metric is the character error rate against the float text."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from bittrue._data.labels.annotations import TextLabel
from bittrue._data.samples.samples import Batch
from bittrue._support.arrays import Array
from bittrue._support.extras import require
from bittrue._tasks.common.confidence import TYPICAL_GAP
from bittrue._tasks.common.evidence import Evidence
from bittrue._tasks.common.loss_scorer import LabelScorer, LossScorer, OutputPair, Score, SummedLoss
from bittrue._tasks.common.ratios import ratio
from bittrue._tasks.task import Task
from bittrue._tasks.transcription import edit_distance

# Beside a text, how much likelier the float model found its own token than this text's, where the two first part.
GAP = "gap"


@dataclass(frozen=True)
class Generation(Task[list[Array]]):
    """The output has a row of tokens, or of code points, for each sample."""

    name, metric, good, broken = "generation", "cer", 0.05, 0.5
    counts_hits = shapes_may_differ = spans_models = True

    has_gap: bool = False
    holds_characters: bool = False

    @classmethod
    def recognise(cls, evidence: Evidence, name: str, *, forced: bool) -> Self | None:
        """A folder's models are judged together. One file has this task only by name, if it searches by itself."""
        array = evidence.first(name)
        return cls((name,)) if forced and array.dtype.kind in "iu" and array.ndim > 1 else None

    def decode(self, outputs: Mapping[str, Array], batch: Batch) -> list[Array]:
        return [row.ravel() for row in outputs[self.outputs[0]]]

    def tally(self, wanted: list[Array], actual: list[Array]) -> Array:
        return np.array([sum(map(edit_distance, wanted, actual)), sum(map(len, wanted))], np.float64)

    def why_uninformative(self, sums: Array) -> str | None:
        return None if sums[1] else "the float model generates no text. Check the samples and their preprocessing"

    def loss_estimator(self) -> LossScorer[Any] | None:
        return ExpectedChrf() if self.has_gap else None

    def label_scorer(self, batch: Batch, outputs: Mapping[str, Array]) -> LabelScorer[Any] | None:
        assert batch.labels is not None
        return Chrf(self) if self.holds_characters and isinstance(batch.labels[0], TextLabel) else None


class ExpectedChrf(SummedLoss):
    """Another wording need not be a worse one. So a text's changes count as far as the float model was sure."""

    name, title = "chrf", "chrF"

    def record(self, pair: OutputPair) -> Array:
        edits, length = pair.tally
        return np.array([min(edits, length) * float(pair.actual[GAP]), length])

    def loss(self, sums: Array) -> Array:
        return ratio(sums[:, 0], sums[:, 1])

    def unseen_loss(self) -> float:
        return TYPICAL_GAP**2 / self.sums.count


@dataclass
class Chrf(LabelScorer[tuple[str, ...]]):
    """sacreBLEU's chrF of the whole corpus, from 0 to 1. The interval is from that of the single texts."""

    name, title = "chrf", "chrF"
    task: Generation

    def record(self, pair: OutputPair) -> tuple[str, ...]:
        assert pair.batch.labels is not None
        texts = ("".join(map(chr, self.task.decode(one, pair.batch)[0])) for one in (pair.wanted, pair.actual))
        return pair.batch.labels[0].text, *texts

    def losses(self, weights: Array) -> Array:
        chrf, whole = _sacrebleu().sentence_chrf, self.score()
        assert whole is not None
        each = np.array([[chrf(text, [truth]).score * len(truth) for text in texts] for truth, *texts in self.records])
        before, after = np.vstack([each.sum(axis=0), weights @ each]).T
        kept = ratio(after, before)
        return np.asarray(1 - whole.quantized_value / (whole.float_value or 1) + kept[0] - kept[1:])

    def score(self) -> Score | None:
        if not self.records:
            return None
        truth, *texts = map(list, zip(*self.records, strict=True))
        return Score(self.name, *(_sacrebleu().corpus_chrf(one, [truth]).score / 100 for one in texts))


def _sacrebleu() -> Any:
    return require("sacrebleu", "metrics", "Scoring generated text against labels")
