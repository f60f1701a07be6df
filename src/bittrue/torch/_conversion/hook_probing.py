"""Run a hook on a ramp of values to infer its clipping limits and its scale, so that it can be exported."""

from dataclasses import replace

import numpy as np
import torch
from torch import nn

from bittrue._graph.patterns.layers import Layer
from bittrue._numerics.formats import EMPTY_RANGE_SCALE, Format, QParams
from bittrue._numerics.pairs import worst_pair
from bittrue._support.arrays import Array
from bittrue._support.errors import InputError
from bittrue.torch._quantizers.quantizer import Quantizer

_PROBES = 1 << 18  # points of the ramp that a hook is run on
_REACH = 8  # times the range on the example
_TOLERANCE = 2e-3  # of a step
_FLOAT_NOISE = 1e-6  # of the ramp's end: some ten roundings in float32
_MOST_MISMATCHES = 0.005  # values so close to a tie that they may round either way


def _refusal(hook: nn.Module, quantizer: Quantizer, why: str) -> InputError:
    return InputError(f"The hook {type(hook).__name__} on {quantizer.site.name} cannot be exported: {why}.")


def _response(hook: nn.Module, quantizer: Quantizer) -> tuple[Array, Array]:
    reach = _REACH * max(-quantizer.site.low, quantizer.site.high)
    ramp = torch.linspace(-reach, reach, _PROBES, device=quantizer.ends.device)
    try:
        with torch.no_grad():
            return ramp.cpu().numpy(), hook(ramp.clone()).float().cpu().numpy().reshape(_PROBES)
    except Exception as error:  # the user's code may raise anything
        raise _refusal(
            hook, quantizer, "it does not treat all values alike. Give it one setting for the whole tensor"
        ) from error


def clip_of(quantizer: Quantizer) -> tuple[float, float]:
    """The limits to which an activation's preprocessing hook clips. Any other kind of hook is refused."""
    if quantizer.preprocess is None:
        return -np.inf, np.inf
    ramp, found = _response(quantizer.preprocess, quantizer)
    middle, slack = np.flatnonzero(np.abs(found - ramp) <= _FLOAT_NOISE * ramp[-1]), 10 * _FLOAT_NOISE * ramp[-1]
    low, high = float(found[0]), float(found[-1])
    if not len(middle) or np.abs(found - ramp.clip(low, high)).max() > slack:
        raise _refusal(quantizer.preprocess, quantizer, "integer kernels can only clip an activation. Make it a clip")
    return -np.inf if low <= ramp[0] + slack else low, np.inf if high >= ramp[-1] - slack else high


def activation_qparams_of(quantizer: Quantizer) -> tuple[QParams, float, float]:
    """The quantization parameters and the limits of the hook that replaces an activation's quantizer."""
    assert quantizer.replacement is not None
    (ramp, found), form = _response(quantizer.replacement, quantizer), quantizer.format
    low, high = float(found.min()), float(found.max())
    levels = 1 + int(np.count_nonzero(np.abs(np.diff(found)) > _FLOAT_NOISE * ramp[-1]))
    scale = (high - low) / max(levels - 1, 1)
    zero_point = form.middle if form.symmetric else form.lowest - min(round(low / (scale or 1)), 0)
    if scale > 0 and form.lowest <= zero_point <= form.highest and _is_allowed(np.asarray(scale, np.float32), form):
        qparams = QParams(form, np.asarray(scale, np.float32), np.asarray(zero_point, form.dtype))
        errors = np.abs(qparams.dequantize(qparams.quantize(ramp.clip(low, high))) - found)
        if np.mean(errors > _TOLERANCE * scale) < _MOST_MISMATCHES:
            return qparams, low, high
    why = f"it must round to the nearest of evenly spaced values that {form.name} holds on this target"
    raise _refusal(quantizer.replacement, quantizer, why)


def _is_allowed(scale: Array, form: Format) -> Array | bool:
    return not form.power_of_two or np.frexp(scale)[0] == 0.5


def weight_qparams_of(quantizer: Quantizer, layer: Layer, weights: Array) -> QParams:
    """Quantization parameters that represent a hook's weights exactly."""
    assert quantizer.replacement is not None
    form = quantizer.format
    peaks = form.reduce(np.maximum, np.abs(weights))
    scale, zeros = np.where(peaks > 0, 0, EMPTY_RANGE_SCALE).astype(np.float32), np.zeros(peaks.shape, form.dtype)
    for largest in range(form.highest + 1, 0, -1):  # the finest first, since it leaves the bias most room
        trial = QParams(form, np.asarray(np.maximum(peaks / largest, 1e-30), np.float32), zeros)
        errors = form.reduce(np.maximum, np.abs(trial.dequantize(trial.quantize(weights)) - weights))
        fits = (errors <= _TOLERANCE * trial.scale) & _is_allowed(trial.scale, form)
        scale = np.where((scale == 0) & fits, trial.scale, scale)
    if not scale.all() or not form.symmetric:
        raise _refusal(
            quantizer.replacement, quantizer, f"its weights must be integer multiples of a scale, within {form.name}"
        )
    return _unsigned_if_saturating(QParams(form, scale, zeros), layer, weights)


def _unsigned_if_saturating(qparams: QParams, layer: Layer, weights: Array) -> QParams:
    """Switch to uint8 if pairs of weights would saturate the int8 kernel, since trained values must not change."""
    form, codes = qparams.format, qparams.quantize(weights)
    limit = form.pair_limit
    if limit is None or worst_pair(layer.in_pairs(codes, by_position=form.pairs_by_position)).max() <= limit:
        return qparams
    return QParams(
        replace(form, signed=False, pair_limit=None), qparams.scale, np.full(qparams.scale.shape, 128, np.uint8)
    )
