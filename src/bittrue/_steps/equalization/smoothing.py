"""SmoothQuant and AWQ: move the outliers of a matrix product's input into its weights, with the best strength.

Beside quantized activations this is SmoothQuant (Xiao et al. 2022). Beside float ones, the same factors give finer
steps to the weights that meet the largest inputs, as in AWQ (Lin et al. 2023).
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from bittrue._fitting.calibration.rows import draw_rows
from bittrue._fitting.context import Context
from bittrue._graph.core.access import name_of
from bittrue._graph.patterns.coupled_channels import EqualizationGroup
from bittrue._graph.patterns.layers import Layer, all_layers
from bittrue._numerics.formats import Format, fit_qparams
from bittrue._plan.plan import Mode, Plan, State
from bittrue._steps.equalization.channel_noise import channel_peaks
from bittrue._steps.equalization.groups import adjustable_groups, bound_channels, rescaled
from bittrue._steps.step import Step
from bittrue._support.arrays import Array
from bittrue._support.files.mapping import release
from bittrue._support.process.threads import parallel_map

# All heuristic.
_OUTPUTS = 256  # the error is measured on this many outputs of each layer
_LEAST_GAIN, _LEAST_OPEN_GAIN = 1.1, 1.5  # by which the error must fall; more where the factors need a float Mul
_QUIETEST_SHARE = 0.1  # floor, as a share of the median channel, so that dead channels get no extreme factors


def smooth_inputs(state: State, context: Context) -> State:
    model, plan = state.model.clone(), state.plan
    groups = [one for one in adjustable_groups(model, plan) if _is_smoothable(one)]
    groups = [group for group in groups if not bound_channels(group, plan, context).any()]
    drawn = draw_rows(state.model, [name_of(group.sinks[0].input) for group in groups], context.samples)
    groups = [group for group in groups if group.sinks[0].input.name in drawn]

    def search(group: EqualizationGroup) -> Array | None:
        rows = drawn[name_of(group.sinks[0].input)]
        return _best_factors(group, rows, state, context.recipe.steps.smoothing.strengths)

    found = zip(groups, context.progress.track(parallel_map(search, groups), "Smoothing", len(groups)), strict=True)
    factors = {group: best for group, best in found if best is not None}
    return rescaled(model, factors, state, context) if factors else state


def _is_smoothable(group: EqualizationGroup) -> bool:
    """Whether the group's readers are matrix products that all read one tensor, or views of it."""
    products = group.sinks and not any(layer.is_convolution for layer in group.sinks)
    return bool(products) and not group.flattened and not group.caps and len(group.sources) < 2


def _best_factors(group: EqualizationGroup, rows: Array, state: State, strengths: Sequence[float]) -> Array | None:
    plan = state.plan
    matrices = [layer.to_matrix(layer.weights)[0] for layer in group.sinks]
    matrices = [np.ascontiguousarray(matrix[:: -(-len(matrix) // _OUTPUTS)]) for matrix in matrices]
    release(*(layer.weights for layer in group.sinks))
    peaks = channel_peaks(group.sinks[0].input, group, state)
    peaks = np.abs(rows).max(axis=0) if peaks is None else peaks
    one_range = any(_shares_one_range(layer, plan) for layer in group.sinks)
    inputs = _floored(peaks if one_range else np.sqrt(np.square(rows).mean(axis=0)))
    weights = _floored(np.max([np.abs(matrix).max(axis=0) for matrix in matrices], axis=0))
    # Errors are relative to each row's power, or a few large tokens would dominate.
    shares = 1 / (np.square(rows).mean(axis=1, keepdims=True) + 1e-30)
    wanted = [rows @ matrix.T for matrix in matrices]

    def error(factors: Array) -> float:
        total, reach = 0.0, (float(peaks.max() or 1), float((peaks * factors).max() or 1))
        for layer, matrix, result in zip(group.sinks, matrices, wanted, strict=True):
            rounded = _rounded_weights(matrix / factors, layer, plan)
            found = _rounded_rows(rows * factors, layer, plan, reach) @ rounded.T
            total += float((shares * np.square(found - result)).sum())
        return total

    candidates = [(weights ** (1 - strength) / inputs**strength).astype(np.float32) for strength in strengths]
    errors = list(map(error, candidates))
    least = _LEAST_OPEN_GAIN if group.open_sinks or group.open_sources else _LEAST_GAIN
    return candidates[np.argmin(errors)] if least * min(errors) < error(np.ones(len(peaks), np.float32)) else None


def _shares_one_range(layer: Layer, plan: Plan) -> bool:
    placement, blocks = plan.nodes[layer.name], plan.specs[name_of(layer.weight)].format.block
    return placement.mode is Mode.INTEGER or (placement.mode is Mode.DYNAMIC and not placement.by_row and not blocks)


def _floored(sizes: Array) -> Array:
    return np.asarray(np.maximum(sizes / (np.median(sizes) or sizes.max() or 1), _QUIETEST_SHARE))


def _rounded_rows(rows: Array, layer: Layer, plan: Plan, reach: tuple[float, float]) -> Array:
    """Quantize rows as the layer would. `reach` is the input's peak before and after smoothing, which they may lack."""
    placement, weights = plan.nodes[layer.name], plan.specs[name_of(layer.weight)].format
    if placement.mode is Mode.INTEGER:
        qparams = plan.reading(name_of(layer.input), layer.name).fitted
        qparams = replace(qparams, scale=qparams.scale * np.float32(reach[1] / reach[0]))
        return qparams.dequantize(qparams.quantize(rows))
    if _shares_one_range(layer, plan):
        qparams = fit_qparams(Format(), -reach[1], reach[1])
        return qparams.dequantize(qparams.quantize(rows))
    if weights.block and (placement.mode is Mode.DYNAMIC or weights.bits == 8):
        return _rounded(rows, Format(axis=1, block=weights.block))
    return _rounded(rows, Format(axis=0)) if placement.mode is Mode.DYNAMIC else rows


def _rounded_weights(matrix: Array, layer: Layer, plan: Plan) -> Array:
    form = plan.specs[name_of(layer.weight)].format
    return _rounded(matrix, replace(form, axis=None if form.axis is None else int(bool(form.block))))


def _rounded(values: Array, form: Format) -> Array:
    qparams = fit_qparams(form, form.reduce(np.minimum, values), form.reduce(np.maximum, values))
    return qparams.dequantize(qparams.quantize(values))


def _applies(model: ir.Model, context: Context) -> bool:
    return any(layer.works_on_rows for layer in all_layers(model)) or not context.recipe.widest_activations


STEP = Step("smoothing", "Smoothing", smooth_inputs, ("standard", "max"), _applies)
