"""Give a range for each token to those wide layers where one for all tokens loses more than that costs."""

from collections import defaultdict
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from bittrue._fitting.calibration.rows import draw_rows
from bittrue._fitting.context import Context
from bittrue._fitting.plan import fit_plan
from bittrue._fitting.wide_layers import wide_layers
from bittrue._graph.core.access import name_of
from bittrue._graph.patterns.layers import Layer
from bittrue._numerics.formats import Format, fit_qparams
from bittrue._plan.plan import Mode, Plan, State
from bittrue._steps.dynamic import VARYING, row_noises
from bittrue._steps.step import Step

# The recipe's SQNR is for square layers of this width, which a range for each token slows by a third.
_REFERENCE_WIDTH = 384


def range_by_token(state: State, context: Context) -> State:
    assert context.calibration is not None
    plan, readers = state.plan, defaultdict[str, list[Layer]](list)
    for layer in wide_layers(state.model, context):
        mode, source = plan.mode(layer.name), name_of(layer.input)
        is_static = mode is Mode.INTEGER and plan.specs[source].format.bits == 8
        if is_static or (
            mode is Mode.DYNAMIC and name_of(layer.weight) in plan.fallbacks and source not in plan.fallbacks
        ):
            readers[source].append(layer)
    names = list(readers)
    tolerable, chosen = 10 ** (-context.recipe.steps.per_token.sqnr / 10), []
    for name, rows in draw_rows(state.model, names, context.calibration, only_tokens=True).items() if names else ():
        # The range of all samples, which is what a static one covers, and a dynamic one in a large batch.
        seen = state.statistics.tensors.get(name)
        ends = (seen.low.min(), seen.high.max()) if seen and seen.finite else (rows.min(), rows.max())
        shared, own = row_noises(rows, fit_qparams(Format(symmetric=False), *ends))
        if shared - own > tolerable * _relative_cost(readers[name]):
            chosen.append(name)
    fallbacks = {**plan.fallbacks, **dict.fromkeys(chosen, VARYING)}
    return fit_plan(replace(state, plan=Plan(fallbacks=fallbacks)), context) if chosen else state


def _relative_cost(layers: list[Layer]) -> float:
    """Scaling the rows takes time by the sizes of input and output, and the product by their product."""
    inputs, outputs = layers[0].input_channels, sum(layer.output_channels for layer in layers)
    return float(np.square(_REFERENCE_WIDTH * (inputs + outputs) / (2 * inputs * outputs)))


def _applies(model: ir.Model, context: Context) -> bool:
    return bool(wide_layers(model, context))


STEP = Step(
    "per_token", "Choosing ranges for each token", range_by_token, ("standard", "max"), _applies, once_per_search=True
)
