"""Clipping search: choose the ranges of the noisiest activations by the error at the model's outputs.

A tensor's own error does not show whether its extremes matter. Those of silence in a spectrogram, say, do not.
"""

from dataclasses import replace

import numpy as np

from bittrue._fitting.context import Context
from bittrue._fitting.plan_edits import with_qparams
from bittrue._fitting.wide_layers import is_mostly_wide
from bittrue._guard.guard import harms_a_sample
from bittrue._guard.noise import NoiseMeter, mean_ratios
from bittrue._guard.sensitivity import ROUNDING_GAIN_DB, Bisection, TensorGroup, tensor_groups, worst_sqnr
from bittrue._numerics.formats import fit_qparams
from bittrue._numerics.metrics import noise_ratio
from bittrue._plan.plan import Mode, Role, State
from bittrue._steps.step import Step
from bittrue._support.arrays import Array
from bittrue._writers.onnx.probe import probe

# Tried on the benchmark, where GTCRN gains most from this step, and on DS-CNN.
_ACCURATE_DB = 30.0  # above this SQNR the step is skipped, except on integer-only targets
_MOST_SAMPLES = 128  # the extremes are rare, so the search needs many
_LEAST_SHARE_DB = 5.0  # only a tensor that causes a third of the noise is searched
_SHRINKING = 0.85  # of an end of the range, per move
_LEAST_GAIN = 1.03  # by which a move must divide the noise
_HARMLESS = noise_ratio(40)  # changes of an output's noise under this are ignored


def clip_by_output_error(state: State, context: Context) -> State:
    # Inputs over tokens get dynamic ranges instead, where the target has those.
    tokens = {
        layer.input.name
        for layer in state.quantized_layers()
        if layer.works_on_rows and Mode.DYNAMIC in context.constraints.target.modes
    }
    activations = [
        group
        for group in tensor_groups(state.plan)[0]
        if state.plan.specs[group[0]].role is Role.ACTIVATION and tokens.isdisjoint(group)
    ]
    if not activations or is_mostly_wide(state.model, context) or not (scan := context.scan(state)).meter.has_signal:
        return state
    weights = [(name,) for name, spec in state.plan.specs.items() if spec.role is Role.WEIGHT]
    search = Bisection(scan, activations, context.watched)
    rest = Bisection(scan, weights, context.watched, ROUNDING_GAIN_DB)
    if not search.remove_below(worst_sqnr(search.remaining() + rest.remaining()) + _LEAST_SHARE_DB):
        return state
    meter = NoiseMeter(state.model, context.watched, context.samples.few(_MOST_SAMPLES), context.seed)
    for group in context.progress.track(search.sensitive, "Searching ranges", len(search.sensitive)):
        qparams = state.plan.specs[group[0]].fitted
        ends = _best_range(state, meter, group, frames=context.samples.is_stream)
        if ends != tuple(map(float, qparams.bounds())):
            state = with_qparams(state, group[0], fit_qparams(qparams.format, *ends))
    return state


def _best_range(state: State, meter: NoiseMeter, group: TensorGroup, *, frames: bool) -> tuple[float, float]:
    """Shrink the range while the error falls and no sample is harmed. A stream's `frames` skip the second test."""
    specs = state.plan.specs
    form, (low, high) = specs[group[0]].format, map(float, specs[group[0]].fitted.bounds())

    def errors(ends: tuple[float, float]) -> Array:
        plan = state.plan.with_specs({name: replace(specs[name], qparams=fit_qparams(form, *ends)) for name in group})
        return meter.by_sample(probe(replace(state, plan=plan), group), "float")

    unclipped = errors((low, high))
    best, least = (low, high), mean_ratios(unclipped)

    def gains(*ends: float) -> bool:
        nonlocal best, least
        if ends[0] < low or ends[1] > high:
            return False
        found = errors((ends[0], ends[1]))
        if not _improves(mean_ratios(found), least) or (not frames and harms_a_sample(unclipped, found)):
            return False
        best, least = (ends[0], ends[1]), mean_ratios(found)
        return True

    step = 0.5 if form.power_of_two else _SHRINKING
    moves = [(step, step)] if form.symmetric else [(step, 1.0)] * (low < 0) + [(1.0, step)] * (high > 0)
    for lower, upper in moves:
        # Take double moves while they gain, and then a single one to either side of the best.
        while gains(best[0] * lower**2, best[1] * upper**2):
            pass
        if not gains(best[0] * lower, best[1] * upper):
            gains(best[0] / lower, best[1] / upper)
    return best


def _improves(after: Array, before: Array) -> bool:
    """Whether the mean falls and the outputs gain decibels in sum, so that no accurate one pays for a hopeless one."""
    balance = np.log(np.maximum(after, _HARMLESS) / np.maximum(before, _HARMLESS)).sum()
    return bool(after.mean() * _LEAST_GAIN < before.mean() and balance <= 0)


def _enough_db(context: Context, meter: NoiseMeter) -> float:
    return context.recipe.steps.clipping.sqnr or (
        _ACCURATE_DB if context.constraints.target.has_cheap_float else np.inf
    )


STEP = Step("clipping", "Clipping ranges", clip_by_output_error, ("standard", "max"), enough_db=_enough_db, scans=True)
