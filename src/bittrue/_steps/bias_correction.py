"""Empirical bias correction: measure and cancel the mean error of each output channel."""

from collections.abc import Mapping

import numpy as np
import onnx_ir as ir

from bittrue._data.samples.samples import Batch, Samples
from bittrue._execution.running import run_batch
from bittrue._execution.taps import Taps
from bittrue._fitting.biases import with_correction
from bittrue._fitting.calibration.saturation import Saturation
from bittrue._fitting.calibration.sequential import SequentialPass
from bittrue._fitting.context import Context
from bittrue._fitting.wide_layers import is_mostly_wide
from bittrue._graph.core.access import name_of
from bittrue._graph.patterns.activations import Interval, feeds_smooth_rectifier
from bittrue._graph.patterns.effects import effects
from bittrue._graph.patterns.layers import Layer
from bittrue._numerics.statistics import Statistics, channel_sums
from bittrue._plan.plan import Plan, State
from bittrue._plan.step_settings import BiasCorrection, StepSettings
from bittrue._steps.step import Step
from bittrue._support.arrays import Array, Tensors
from bittrue._support.process.progress import Progress

_LEAST_ACTIVITY = 0.02  # damps the correction of rarely active channels, whose mean error is uncertain; heuristic
_CAUTION = 2.0  # 1 to 3 gain 0.2 dB on MobileNetV2, and more on EfficientNet-B0
_ACTIVITY_STRIDE, _FEW_ROWS = 17, 100  # for speed, activity is counted on a subsample of longer arrays
# Means are taken on as many samples as give this many values, within these bounds. Tried on MobileNetV1, MobileNetV2
# and GTCRN, which end within 0.1 dB of what all their samples give.
_ENOUGH_VALUES, _FEWEST_SAMPLES, _MOST_SAMPLES = 100_000_000, 32, 256


def measure_biases(state: State, context: Context) -> State:
    """Correct each layer in turn for the mean error of its output in the quantized graph.

    The error is measured after the activation function, and divided by the share of values that pass it. Matching means
    before a ReLU can do harm, since most of that error belongs to values that the ReLU cuts off.
    """
    moments = state.statistics.moments
    results = {name: effect for name, effect in effects(state.quantized_layers()).items() if effect.tensor in moments}
    layers = [layer for layer in state.quantized_layers() if layer.bias is not None and layer.name in results]
    # One weight for each channel rounds exactly, and a bias there would move the kink of a rewritten PRelu.
    layers = [layer for layer in layers if not (layer.is_depthwise and layer.weights.size == layer.output_channels)]
    if not layers or is_mostly_wide(state.model, context):
        return state
    tensors = [results[layer.name].tensor for layer in layers]
    samples = _enough_samples(context.samples, state.statistics, tensors)
    limits = _saturation_limits(state, tensors)
    for layer in (layer for layer in layers if feeds_smooth_rectifier(layer.output)):
        limits[name_of(layer.output)] = np.zeros(1), np.array([np.inf])
    wanted, sizes = _float_sums(state.model, dict(zip(tensors, layers, strict=True)), limits, samples, context.progress)
    walk = SequentialPass(state, context.backend, samples, tensors)

    def fit(layer: Layer, plan: Plan) -> Plan:
        assert layer.bias is not None
        result, low, high = results[layer.name]
        stored = walk.stored(layer, result)
        ends = [end / stored.scale + stored.zero_point for end in limits.get(result, ())]
        if ends:
            low, high = np.maximum(low.ravel(), limits[result][0]), np.minimum(high.ravel(), limits[result][1])
        # Half a step of slack, because a clamp's limit need not be a whole number of steps.
        slack = plan.specs[result].fitted.scale / 2 if result in plan.specs else 0
        bottom, top = (np.ravel(end / stored.scale + stored.zero_point) for end in (low + slack, high - slack))

        def tally(index: int, arrays: list[list[Array]]) -> Array:
            sums = np.zeros((4, layer.output_channels))
            for array in arrays[0]:
                rows = np.moveaxis(array, layer.channel_axis, -1).reshape(-1, layer.output_channels)
                if ends:
                    rows = _clamped(rows, *ends)
                some = rows[index % _ACTIVITY_STRIDE :: _ACTIVITY_STRIDE] if len(rows) > _FEW_ROWS else rows
                sums[0] += rows.sum(axis=0, dtype=np.int32 if rows.itemsize == 1 and len(rows) < 1 << 23 else float)
                sums[1] += len(rows)
                sums[2] += np.count_nonzero((some > bottom) & (some < top), axis=0)
                sums[3] += len(some)
            return sums

        totals, counts, active, counted = np.stack(list(walk.read([stored], tally)), axis=1)
        errors = wanted[result] - (totals - counts * stored.zero_point) * stored.scale
        # A batch whose size differs from float's, or that takes another branch, says nothing of the bias.
        usable = (counts[:, 0] == sizes[result]) & (counts[:, 0] > 0)
        if not usable.any() or not np.isfinite(errors[usable]).all():
            return plan
        share = (active.sum(axis=0) / counted.sum(axis=0) + _LEAST_ACTIVITY) / (1 + _LEAST_ACTIVITY)
        shift = _common_error(errors[usable], counts[usable]) / share
        return with_correction(plan, layer, plan.corrections.get(name_of(layer.bias), 0) + shift)

    return walk.refit(layers, fit, context.progress, "Correcting biases")


