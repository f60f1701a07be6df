"""Round one layer's weights with error compensation, given the covariances of its inputs."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from bittrue._fitting.calibration.covariances import Covariances, DrawnPatches, sum_covariances
from bittrue._graph.patterns.layers import Layer
from bittrue._numerics.block_types import SUPER_BLOCK
from bittrue._numerics.compensation import refit_to_inputs, round_at_best_scale, round_compensated, round_to_block_type
from bittrue._numerics.formats import QParams
from bittrue._plan.plan import Spec
from bittrue._support.arrays import Array
from bittrue._support.files.mapping import spilled_if_large

# Further damping, times inputs per independent patch, since a covariance from few patches would be overfitted.
# Tried on the benchmark's classifiers and transformers.
_DAMPING_FOR_SCARCITY, _DAMPING_FOR_SCARCE_TOKENS = 0.5, 0.1
_MOST_GAIN = 1.5  # the largest correction of a channel's scale; heuristic
_FEW_INPUTS = 128  # channels up to this size search their scale; int4 MobileNetV1-0.25 gains 0.1 dB over a limit of 32
_TOKEN_REFIT_SHARE = 0.5  # a full refit fits the calibration text; tried on SmolLM2-135M


class RoundedLayer(NamedTuple):
    qparams: QParams
    codes: Array
    mean_error: Array | None  # of a refitted layer's input patches, in units of their scale


class MeasuredInputs(NamedTuple):
    blocks: list[Array]  # of columns
    covariances: Covariances
    independent: float  # patches


def measure_inputs(
    layer: Layer, blocks: list[Array], patches: DrawnPatches, exact: Iterator[Array] | None = None
) -> MeasuredInputs:
    return MeasuredInputs(blocks, sum_covariances(patches.chunks, exact, blocks, layer), patches.independent)


_MapBlocks = Callable[..., Iterable[Any]]


class _Problem(NamedTuple):
    """Some of a layer's inputs, which are rounded together."""

    columns: Array
    weights: Array  # [group, output, input]
    covariance: Array
    damping: float


def round_layer(
    layer: Layer, spec: Spec, measured: MeasuredInputs, damping: float, map_blocks: _MapBlocks
) -> RoundedLayer | None:
    """Round one layer, or return None if no sample reached it."""
    covariances, weights = measured.covariances, layer.to_matrix(layer.weights)
    if covariances.count < 2:
        return None

    def problem(at: int) -> _Problem:
        columns, covariance, cross = measured.blocks[at], covariances.inputs[at], covariances.with_errors[at]
        wanted, scarcity = weights[..., columns], len(columns) / measured.independent
        if not layer.works_on_rows:
            wanted = wanted if cross is None else refit_to_inputs(wanted, covariance, cross, damping + scarcity)
            return _Problem(columns, wanted, covariance, damping + scarcity * _DAMPING_FOR_SCARCITY)
        damped = damping + scarcity * _DAMPING_FOR_SCARCE_TOKENS
        wanted = wanted if cross is None else refit_to_inputs(wanted, covariance, cross, damped, _TOKEN_REFIT_SHARE)
        return _Problem(columns, wanted, covariance.copy(), damped)  # the next layer may share the covariance

    def solve_all(solve: Callable[[_Problem], Any]) -> list[Any]:
        each = map if len(measured.blocks) == 1 else map_blocks  # a single block may use all of BLAS's threads
        return list(each(lambda at: solve(problem(at)), range(len(measured.blocks))))

    rounder = _to_integers if spec.format.block_type is None else _to_block_type
    # Tokens that are larger than the rest were scaled down, so their mean error is not the bias's to correct.
    return RoundedLayer(*rounder(layer, spec, solve_all), None if layer.works_on_rows else covariances.mean_error)


_SolveAll = Callable[[Callable[[_Problem], Any]], list[Any]]


def _to_block_type(layer: Layer, spec: Spec, solve_all: _SolveAll) -> tuple[QParams, Array]:
    kind = spec.format.block_type
    assert kind is not None
    parts = solve_all(
        lambda one: round_to_block_type(kind, np.ascontiguousarray(one.weights[0].T), one.covariance[0], one.damping)
    )
    scales, offsets, levels = map(np.concatenate, zip(*parts, strict=True))
    return QParams(spec.format, scales, offsets), spilled_if_large(levels)


def _to_integers(layer: Layer, spec: Spec, solve_all: _SolveAll) -> tuple[QParams, Array]:
    qparams, form, shape = spec.fitted, spec.format, layer.weights.shape
    taps = math.prod(shape[2:])
    zero = layer.to_matrix(np.broadcast_to(form.spread(qparams.zero_point, shape), shape))[..., 0].astype(np.float32)
    units = layer.to_matrix(np.broadcast_to(form.spread(qparams.scale, shape), shape))
    corrects_gain = (
        spec.method.name == "mse"
        and qparams.scale.size == layer.output_channels > 1
        and not form.power_of_two
        and not form.block
    )
    searches = corrects_gain and units.shape[2] <= _FEW_INPUTS

    codes = np.empty(units.shape, form.dtype)

    def solve(problem: _Problem) -> Array:
        columns, covariance = problem.columns, problem.covariance
        wanted = problem.weights / units[..., columns]
        mixed = wanted @ covariance if corrects_gain else None
        given = wanted, covariance, form.lowest - zero, form.highest - zero, form, problem.damping
        run = len(columns) // taps if form.pairs_by_position else None
        if searches:
            rounded = round_at_best_scale(*given, run)
        else:
            rounded = round_compensated(*given, units[..., columns] if form.block else None, run)
        codes[..., columns] = rounded + zero[..., None]
        return np.zeros(2) if mixed is None else np.stack([np.vecdot(mixed, one) for one in (wanted, rounded)])

    sums = solve_all(solve)
    if corrects_gain:
        # Clipping shrinks a channel's output, which compounds in a deep network. Restore its regression slope.
        own, shared = np.sum(sums, axis=0).reshape(2, -1)
        gains = np.divide(own, shared, out=np.ones(len(own)), where=shared > 0)
        gains = gains.clip(1 / _MOST_GAIN, _MOST_GAIN**2 if searches else _MOST_GAIN)
        qparams = replace(qparams, scale=(qparams.scale * gains).astype(np.float32))
    return qparams, layer.from_matrix(codes)


def column_blocks(layer: Layer, spec: Spec, widest: int) -> list[Array]:
    """Split the inputs into runs of channels with all kernel positions, which correlate most. No pair is split."""
    columns = np.arange(layer.weights.size // layer.output_channels).reshape(math.prod(layer.weights.shape[2:]), -1)
    parts, together = -(-columns.size // widest), SUPER_BLOCK if spec.format.grid else 2
    if columns.shape[1] % 2 and not spec.format.pairs_by_position:
        columns = columns.reshape(1, -1)
    width = together * -(-columns.shape[1] // (together * parts))
    return [columns[:, start : start + width].ravel() for start in range(0, columns.shape[1], width)]
