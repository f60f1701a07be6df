"""Fit a complete plan to a graph. This is the whole fast effort, and is repeated when a step changes the graph."""

from collections.abc import Mapping
from dataclasses import replace

from bittrue._fitting.activations import calibrate
from bittrue._fitting.biases import with_estimated_bias
from bittrue._fitting.context import Context
from bittrue._fitting.tied_weights import tie_weights
from bittrue._fitting.weights import fit_weights
from bittrue._plan.plan import Fallback, Plan, State


def fit_plan(state: State, context: Context) -> State:
    """Calibrate, quantize the weights and correct the biases. Of the state's plan, only the fallbacks are kept."""
    state = fit_weights(calibrate(state, context), context)
    for layer in state.quantized_layers() if context.corrects_biases else ():
        state = replace(state, plan=with_estimated_bias(state.plan, layer, state.statistics))
    return tie_weights(state, context)


def add_fallbacks(state: State, fallbacks: Mapping[str, Fallback], context: Context) -> State:
    """Fit the plan again with these fallbacks too. Without any, the state is returned as it is."""
    plan = Plan(fallbacks={**state.plan.fallbacks, **fallbacks})
    return fit_plan(replace(state, plan=plan), context) if fallbacks else state
