"""The search space: each possible change of precision, with the noise that it removes and its cost."""

import glob
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

from bittrue._fitting.context import Context
from bittrue._fitting.plan import fit_plan
from bittrue._graph.core.access import all_nodes, name_of
from bittrue._graph.core.traits import data_inputs
from bittrue._graph.patterns.watched_tensors import before_softmax, smooth_outputs
from bittrue._guard.guard import error_of
from bittrue._guard.noise import NoiseMeter
from bittrue._guard.sensitivity import scan_each, tensor_groups
from bittrue._plan.placement import written_values
from bittrue._plan.plan import Mode, Plan, Role, State
from bittrue._plan.recipe import Recipe, read_recipe
from bittrue._plan.target import Target
from bittrue._writers.onnx.probe import probe

_SAMPLES = 24  # on which sensitivities are measured
_RANGE_METHODS = ("mse", "minmax", "percentile")
_CLEAR_GAIN = 1.2  # by which another calibration method must cut the noise to replace the recipe's
_LOWERED_BITS = 4


@dataclass(frozen=True)
class Upgrade:
    """One gain of precision. A `restore` keeps a layer's weights as they are; without it they get four bits."""

    kind: Literal["restore", "weights", "activations"]
    nodes: list[str]
    layers: list[str]
    settings: dict[str, Any]  # of its rule
    noise: float  # that it removes
    work: float  # the share of all multiplications that it slows
    bytes: float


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
    assert context.calibration is not None
    watched = before_softmax(state.model, smooth_outputs(state.model, context.calibration.state_outputs))
    meter = NoiseMeter(state.model, watched, context.calibration.few(_SAMPLES), context.seed)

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
    lowered = refitted({"rule": [{"name": "*", "weights": {"format": f"int{_LOWERED_BITS}"}}]}) if packs else None
    candidates = list(_candidates(state, lowered, context.constraints.target))
    probes = {at: partial(probe, source, tensors) for at, (_, source, tensors) in enumerate(candidates)}
    noises = scan_each(meter, probes, context.progress, "Measuring sensitivity")
    upgrades = [replace(upgrade, noise=noises.get(at, 0.0)) for at, (upgrade, _, _) in enumerate(candidates)]
    return Space(sorted(errors, key=errors.__getitem__), upgrades)


def _candidates(state: State, lowered: State | None, target: Target) -> Iterator[tuple[Upgrade, State, list[str]]]:
    plan, layers = state.plan, {layer.name: layer for layer in state.quantized_layers()}
    patches = state.statistics.patches
    macs = {
        name: layer.weights.size * (patches[name].count if name in patches else 1) for name, layer in layers.items()
    }
    work = {name: count / sum(macs.values()) for name, count in macs.items()}
    wide = {"format": target.precise_format}
    for name, layer in layers.items():
        weight, size = name_of(layer.weight), layer.weights.size
        bits = plan.specs[weight].format.bits
        if lowered is not None and _LOWERED_BITS < bits <= 8:
            narrow = {"weights": {"format": f"int{_LOWERED_BITS}"}}
            yield Upgrade("restore", [name], [name], narrow, 0, 0, size / 2), lowered, [weight]
        if bits < 8:
            added_bytes = size / 2 * (bits <= 4)
            yield (
                Upgrade("weights", [name], [name], {"weights": {"format": "int8"}}, 0, 0, added_bytes),
                state,
                [weight],
            )
        elif bits < min(target.widest_weight_bits, 16):
            settings = {"weights": {"format": "int16"}} | ({"activations": wide} if target.has_cheap_float else {})
            yield Upgrade("weights", [name], [name], settings, 0, work[name], size), state, [weight]
    touched = {
        name_of(node): {
            name_of(value) for value in (*data_inputs(node), *written_values(node, plan.nodes[name_of(node)]))
        }
        for node in all_nodes(state.model.graph)
        if plan.mode(name_of(node)) is Mode.INTEGER
    }
    narrow_only = {name_of(node) for node in state.model.graph if target.is_byte_only(node)}
    for group in tensor_groups(plan, narrowest_bits=2)[0]:
        spec, users = plan.specs[group[0]], [name for name, tensors in touched.items() if not tensors.isdisjoint(group)]
        if (
            spec.role is Role.ACTIVATION
            and spec.format.bits < min(target.widest_bits, 16)
            and narrow_only.isdisjoint(users)
        ):
            raised = [name for name in users if name in layers]
            cost = sum(map(work.__getitem__, raised)) * (spec.format.bits >= 8)
            wider = {"activations": wide if spec.format.bits >= 8 else {"format": "int8"}}
            yield Upgrade("activations", users, raised, wider, 0, cost, 0), state, list(group)
