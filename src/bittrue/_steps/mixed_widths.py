"""Mixed-width weights: use 8 bits for the 4-bit layers that cause the most error per weight."""

from dataclasses import replace

import numpy as np
import onnx_ir as ir

from bittrue._fitting.biases import with_estimated_bias
from bittrue._fitting.context import Context
from bittrue._fitting.weights import fit_layer
from bittrue._graph.core.access import name_of
from bittrue._graph.patterns.layers import Layer, all_layers
from bittrue._graph.patterns.tied_weights import tied_embeddings
from bittrue._guard.layer_groups import by_role_and_depth
from bittrue._numerics.ranges import RangeMethod
from bittrue._plan.plan import State
from bittrue._steps.step import Step

_NARROW, _WIDE = 4, 8
_LARGEST_DEFAULT_SHARE = 1 / 3  # of the weights; heuristic


def widen_sensitive_layers(state: State, context: Context) -> State:
    forms = {layer: state.plan.specs[name_of(layer.weight)].format for layer in state.quantized_layers()}
    groups = by_role_and_depth([layer for layer, form in forms.items() if form.bits == _NARROW and form.block])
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
