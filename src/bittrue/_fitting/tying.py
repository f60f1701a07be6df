"""Layers that share their float weights share their integers too, wherever their scales depend on nothing else."""

from dataclasses import replace

from bittrue._fitting.biases import with_estimated_bias
from bittrue._fitting.context import Context
from bittrue._graph.core.access import name_of
from bittrue._graph.patterns.layers import Layer, all_layers
from bittrue._graph.patterns.tied_weights import layers_by_storage
from bittrue._plan.plan import Mode, Plan, State


def twin_layers(layers: list[Layer], plan: Plan) -> list[list[Layer]]:
    free = [layer for layer in layers if plan.chooses_weights(layer) and plan.mode(layer.name) is not Mode.INTEGER]
    return [twins for twins in layers_by_storage(free) if len(twins) > 1]


def tie_weights(state: State, context: Context) -> State:
    """Those of the twin that calibration saw most of."""
    plan, moments = state.plan, state.statistics.moments
    for twins in twin_layers(all_layers(state.model), plan):
        leader = max(twins, key=lambda one: seen.count if (seen := moments.get(name_of(one.output))) else 0)
        spec = plan.specs[name_of(leader.weight)]
        for layer in twins:
            if (own := plan.specs[name_of(layer.weight)]).codes is not spec.codes and own.format == spec.format:
                plan = plan.with_specs({name_of(layer.weight): replace(own, qparams=spec.qparams, codes=spec.codes)})
                plan = with_estimated_bias(plan, layer, state.statistics) if context.corrects_biases else plan
    return state if plan is state.plan else replace(state, plan=plan)
