"""What `quantize` does with one model: run the steps, verify, and go on if the result is not good."""

import time
from dataclasses import replace

from bittrue._pipeline.advice import try_remedies
from bittrue._pipeline.budgets import memory_with_code, run_within_budget
from bittrue._pipeline.conclusion import write_and_verify
from bittrue._pipeline.result import Result
from bittrue._pipeline.run import Job, run_steps
from bittrue._pipeline.search.space import extended
from bittrue._pipeline.search.widening import needs_precision, widen
from bittrue._pipeline.speed import SpeedEstimate
from bittrue._reports.run.outcome import Outcome, summarize

_FEW = 6  # verification samples


def quantize_job(job: Job, *, searches: bool) -> Result:
    job, outcome, reference, budget = run_within_budget(job)
    is_open, speed = not job.recipe.states_formats, _speed_estimate(job, outcome) if searches and reference else None
    if speed is not None and (shortfall := speed.shortfall(outcome.state)) is not None:
        with job.progress.stage("No faster than float: keeping the activations in float"):
            job = replace(job, recipe=extended(job.recipe, {"activations": {"format": "float"}}))
            outcome = replace(run_steps(job)[0], integer_speedup=shortfall)
    if not searches and (splits := outcome.splits) is not None:  # its own verdict will not count
        outcome = replace(outcome, splits=replace(splits, data=None, verification=splits.verification.few(_FEW)))
    written = write_and_verify(outcome, reference, job.progress)
    reference = reference if searches else None
    if reference is not None and is_open and job.recipe.steps.care.enabled is not False:
        if needs_precision(outcome, written.finding):
            first, outcome = outcome, widen(job, outcome, written.finding, reference, speed)
            if outcome.state is not first.state:
                written = write_and_verify(outcome, reference, job.progress)
                budget = budget and budget.with_use(memory_with_code(job, outcome.state))
        written = replace(written, remedies=())
    elif reference is not None and written.finding.grade in ("degraded", "broken") and not outcome.odd_samples:
        with job.progress.stage("Trying wider formats"):
            written = replace(written, remedies=try_remedies(outcome, reference))
    summary = summarize(outcome, written, time.perf_counter() - job.started)
    summary = replace(summary, withheld=(is_open or job.has_default_formats) and summary.verdict == "broken")
    if budget is not None:
        summary = replace(summary, budget=budget, warnings=[*budget.warnings(), *summary.warnings])
    return Result(outcome.state, outcome.constraints.recipe, summary, job.source.files)


def _speed_estimate(job: Job, outcome: Outcome) -> SpeedEstimate | None:
    """None if the user's options ask for integers, whatever their speed."""
    device = job.output.device
    is_free = not (job.recipe.states_formats or job.output.has_budget or device.input_type or device.output_type)
    if not is_free or outcome.splits is None or not job.backend.target.allows_float(outcome.state.model):
        return None
    return SpeedEstimate(job.source, job.backend, outcome.splits.calibration or outcome.splits.verification)
