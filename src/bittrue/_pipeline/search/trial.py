"""Build a trial's model from the graph and the statistics of the first run."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from bittrue._data.samples.splits import Splits
from bittrue._fitting.context import Context
from bittrue._guard.noise import Stage
from bittrue._pipeline.efforts import run_effort
from bittrue._pipeline.search.space import extended
from bittrue._plan.plan import Plan, State
from bittrue._steps.custom import UserStep
from bittrue._steps.registry import STEPS
from bittrue._support.process.progress import Progress

# These steps have already changed the graph or the samples that all trials share.
_DONE = {"steps": {step.name: False for step in STEPS if step.once_per_search}}


def build_trial(
    start: State,
    splits: Splits,
    context: Context,
    effort: str,
    tables: dict[str, Any],
    own_steps: Sequence[UserStep] = (),
) -> tuple[State, list[Stage]]:
    """`tables` are added to the context's recipe."""
    constraints = replace(context.constraints, recipe=extended(extended(context.recipe, tables), _DONE))
    bare = replace(start, plan=Plan(fallbacks=start.plan.fallbacks))
    state, _, stages = run_effort(
        bare, splits, replace(context, constraints=constraints, progress=Progress()), effort, own_steps
    )
    return state, stages


def merged_stages(first: Sequence[Stage], trial: Sequence[Stage]) -> list[Stage]:
    """The trial's stages, after those of the first run that it did not repeat."""
    return [*(stage for stage in first if stage.name not in {one.name for one in trial}), *trial]
