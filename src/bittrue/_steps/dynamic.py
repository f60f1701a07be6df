"""Dynamic quantization of matrix products over tokens: always in a decoder, else where a static range is too noisy."""

from dataclasses import replace

import numpy as np
import onnx_ir as ir

from bittrue._data.samples.splits import Splits
from bittrue._fitting.calibration.rows import count_rows, draw_rows
from bittrue._fitting.context import Context
from bittrue._fitting.plan import add_fallbacks
from bittrue._fitting.wide_layers import is_mostly_wide, wide_layers
from bittrue._graph.core.access import name_of
from bittrue._graph.patterns.layers import all_layers
from bittrue._graph.patterns.tied_weights import layers_by_storage, tied_embeddings
from bittrue._graph.patterns.watched_tensors import cache_outputs
from bittrue._numerics.formats import QParams
from bittrue._numerics.metrics import noise_ratio
from bittrue._plan.plan import Fallback, Mode, Origin, Plan, State
from bittrue._steps.step import Step
from bittrue._support.arrays import Array

_LEAST_GAIN = 2  # a per-token range must divide the noise by this; heuristic
PER_TOKEN = Fallback("no one range suits all of its inputs", dynamic=True)
_FROM_THE_START = Fallback("its calls differ too much for one static range", dynamic=True)
# Calibration is cut to about as many tokens as the step `rounding` draws, but to no fewer samples than this.
_ENOUGH_TOKENS, _FEWEST_SAMPLES = 4096, 24
_COUNTED_SAMPLES = 4  # from which the tokens per sample are estimated


def start_transformer(state: State, splits: Splits, context: Context) -> tuple[State, Splits]:
    """Start a transformer with dynamic ranges, and limit its calibration samples.

    A text encoder starts static, because its padding tokens would double a dynamic range. One of pictures or sound,
    which a convolution cuts into tokens, has none.
    """
    if not (layers := wide_layers(state.model, context)):
        return state, splits
    shares_weights = len(layers_by_storage(layers)) < len(layers) or tied_embeddings(state.model, layers)
    has_stem = next(iter(all_layers(state.model))).is_convolution and is_mostly_wide(state.model, context)
    if cache_outputs(state.model) or shares_weights or has_stem:
        fallbacks = {name_of(layer.weight): _FROM_THE_START for layer in layers}
        state = replace(state, plan=Plan(fallbacks=fallbacks | dict(state.plan.fallbacks)))
    assert splits.calibration is not None
    if not is_mostly_wide(state.model, context) or len(splits.calibration) <= _FEWEST_SAMPLES:
        return state, splits
    tokens = count_rows(state.model, name_of(layers[0].input), splits.calibration.few(_COUNTED_SAMPLES))
    enough = max(_FEWEST_SAMPLES, _ENOUGH_TOKENS * _COUNTED_SAMPLES // max(tokens, 1))
    return state, replace(splits, calibration=splits.calibration.few(enough))


def make_ranges_dynamic(state: State, context: Context) -> State:
    plan, tolerable = state.plan, noise_ratio(context.recipe.steps.dynamic.sqnr)
    layers = [one for one in state.quantized_layers() if plan.mode(one.name) is Mode.INTEGER and not one.is_convolution]
    if context.recipe.steps.per_token.enabled is not False:  # that step decides for the wide layers
        wide = {layer.name for layer in wide_layers(state.model, context)}
        layers = [layer for layer in layers if layer.name not in wide]
    specs = {name_of(layer.input): plan.specs[name_of(layer.input)] for layer in layers}
    names = [name for name, spec in specs.items() if spec.origin is not Origin.FIXED and spec.format.bits == 8]
    drawn = draw_rows(state.model, names, context.samples, only_tokens=True)
    chosen = [name for name, rows in drawn.items() if _needs_dynamic_range(rows, specs[name].fitted, tolerable)]
    return add_fallbacks(state, dict.fromkeys(chosen, PER_TOKEN), context)


def _needs_dynamic_range(rows: Array, qparams: QParams, tolerable: float) -> bool:
    static, dynamic = row_noises(rows, qparams)
    return static > max(tolerable, _LEAST_GAIN * dynamic)


def row_noises(rows: Array, qparams: QParams) -> tuple[float, float]:
    """The mean noise-to-signal ratio of a row, with `qparams` and with an int8 range of its own.

    Rows are weighted equally, since a few large tokens would hide the loss on all others.
    """
    power = np.square(rows).mean(axis=1) + 1e-30
    shared = np.square(qparams.dequantize(qparams.quantize(rows)) - rows).mean(axis=1)
    own = np.square(np.abs(rows).max(axis=1) / 127) / 12
    return float(np.mean(shared / power)), float(np.mean(own / power))


def _applies(model: ir.Model, context: Context) -> bool:
    possible = Mode.DYNAMIC in context.constraints.target.modes and context.recipe.widest_activations > 0
    return possible and any(layer.works_on_rows for layer in all_layers(model))


STEP = Step(
    "dynamic",
    "Choosing dynamic ranges",
    make_ranges_dynamic,
    ("standard", "max"),
    _applies,
    start=start_transformer,
    once_per_search=True,
)
