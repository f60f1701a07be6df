"""Error-compensated rounding (GPTQ): round each layer's weights so that their errors cancel on its real inputs."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from bittrue._calibration.walk import Reading, Walk
from bittrue._data.columns import Spool
from bittrue._graph.access import name_of
from bittrue._graph.layers import Layer
from bittrue._graph.patches import Patches
from bittrue._graph.serial import is_huge
from bittrue._numerics.compensation import refit_to_inputs, round_at_best_scale, round_compensated
from bittrue._numerics.formats import QParams
from bittrue._plan.plan import Plan, Spec, State
from bittrue._steps.bias_correction import with_estimated_bias
from bittrue._steps.context import Context
from bittrue._steps.step import Step
from bittrue._steps.weights import layer_specs
from bittrue._support.arrays import Array
from bittrue._support.mapping import release
from bittrue._support.threads import parallel_map

# Tried on the benchmark's classifiers and transformers, at eight bits and at four.
_WIDEST_BLOCK = 600  # of inputs that share a covariance
_PATCHES_PER_INPUT = 64
# More damping where there are few patches for the size of the covariance, which would otherwise be overfitted.
_DAMPING_FOR_SCARCITY = 0.1
# Times the recipe's number, for a layer that is refitted. Int4 MobileNetV1-0.25 has 9.3 dB without refitting, 10.8 dB
# with the usual patches and 11.4 dB with about these.
_REFITTING_PATCHES = 2.5
_MOST_GAIN = 1.5  # by which a channel's scale is corrected
_LOUDEST_ROW = 2.0  # times the median
_FEW_INPUTS = 32  # up to which many scales are tried
# From this width on, a layer's rounding hardly changes what the next one reads, so one pass serves all layers.
_FINE_BITS = 8
_CHUNK_VALUES = 1 << 22

_Rounded = tuple[QParams, Array] | None  # a weight's scales and integers; None if no sample reached the layer


def compensate_rounding(state: State, context: Context) -> State:
    layers, specs = state.quantized_layers(), state.plan.specs
    if not layers:
        return state
    assert context.calibration is not None
    walk, damping = Walk(state, context.backend, context.calibration), context.recipe.steps.rounding.damping

    def store(plan: Plan, layer: Layer, rounded: _Rounded) -> Plan:
        if rounded is None:
            return plan
        plan = plan.with_specs(layer_specs(layer, plan, *rounded))
        return with_estimated_bias(plan, layer, state.statistics) if context.corrects_biases else plan

    def refit(layer: Layer, plan: Plan) -> Plan:
        if exact is None or layer.works_on_rows:
            (patches,), wanted = _draw_patches(walk, [layer], context), None
        else:
            count = int(_REFITTING_PATCHES * context.recipe.steps.rounding.patches)
            (patches,), (floats,) = (_draw_patches(one, [layer], context, count) for one in (walk, exact))
            step = np.float32(walk.reading(layer).scale)
            wanted = (chunk / step for chunk in floats)
        return store(plan, layer, _round(layer, specs[name_of(layer.weight)], patches, damping, parallel_map, wanted))

    coarse = [layer for layer in layers if specs[name_of(layer.weight)].format.bits < _FINE_BITS]
    if is_huge(state.model) or coarse:
        # In a branch, the two graphs need not see the same samples.
        refits = not is_huge(state.model) and all(layer.node.graph is state.model.graph for layer in layers)
        refits = refits and any(layer.is_convolution for layer in coarse)
        exact = Walk(State(state.model), context.backend, context.calibration) if refits else None
        return walk.refit(layers, refit, context.progress, "Rounding weights")
    plan, drawn = state.plan, zip(layers, _draw_patches(walk, layers, context), strict=True)
    found = parallel_map(lambda one: _round(one[0], specs[name_of(one[0].weight)], one[1], damping, map), drawn)
    for layer, rounded in zip(layers, context.progress.track(found, "Rounding weights", len(layers)), strict=True):
        plan = store(plan, layer, rounded)
        release(layer.weights)
    return replace(state, plan=plan)


def _round(
    layer: Layer,
    spec: Spec,
    patches: Iterator[Array],
    damping: float,
    map_blocks: Callable[..., Iterable[Any]],
    exact: Iterator[Array] | None = None,
) -> _Rounded:
    """With `exact`, the same patches in the float graph, the weights first make up for the errors of their inputs."""
    qparams, form, shape = spec.fitted, spec.format, layer.weights.shape
    taps = math.prod(shape[2:])
    blocks = _blocks(layer, taps, by_position=form.pairs_by_position)
    centred = layer.bias is not None and not layer.works_on_rows
    covariances, crosses, count = _covariances(patches, exact, blocks, centred=centred)
    if count < 2:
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
        wanted, damped = steps[..., columns], damping + _DAMPING_FOR_SCARCITY * len(columns) / count
        if cross is not None and units is None:
            wanted = refit_to_inputs(wanted, covariance, cross, damping + len(columns) / count)
        echo = wanted @ covariance if corrects_gain else None
        problem = wanted, covariance, form.lowest - zero, form.highest - zero, form, damped
        run = len(columns) // taps if form.pairs_by_position else None
        if searches:
            rounded = round_at_best_scale(*problem, run)
        else:
            rounded = round_compensated(*problem, None if units is None else units[..., columns], run)
        return rounded, np.zeros(2) if echo is None else np.stack([np.vecdot(echo, wanted), np.vecdot(echo, rounded)])

    codes, sums = np.empty(steps.shape, form.dtype), []
    results = map_blocks(round_block, zip(blocks, covariances, crosses, strict=True))
    for columns, (rounded, products) in zip(blocks, results, strict=True):
        codes[..., columns] = rounded + zero[..., None]
        sums.append(products)
    if corrects_gain:
        # Clipped weights are too weak, and in a deep network that compounds. This restores each channel's slope.
        own, shared = np.sum(sums, axis=0).reshape(2, -1)
        gains = np.divide(own, shared, out=np.ones(len(own)), where=shared > 0)
        gains = gains.clip(1 / _MOST_GAIN, _MOST_GAIN**2 if searches else _MOST_GAIN)
        qparams = replace(qparams, scale=(qparams.scale * gains).astype(np.float32))
    return qparams, layer.from_matrix(codes)


def _draw_patches(walk: Walk, layers: Sequence[Layer], context: Context, count: int = 0) -> list[Iterator[Array]]:
    """For each layer, in units of its input's step, since rounding does not depend on the scale of the covariance."""
    readings, geometries = [walk.reading(layer) for layer in layers], [Patches(layer) for layer in layers]
    most = context.recipe.steps.rounding.patches
    counts = [count or min(most, _PATCHES_PER_INPUT * layer.weights.size // layer.output_channels) for layer in layers]

    def draw(index: int, tapped: list[list[Array]]) -> list[tuple[int, Array]]:
        rng, drawn = np.random.default_rng([context.seed, index]), []
        for at, arrays in enumerate(tapped):
            # Samples take turns, so that no more are looked at than there are patches to draw.
            share = (index + 1) * counts[at] // walk.batches - index * counts[at] // walk.batches
            for array in arrays if share else ():
                patches = geometries[at].sample(array, share, rng, readings[at].zero_point)
                drawn += [(at, patches)] if patches.dtype.kind != "f" or np.isfinite(patches).all() else []
        return drawn

    spool, places = Spool(), [list[int]() for _ in layers]
    results = walk.read(readings, draw)
    for drawn in context.progress.track(results, "Drawing patches", walk.batches) if len(layers) > 1 else results:
        for at, patches in drawn:
            places[at].append(len(spool))
            spool.append(patches)
    return [
        _chunks(layer, reading, map(spool.__getitem__, own))
        for layer, reading, own in zip(layers, readings, places, strict=True)
    ]


def _chunks(layer: Layer, reading: Reading, patches: Iterator[Array]) -> Iterator[Array]:
    for chunk in _joined(patches):
        chunk -= reading.zero_point
        if layer.works_on_rows:  # a few tokens can be a hundred times louder than the rest, and would decide alone
            sizes = np.sqrt(np.vecdot(chunk, chunk))[..., None]
            chunk /= np.maximum(sizes / (_LOUDEST_ROW * np.median(sizes) or np.inf), 1)
        yield chunk


def _blocks(layer: Layer, taps: int, *, by_position: bool) -> list[Array]:
    """Runs of input channels, each with all its kernel positions, since those correlate most. No pair is split."""
    columns = np.arange(layer.weights.size // layer.output_channels).reshape(taps, -1)
    parts = -(-columns.size // _WIDEST_BLOCK)
    if columns.shape[1] % 2 and not by_position:
        columns = columns.reshape(1, -1)
    width = 2 * -(-columns.shape[1] // (2 * parts))
    return [columns[:, start : start + width].ravel() for start in range(0, columns.shape[1], width)]


def _covariances(
    chunks: Iterator[Array], exact: Iterator[Array] | None, blocks: list[Array], *, centred: bool
) -> tuple[list[Array], Sequence[Array | None], int]:
    """Of the inputs, and of those with what they lack of `exact`. Centred where a bias takes care of the mean."""
    zero = np.zeros((), np.float32)
    sums, crosses, count = list[Array]([zero] * len(blocks)), list[Array]([zero] * len(blocks)), 0
    origin = drift = lack = zero
    for patches in chunks:
        wanted = None if exact is None else next(exact, None)
        if wanted is None or wanted.shape != patches.shape:  # one graph dropped patches that were not finite
            exact = None
        errors = None if exact is None or wanted is None else wanted - patches
        if centred and not count:  # a rough mean first, so that float32 keeps the small differences
            origin = patches.mean(axis=1, keepdims=True)
        patches -= origin
        count, drift = count + patches.shape[1], drift + patches.sum(axis=1, keepdims=True)
        lack = lack if errors is None else lack + errors.sum(axis=1, keepdims=True)
        for index, columns in enumerate(blocks):
            part = patches if len(blocks) == 1 else patches.take(columns, axis=2)
            sums[index] = sums[index] + part.transpose(0, 2, 1) @ part
            if errors is not None:
                crosses[index] = crosses[index] + part.transpose(0, 2, 1) @ errors.take(columns, axis=2)
    for total, cross, columns in zip(sums, crosses, blocks, strict=True) if centred and count else ():
        total -= drift[..., columns].transpose(0, 2, 1) * drift[..., columns] / count
        if exact is not None:
            cross -= drift[..., columns].transpose(0, 2, 1) * lack[..., columns] / count
    return sums, [None] * len(blocks) if exact is None else crosses, count


def _joined(pieces: Iterator[Array]) -> Iterator[Array]:
    """One product over many samples is far faster than one for each."""
    waiting: list[Array] = []
    for piece in pieces:
        waiting.append(piece)
        if len(waiting) * piece.size >= _CHUNK_VALUES:
            yield np.concatenate(waiting, axis=1, dtype=np.float32)
            waiting.clear()
    if waiting:
        yield np.concatenate(waiting, axis=1, dtype=np.float32)


STEP = Step("rounding", "Rounding weights", compensate_rounding, ("standard", "max"))
