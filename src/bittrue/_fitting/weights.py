"""Quantize the weights by rounding to nearest, and derive the scales of the biases."""

from dataclasses import replace

import numpy as np
import onnx_ir as ir

from bittrue._fitting.context import Context
from bittrue._fitting.min_qsnr import fit_narrowest
from bittrue._graph.core.access import all_nodes, constant, name_of
from bittrue._graph.patterns.layers import Layer, as_layer, weight_values
from bittrue._numerics.block_types import round_to_nearest
from bittrue._numerics.formats import QParams, fit_qparams
from bittrue._numerics.pairs import bound_pairs, worst_pair
from bittrue._numerics.statistics import Statistics
from bittrue._plan.plan import Mode, Origin, Plan, Spec, State
from bittrue._support.arrays import Array
from bittrue._support.files.mapping import release, spilled_if_large
from bittrue._support.process.threads import parallel_map

# Half of the int32 range, which leaves the other half for bias correction.
ACCUMULATOR_LIMIT = 2**30
_WIDE_ACCUMULATOR_LIMIT = 2.0**60  # the same for int64, with more to spare
# Candidate ranges of the MSE search, as shares of the extremes: per channel or tensor, and per block. Heuristic.
_CLIPPING_SHARES = np.geomspace(1, 0.15, 28)
_BLOCK_SHARES = np.linspace(1, 0.72, 8)
_LEAST_VARIANCE = 1e-3  # of an input's mean square, so that a constant input still counts
_BIAS_HEADROOM, _PRODUCT_SHARE = 4, 1 / 64  # for corrections of a bias that has a Q format of its own; heuristic


def fit_weights(state: State, context: Context) -> State:
    plan = state.plan
    nodes = [node for node in all_nodes(state.model.graph) if plan.stores_integers(name_of(node))]
    nodes = list({tuple(weight_values(node)) or node: node for node in nodes}.values())  # one reader of a shared table
    specs: dict[str, Spec] = {}
    for node, found in zip(nodes, parallel_map(lambda node: _fit_node(node, state), nodes), strict=True):
        specs.update(found)
        release(*map(constant, weight_values(node)))
    return replace(state, plan=plan.with_specs(specs))


def _fit_node(node: ir.Node, state: State) -> dict[str, Spec]:
    if (layer := as_layer(node)) is not None:
        return fit_layer(layer, state, layer.weights)
    specs = {}
    for weight in weight_values(node):
        array = constant(weight)
        assert array is not None
        spec = state.plan.specs[name_of(weight)]
        if spec.origin is Origin.GIVEN:
            qparams, codes = spec.fitted, spec.fitted.quantize(array)
        else:
            qparams, codes = _fit(array, spec, None, np.zeros(()), None)
        specs[name_of(weight)] = replace(spec, qparams=qparams, codes=codes)
    return specs


def fit_layer(layer: Layer, state: State, weights: Array) -> dict[str, Spec]:
    plan = state.plan
    spec = plan.specs[name_of(layer.weight)]
    if spec.origin is Origin.GIVEN:
        return layer_specs(layer, plan, spec.fitted, spec.fitted.quantize(weights))
    floor = accumulator_floor(layer, plan, weights) if plan.mode(layer.name) is Mode.INTEGER else np.zeros(())
    fitted = fit_narrowest(
        name_of(layer.weight),
        spec,
        lambda form: _fit(weights, replace(spec, format=form), layer, floor, input_variances(layer, state.statistics)),
        lambda pair: pair[0].qsnr(weights),
    )
    return layer_specs(layer, plan, *fitted)


def input_variances(layer: Layer, statistics: Statistics) -> Array | None:
    """The variance of each input channel, or its mean square if the layer has no bias to absorb the mean."""
    moments = statistics.moments.get(name_of(layer.input))
    if moments is None or moments.value.shape[1] != layer.input_channels:
        return None
    mean, square = moments.value
    return np.asarray(np.maximum(square - mean**2, _LEAST_VARIANCE * square) if layer.bias is not None else square)


