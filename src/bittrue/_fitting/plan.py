"""From a graph to a complete plan. This is all of the fast effort, and follows each step that changes the graph."""

from bittrue._fitting.activations import calibrate
from bittrue._fitting.biases import estimate_biases
from bittrue._fitting.context import Context
from bittrue._fitting.tying import tie_weights
from bittrue._fitting.weights import fit_weights
from bittrue._plan.plan import State


def fit_plan(state: State, context: Context) -> State:
    """Of the state's own plan, only the fallbacks carry over."""
    state = fit_weights(calibrate(state, context), context)
    return tie_weights(estimate_biases(state, context) if context.corrects_biases else state, context)
