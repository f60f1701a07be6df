"""Mixed-width weights: use 8 bits for the 4-bit layers that cause the most error per weight."""

import re
from collections import defaultdict
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from bittrue._fitting.biases import with_estimated_bias
from bittrue._fitting.context import Context
from bittrue._fitting.weights import fit_layer
from bittrue._graph.core.access import name_of
from bittrue._graph.patterns.layers import Layer, all_layers
from bittrue._graph.patterns.tied_weights import layers_by_storage, tied_embeddings
from bittrue._numerics.ranges import RangeMethod
from bittrue._plan.plan import State
from bittrue._steps.step import Step

_NARROW, _WIDE = 4, 8
_DEPTHS = 3  # groups per role, since a transformer's first and last blocks are often the most sensitive
_LARGEST_DEFAULT_SHARE = 1 / 3  # of the weights; heuristic

_Group = list[list[Layer]]  # the layers of one role and depth, each with those that share its weights


def widen_sensitive_layers(state: State, context: Context) -> State:
    groups = _groups(state)
    sizes = [sum(tied[0].weights.size for tied in group) for group in groups]
    share = context.recipe.steps.mixed_widths.share
    if share is None:  # spend the bytes that storing a tied embedding once saves
        heads = {layer.weights.size for layer, _ in tied_embeddings(state.model, state.quantized_layers()).values()}
        room = min(sum(heads) * _WIDE / (_WIDE - _NARROW), _LARGEST_DEFAULT_SHARE * sum(sizes))
    else:
        room = share * sum(sizes)
    if room < min(sizes, default=np.inf) or not (scan := context.scan(state)).meter.has_signal:
        return state
    noises = [
        scan.noise([(name_of(layer.weight),) for tied in group for layer in tied], rough=True).mean()
        for group in context.progress.track(groups, "Measuring groups of layers", len(groups))
    ]
    chosen: list[Layer] = []
    for at in np.argsort(-np.divide(noises, sizes), kind="stable"):
        if sizes[at] <= room:
            room -= sizes[at]
            chosen += [layer for tied in groups[at] for layer in tied]
    return _widened(state, chosen, context)


def _groups(state: State) -> list[_Group]:
    """Group layers by role (the name without its digits) and depth, since measuring each would take too many runs."""
    forms = {layer: state.plan.specs[name_of(layer.weight)].format for layer in state.quantized_layers()}
    roles = defaultdict(list)
    for tied in layers_by_storage([layer for layer, form in forms.items() if form.bits == _NARROW and form.block]):
        roles[re.sub(r"\d+", "", tied[0].name), tied[0].weights.shape].append(tied)
    parts = (
        role[len(role) * at // _DEPTHS : len(role) * (at + 1) // _DEPTHS]
        for role in roles.values()
        for at in range(_DEPTHS)
    )
    return [part for part in parts if part]


def _widened(state: State, layers: list[Layer], context: Context) -> State:
    for layer in layers:
        spec = state.plan.specs[name_of(layer.weight)]
        wide = replace(spec, format=replace(spec.format, bits=_WIDE), method=RangeMethod("minmax"))
        state = replace(state, plan=state.plan.with_specs({name_of(layer.weight): wide}))
        plan = state.plan.with_specs(fit_layer(layer, state, layer.weights))
        state = replace(
            state, plan=with_estimated_bias(plan, layer, state.statistics) if context.corrects_biases else plan
        )
    return state


def _applies(model: ir.Model, context: Context) -> bool:
    """By default, only with a tied embedding, and only if no rule of the recipe sets weights."""
    recipe = context.recipe
    if recipe.weights.bits != _NARROW or recipe.widest_activations:
        return False
    stated = any(rule.weights.model_fields_set for rule in recipe.rule)
    return recipe.steps.mixed_widths.share is not None or (
        not stated and bool(tied_embeddings(model, all_layers(model)))
    )


STEP = Step("mixed_widths", "Choosing layers for 8 bits", widen_sensitive_layers, ("standard", "max"), _applies)
