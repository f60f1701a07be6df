"""Try wider formats than the user gave on a result that is not good, so that the summary advises only what helps."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

from bittrue._execution.session import Runner
from bittrue._fitting.context import Context
from bittrue._fitting.plan import fit_plan
from bittrue._graph.core.serial import constant_bytes
from bittrue._pipeline.conclusion import finding_of
from bittrue._pipeline.search.space import extended
from bittrue._plan.specs import PlanConstraints
from bittrue._reports.run.outcome import Outcome
from bittrue._reports.run.verdict import Remedy
from bittrue._support.errors import InputError
from bittrue._support.process.progress import Progress

_MOST_BYTES = 256 << 20  # of a model; a larger one takes about as long to write again as its whole run took


def try_remedies(outcome: Outcome, reference: Runner) -> list[Remedy]:
    """Try ever wider formats until one is good. The plan is fitted again, without the effort's steps."""
    tried: list[Remedy] = []
    if outcome.splits is None or constant_bytes(outcome.state.model) > _MOST_BYTES:
        return tried
    for formats in _wider_formats(outcome.constraints):
        with suppress(InputError):  # the target has no such kernels for this model
            tables = {table: {"format": name} for table, name in formats.items()}
            constraints = replace(outcome.constraints, recipe=extended(outcome.constraints.recipe, tables))
            state = fit_plan(outcome.state, Context(constraints, outcome.splits.calibration, Progress(), 0))
            finding = finding_of(replace(outcome, constraints=constraints, state=state), reference)
            tried.append(Remedy(" ".join(f"--{option} {value}" for option, value in formats.items()), finding))
            if finding.grade == "good":
                break
    return tried


def _wider_formats(constraints: PlanConstraints) -> Iterator[dict[str, str]]:
    recipe, target = constraints.recipe, constraints.target
    weights = {"weights": target.fine_weights} if (recipe.weights.bits or 8) < 8 else {}
    if (recipe.activations.bits or 8) < 8:
        yield weights | {"activations": "int8"}
    elif weights:
        yield weights
    if target.precise_format == "float" and recipe.activations.format != "float":
        yield weights | {"activations": "float"}
    elif target.precise_format == "int16" and (recipe.activations.bits or 16) < 16 <= target.widest_bits:
        yield weights | {"activations": "int16"}