def _common_error(errors: Array, counts: Array) -> Array:
    """Each channel's mean error, shrunk by as much as chance explains (James-Stein). Both are sums, [batch, channel].

    In a SiLU network a few samples have huge activations and errors, which must not shift the bias for all others.
    """
    mean = errors.sum(axis=0) / counts.sum(axis=0)
    variance = np.square(errors - mean * counts).sum(axis=0) / np.square(counts.sum(axis=0))
    return np.asarray(mean * np.maximum(1 - _CAUTION * variance / (np.square(mean) + 1e-300), 0))


def _float_sums(
    model: ir.Model, layers: Mapping[str, Layer], limits: Mapping[str, Interval], samples: Samples, progress: Progress
) -> tuple[Tensors, Tensors]:
    """By tensor: each batch's sum for each channel, within the limits, and how many values a channel has in it."""
    taps = Taps(model, layers)

    def sums(batch: Batch) -> dict[str, tuple[Array, int]]:
        found = {}
        for name, arrays in run_batch(taps.run, batch).items():
            axis, total, count = layers[name].channel_axis, np.zeros(layers[name].output_channels), 0
            for array in (array for array in arrays if array.size):
                ends = [end.astype(array.dtype).reshape(-1, *[1] * (-1 - axis)) for end in limits.get(name, ())]
                more, added = channel_sums(_clamped(array, *ends) if ends else array, axis)
                total, count = total + more[0], count + added
            found[name] = total, count
        return found

    found = list(samples.map(sums, progress, "Taking means"))
    totals, counts = ({name: np.array([one[name][part] for one in found]) for name in layers} for part in (0, 1))
    return totals, counts


def _saturation_limits(state: State, tensors: list[str]) -> dict[str, Interval]:
    """Where each tensor's activation function saturates, rounded to its scale. Errors beyond that do not count."""
    saturation, found = Saturation(state), {}
    for name in tensors:
        if (limits := saturation.limits(name)) is not None:
            qparams = state.plan.specs[name].fitted
            low, high = (
                np.where(np.isfinite(end), qparams.dequantize(qparams.quantize(end.ravel())), end) for end in limits
            )
            found[name] = low, high
    return found


def _clamped(rows: Array, low: Array, high: Array) -> Array:
    if rows.dtype.kind != "f":
        container = np.iinfo(rows.dtype)
        low, high = (np.rint(end).clip(container.min, container.max).astype(rows.dtype) for end in (low, high))
    return np.asarray(np.minimum(np.maximum(rows, low), high))


def _enough_samples(samples: Samples, statistics: Statistics, tensors: list[str]) -> Samples:
    values = sum(statistics.moments[name].count * statistics.moments[name].value.shape[1] for name in tensors)
    count = int(np.clip(_ENOUGH_VALUES * len(samples) // max(values, 1), _FEWEST_SAMPLES, _MOST_SAMPLES))
    if 2 * count > len(samples):  # the saving would not pay for the pass in float
        return samples
    return samples.select(samples.rows[:: len(samples) // count]) if samples.is_stream else samples.few(count)


def _is_measured(settings: StepSettings) -> bool | None:
    """Analytic correction is part of every plan. This step is only the empirical one."""
    assert isinstance(settings, BiasCorrection)
    return False if settings.enabled is False else settings.measured


STEP = Step("bias_correction", "Correcting biases", measure_biases, ("standard", "max"), switch=_is_measured)
