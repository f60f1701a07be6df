"""Tied weights: layers that share float weights share their integers, unless their scales depend on the input."""

from dataclasses import replace

from bittrue._fitting.biases import with_estimated_bias
from bittrue._fitting.context import Context
from bittrue._graph.core.access import name_of
from bittrue._graph.patterns.layers import Layer, all_layers
from bittrue._graph.patterns.tied_weights import layers_by_storage
from bittrue._plan.plan import Mode, Plan, State


def tied_layers(layers: list[Layer], plan: Plan) -> list[list[Layer]]:
    free = [layer for layer in layers if plan.chooses_weights(layer) and plan.mode(layer.name) is not Mode.INTEGER]
    return [tied for tied in layers_by_storage(free) if len(tied) > 1]


def tie_weights(state: State, context: Context) -> State:
    """Give all layers of a tied set the integers of the one that saw the most calibration values."""
    plan, moments = state.plan, state.statistics.moments
    for tied in tied_layers(all_layers(state.model), plan):
        leader = max(tied, key=lambda one: seen.count if (seen := moments.get(name_of(one.output))) else 0)
        spec = plan.specs[name_of(leader.weight)]
        for layer in tied:
            if (own := plan.specs[name_of(layer.weight)]).codes is not spec.codes and own.format == spec.format:
                plan = plan.with_specs({name_of(layer.weight): replace(own, qparams=spec.qparams, codes=spec.codes)})
                plan = with_estimated_bias(plan, layer, state.statistics) if context.corrects_biases else plan
    return state if plan is state.plan else replace(state, plan=plan)
