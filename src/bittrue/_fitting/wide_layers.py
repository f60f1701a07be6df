"""Find a transformer's wide matrix products. They are smoothed first, and get per-token ranges only if needed."""

import onnx_ir as ir

from bittrue._fitting.context import Context
from bittrue._graph.patterns.layers import Layer, all_layers
from bittrue._plan.placement import preset_qparams
from bittrue._plan.plan import Mode

# MiniLM's layers have 384 inputs, and those of the benchmark's OCR and audio models mostly fewer than this. Widths in
# between were not measured. Treated as narrow, MiniLM gets 21 per-token quantizers instead of 7, and loses 0.8 dB.
_FEWEST_INPUTS = 128
_MOSTLY = 0.9  # of the weights; heuristic


def wide_layers(model: ir.Model, context: Context) -> list[Layer]:
    """The list is empty for streams, for targets without dynamic kernels, and if the recipe sets the activations."""
    constraints = context.constraints
    if (
        Mode.DYNAMIC not in constraints.target.modes
        or constraints.is_stream
        or not constraints.recipe.allows_dynamic_start
    ):
        return []
    layers = [layer for layer in all_layers(model) if layer.works_on_rows and not preset_qparams(layer.input)]
    return [layer for layer in layers if layer.input_channels >= _FEWEST_INPUTS]


def is_mostly_wide(model: ir.Model, context: Context) -> bool:
    """Clipping and bias correction skip such a model: they take many runs, and gain 0.2 dB or less on MiniLM."""
    wide, whole = (sum(one.weights.size for one in some) for some in (wide_layers(model, context), all_layers(model)))
    return wide > _MOSTLY * whole
