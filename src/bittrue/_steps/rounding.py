"""Error-compensated rounding (GPTQ): round each layer's weights so that their errors cancel on its real inputs."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from bittrue._fitting.biases import with_estimated_bias
from bittrue._fitting.calibration.covariances import DrawnPatches, draw_patches, sum_covariances
from bittrue._fitting.calibration.sequential import SequentialPass
from bittrue._fitting.context import Context
from bittrue._fitting.weights import layer_specs
from bittrue._graph.core.access import name_of
from bittrue._graph.core.serial import is_huge
from bittrue._graph.patterns.layers import Layer
from bittrue._numerics.compensation import refit_to_inputs, round_at_best_scale, round_compensated
from bittrue._numerics.formats import QParams
from bittrue._plan.plan import Plan, Spec, State
from bittrue._steps.step import Step
from bittrue._support.arrays import Array
from bittrue._support.files.mapping import release
from bittrue._support.process.threads import parallel_map

# These four were tried on the benchmark's classifiers and transformers, at eight bits and at four.
_WIDEST_BLOCK = 600  # inputs that share a covariance matrix
_PATCHES_PER_INPUT = 64
# Further damping, times inputs per independent patch, since a covariance from few patches would be overfitted.
_DAMPING_FOR_SCARCITY, _DAMPING_FOR_SCARCE_TOKENS = 0.5, 0.1
_REFITTING_PATCHES = 2.5  # times the recipe's number, for a refitted layer; gains 0.6 dB on int4 MobileNetV1-0.25
_MOST_GAIN = 1.5  # the largest correction of a channel's scale; heuristic
_FEW_INPUTS = 128  # channels up to this size search their scale; int4 MobileNetV1-0.25 gains 0.1 dB over a limit of 32
# From this width on, a layer's rounding hardly changes the next one's inputs, so all patches are drawn in one pass.
_FINE_BITS = 8


class _Rounded(NamedTuple):
    qparams: QParams
    codes: Array
    mean_error: Array | None  # of a refitted layer's input patches, in units of their scale


def compensate_rounding(state: State, context: Context) -> State:
    layers, specs = state.quantized_layers(), state.plan.specs
    if not layers:
        return state
    walk, settings = SequentialPass(state, context.backend, context.samples), context.recipe.steps.rounding
    damping, most = settings.damping, settings.patches

    def draw(walk: SequentialPass, layers: Sequence[Layer], count: int = 0) -> list[DrawnPatches]:
        counts = [count or min(most, _PATCHES_PER_INPUT * one.weights.size // one.output_channels) for one in layers]
        return draw_patches(walk, layers, counts, context.seed, context.progress)

    def store(plan: Plan, layer: Layer, rounded: _Rounded | None, step: float = 1) -> Plan:
        if rounded is None:
            return plan
        plan = plan.with_specs(layer_specs(layer, plan, rounded.qparams, rounded.codes))
        input_error = None if rounded.mean_error is None else rounded.mean_error * step
        return with_estimated_bias(plan, layer, state.statistics, input_error) if context.corrects_biases else plan

    def refit(layer: Layer, plan: Plan) -> Plan:
        step, spec = walk.stored(layer).scale, specs[name_of(layer.weight)]
        if exact is None or layer.works_on_rows:
            (patches,), wanted = draw(walk, [layer]), None
        else:
            (patches,), (floats,) = (draw(one, [layer], int(_REFITTING_PATCHES * most)) for one in (walk, exact))
            wanted = (np.divide(chunk, np.float32(step), out=chunk) for chunk in floats.chunks)
        return store(plan, layer, _round(layer, spec, patches, damping, parallel_map, wanted), step)

    coarse = [layer for layer in layers if specs[name_of(layer.weight)].format.bits < _FINE_BITS]
    if is_huge(state.model) or coarse:
        # In a branch, the two graphs need not see the same samples.
        refits = not is_huge(state.model) and all(layer.node.graph is state.model.graph for layer in layers)
        refits = refits and any(layer.is_convolution for layer in coarse)
        exact = SequentialPass(State(state.model), context.backend, context.samples) if refits else None
        return walk.refit(layers, refit, context.progress, "Rounding weights")
    plan, drawn = state.plan, zip(layers, draw(walk, layers), strict=True)
    found = parallel_map(lambda one: _round(one[0], specs[name_of(one[0].weight)], one[1], damping, map), drawn)
    for layer, rounded in zip(layers, context.progress.track(found, "Rounding weights", len(layers)), strict=True):
        plan = store(plan, layer, rounded)
        release(layer.weights)
    return replace(state, plan=plan)


def _round(
    layer: Layer,
    spec: Spec,
    patches: DrawnPatches,
    damping: float,
    map_blocks: Callable[..., Iterable[Any]],
    exact: Iterator[Array] | None = None,
) -> _Rounded | None:
    """Round one layer, or return None if no sample reached it.

    With `exact`, the same patches from the float graph, the weights are first refitted to their inputs' errors.
    """
    qparams, form, shape = spec.fitted, spec.format, layer.weights.shape
    taps = math.prod(shape[2:])
    blocks = _blocks(layer, taps, by_position=form.pairs_by_position)
    centred = layer.bias is not None and not layer.works_on_rows
    covariances = sum_covariances(patches.chunks, exact, blocks, centred=centred)
    if covariances.count < 2:
        return None
    steps = layer.to_matrix(layer.weights / form.spread(qparams.scale, shape))
    zero = layer.to_matrix(np.broadcast_to(form.spread(qparams.zero_point, shape), shape))[..., 0].astype(np.float32)
    units = layer.to_matrix(form.spread(qparams.scale, shape)) if form.block else None
    corrects_gain = (
        spec.method.name == "mse"
        and qparams.scale.size == layer.output_channels > 1
        and not form.power_of_two
        and not form.block
    )
    searches = corrects_gain and steps.shape[2] <= _FEW_INPUTS

    def round_block(block: tuple[Array, Array, Array | None]) -> tuple[Array, Array]:
        columns, covariance, cross = block
        wanted, scarcity = steps[..., columns], len(columns) / patches.independent
        damped = damping + scarcity * (_DAMPING_FOR_SCARCE_TOKENS if layer.works_on_rows else _DAMPING_FOR_SCARCITY)
        if cross is not None and units is None:
            wanted = refit_to_inputs(wanted, covariance, cross, damping + scarcity)
        mixed = wanted @ covariance if corrects_gain else None
        problem = wanted, covariance, form.lowest - zero, form.highest - zero, form, damped
        run = len(columns) // taps if form.pairs_by_position else None
        if searches:
            rounded = round_at_best_scale(*problem, run)
        else:
            rounded = round_compensated(*problem, None if units is None else units[..., columns], run)
        return rounded, np.zeros(2) if mixed is None else np.stack([np.vecdot(mixed, one) for one in (wanted, rounded)])

    codes, sums = np.empty(steps.shape, form.dtype), []
    results = map_blocks(round_block, zip(blocks, covariances.inputs, covariances.with_errors, strict=True))
    for columns, (rounded, products) in zip(blocks, results, strict=True):
        codes[..., columns] = rounded + zero[..., None]
        sums.append(products)
    if corrects_gain:
        # Clipping shrinks a channel's output, which compounds in a deep network. Restore its regression slope.
        own, shared = np.sum(sums, axis=0).reshape(2, -1)
        gains = np.divide(own, shared, out=np.ones(len(own)), where=shared > 0)
        gains = gains.clip(1 / _MOST_GAIN, _MOST_GAIN**2 if searches else _MOST_GAIN)
        qparams = replace(qparams, scale=(qparams.scale * gains).astype(np.float32))
    return _Rounded(qparams, layer.from_matrix(codes), covariances.mean_error)


def _blocks(layer: Layer, taps: int, *, by_position: bool) -> list[Array]:
    """Split the inputs into runs of channels with all kernel positions, which correlate most. No pair is split."""
    columns = np.arange(layer.weights.size // layer.output_channels).reshape(taps, -1)
    parts = -(-columns.size // _WIDEST_BLOCK)
    if columns.shape[1] % 2 and not by_position:
        columns = columns.reshape(1, -1)
    width = 2 * -(-columns.shape[1] // (2 * parts))
    return [columns[:, start : start + width].ravel() for start in range(0, columns.shape[1], width)]


STEP = Step("rounding", "Rounding weights", compensate_rounding, ("standard", "max"))
