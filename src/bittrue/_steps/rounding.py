"""Error-compensated rounding (GPTQ): round each layer's weights so that their errors cancel on its real inputs."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from bittrue._fitting.biases import with_estimated_bias
from bittrue._fitting.calibration.covariances import Covariances, DrawnPatches, draw_patches, sum_covariances
from bittrue._fitting.calibration.sequential import SequentialPass
from bittrue._fitting.context import Context
from bittrue._fitting.weights import layer_specs
from bittrue._graph.core.access import name_of
from bittrue._graph.core.serial import is_huge
from bittrue._graph.patterns.layers import Layer
from bittrue._graph.patterns.residuals import residual_streams
from bittrue._numerics.block_types import SUPER_BLOCK
from bittrue._numerics.compensation import refit_to_inputs, round_at_best_scale, round_compensated, round_to_block_type
from bittrue._numerics.formats import QParams
from bittrue._plan.plan import Mode, Plan, Spec, State
from bittrue._steps.step import Step
from bittrue._support.arrays import Array
from bittrue._support.files.mapping import release, spilled_if_large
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
# For narrow weights that multiply tokens. They were chosen on SmolLM2-135M, by the KL on kinds of text that the
# calibration lacked: with GPTQ's usual damping and a full refit, the weights fit the calibration text and no other.
_TOKEN_DAMPING, _TOKEN_REFIT_SHARE = 0.15, 0.5
_WIDEST_TOKEN_BLOCK = 2048


class _Rounded(NamedTuple):
    qparams: QParams
    codes: Array
    mean_error: Array | None  # of a refitted layer's input patches, in units of their scale


class _Measured(NamedTuple):
    blocks: list[Array]  # of columns
    covariances: Covariances
    independent: float  # patches


def compensate_rounding(state: State, context: Context) -> State:
    layers, specs = state.quantized_layers(), state.plan.specs
    if not layers:
        return state
    if is_huge(state.model) or any(specs[name_of(layer.weight)].format.bits < _FINE_BITS for layer in layers):
        return _LayerByLayer(state, layers, context).run()
    walk, settings = SequentialPass(state, context.backend, context.samples), context.recipe.steps.rounding
    drawn = draw_patches(walk, layers, [_patch_count(one, context) for one in layers], context.seed, context.progress)

    def round_alone(pair: tuple[Layer, DrawnPatches]) -> _Rounded | None:
        layer, spec = pair[0], specs[name_of(pair[0].weight)]
        return _round(layer, spec, _measure(layer, _blocks(layer, spec), pair[1]), settings.damping, map)

    plan, found = state.plan, parallel_map(round_alone, zip(layers, drawn, strict=True))
    for layer, rounded in zip(layers, context.progress.track(found, "Rounding weights", len(layers)), strict=True):
        plan = _stored(plan, layer, rounded, state, context)
        release(layer.weights)
    return replace(state, plan=plan)


class _LayerByLayer:
    """Rounds each layer on the inputs that the earlier, rounded ones give it, and refits it to the float outputs."""

    def __init__(self, state: State, layers: Sequence[Layer], context: Context) -> None:
        self._state, self._layers, self._context = state, layers, context
        coarse = [layer for layer in layers if self._spec(layer).format.bits < _FINE_BITS]
        in_blocks = [layer for layer in layers if self._spec(layer).format.grid]
        self._on_tokens = {layer.name for layer in (*coarse, *in_blocks) if layer.works_on_rows}
        # In a branch, the two graphs need not see the same samples.
        refits = all(layer.node.graph is state.model.graph for layer in layers)
        refits = refits and any(layer.is_convolution or layer.works_on_rows for layer in coarse)
        in_float = [
            one for one in layers if one.name in self._on_tokens and state.plan.mode(one.name) is not Mode.INTEGER
        ]
        self._residuals = residual_streams(state.model.graph, in_float) if refits else {}
        walk = partial(
            SequentialPass, backend=context.backend, samples=context.samples, watched=[*self._residuals.values()]
        )
        self._walk, self._exact = walk(state), walk(State(state.model)) if refits else None
        self._last: dict[object, _Measured] = {}

    def run(self) -> State:
        return self._walk.refit(self._layers, self._fit, self._context.progress, "Rounding weights")

    def _spec(self, layer: Layer) -> Spec:
        return self._state.plan.specs[name_of(layer.weight)]

    def _fit(self, layer: Layer, plan: Plan) -> Plan:
        stored, settings = self._walk.stored(layer), self._context.recipe.steps.rounding
        on_tokens = layer.name in self._on_tokens
        # Queries, keys and values have the same input, and so have a gate and what it gates.
        key = stored.value if on_tokens and layer.name not in self._residuals else layer.name
        if key not in self._last:
            self._last = {key: self._measure(layer, stored.scale)}
        damping = _TOKEN_DAMPING if on_tokens and "damping" not in settings.model_fields_set else settings.damping
        rounded = _round(layer, self._spec(layer), self._last[key], damping, parallel_map)
        return _stored(plan, layer, rounded, self._state, self._context, stored.scale)

    def _measure(self, layer: Layer, step: float) -> _Measured:
        context, on_tokens = self._context, layer.name in self._on_tokens
        blocks = _blocks(layer, self._spec(layer), _WIDEST_TOKEN_BLOCK if on_tokens else _WIDEST_BLOCK)
        count = _patch_count(layer, context)
        # An output head of 8 bits may also serve as the embedding, which a refit would spoil.
        if (exact := self._exact if on_tokens or not layer.works_on_rows else None) is not None:
            count = int(_REFITTING_PATCHES * context.recipe.steps.rounding.patches)

        def draw(walk: SequentialPass) -> DrawnPatches:
            residual = self._residuals.get(layer.name)
            return draw_patches(walk, [layer], [count], context.seed, context.progress, residual)[0]

        patches, floats = draw(self._walk), exact and draw(exact).chunks
        if floats is not None and step != 1:
            floats = (np.divide(chunk, np.float32(step), out=chunk) for chunk in floats)
        return _measure(layer, blocks, patches, floats)


def _patch_count(layer: Layer, context: Context) -> int:
    return min(context.recipe.steps.rounding.patches, _PATCHES_PER_INPUT * layer.weights.size // layer.output_channels)


def _measure(
    layer: Layer, blocks: list[Array], patches: DrawnPatches, exact: Iterator[Array] | None = None
) -> _Measured:
    return _Measured(blocks, sum_covariances(patches.chunks, exact, blocks, layer), patches.independent)


def _stored(
    plan: Plan, layer: Layer, rounded: _Rounded | None, state: State, context: Context, step: float = 1
) -> Plan:
    if rounded is None:
        return plan
    plan = plan.with_specs(layer_specs(layer, plan, rounded.qparams, rounded.codes))
    input_error = None if rounded.mean_error is None else rounded.mean_error * step
    return with_estimated_bias(plan, layer, state.statistics, input_error) if context.corrects_biases else plan


_MapBlocks = Callable[..., Iterable[Any]]


class _Problem(NamedTuple):
    """Some of a layer's inputs, which are rounded together."""

    columns: Array
    weights: Array  # [group, output, input]
    covariance: Array
    damping: float


def _round(layer: Layer, spec: Spec, measured: _Measured, damping: float, map_blocks: _MapBlocks) -> _Rounded | None:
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
    return _Rounded(*rounder(layer, spec, solve_all), None if layer.works_on_rows else covariances.mean_error)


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


def _blocks(layer: Layer, spec: Spec, widest: int = _WIDEST_BLOCK) -> list[Array]:
    """Split the inputs into runs of channels with all kernel positions, which correlate most. No pair is split."""
    columns = np.arange(layer.weights.size // layer.output_channels).reshape(math.prod(layer.weights.shape[2:]), -1)
    parts, together = -(-columns.size // widest), SUPER_BLOCK if spec.format.grid else 2
    if columns.shape[1] % 2 and not spec.format.pairs_by_position:
        columns = columns.reshape(1, -1)
    width = together * -(-columns.shape[1] // (together * parts))
    return [columns[:, start : start + width].ravel() for start in range(0, columns.shape[1], width)]


STEP = Step("rounding", "Rounding weights", compensate_rounding, ("standard", "max"))
