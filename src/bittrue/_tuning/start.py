"""The first run of a search, whose graph and statistics all trials share."""

from contextlib import suppress
from dataclasses import replace
from typing import Any

from bittrue._execution.session import Runner
from bittrue._pipeline.run import Job, run_steps, split_job, starting_point
from bittrue._reports.run.outcome import Outcome
from bittrue._steps.mixed_precision import STEP as MIXED_PRECISION
from bittrue._support.process.deadline import OutOfTimeError, until
from bittrue._tuning.history.schema import QUANTIZED, START, TIME_BUDGET, Start
from bittrue._tuning.history.workdir import Workdir


def mixed_precision(*, enabled: bool) -> dict[str, Any]:
    """The recipe tables that turn that step on or off."""
    return {"steps": {MIXED_PRECISION.name: enabled}}


def stored_start(job: Job, workdir: Workdir, reference: Runner) -> Outcome | None:
    """Load the first run from the workdir, if all its files are there."""
    known = workdir.history.start
    state = workdir.load(START)
    if known is None or state is None or (known.fallback_stages is not None and not workdir.has(QUANTIZED)):
        return None
    splits = split_job(job, lambda: reference)
    assert splits is not None
    constraints = starting_point(job.source, job.recipe, job.backend, splits.calibration)[1]
    return Outcome(job.source, constraints, job.effort, known.restore(splits), state, known.stages, {})


def fresh_start(given: Job, job: Job, workdir: Workdir, time_budget: float | None) -> Outcome:
    """Quantize as `given` says, and store it. If mixed precision changed the model, also run `job`, which has none."""
    deadline = None if time_budget is None else job.started + time_budget
    outcome, fallback_stages = run_steps(replace(given, deadline=deadline))[0], None
    if any(stage.out_of_time for stage in outcome.stages):
        workdir.history.settings[TIME_BUDGET] = str(time_budget)
    if given.recipe != job.recipe and any(one.kept and one.name == MIXED_PRECISION.name for one in outcome.stages):
        workdir.store(QUANTIZED, outcome.state)
        # If time ends first, that result is the start, and the only trial.
        with suppress(OutOfTimeError), until(deadline):
            outcome, fallback_stages = run_steps(job)[0], outcome.stages
    assert outcome.splits is not None
    assert job.data is not None
    workdir.history.start = Start.of(outcome.splits, job.data, outcome.stages, fallback_stages)
    workdir.store(START, outcome.state)
    return replace(outcome, constraints=replace(outcome.constraints, recipe=job.recipe))
