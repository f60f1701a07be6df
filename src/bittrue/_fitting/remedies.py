"""Try wider formats on a result that is not good, so that the summary advises only what helps."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from bittrue._data.samples.samples import Samples
from bittrue._execution.running import run_batch
from bittrue._execution.streams import Stream
from bittrue._fitting.context import Context
from bittrue._fitting.plan import fit_plan
from bittrue._graph.core.serial import constant_bytes
from bittrue._plan.plan import Plan, State
from bittrue._support.errors import InputError
from bittrue._support.process.threads import parallel_map
from bittrue._tasks.registry import task_outputs
from bittrue._tasks.task import Task
from bittrue._verification.judging import Run
from bittrue._verification.scoring import score
from bittrue._verification.verdict import grade_of

_MOST_BYTES = 256 << 20  # of a model; a larger one takes about as long to write again as its whole run took
_HELPFUL_SHARE = 0.5  # of the harm, which a remedy may leave


@dataclass(frozen=True)
class Remedy:
    """What other options gave on a few samples. The plan is fitted anew, without the effort's other steps."""

    options: str
    before: float
    after: float
    samples: int
    helps: bool


def try_remedies(
    state: State, context: Context, task: Task[Any], runs: Sequence[Run], samples: Samples
) -> list[Remedy]:
    """From the mildest on, until one helps. `runs` are the result's own, on the first of `samples`."""
    before, tried = score(task, runs), list[Remedy]()
    if before is None or constant_bytes(state.model) > _MOST_BYTES or grade_of(task, before.value) == "good":
        return []
    for weights, activations in _wider_formats(context):
        try:
            recipe = context.recipe.with_options(weights, activations, (), None)
            bare = replace(state, plan=Plan(fallbacks=state.plan.fallbacks))
            wider = fit_plan(bare, replace(context, constraints=replace(context.constraints, recipe=recipe)))
            after = score(task, _rerun(wider, context, runs, samples))
        except InputError:  # the target has no such kernels for this model
            continue
        assert after is not None
        given = (("--weights", weights), ("--activations", activations))
        options = " ".join(f"{flag} {name}" for flag, name in given if name)
        is_milder = task.harm(after.value) <= _HELPFUL_SHARE * task.harm(before.value)
        grade = grade_of(task, after.value)
        helps = grade == "good" or (is_milder and grade != "broken")
        tried.append(
            Remedy(options, before.value, after.value, int(np.sum([len(run.batch.rows) for run in runs])), helps)
        )
        if helps:
            break
    return tried


def _wider_formats(context: Context) -> Iterator[tuple[str | None, str | None]]:
    recipe, target = context.recipe, context.constraints.target
    weights = "int8" if (recipe.weights.bits or 8) < 8 else None
    activations = "int8" if (recipe.activations.bits or 8) < 8 else None
    if weights or activations:
        yield weights, activations
    if not target.integer_only and recipe.activations.format != "float":
        yield weights, "float"
    elif target.integer_only and (recipe.activations.bits or 16) < 16 <= target.widest_bits:
        yield weights, "int16"


def _rerun(state: State, context: Context, runs: Sequence[Run], samples: Samples) -> list[Run]:
    with context.backend.build(state) as written:
        stream = Stream(written.deploy().runner.run, samples, replays=True)

        def rerun(run: Run) -> Run:
            return run._replace(actual=task_outputs(run_batch(stream.runner(run.batch), run.batch), run.batch))

        return list(map(rerun, runs) if samples.is_stream else parallel_map(rerun, runs))
