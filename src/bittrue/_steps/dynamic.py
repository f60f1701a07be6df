"""Give a dynamic range to the matrix products over tokens that no static one suits."""

from dataclasses import replace

import numpy as np
import onnx_ir as ir

from bittrue._calibration.rows import draw_rows
from bittrue._graph.access import name_of
from bittrue._graph.layers import all_layers
from bittrue._numerics.formats import QParams
from bittrue._plan.plan import Fallback, Mode, Origin, Plan, State
from bittrue._steps.context import Context
from bittrue._steps.fitting import fit_plan
from bittrue._steps.step import Step
from bittrue._support.arrays import Array

_LEAST_GAIN = 2
_VARYING = Fallback("no one range suits all of its inputs", dynamic=True)


def make_ranges_dynamic(state: State, context: Context) -> State:
    assert context.calibration is not None
    plan, tolerable = state.plan, 10 ** (-context.recipe.steps.dynamic.sqnr / 10)
    layers = [one for one in state.quantized_layers() if plan.mode(one.name) is Mode.INTEGER and not one.is_convolution]
    specs = {name_of(layer.input): plan.specs[name_of(layer.input)] for layer in layers}
    names = [name for name, spec in specs.items() if spec.origin is not Origin.FIXED and spec.format.bits == 8]
    drawn = draw_rows(state.model, names, context.calibration, only_tokens=True)
    fallbacks = {
        name: _VARYING for name, rows in drawn.items() if _needs_dynamic_range(rows, specs[name].fitted, tolerable)
    }
    return (
        fit_plan(replace(state, plan=Plan(fallbacks={**plan.fallbacks, **fallbacks})), context) if fallbacks else state
    )


def _needs_dynamic_range(rows: Array, qparams: QParams, tolerable: float) -> bool:
    """Each row's own noise-signal ratio counts, since a few loud tokens would hide the loss on all others."""
    power = np.square(rows).mean(axis=1) + 1e-30
    static = np.square(qparams.dequantize(qparams.quantize(rows)) - rows).mean(axis=1)
    dynamic = np.square(np.abs(rows).max(axis=1) / 127) / 12
    return bool(np.mean(static / power) > max(tolerable, _LEAST_GAIN * np.mean(dynamic / power)))


def _applies(model: ir.Model, context: Context) -> bool:
    possible = Mode.DYNAMIC in context.terms.target.modes and context.recipe.widest_activations > 0
    return possible and any(layer.works_on_rows for layer in all_layers(model))


STEP = Step(
    "dynamic", "Choosing dynamic ranges", make_ranges_dynamic, ("standard", "max"), _applies, once_per_search=True
)
