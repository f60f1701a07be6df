"""Dynamic ranges for matrix products over tokens: from the start for wide ones, else where no static range suits."""

from dataclasses import replace

import numpy as np
import onnx_ir as ir

from bittrue._calibration.rows import count_rows, draw_rows
from bittrue._data.splits import Splits
from bittrue._graph.access import name_of
from bittrue._graph.layers import Layer, all_layers
from bittrue._numerics.formats import QParams
from bittrue._plan.placement import preset_qparams
from bittrue._plan.plan import Fallback, Mode, Origin, Plan, State
from bittrue._steps.context import Context
from bittrue._steps.fitting import fit_plan
from bittrue._steps.step import Step
from bittrue._support.arrays import Array

_LEAST_GAIN = 2
VARYING = Fallback("no one range suits all of its inputs", dynamic=True)
_FROM_THE_START = Fallback("a range taken at run time is as fast as a static one", dynamic=True)
# From this width on, finding a range takes little time beside the product. MiniLM's layers have 384.
_NARROWEST_DYNAMIC = 128
# With no static ranges to find, the steps need only as many tokens as rounding draws.
_ENOUGH_TOKENS, _FEWEST_SAMPLES, _COUNTED_SAMPLES = 4096, 24, 4


def first_dynamic_layers(model: ir.Model, context: Context) -> list[Layer]:
    """Placement leaves out those for which the recipe states a format."""
    recipe, terms = context.recipe, context.terms
    if Mode.DYNAMIC not in terms.target.modes or terms.links or not recipe.allows_dynamic_start:
        return []
    layers = [layer for layer in all_layers(model) if layer.works_on_rows and not preset_qparams(layer.input)]
    return [layer for layer in layers if layer.input_channels >= _NARROWEST_DYNAMIC]


def start_dynamic(state: State, splits: Splits, context: Context) -> tuple[State, Splits]:
    if not (layers := first_dynamic_layers(state.model, context)):
        return state, splits
    fallbacks = {name_of(layer.weight): _FROM_THE_START for layer in layers}
    state = replace(state, plan=Plan(fallbacks=fallbacks | dict(state.plan.fallbacks)))
    assert splits.calibration is not None
    if not state.is_mostly_dynamic or len(splits.calibration) <= _FEWEST_SAMPLES or context.recipe.rule:
        return state, splits
    tokens = count_rows(state.model, name_of(layers[0].input), splits.calibration.few(_COUNTED_SAMPLES))
    enough = max(_FEWEST_SAMPLES, _ENOUGH_TOKENS * _COUNTED_SAMPLES // max(tokens, 1))
    return state, replace(splits, calibration=splits.calibration.few(enough))


def make_ranges_dynamic(state: State, context: Context) -> State:
    assert context.calibration is not None
    plan, tolerable = state.plan, 10 ** (-context.recipe.steps.dynamic.sqnr / 10)
    layers = [one for one in state.quantized_layers() if plan.mode(one.name) is Mode.INTEGER and not one.is_convolution]
    specs = {name_of(layer.input): plan.specs[name_of(layer.input)] for layer in layers}
    names = [name for name, spec in specs.items() if spec.origin is not Origin.FIXED and spec.format.bits == 8]
    drawn = draw_rows(state.model, names, context.calibration, only_tokens=True)
    fallbacks = {
        name: VARYING for name, rows in drawn.items() if _needs_dynamic_range(rows, specs[name].fitted, tolerable)
    }
    return (
        fit_plan(replace(state, plan=Plan(fallbacks={**plan.fallbacks, **fallbacks})), context) if fallbacks else state
    )


def _needs_dynamic_range(rows: Array, qparams: QParams, tolerable: float) -> bool:
    static, dynamic = row_noises(rows, qparams)
    return static > max(tolerable, _LEAST_GAIN * dynamic)


def row_noises(rows: Array, qparams: QParams) -> tuple[float, float]:
    """The mean noise-signal ratio of a row, with one range for all and with its own.

    Each row counts alike, since a few loud tokens would hide the loss on all others.
    """
    power = np.square(rows).mean(axis=1) + 1e-30
    shared = np.square(qparams.dequantize(qparams.quantize(rows)) - rows).mean(axis=1)
    own = np.square(np.abs(rows).max(axis=1) / 127) / 12
    return float(np.mean(shared / power)), float(np.mean(own / power))


def _applies(model: ir.Model, context: Context) -> bool:
    possible = Mode.DYNAMIC in context.terms.target.modes and context.recipe.widest_activations > 0
    return possible and any(layer.works_on_rows for layer in all_layers(model))


STEP = Step(
    "dynamic",
    "Choosing dynamic ranges",
    make_ranges_dynamic,
    ("standard", "max"),
    _applies,
    start=start_dynamic,
    once_per_search=True,
)
