"""From a graph to a complete plan. This is all of the fast effort, and follows each step that changes the graph."""

from bittrue._plan.plan import State
from bittrue._steps.bias_correction import estimate_biases
from bittrue._steps.calibrate import calibrate
from bittrue._steps.context import Context
from bittrue._steps.tying import tie_weights
from bittrue._steps.weights import fit_weights


def fit_plan(state: State, context: Context) -> State:
    """Of the state's own plan, only the fallbacks carry over."""
    state = fit_weights(calibrate(state, context), context)
    return tie_weights(estimate_biases(state, context) if context.corrects_biases else state, context)
