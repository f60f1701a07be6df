"""Build one trial's model from the start's graph and statistics, here or on a worker."""

import tempfile
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from bittrue._backends.registry import find_backend
from bittrue._data.samples.packing import PackedSamples
from bittrue._data.samples.splits import Splits
from bittrue._execution.running import open_user_model
from bittrue._fitting.context import Context
from bittrue._graph.patterns.quantizers import PresetQuantizer
from bittrue._guard.noise import Stage
from bittrue._pipeline.efforts import run_effort
from bittrue._plan.plan import Plan, State
from bittrue._plan.recipe import read_recipe
from bittrue._plan.runfile import read_run, write_run
from bittrue._plan.specs import PlanConstraints
from bittrue._steps.registry import STEPS
from bittrue._support.arrays import Array
from bittrue._support.process.progress import Progress
from bittrue._tuning.metrics import TuningMetric
from bittrue._tuning.space import extended

# These changed the graph or the samples for the start, which all trials share.
_DONE = {"steps": {step.name: False for step in STEPS if step.once_per_search}}


@dataclass(frozen=True)
class Built:
    state: State
    stages: list[Stage]
    scores: Array | None = None  # where a worker has taken them


def build(start: State, splits: Splits, context: Context, effort: str, tables: dict[str, Any]) -> Built:
    constraints = replace(context.constraints, recipe=extended(extended(context.recipe, tables), _DONE))
    bare = replace(start, plan=Plan(fallbacks=start.plan.fallbacks))
    state, _, stages = run_effort(
        bare, splits, replace(context, constraints=constraints, progress=Progress()), effort, ()
    )
    return Built(state, stages)


@dataclass(frozen=True)
class Order:
    """All that a worker needs. With a built-in metric it scores the model too."""

    start: bytes
    calibration: PackedSamples
    guard: PackedSamples
    evaluation: PackedSamples | None
    metric: TuningMetric | None
    recipe: dict[str, Any]
    target: str
    quantizers: dict[str, PresetQuantizer]
    effort: str
    seed: int
    tables: dict[str, Any]
    tasks: dict[str, str]


def fill(order: Order) -> tuple[bytes, list[Stage], Array | None]:
    start, calibration, scores = unpacked(order.start), order.calibration.unpack(), None
    constraints = PlanConstraints(
        read_recipe(order.recipe), find_backend(order.target).target, order.quantizers, calibration.state_map
    )
    splits = Splits(calibration, calibration, False, guard=order.guard.unpack())
    built = build(
        start,
        splits,
        Context(constraints, calibration, Progress(), order.seed, tasks=order.tasks),
        order.effort,
        order.tables,
    )
    if order.metric is not None and order.evaluation is not None:
        with find_backend(order.target).build(built.state) as written:
            scores = order.metric.scores(
                written.deploy().runner, open_user_model(start.model, "the model"), order.evaluation.unpack()
            )
    return packed(built.state), built.stages, scores


def packed(state: State) -> bytes:
    with tempfile.TemporaryDirectory(prefix="bittrue-") as folder:
        write_run(path := Path(folder, "state.bittrue"), state, {})
        return path.read_bytes()


def unpacked(content: bytes) -> State:
    with tempfile.TemporaryDirectory(prefix="bittrue-", ignore_cleanup_errors=True) as folder:
        (path := Path(folder, "state.bittrue")).write_bytes(content)
        return read_run(path)[0]
