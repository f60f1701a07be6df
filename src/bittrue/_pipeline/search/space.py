"""The search space: each possible change of precision, with the noise that it removes and its cost."""

import glob
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from bittrue._fitting.context import Context
from bittrue._fitting.plan import fit_plan
from bittrue._fitting.sample_budget import scanned_samples
from bittrue._graph.patterns.watched_tensors import before_softmax, smooth_outputs
from bittrue._guard.guard import error_of
from bittrue._guard.noise import NoiseMeter
from bittrue._guard.sensitivity import scan_each
from bittrue._pipeline.search.upgrades import LOWERED_BITS, NoiseSource, Upgrade, possible_upgrades
from bittrue._plan.plan import Plan, State
from bittrue._plan.recipe import Recipe, read_recipe
from bittrue._support.errors import counted
from bittrue._support.process.deadline import check_time
from bittrue._writers.onnx.probe import probe

_SAMPLES, _ROUGH_SAMPLES = 24, 8  # on which sensitivities are measured
_RANGE_METHODS = ("mse", "minmax", "percentile")
_CLEAR_GAIN = 1.2  # by which another calibration method must cut the noise to replace the recipe's
_FIXED_COST = 0.002  # of any change, as a share of the model: conversions are not free
# A rough measurement splits a group of upgrades in four, until it causes under this share of the noise.
_PARTS, _FINEST_SHARE = 4, 1 / 16


@dataclass(frozen=True)
class Space:
    """All possible changes. A choice is a set of indices into `upgrades`."""

    ranges: list[str]  # methods, the best first
    upgrades: list[Upgrade]

    @property
    def unchanged(self) -> frozenset[int]:
        return frozenset(at for at, upgrade in enumerate(self.upgrades) if upgrade.kind == "restore")

    def noise(self, choice: Collection[int]) -> float:
        return sum(upgrade.noise for at, upgrade in enumerate(self.upgrades) if at not in choice)

    def added_bytes(self, choice: Collection[int]) -> float:
        return sum(self.upgrades[at].bytes for at in choice) - sum(self.upgrades[at].bytes for at in self.unchanged)

    def slowed(self, choice: Collection[int]) -> float:
        """The share of all multiplications. A layer between two raised tensors counts once."""
        by_layer: dict[str, float] = {}
        for upgrade in map(self.upgrades.__getitem__, choice):
            for name in upgrade.layers:
                by_layer[name] = max(by_layer.get(name, 0), upgrade.work / len(upgrade.layers))
        return sum(by_layer.values())

    def costs(self, *, sized: bool) -> list[float]:
        """In bytes if `sized`, and else in time; both as shares."""
        total = sum(upgrade.bytes for upgrade in self.upgrades) or 1
        by_bytes = [sized or one.kind == "restore" for one in self.upgrades]
        pairs = zip(self.upgrades, by_bytes, strict=True)
        return [_FIXED_COST + (one.bytes / total if is_bytes else one.work) for one, is_bytes in pairs]

    def ranked(self, *, sized: bool) -> list[int]:
        """Order the upgrades by noise removed per cost. Weights are restored before anything is raised."""
        upgrades, costs = self.upgrades, self.costs(sized=sized)
        return sorted(
            range(len(costs)), key=lambda at: (upgrades[at].kind != "restore", -upgrades[at].noise / costs[at])
        )

    def describe(self, choice: Collection[int]) -> str:
        layers = {name for at in choice for name in self.upgrades[at].layers}
        others = {name for at in choice for name in self.upgrades[at].nodes} - layers
        parts = [counted(len(names), noun) for names, noun in ((layers, "layer"), (others, "other operator")) if names]
        return f"more precision in {' and '.join(parts)}"

    def tables(self, choice: Collection[int], method: str | None = None) -> dict[str, Any]:
        """The recipe tables that apply a choice."""
        rules = [
            {"name": [glob.escape(name) for name in upgrade.nodes], **upgrade.settings}
            for at, upgrade in enumerate(self.upgrades)
            if (at in choice) != (upgrade.kind == "restore")
        ]
        method = method or self.ranges[0]
        return ({"activations": {"range": method}} if method else {}) | ({"rule": rules} if rules else {})


