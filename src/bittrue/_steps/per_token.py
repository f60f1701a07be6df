"""Use per-token dynamic quantization in the wide layers where a per-tensor range loses too much accuracy."""

from collections import defaultdict

import numpy as np

from bittrue._fitting.calibration.rows import draw_rows
from bittrue._fitting.context import Context
from bittrue._fitting.plan import add_fallbacks
from bittrue._fitting.wide_layers import wide_layers
from bittrue._graph.core.access import name_of
from bittrue._graph.patterns.layers import Layer
from bittrue._numerics.formats import Format, fit_qparams
from bittrue._numerics.metrics import noise_ratio
from bittrue._plan.plan import Mode, State
from bittrue._steps.dynamic import PER_TOKEN, row_noises
from bittrue._steps.step import Step

# The recipe's SQNR applies to square layers of this width, MiniLM's, which per-token ranges slow by a third.
_REFERENCE_WIDTH = 384


def use_per_token_ranges(state: State, context: Context) -> State:
    plan, readers = state.plan, defaultdict[str, list[Layer]](list)
    for layer in wide_layers(state.model, context):
        mode, source = plan.mode(layer.name), name_of(layer.input)
        is_static = mode is Mode.INTEGER and plan.specs[source].format.bits == 8
        if is_static or (
            mode is Mode.DYNAMIC and name_of(layer.weight) in plan.fallbacks and source not in plan.fallbacks
        ):
            readers[source].append(layer)
    names = list(readers)
    tolerable, chosen = noise_ratio(context.recipe.steps.per_token.sqnr), []
    for name, rows in draw_rows(state.model, names, context.samples, only_tokens=True).items() if names else ():
        # The range of all samples, which is what a static one covers, and a dynamic one in a large batch.
        seen = state.statistics.tensors.get(name)
        ends = (seen.low.min(), seen.high.max()) if seen and seen.finite else (rows.min(), rows.max())
        shared, own = row_noises(rows, fit_qparams(Format(symmetric=False), *ends))
        if shared - own > tolerable * _relative_cost(readers[name]):
            chosen.append(name)
    return add_fallbacks(state, dict.fromkeys(chosen, PER_TOKEN), context)


def _relative_cost(layers: list[Layer]) -> float:
    """The squared slowdown against the reference layer. Scaling costs inputs + outputs, and the layer their product."""
    inputs, outputs = layers[0].input_channels, sum(layer.output_channels for layer in layers)
    return float(np.square(_REFERENCE_WIDTH * (inputs + outputs) / (2 * inputs * outputs)))


STEP = Step(
    "per_token",
    "Choosing ranges for each token",
    use_per_token_ranges,
    ("standard", "max"),
    applies=lambda model, context: bool(wide_layers(model, context)),
    once_per_search=True,
)
