"""Go on from a default run that is not good: more precision, the cheapest in speed first, until it is."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from bittrue._execution.session import Runner
from bittrue._fitting.context import Context
from bittrue._fitting.plan import fit_plan
from bittrue._graph.core.serial import constant_bytes
from bittrue._pipeline.budgets import memory_with_code
from bittrue._pipeline.conclusion import finding_of
from bittrue._pipeline.run import Job, run_steps
from bittrue._pipeline.search.bisection import Drops, bisect_path
from bittrue._pipeline.search.space import Space, extended, rough_space
from bittrue._pipeline.search.trial import build_trial, merged_stages
from bittrue._pipeline.speed import SpeedEstimate
from bittrue._plan.placement import SKIPPED
from bittrue._plan.plan import Mode, Plan, State
from bittrue._plan.target import WEIGHTS_ONLY
from bittrue._reports.run.outcome import Outcome
from bittrue._reports.summary import Attempt
from bittrue._support.errors import InputError
from bittrue._support.process.deadline import OutOfTimeError, check_time, until
from bittrue._support.process.progress import Progress
from bittrue._verification.verdict import GRADES, Finding

FIRST_ATTEMPT = "as first quantized"
# Of several trials, one may pass by luck. So the search aims this far under the allowed loss.
_MARGIN = 0.8
_MOST_SLOWED = 0.6  # of the multiplications; beyond that, the conversions cost more than the integer layers save
_MOST_FLOAT = 0.15  # of the weights, which makes the file half as large again
_WORTHWHILE = 0.5  # a result that is still not good is taken only if it leaves at most this share of the loss
_MOST_SCANNED_BYTES = 512 << 20  # of a model; a larger one takes too long to load for each measurement
# The search itself chooses what stays in float, and a trial is not worth training.
_TRIAL_STEPS = {"steps": {"care": False, "reconstruction": False}}
_INT16 = {"activations": {"format": "int16"}}
_REASON = "8 bits lost too much of the task's score"


@dataclass(frozen=True)
class _Trial:
    change: str
    outcome: Outcome
    finding: Finding

    @property
    def is_enough(self) -> bool:
        return self.finding.grade == "good" and self.finding.excess <= _MARGIN


def needs_precision(outcome: Outcome, finding: Finding) -> bool:
    """Whether the samples show too large a loss, and can be trusted to."""
    has_samples = outcome.splits is not None and outcome.splits.calibration is not None
    return finding.excess > 1 and finding.grade != "good" and has_samples and not outcome.odd_samples


def widen(job: Job, outcome: Outcome, finding: Finding, reference: Runner, speed: SpeedEstimate | None) -> Outcome:
    """The result has the record of the search. It keeps the state of `outcome` if nothing else was worth its cost."""
    search = _Widening(job, reference, speed, first := _Trial(FIRST_ATTEMPT, outcome, finding))
    with suppress(OutOfTimeError), until(job.deadline):
        search.run()
    chosen = search.best()
    attempts = [Attempt(one.change, one.finding.grade, one.finding.loss, one is chosen) for one in search.trials]
    state = outcome.state if chosen is first else _with_reasons(chosen.outcome.state, outcome.state)
    found = replace(chosen.outcome, state=state, effort=outcome.effort, search=attempts)
    return replace(found, integer_speedup=outcome.integer_speedup)


class _Widening:
    def __init__(self, job: Job, reference: Runner, speed: SpeedEstimate | None, first: _Trial) -> None:
        self._job, self._reference, self._speed, self.trials = job, reference, speed, [first]
        self._effort = "standard" if job.effort == "fast" else job.effort

    def run(self) -> None:
        base: _Trial | None = self.trials[0]
        if self._job.effort != self._effort:
            base = self._whole("the steps of effort standard", {})
        formats = self._wider_formats()
        while not self._is_done():
            if base is not None and constant_bytes(base.outcome.state.model) <= _MOST_SCANNED_BYTES:
                self._widen_sensitive_layers(base)
            if self._is_done() or (wider := next(formats, None)) is None:
                return
            base = self._whole(f"{wider} activations", {"activations": {"format": wider}})

    def best(self) -> _Trial:
        """The cheapest that is good, which the bisection tries last."""
        if enough := [one for one in self.trials if one.is_enough]:
            return enough[-1]
        first, nearest = self.trials[0], min(self.trials, key=lambda one: _standing(one.finding))
        is_better = _standing(nearest.finding)[0] < _standing(first.finding)[0]
        return nearest if is_better or nearest.finding.excess <= _WORTHWHILE * first.finding.excess else first

    def _is_done(self) -> bool:
        return any(one.finding.grade == "good" for one in self.trials)

    def _wider_formats(self) -> Iterator[str]:
        target, state = self._job.backend.target, (first := self.trials[0].outcome).state
        if not self._job.recipe.widest_activations:
            return
        layers = state.quantized_layers()
        is_large = constant_bytes(state.model) > _MOST_SCANNED_BYTES
        if is_large and Mode.DYNAMIC in target.modes and any(layer.works_on_rows for layer in layers):
            yield "dynamic"
        if not target.has_cheap_float and target.widest_bits >= 16 and not self._is_slow(first, _INT16):
            yield "int16"
        if target.allows_float(state.model):
            yield "float"

    def _whole(self, change: str, tables: dict[str, Any]) -> _Trial | None:
        """Run all steps again, since a back end prepares the graph for its formats."""
        job = replace(self._job, recipe=extended(self._job.recipe, tables), effort=self._effort)
        with job.progress.stage(f"Not good yet: trying {change}"), suppress(InputError):  # the target has no kernel
            check_time()
            return self._judged(change, run_steps(job)[0])
        return None

    def _widen_sensitive_layers(self, base: _Trial) -> None:
        job, start = self._job, base.outcome
        assert start.splits is not None
        context = Context(start.constraints, start.splits.calibration, job.progress, job.seed, tasks=job.tasks)
        context = replace(context, thorough=True, affordable=start.splits.affordable)
        space = rough_space(start.state, context)
        path = _path(space, {layer.name: layer.weights.size for layer in start.state.quantized_layers()})
        whole = start.constraints.recipe.activations
        prefix = f"{whole.format} activations, and " if "format" in whole.model_fields_set else ""

        def run(places: Sequence[int]) -> Drops:
            drops = {}
            for at in places:
                change = prefix + space.describe(path[at])
                with job.progress.stage(f"Not good yet: trying {change}"):
                    trial = self._mixed(change, start, context, space.tables(path[at]))
                drops[at] = trial.finding.excess if trial else np.inf
            return drops

        noises = np.array([space.noise(choice) for choice in path])
        bisect_path(noises, {0: max(base.finding.excess, 1)}, run, _MARGIN, refinements=1)

    def _mixed(self, change: str, start: Outcome, context: Context, tables: dict[str, Any]) -> _Trial | None:
        assert start.splits is not None
        check_time()
        constraints = replace(start.constraints, recipe=extended(start.constraints.recipe, tables))
        if self._is_slow(start, tables):
            return None
        with suppress(InputError):  # the target has no kernel
            state, stages = build_trial(
                start.state, start.splits, context, "standard", tables | _TRIAL_STEPS, self._job.own_steps
            )
            stages = merged_stages(start.stages, stages)
            return self._judged(change, replace(start, constraints=constraints, state=state, stages=stages))
        return None

    def _is_slow(self, start: Outcome, tables: dict[str, Any]) -> bool:
        """Whether these settings would be no faster than float, by a plan that no step has improved."""
        if self._speed is None or start.splits is None or start.splits.calibration is None:
            return False
        constraints = replace(start.constraints, recipe=extended(start.constraints.recipe, tables))
        context = Context(constraints, start.splits.calibration.few(1), Progress(), self._job.seed)
        bare = replace(start.state, plan=Plan(fallbacks=start.state.plan.fallbacks))
        with suppress(InputError):  # the graph was prepared for other formats
            return self._speed.shortfall(fit_plan(bare, context)) is not None
        return False

    def _judged(self, change: str, outcome: Outcome) -> _Trial | None:
        """None if it does not fit the device, or is no faster than float."""
        output = self._job.output
        if self._speed is not None and self._speed.shortfall(outcome.state) is not None:
            return None
        if output.has_budget:
            use, device = memory_with_code(self._job, outcome.state), output.device
            if use.flash_bytes > (device.max_flash or np.inf) or use.ram_bytes > (device.max_ram or np.inf):
                return None
        self.trials.append(_Trial(change, outcome, finding_of(outcome, self._reference)))
        return self.trials[-1]


def _path(space: Space, sizes: Mapping[str, int]) -> list[frozenset[int]]:
    """Ever more upgrades, by noise removed per cost, until most of the model is slowed. `sizes` are by layer."""
    path, room = [frozenset[int]()], _MOST_FLOAT * sum(sizes.values())
    for at in space.ranked(sized=False):
        upgrade = space.upgrades[at]
        floats = sum(sizes[name] for name in upgrade.layers) if upgrade.settings.get("skip") else 0
        if upgrade.noise > 0 and floats <= room and space.slowed(path[-1] | {at}) <= _MOST_SLOWED:
            path.append(path[-1] | {at})
            room -= floats
    return path


def _standing(finding: Finding) -> tuple[int, float]:
    return GRADES.index("degraded" if finding.grade == "unknown" else finding.grade), finding.excess


def _with_reasons(state: State, first: State) -> State:
    """The search acts through rules, but the summary must not say that the user asked for them."""
    nodes = {
        name: replace(one, reason=_REASON)
        for name, one in state.plan.nodes.items()
        if one.reason in (SKIPPED, WEIGHTS_ONLY) and one.reason != getattr(first.plan.nodes.get(name), "reason", None)
    }
    return replace(state, plan=replace(state.plan, nodes={**state.plan.nodes, **nodes}))
