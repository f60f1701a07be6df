"""What `quantize` does with one model: run the steps, verify, and go on if the result is not good."""

import time
from dataclasses import replace

from bittrue._pipeline.advice import try_remedies
from bittrue._pipeline.budgets import run_within_budget
from bittrue._pipeline.conclusion import write_and_verify
from bittrue._pipeline.result import Result
from bittrue._pipeline.run import Job
from bittrue._pipeline.search.widening import needs_precision, widen
from bittrue._reports.run.outcome import summarize

_FEW = 6  # verification samples


def quantize_job(job: Job, *, searches: bool) -> Result:
    job, outcome, reference, budget = run_within_budget(job)
    if not searches and (splits := outcome.splits) is not None:  # its own verdict will not count
        outcome = replace(outcome, splits=replace(splits, data=None, verification=splits.verification.few(_FEW)))
    written = write_and_verify(outcome, reference, job.progress)
    is_open = not job.recipe.states_formats
    reference = reference if searches else None
    if reference is not None and is_open and job.recipe.steps.care.enabled is not False:
        if needs_precision(outcome, written.finding):
            first, outcome = outcome, widen(job, outcome, written.finding, reference)
            if outcome.state is not first.state:
                written = write_and_verify(outcome, reference, job.progress)
                budget = budget and budget.with_use(job.output.budget_format.memory_use(outcome.state))
        written = replace(written, remedies=())
    elif reference is not None and written.finding.grade in ("degraded", "broken") and not outcome.odd_samples:
        with job.progress.stage("Trying wider formats"):
            written = replace(written, remedies=try_remedies(outcome, reference))
    summary = summarize(outcome, written, time.perf_counter() - job.started)
    summary = replace(summary, withheld=is_open and summary.verdict == "broken")
    if budget is not None:
        summary = replace(summary, budget=budget, warnings=[*budget.warnings(), *summary.warnings])
    return Result(outcome.state, outcome.constraints.recipe, summary, job.source.files)
