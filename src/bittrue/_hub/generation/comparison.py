"""Verify a folder's models together, by the text that they generate."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from bittrue._data.decoders.tokenizer import decode
from bittrue._data.samples.samples import Batch
from bittrue._execution.running import run_batch
from bittrue._hub.generation.greedy import Generation, Generator
from bittrue._hub.samples.model_data import FloatGeneration, FloatTexts
from bittrue._reports.text import ratio_text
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
class GenerationSpeed:
    """From a sample to its text, on one thread. Each is for the float models and for the quantized ones."""

    tokens_per_second: tuple[float, float]
    real_time_factor: tuple[float, float] | None  # seconds of work for each second of sound

    def text(self) -> str:
        before, after = self.tokens_per_second
        change = ratio_text(after / before, "faster", "slower")
        text = f"{before:.3g} -> {after:.3g} tokens a second on one thread, {change}"
        if (factors := self.real_time_factor) is not None:
            text += f"; real-time factor {factors[0]:.3g} -> {factors[1]:.3g}"
        return text


@dataclass(frozen=True)
class GeneratedText:
    """How greedy generation with the quantized files compares with that of the float ones."""

    samples: int
    identical: int
    metric: Metric | None  # the share of characters that differ, or of tokens if there is no tokenizer
    held_out: bool
    loss: Loss | None  # also over the calibration samples
    score: Score | None  # against reference texts
    speed: GenerationSpeed

    def text(self) -> str:
        which = "held-out samples" if self.held_out else "samples"
        rate = f"; {self.metric.text()}" if self.metric else ""
        if (score := self.score) is not None:
            rate += f"; {score.name} {score.float_value:.3f} -> {score.quantized_value:.3f}, against the labels"
        return f"the same text as the float models for {self.identical} of {self.samples} {which}{rate}"


def compare_generations(
    texts: FloatTexts, generator: Generator, tokenizer: Any, max_drop: MaxDrop, progress: Progress
) -> tuple[GeneratedText, Finding]:
    def runs(wanted: FloatGeneration) -> tuple[list[Run], list[Generation]]:
        def generate(batch: Batch) -> tuple[Batch, Generation]:
            found = replace(run_batch(generator.generate, batch), context={}, caches={})
            return Batch(batch.rows, batch.name, {}, batch.labels, 0), found

        found = list(wanted.samples.map(generate, progress, "Generating with the result"))
        return [*map(partial(_as_run, tokenizer), wanted.runs, found)], [one for _, one in found]

    verified, generations = runs(texts.verification)
    task = generation.Generation((OUTPUT,), has_gap=True, holds_characters=tokenizer is not None)
    (judge,) = judges_for([task], verified[0], frames=False)
    identical = sum(judge.verify(run).is_exact for run in verified)
    for run in runs(texts.calibration)[0] if texts.calibration and len(verified) < _ENOUGH_HELD_OUT else ():
        judge.pool(judge.score(run, with_labels=run.batch.labels is not None), is_fitted=True)
    finding, score = findings_of([judge], max_drop)[0], judge.labelled.score() if judge.labelled else None
    metric, speed = judge.held_out.metric(), _speed(texts.verification, generations)
    return GeneratedText(len(verified), identical, metric, texts.held_out, finding.loss, score, speed), finding


def _speed(wanted: FloatGeneration, actual: list[Generation]) -> GenerationSpeed:
    # The clock of a thread ticks only every 16 ms on Windows.
    before, after = (sum(run.seconds for run in runs) or 1e-3 for runs in (wanted.runs, actual))
    ours, theirs = (sum(len(run.likeliest) for run in runs) or 1 for runs in (wanted.runs, actual))
    sound = wanted.sound_seconds
    return GenerationSpeed((ours / before, theirs / after), (before / sound, after / sound) if sound else None)


def _as_run(tokenizer: Any, wanted: Generation, found: tuple[Batch, Generation]) -> Run:
    batch, actual = found
    rows = [one.tokens[one.prompt :] for one in (wanted, actual)]
    steps = zip([*rows[0], wanted.end], [*rows[1], actual.end], wanted.likeliest, strict=False)
    gap = next((odds.get(ours, 0) - odds.get(theirs, 0) for ours, theirs, odds in steps if ours != theirs), 0.0)
    if tokenizer is not None:
        rows = [[*map(ord, text)] for text in decode(tokenizer, rows)]
    before, after = (np.array([row], np.int64) for row in rows)
    return Run(batch, {OUTPUT: before}, {OUTPUT: after, generation.GAP: np.array(max(gap, 0))})
