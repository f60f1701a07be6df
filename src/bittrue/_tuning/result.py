"""Verify the chosen trial, and add the search to its summary."""

import math
from dataclasses import replace

from bittrue._execution.session import Runner
from bittrue._graph.core.access import name_of
from bittrue._pipeline.conclusion import conclude
from bittrue._pipeline.result import Result
from bittrue._pipeline.run import Job
from bittrue._pipeline.search.space import extended
from bittrue._pipeline.search.trial import merged_stages
from bittrue._plan.plan import Mode, State
from bittrue._reports.run.outcome import Outcome
from bittrue._reports.summary import Tuning
from bittrue._tuning.trials import BuiltTrial

_MISSED = "No trial met the goal, so this is the nearest one. Allow more trials or time, or a larger drop or size."
_OVERRUN = "The run took {:.1f} s, over its time budget, since calibration and verification always finish."


def search_result(
    job: Job,
    start: Outcome,
    chosen: BuiltTrial,
    tuning: Tuning,
    reference: Runner,
    *,
    notice: str | None,
    time_budget: float | None,
    held_out: bool,
) -> Result:
    """`held_out` is false if the metric has used the verification samples."""
    recipe = extended(job.recipe, tuning.trials[tuning.chosen - 1].recipe)
    stages = merged_stages(start.stages, chosen.stages)
    outcome = replace(start, constraints=replace(start.constraints, recipe=recipe), state=chosen.state, stages=stages)
    summary = conclude(outcome, reference, job.progress, job.started)
    overrun = _OVERRUN.format(summary.seconds) if summary.seconds > (time_budget or math.inf) else None
    warnings = [*filter(None, (notice, None if tuning.met else _MISSED, overrun)), *summary.warnings]
    samples = replace(summary.samples, held_out=summary.samples.held_out and held_out)
    is_open = not (tuning.met or tuning.max_bytes or job.recipe.states_formats)
    withheld = is_open and summary.verdict == "broken"
    summary = replace(summary, tuning=tuning, warnings=warnings, samples=samples, withheld=withheld)
    return Result(chosen.state, recipe, summary, job.source.files)


def changed_layers(before: State, after: State) -> tuple[list[str], list[str]]:
    """The names of the layers whose precision was raised, and of those where it was lowered."""

    def widths(state: State) -> dict[str, tuple[float, float]]:
        plan = state.plan
        return {
            layer.name: (
                plan.specs[name_of(layer.weight)].format.bits,
                plan.reading(name_of(layer.input), layer.name).format.bits
                if plan.mode(layer.name) is Mode.INTEGER
                else math.inf,
            )
            for layer in state.quantized_layers()
        }

    old, new = widths(before), widths(after)
    raised = [name for name in new if new[name] > old.get(name, new[name])]
    return raised, [name for name in new if new[name] < old.get(name, new[name])]
