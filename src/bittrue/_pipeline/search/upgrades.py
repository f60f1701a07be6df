"""The changes of precision that a target allows in a plan, each with its cost and a way to measure its gain."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from bittrue._graph.core.access import all_nodes, name_of
from bittrue._graph.core.traits import data_inputs
from bittrue._graph.patterns.layers import Layer
from bittrue._guard.sensitivity import tensor_groups
from bittrue._plan.placement import written_values
from bittrue._plan.plan import Mode, Role, State
from bittrue._plan.target import Target

LOWERED_BITS = 4
_DYNAMIC_COST = 0.25  # of what float costs; a range for each row slows MiniLM's layers by a third
_BY_ROW = {"activations": {"format": "dynamic", "granularity": "row"}}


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
class NoiseSource:
    """What causes the noise that an upgrade removes: tensors of a state, or ranges that are taken at run time."""

    state: State
    tensors: list[str]
    dynamic: Mapping[str, bool] = field(default_factory=dict)  # whether each row has its own range, by tensor


def possible_upgrades(state: State, lowered: State | None, target: Target) -> Iterator[tuple[Upgrade, NoiseSource]]:
    """Their noise is not yet measured. Where two apply to one node, the later one is the more precise."""
    layers, patches = {layer.name: layer for layer in state.quantized_layers()}, state.statistics.patches
    macs = {name: one.weights.size * (patches[name].count if name in patches else 1) for name, one in layers.items()}
    work = {name: count / sum(macs.values()) for name, count in macs.items()}
    yield from _of_activations(state, layers, work, target)
    yield from _of_weights(state, lowered, layers, work, target)


def _of_weights(
    state: State, lowered: State | None, layers: Mapping[str, Layer], work: Mapping[str, float], target: Target
) -> Iterator[tuple[Upgrade, NoiseSource]]:
    for name, layer in layers.items():
        weight, size = name_of(layer.weight), layer.weights.size
        bits, source = state.plan.specs[weight].format.bits, NoiseSource(state, [weight])
        if lowered is not None and LOWERED_BITS < bits <= 8:
            narrow = {"weights": {"format": f"int{LOWERED_BITS}"}}
            yield Upgrade("restore", [name], [name], narrow, 0, 0, size / 2), NoiseSource(lowered, [weight])
        slowed = work[name] * (state.plan.mode(name) is not Mode.WEIGHTS)
        if bits < 8:
            added_bytes = size / 2 * (bits <= 4)
            yield Upgrade("weights", [name], [name], {"weights": {"format": "int8"}}, 0, 0, added_bytes), source
        elif bits < min(target.widest_weight_bits, 16):
            floats = {"activations": {"format": "float"}} if target.has_cheap_float else {}
            yield Upgrade("weights", [name], [name], {"weights": {"format": "int16"}} | floats, 0, slowed, size), source
        elif bits == 8 and (target.has_cheap_float or state.plan.mode(name) is Mode.WEIGHTS):
            yield Upgrade("weights", [name], [name], {"skip": True}, 0, slowed, 3 * size), source


def _of_activations(
    state: State, layers: Mapping[str, Layer], work: Mapping[str, float], target: Target
) -> Iterator[tuple[Upgrade, NoiseSource]]:
    plan, precise = state.plan, {"activations": {"format": target.precise_format}}
    touched = {
        name_of(node): {
            name_of(value) for value in (*data_inputs(node), *written_values(node, plan.nodes[name_of(node)]))
        }
        for node in all_nodes(state.model.graph)
        if plan.mode(name_of(node)) is Mode.INTEGER
    }
    narrow_only = {name_of(node) for node in state.model.graph if target.is_byte_only(node)}
    may_be_dynamic = {
        name
        for name, layer in layers.items()
        if Mode.DYNAMIC in target.modes and target.has_cheap_float and plan.mode(name) in (Mode.INTEGER, Mode.DYNAMIC)
        if layer.works_on_rows and target.has_dynamic_kernel(layer)
    }
    widest = 16 if target.has_cheap_float else min(target.widest_bits, 16)
    for group in tensor_groups(plan, narrowest_bits=2)[0]:
        spec, users = plan.specs[group[0]], [name for name, tensors in touched.items() if not tensors.isdisjoint(group)]
        if spec.role is not Role.ACTIVATION or spec.format.bits >= widest or not narrow_only.isdisjoint(users):
            continue
        raised = [name for name in users if name in layers]
        cost, wider = sum(map(work.__getitem__, raised)), precise
        if spec.format.bits < 8:
            cost, wider = 0, {"activations": {"format": "int8"}}
        elif raised and may_be_dynamic.issuperset(raised):
            cost, wider = _DYNAMIC_COST * cost, _BY_ROW
        yield Upgrade("activations", users, raised, wider, 0, cost, 0), NoiseSource(state, list(group))
    readers: dict[str, list[str]] = {}
    for name in filter(may_be_dynamic.__contains__, layers):
        readers.setdefault(name_of(layers[name].input), []).append(name)
    for tensor, names in readers.items():
        cost = sum(map(work.__getitem__, names))
        if any(plan.mode(name) is Mode.DYNAMIC and not plan.nodes[name].by_row for name in names):
            source = NoiseSource(state, [], {tensor: False})
            yield Upgrade("activations", names, names, _BY_ROW, 0, _DYNAMIC_COST * cost, 0), source
        yield Upgrade("activations", names, names, precise, 0, cost, 0), NoiseSource(state, [], {tensor: True})