def extended(recipe: Recipe, tables: dict[str, Any]) -> Recipe:
    own = recipe.to_dict()
    merged = {
        key: [*own.get(key, []), *value] if key == "rule" else {**own.get(key, {}), **value}
        for key, value in tables.items()
    }
    return read_recipe(own | merged)


def measure_space(state: State, context: Context, *, may_lower: bool) -> Space:
    """Measure each tensor's sensitivity alone, on a few samples, without the user's metric."""
    meter = _meter(state, context, _SAMPLES)

    def refitted(tables: dict[str, Any]) -> State:
        constraints = replace(context.constraints, recipe=extended(context.recipe, tables))
        return fit_plan(
            replace(state, plan=Plan(fallbacks=state.plan.fallbacks)), replace(context, constraints=constraints)
        )

    # The empty name stands for the recipe's own method.
    others = [] if "range" in context.recipe.activations.model_fields_set else _RANGE_METHODS[1:]
    errors = {"": error_of(meter, context.backend, refitted({})) / _CLEAR_GAIN}
    errors |= {name: error_of(meter, context.backend, refitted({"activations": {"range": name}})) for name in others}
    packs = may_lower and context.constraints.target.narrow_weights_save_bytes
    lowered = refitted({"rule": [{"name": "*", "weights": {"format": f"int{LOWERED_BITS}"}}]}) if packs else None
    candidates = list(possible_upgrades(state, lowered, context.constraints.target))
    probes = {at: partial(probe, one.state, one.tensors, one.dynamic) for at, (_, one) in enumerate(candidates)}
    noises = scan_each(meter, probes, context.progress, "Measuring sensitivity")
    upgrades = [replace(upgrade, noise=noises.get(at, 0.0)) for at, (upgrade, _) in enumerate(candidates)]
    return Space(sorted(errors, key=errors.__getitem__), upgrades)


def rough_space(state: State, context: Context) -> Space:
    """Measure neighbouring tensors together, and apart only where they cause much noise."""
    candidates = list(possible_upgrades(state, None, context.constraints.target))
    upgrades, sources = [one for one, _ in candidates], [one for _, one in candidates]
    meter, costs = _meter(state, context, _ROUGH_SAMPLES), np.array(Space([""], upgrades).costs(sized=False))

    def measured(group: Sequence[int]) -> tuple[Sequence[int], float]:
        check_time()
        return group, _joint_noise(meter, state, [sources[at] for at in group])

    kinds: dict[str, list[int]] = {}
    for at, upgrade in enumerate(upgrades if meter.has_signal else ()):
        kinds.setdefault(str(upgrade.settings), []).append(at)
    with context.progress.stage("Not good yet: measuring sensitivity"):
        waiting = [measured(part) for group in kinds.values() for part in _parts(group)]
        least = _FINEST_SHARE * sum(noise for _, noise in waiting)
        while waiting:
            group, noise = waiting.pop()
            if len(group) > 1 and noise > least:
                waiting += map(measured, _parts(group))
                continue
            for at in group:  # in proportion to their costs, so that they are chosen together
                upgrades[at] = replace(upgrades[at], noise=float(noise * costs[at] / costs[list(group)].sum()))
    return Space([""], upgrades)


def _parts(group: Sequence[int]) -> Iterator[list[int]]:
    return (part.tolist() for part in np.array_split(group, _PARTS) if len(part))


def _joint_noise(meter: NoiseMeter, state: State, sources: Sequence[NoiseSource]) -> float:
    tensors = dict.fromkeys(name for source in sources for name in source.tensors)
    dynamic = {name: by_row for source in sources for name, by_row in source.dynamic.items()}
    return float(meter.measure(probe(state, tensors, dynamic), "float").mean())


def _meter(state: State, context: Context, samples: int) -> NoiseMeter:
    assert context.calibration is not None
    watched = before_softmax(state.model, smooth_outputs(state.model, context.calibration.state_outputs))
    some = context.calibration.few(scanned_samples(context.affordable, samples))
    return NoiseMeter(state.model, watched, some, context.seed)
