"""Set an activation's parameters or a layer's weights in a fitted plan, and update all that depends on them."""

from dataclasses import replace

from bittrue._fitting.biases import with_estimated_bias
from bittrue._fitting.weights import accumulator_floor, fit_layer, layer_specs
from bittrue._graph.core.access import name_of
from bittrue._graph.patterns.layers import Layer, all_layers
from bittrue._numerics.formats import QParams
from bittrue._plan.plan import Mode, Origin, State
from bittrue._support.arrays import Array


def with_qparams(state: State, tensor: str, qparams: QParams) -> State:
    """Weights are refitted only where the new input scale would overflow the accumulator."""
    specs = state.plan.specs
    group = [tensor, *(name for name, spec in specs.items() if spec.origin is Origin.SHARED and tensor in spec.sources)]
    state = replace(state, plan=state.plan.with_specs({name: replace(specs[name], qparams=qparams) for name in group}))
    for layer in all_layers(state.model):
        if layer.input.name in group and state.plan.mode(layer.name) is Mode.INTEGER:
            plan, spec = state.plan, specs[name_of(layer.weight)]
            least = accumulator_floor(layer, plan, layer.weights) * 0.999  # allows for rounding to float32
            if spec.codes is None or (spec.fitted.scale < least).any():
                state = with_weights(state, layer, layer.weights)
            else:
                state = replace(state, plan=plan.with_specs(layer_specs(layer, plan, spec.fitted, spec.codes)))
    return state


def with_weights(state: State, layer: Layer, weights: Array) -> State:
    plan = state.plan.with_specs(fit_layer(layer, state, weights))
    if layer.bias is not None and layer.bias.name in plan.corrections:
        plan = with_estimated_bias(plan, layer, state.statistics)
    return replace(state, plan=plan)