def layer_specs(layer: Layer, plan: Plan, qparams: QParams, codes: Array) -> dict[str, Spec]:
    """The specs of a layer's weight and bias, given the weight's scales and integers."""
    name = name_of(layer.weight)
    specs = {name: replace(plan.specs[name], format=qparams.format, qparams=qparams, codes=codes)}
    if layer.bias is not None and (bias := plan.specs.get(name_of(layer.bias))) is not None:
        source = plan.reading(name_of(layer.input), layer.name).fitted
        scale = np.asarray(source.scale * qparams.scale)
        if bias.format.power_of_two and (values := constant(layer.bias)) is not None:
            # Wide products outgrow 32 bits, so this bias has a Q format of its own.
            product = np.abs(layer.weights).max() * source.bounds()[1]
            reach = _BIAS_HEADROOM * max(np.abs(values).max(), product * _PRODUCT_SHARE)
            scale = fit_qparams(bias.format, 0, reach, scale).scale
        specs[name_of(layer.bias)] = replace(bias, qparams=QParams(bias.format, scale, np.zeros(scale.shape, np.int32)))
    return specs


def accumulator_floor(layer: Layer, plan: Plan, weights: Array) -> Array:
    """For each output channel, the least weight scale at which bias and products fit the accumulator."""
    source = plan.reading(name_of(layer.input), layer.name).fitted
    form, bias = plan.specs[name_of(layer.weight)].format, plan.specs.get(name_of(layer.bias)) if layer.bias else None
    needed, is_wide = np.zeros(layer.output_channels), bias is not None and bias.format.power_of_two
    if is_wide or (source.format.bits <= 8 and form.bits <= 8):
        sums = replace(form, axis=layer.weight_axis).reduce(np.add, np.abs(weights))
        needed += (2.0 ** (8 * source.format.dtype.itemsize) - 1) * sums
    if bias is not None and (values := constant(layer.bias)) is not None:
        needed += np.abs(values.astype(np.float64)) / source.scale
    return needed / (_WIDE_ACCUMULATOR_LIMIT if is_wide else ACCUMULATOR_LIMIT)


def _fit(
    weights: Array, spec: Spec, layer: Layer | None, floor: Array, variances: Array | None
) -> tuple[QParams, Array]:
    form = spec.format
    if (kind := form.block_type) is not None:
        turned = np.transpose if form.axis else np.asarray
        scales, offsets, levels = map(turned, round_to_nearest(kind, turned(weights)))
        return QParams(form, np.ascontiguousarray(scales), np.ascontiguousarray(offsets)), spilled_if_large(levels)
    low, high = form.reduce(np.minimum, weights), form.reduce(np.maximum, weights)
    paired = np.zeros(())
    if layer is not None and form.pair_limit is not None:
        pairs = layer.in_pairs(weights, by_position=form.pairs_by_position)
        paired = worst_pair(pairs).max(axis=2).ravel() / form.pair_limit
    if form.axis is None:
        paired, floor = paired.max(), floor.max()

    def encode(share: Array | float) -> tuple[QParams, Array]:
        qparams = fit_qparams(form, low * share, high * share, np.maximum(paired * share, floor))
        codes = qparams.quantize(weights)
        if layer is not None and form.pair_limit is not None:
            matrix = layer.in_pairs(codes, by_position=form.pairs_by_position)
            if (bounded := bound_pairs(matrix, form.pair_limit)) is not matrix:
                codes = layer.from_matrix(bounded)
        return qparams, codes

    if spec.method.name != "mse":
        return encode(1.0)
    loads: Array = np.ones((), np.float32)
    if layer is not None and variances is not None:  # large weights on nearly dead inputs are common, and may clip
        loads = layer.along_inputs(variances / (variances.max() or 1) + 1e-6)
    shares = _BLOCK_SHARES if form.block else _CLIPPING_SHARES
    errors = [form.reduce(np.add, loads * np.square(QParams.dequantize(*encode(share)) - weights)) for share in shares]
    return encode(shares[np.argmin(errors, axis=0)])
