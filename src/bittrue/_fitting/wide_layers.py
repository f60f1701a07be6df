"""A transformer's wide layers, which the default effort smooths first, and only then gives ranges for each token."""

import onnx_ir as ir

from bittrue._fitting.context import Context
from bittrue._graph.patterns.layers import Layer, all_layers
from bittrue._plan.placement import preset_qparams
from bittrue._plan.plan import Mode

_NARROWEST = 128  # MiniLM's layers have 384 inputs, and those of the benchmark's OCR and audio models mostly fewer
_MOSTLY = 0.9  # of the weights


def wide_layers(model: ir.Model, context: Context) -> list[Layer]:
    """None where the recipe states how activations are quantized."""
    constraints = context.constraints
    if (
        Mode.DYNAMIC not in constraints.target.modes
        or constraints.is_stream
        or not constraints.recipe.allows_dynamic_start
    ):
        return []
    layers = [layer for layer in all_layers(model) if layer.works_on_rows and not preset_qparams(layer.input)]
    return [layer for layer in layers if layer.input_channels >= _NARROWEST]


def is_mostly_wide(model: ir.Model, context: Context) -> bool:
    """Searching ranges and measuring biases then cost many runs of the model, and gain 0.2 dB or less on MiniLM."""
    wide, whole = (sum(one.weights.size for one in some) for some in (wide_layers(model, context), all_layers(model)))
    return wide > _MOSTLY * whole
