"""Verify a folder's models together, by the text that they generate."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from bittrue._data.decoders.tokenizer import decode
from bittrue._data.samples.samples import Batch
from bittrue._execution.running import run_batch
from bittrue._hub.generation.greedy import Generation, Generator
from bittrue._hub.samples.model_data import FloatGeneration, FloatTexts
from bittrue._support.process.progress import Progress
from bittrue._tasks import generation
from bittrue._tasks.common.loss_scorer import Score
from bittrue._verification.judging import judges_for
from bittrue._verification.loss import Loss
from bittrue._verification.max_drop import MaxDrop
from bittrue._verification.scoring import Metric
from bittrue._verification.task_judge import Run
from bittrue._verification.verdict import Finding, findings_of

OUTPUT = "generated text"
_ENOUGH_HELD_OUT = 64  # so many stand alone


@dataclass(frozen=True)
class GeneratedText:
    """How greedy generation with the quantized files compares with that of the float ones."""

    samples: int
    identical: int
    metric: Metric | None  # the share of characters that differ, or of tokens if there is no tokenizer
    held_out: bool
    loss: Loss | None  # also over the calibration samples
    score: Score | None  # against reference texts

    def text(self) -> str:
        which = "held-out samples" if self.held_out else "samples"
        rate = f"; {self.metric.text()}" if self.metric else ""
        if (score := self.score) is not None:
            rate += f"; {score.name} {score.float_value:.3f} -> {score.quantized_value:.3f}, against the labels"
        return f"the same text as the float models for {self.identical} of {self.samples} {which}{rate}"


def compare_generations(
    texts: FloatTexts, generator: Generator, tokenizer: Any, max_drop: MaxDrop, progress: Progress
) -> tuple[GeneratedText, Finding]:
    def runs(wanted: FloatGeneration) -> list[Run]:
        def generate(batch: Batch) -> tuple[Batch, Generation]:
            return Batch(batch.rows, batch.name, {}, batch.labels, 0), run_batch(generator.generate, batch)

        found = wanted.samples.map(generate, progress, "Generating with the result")
        return [*map(partial(_as_run, tokenizer), wanted.runs, found)]

    verified = runs(texts.verification)
    task = generation.Generation((OUTPUT,), has_gap=True, holds_characters=tokenizer is not None)
    (judge,) = judges_for([task], verified[0], frames=False)
    identical = sum(judge.verify(run).is_exact for run in verified)
    for run in runs(texts.calibration) if texts.calibration and len(verified) < _ENOUGH_HELD_OUT else ():
        judge.pool(judge.score(run, with_labels=run.batch.labels is not None), is_fitted=True)
    finding, score = findings_of([judge], max_drop)[0], judge.labelled.score() if judge.labelled else None
    metric = judge.held_out.metric()
    return GeneratedText(len(verified), identical, metric, texts.held_out, finding.loss, score), finding


def _as_run(tokenizer: Any, wanted: Generation, found: tuple[Batch, Generation]) -> Run:
    batch, actual = found
    rows = [one.tokens[one.prompt :] for one in (wanted, actual)]
    steps = zip([*rows[0], wanted.end], [*rows[1], actual.end], wanted.likeliest, strict=False)
    gap = next((odds.get(ours, 0) - odds.get(theirs, 0) for ours, theirs, odds in steps if ours != theirs), 0.0)
    if tokenizer is not None:
        rows = [[*map(ord, text)] for text in decode(tokenizer, rows)]
    before, after = (np.array([row], np.int64) for row in rows)
    return Run(batch, {OUTPUT: before}, {OUTPUT: after, generation.GAP: np.array(max(gap, 0))})
