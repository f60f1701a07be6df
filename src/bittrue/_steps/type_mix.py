"""In a mix of block types such as q4_k_m, give the wider type to the tensors that measure as most sensitive."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

import onnx_ir as ir

from bittrue._fitting.context import Context
from bittrue._fitting.weights import fit_layer
from bittrue._graph.core.access import name_of
from bittrue._graph.patterns.layers import Layer
from bittrue._guard.guard import error_of
from bittrue._guard.noise import NoiseMeter
from bittrue._numerics.block_types import MIXES, WIDE_IN_A_MIX, BlockType, type_for_rows
from bittrue._numerics.formats import Format
from bittrue._plan.plan import Plan, Spec, State
from bittrue._plan.rules import resolve_rules
from bittrue._steps.step import Step
from bittrue._support.files.mapping import release
from bittrue._support.process.threads import parallel_map

# Measuring each tensor would take too long. So each role is measured, and then the halves of the noisiest
# groups: in SmolLM2-135M, six of its 210 tensors cause half of the noise.
_SCANNED_WINDOWS, _SCANNED_TOKENS, _SPLITS = 2, 96, 16

_Group = tuple[Layer, ...]


def choose_wide_tensors(state: State, context: Context) -> State:
    """The file does not grow: the bytes are those that the wide tensors of llama.cpp's own mix take."""
    usual, by_node = context.recipe.weights, resolve_rules(state.model, context.recipe)
    layers = [layer for layer in state.quantized_layers() if by_node[layer.name].weights == usual]
    narrow, wide = (
        {layer: type_for_rows(name, layer.input_channels) for layer in layers} for name in (usual.format, WIDE_IN_A_MIX)
    )
    costs = {layer: _bytes(layer, wide[layer]) - _bytes(layer, narrow[layer]) for layer in layers}
    room = sum(costs[layer] for layer in layers if _type_of(layer, state) is wide[layer])
    if not room:
        return state
    plain, samples = _with_types(state, narrow), context.samples.few(_SCANNED_WINDOWS)
    samples = samples.at_sizes({samples.inputs[0].name: (1, _SCANNED_TOKENS)})
    meter, roles = NoiseMeter(state.model, context.watched, samples, context.seed), defaultdict(list)

    def noise_of(group: _Group) -> float:
        alone = Plan(specs={name: plain.plan.specs[name] for name in (name_of(layer.weight) for layer in group)})
        return error_of(meter, context.backend, State(state.model, alone))

    for layer in layers:
        roles[re.sub(r"\d+", "", layer.name)].append(layer)
    noises = {group: noise_of(group) for group in map(tuple, roles.values())}
    for _ in context.progress.track(range(_SPLITS), "Measuring groups of layers", _SPLITS):
        if (group := max((one for one in noises if len(one) > 1), key=noises.__getitem__, default=None)) is not None:
            del noises[group]
            noises |= {half: noise_of(half) for half in (group[: len(group) // 2], group[len(group) // 2 :])}
    gains = {layer: noise / len(group) / costs[layer] for group, noise in noises.items() for layer in group}
    chosen = dict(narrow)
    for layer in sorted(layers, key=lambda layer: -gains[layer]):
        if costs[layer] <= room:
            chosen[layer], room = wide[layer], room - costs[layer]
    return _with_types(state, chosen, known=[plain])


def _bytes(layer: Layer, kind: BlockType) -> int:
    return layer.weights.size // kind.stored_together * kind.bytes


def _type_of(layer: Layer, state: State) -> BlockType | None:
    return state.plan.specs[name_of(layer.weight)].format.block_type


def _with_types(state: State, types: Mapping[Layer, BlockType], known: Sequence[State] = ()) -> State:
    """The `known` states may have a tensor in its type already."""

    def fitted(layer: Layer) -> Mapping[str, Spec]:
        name = name_of(layer.weight)
        if (other := next((one for one in known if _type_of(layer, one) is types[layer]), None)) is not None:
            return {name: other.plan.specs[name]}
        spec = replace(state.plan.specs[name], format=Format.of_blocks(types[layer], 0))
        specs = fit_layer(layer, replace(state, plan=Plan(specs={name: spec})), layer.weights)
        release(layer.weights)
        return specs

    changed = [layer for layer, kind in types.items() if _type_of(layer, state) is not kind]
    specs = {name: spec for found in parallel_map(fitted, changed) for name, spec in found.items()}
    return replace(state, plan=state.plan.with_specs(specs)) if specs else state


def _applies(model: ir.Model, context: Context) -> bool:
    return context.recipe.weights.format in MIXES


STEP = Step("type_mix", "Choosing the wider tensors", choose_wide_tensors, ("standard", "max"), _applies)
