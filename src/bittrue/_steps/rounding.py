"""Round each layer's weights so that their errors cancel on the inputs that the layer really gets."""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from bittrue._calibration.walk import Walk
from bittrue._graph.access import name_of
from bittrue._graph.layers import Layer
from bittrue._graph.patches import Patches
from bittrue._numerics.compensation import round_at_best_scale, round_compensated
from bittrue._plan.plan import Plan, State
from bittrue._steps.bias_correction import with_estimated_bias
from bittrue._steps.context import Context
from bittrue._steps.weights import layer_specs
from bittrue._support.arrays import Array
from bittrue._support.threads import parallel_map

_WIDEST_BLOCK = 600
_PATCHES_PER_INPUT = 64
# More damping where there are few patches for the size of the covariance, which would otherwise be overfitted.
_DAMPING_FOR_SCARCITY = 0.1
_CHUNK_VALUES = 1 << 22
_MOST_GAIN = 1.5
_LOUDEST_ROW = 2.0
_FEW_INPUTS = 32


def compensate_rounding(state: State, context: Context) -> State:
    settings, layers = context.recipe.steps.rounding, state.quantized_layers()
    if not layers:
        return state
    assert context.calibration is not None
    walk = Walk(state, context.backend, context.calibration)

    def fit(layer: Layer, plan: Plan) -> Plan:
        spec = plan.specs[name_of(layer.weight)]
        qparams, form, shape = spec.fitted, spec.format, layer.weights.shape
        taps = math.prod(shape[2:])
        blocks, centred = (
            _blocks(layer, taps, by_position=form.pairs_by_position),
            layer.bias is not None and not layer.works_on_rows,
        )
        covariances, count = _covariances(
            _patches(walk, layer, settings.patches, context.seed), blocks, centred=centred
        )
        if count < 2:
            return plan
        steps = layer.to_matrix(layer.weights / form.spread(qparams.scale, shape))
        zero = layer.to_matrix(np.broadcast_to(form.spread(qparams.zero_point, shape), shape))[..., 0].astype(
            np.float32
        )
        units = layer.to_matrix(form.spread(qparams.scale, shape)) if form.block else None
        codes = np.empty(steps.shape, form.dtype)
        corrects_gain = (
            spec.method.name == "mse"
            and qparams.scale.size == layer.output_channels > 1
            and not form.power_of_two
            and not form.block
        )
        searches = corrects_gain and steps.shape[2] <= _FEW_INPUTS

        def round_block(block: tuple[Array, Array]) -> tuple[Array, Array]:
            columns, covariance = block
            damping = settings.damping + _DAMPING_FOR_SCARCITY * len(columns) / count
            wanted = steps[..., columns]
            echo = wanted @ covariance if corrects_gain else None
            problem = wanted, covariance, form.lowest - zero, form.highest - zero, form, damping
            run = len(columns) // taps if form.pairs_by_position else None
            if searches:
                rounded = round_at_best_scale(*problem, run)
            else:
                rounded = round_compensated(*problem, None if units is None else units[..., columns], run)
            return rounded, np.zeros(2) if echo is None else np.stack(
                [np.vecdot(echo, wanted), np.vecdot(echo, rounded)]
            )

        sums = []
        for columns, (rounded, products) in zip(
            blocks, parallel_map(round_block, zip(blocks, covariances, strict=True)), strict=True
        ):
            codes[..., columns] = rounded + zero[..., None]
            sums.append(products)
        if corrects_gain:
            # Clipped weights are too weak, and in a deep network that compounds. This restores each channel's slope.
            own, shared = np.sum(sums, axis=0).reshape(2, -1)
            gains = np.divide(own, shared, out=np.ones(len(own)), where=shared > 0)
            gains = gains.clip(1 / _MOST_GAIN, _MOST_GAIN**2 if searches else _MOST_GAIN)
            qparams = replace(qparams, scale=(qparams.scale * gains).astype(np.float32))
        plan = plan.with_specs(layer_specs(layer, plan, qparams, layer.from_matrix(codes)))
        return with_estimated_bias(plan, layer, state.statistics) if context.corrects_biases else plan

    return walk.refit(layers, fit, context.progress, "Rounding")


def _patches(walk: Walk, layer: Layer, count: int, seed: int) -> Iterator[Array]:
    """In units of the input's step, since rounding does not depend on the scale of the covariance."""
    count = min(count, _PATCHES_PER_INPUT * layer.weights.size // layer.output_channels)
    geometry, reading, each = Patches(layer), walk.reading(layer), -(-count // walk.batches)

    def draw(index: int, arrays: list[Array]) -> list[Array]:
        rng = np.random.default_rng([seed, index])
        drawn = [geometry.sample(array, each, rng, reading.zero_point) for array in arrays]
        return [patches for patches in drawn if patches.dtype.kind != "f" or np.isfinite(patches).all()]

    for chunk in _joined(patches for found in walk.read(reading, draw) for patches in found):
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


def _covariances(chunks: Iterator[Array], blocks: list[Array], *, centred: bool) -> tuple[list[Array], int]:
    """Centred where a bias takes care of the mean."""
    sums: list[Array] = [np.zeros((), np.float32)] * len(blocks)
    count, origin, drift = 0, np.zeros((), np.float32), np.zeros((), np.float32)
    for patches in chunks:
        if centred and not count:  # a rough mean first, so that float32 keeps the small differences
            origin = patches.mean(axis=1, keepdims=True)
        patches -= origin
        count, drift = count + patches.shape[1], drift + patches.sum(axis=1, keepdims=True)
        for index, columns in enumerate(blocks):
            part = patches if len(blocks) == 1 else patches.take(columns, axis=2)
            sums[index] = sums[index] + part.transpose(0, 2, 1) @ part
    if centred and count:
        for total, columns in zip(sums, blocks, strict=True):
            total -= drift[..., columns].transpose(0, 2, 1) * drift[..., columns] / count
    return sums, count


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
