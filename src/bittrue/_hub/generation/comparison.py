"""Verify a folder's models together, by the text that they generate."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from bittrue._data.decoders.tokenizer import decode
from bittrue._hub.generation.greedy import Generation
from bittrue._support.arrays import Array
from bittrue._tasks.transcription import Transcription
from bittrue._verification.max_drop import MaxDrop
from bittrue._verification.scoring import Metric, Scored
from bittrue._verification.task_judge import BatchScores, TaskJudge
from bittrue._verification.verdict import Finding, findings_of


@dataclass(frozen=True)
class GeneratedText:
    """How greedy generation with the quantized files compares with that of the float ones."""

    samples: int
    identical: int
    metric: Metric | None  # the share of characters that differ, or of tokens if there is no tokenizer
    held_out: bool

    def text(self) -> str:
        which = "held-out samples" if self.held_out else "samples"
        rate = f"; {self.metric.text()}" if self.metric else ""
        return f"the same text as the float models for {self.identical} of {self.samples} {which}{rate}"


def compare_generations(
    wanted: Sequence[Generation], actual: Sequence[Generation], tokenizer: Any, *, held_out: bool
) -> tuple[GeneratedText, Finding]:
    def symbols(runs: Sequence[Generation]) -> list[Array]:
        rows = [run.tokens[run.prompt :] for run in runs]
        if tokenizer is not None:
            rows = [[*map(ord, text)] for text in decode(tokenizer, rows)]
        return [*map(np.array, rows)]

    judge, identical = TaskJudge(Transcription(("generated text",), 0, False, False)), 0
    for ours, theirs in zip(symbols(wanted), symbols(actual), strict=True):
        identical += (is_same := np.array_equal(ours, theirs))
        scored = Scored(judge.task.tally([ours], [theirs]), hash(ours.tobytes()), is_exact=is_same)
        judge.pool(BatchScores("", 1, scored), is_fitted=False)
    return GeneratedText(len(wanted), identical, judge.pooled.metric(), held_out), findings_of([judge], MaxDrop())[0]
