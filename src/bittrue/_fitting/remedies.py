"""Try wider formats on a result whose verdict is not good, so that the summary advises only what helps."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

from bittrue._data.samples.samples import Samples
from bittrue._execution.running import run_batch
from bittrue._execution.streams import Stream
from bittrue._fitting.context import Context
from bittrue._fitting.plan import fit_plan
from bittrue._graph.core.serial import constant_bytes
from bittrue._plan.plan import State
from bittrue._support.errors import InputError
from bittrue._tasks.registry import task_outputs
from bittrue._tasks.task import Task
from bittrue._verification.scoring import score
from bittrue._verification.task_judge import Run
from bittrue._verification.verdict import grade_of

_MOST_BYTES = 256 << 20  # of a model; a larger one takes about as long to write again as its whole run took
_HELPFUL_SHARE = 0.5  # a remedy helps if it leaves at most this share of the loss; heuristic

_Formats = dict[Literal["weights", "activations"], str]


@dataclass(frozen=True)
class Remedy:
    """The task metric with wider formats, on a few samples. The plan is fitted again, without the effort's steps."""

    formats: _Formats  # the options of `quantize` that were changed
    before: float
    after: float
    samples: int
    helps: bool


def try_remedies(
    state: State, context: Context, task: Task[Any], runs: Sequence[Run], samples: Samples
) -> list[Remedy]:
    """Try ever wider formats until one helps. `runs` are the result's own, on the first of `samples`."""
    before, tried = score(task, runs), list[Remedy]()
    if before is None or constant_bytes(state.model) > _MOST_BYTES or grade_of(task, before.value) == "good":
        return []
    for formats in _wider_formats(context):
        try:
            recipe = context.recipe.with_options(formats.get("weights"), formats.get("activations"), (), None)
            wider = fit_plan(state, replace(context, constraints=replace(context.constraints, recipe=recipe)))
            after = score(task, _rerun(wider, context, runs, samples))
        except InputError:  # the target has no such kernels for this model
            continue
        assert after is not None
        is_milder = task.error(after.value) <= _HELPFUL_SHARE * task.error(before.value)
        grade = grade_of(task, after.value)
        helps = grade == "good" or (is_milder and grade != "broken")
        tried.append(Remedy(formats, before.value, after.value, sum(len(run.batch.rows) for run in runs), helps))
        if helps:
            break
    return tried


def _wider_formats(context: Context) -> Iterator[_Formats]:
    recipe, target = context.recipe, context.constraints.target
    weights: _Formats = {"weights": "int8"} if (recipe.weights.bits or 8) < 8 else {}
    if (recipe.activations.bits or 8) < 8:
        yield weights | {"activations": "int8"}
    elif weights:
        yield weights
    if target.precise_format == "float" and recipe.activations.format != "float":
        yield weights | {"activations": "float"}
    elif target.precise_format == "int16" and (recipe.activations.bits or 16) < 16 <= target.widest_bits:
        yield weights | {"activations": "int16"}


def _rerun(state: State, context: Context, runs: Sequence[Run], samples: Samples) -> list[Run]:
    with context.backend.build(state) as written:
        stream = Stream(written.deploy().runner.run, samples, replays=True)

        def rerun(run: Run) -> Run:
            return run._replace(actual=task_outputs(run_batch(stream.runner(run.batch), run.batch), run.batch))

        return list(samples.ordered_map(rerun, runs))
