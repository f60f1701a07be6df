"""Give 8 bits to the 4-bit layers that cost the most error for their size."""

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
_DEPTHS = 3  # a transformer's first and last blocks are often the most sensitive
_LARGEST_DEFAULT_SHARE = 1 / 3

_Group = list[list[Layer]]  # the layers of one role and depth, each with those that share its weights


def widen_sensitive_layers(state: State, context: Context) -> State:
    groups = _groups(state)
    sizes = [sum(twins[0].weights.size for twins in group) for group in groups]
    share = context.recipe.steps.mixed_widths.share
    if share is None:  # the bytes that a tied embedding saves by being stored once
        heads = {layer.weights.size for layer, _ in tied_embeddings(state.model, state.quantized_layers()).values()}
        room = min(sum(heads) * _WIDE / (_WIDE - _NARROW), _LARGEST_DEFAULT_SHARE * sum(sizes))
    else:
        room = share * sum(sizes)
    if room < min(sizes, default=np.inf) or not (scan := context.scan(state)).meter.has_signal:
        return state
    noises = [
        scan.noise([(name_of(layer.weight),) for twins in group for layer in twins], rough=True).mean()
        for group in context.progress.track(groups, "Measuring groups of layers", len(groups))
    ]
    chosen: list[Layer] = []
    for at in np.argsort(-np.divide(noises, sizes), kind="stable"):
        if sizes[at] <= room:
            room -= sizes[at]
            chosen += [layer for twins in groups[at] for layer in twins]
    return _widened(state, chosen, context)


def _groups(state: State) -> list[_Group]:
    """Measuring each layer alone would take a run of the model for each. Names tell the roles, less their numbers."""
    forms = {layer: state.plan.specs[name_of(layer.weight)].format for layer in state.quantized_layers()}
    roles = defaultdict(list)
    for twins in layers_by_storage([layer for layer, form in forms.items() if form.bits == _NARROW and form.block]):
        roles[re.sub(r"\d+", "", twins[0].name), twins[0].weights.shape].append(twins)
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
    """Where rules state formats, the user has mixed the widths already."""
    recipe = context.recipe
    if recipe.weights.bits != _NARROW or recipe.widest_activations:
        return False
    stated = any(rule.weights.model_fields_set for rule in recipe.rule)
    return recipe.steps.mixed_widths.share is not None or (
        not stated and bool(tied_embeddings(model, all_layers(model)))
    )


STEP = Step("mixed_widths", "Choosing layers for 8 bits", widen_sensitive_layers, ("standard", "max"), _applies)
