"""Set the ranges of the noisiest tensors by the error at the outputs.

A tensor's own error cannot tell whether its extremes matter. Those of silence in a spectrogram, say, do not.
"""

from dataclasses import replace

import numpy as np

from bittrue._fitting.context import Context
from bittrue._fitting.edits import with_qparams
from bittrue._fitting.wide_layers import is_mostly_wide
from bittrue._guard.guard import harms_a_sample
from bittrue._guard.noise import NoiseMeter, mean_ratios
from bittrue._guard.sensitivity import WEIGHT_RELIEF_DB, Bisection, TensorGroup, decibels, tensor_groups
from bittrue._numerics.formats import fit_qparams
from bittrue._plan.plan import Mode, Role, State
from bittrue._steps.step import Step
from bittrue._support.arrays import Array
from bittrue._writers.onnx.probe import probe

# Tried on the benchmark, where GTCRN gains most from this step, and on DS-CNN.
_ACCURATE_DB = 30.0
_MOST_SAMPLES = 128  # the extremes are rare, so the search needs many
_LEAST_SHARE_DB = 5.0  # a third of the noise
_SHRINKING = 0.85
_LEAST_GAIN = 1.03
_HARMLESS = 1e-4


def clip_by_output_error(state: State, context: Context) -> State:
    assert context.calibration is not None
    # A dynamic range is the cure for these, where the target has one.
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
    search, rest = (
        Bisection(scan, activations, context.watched),
        Bisection(scan, weights, context.watched, WEIGHT_RELIEF_DB),
    )
    if not search.remove_below(decibels(search.remaining() + rest.remaining()) + _LEAST_SHARE_DB):
        return state
    meter = NoiseMeter(state.model, context.watched, context.calibration.few(_MOST_SAMPLES), context.seed)
    for group in context.progress.track(search.sensitive, "Searching ranges", len(search.sensitive)):
        qparams = state.plan.specs[group[0]].fitted
        if (ends := _best_range(state, meter, group, frames=context.calibration.is_stream)) != tuple(
            map(float, qparams.bounds())
        ):
            state = with_qparams(state, group[0], fit_qparams(qparams.format, *ends))
    return state


def _best_range(state: State, meter: NoiseMeter, group: TensorGroup, *, frames: bool) -> tuple[float, float]:
    """The mean must not gain by giving up a rare sample. A stream's single frames say too little for that."""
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
        # Double strides while they gain, and then a single one to either side of the best.
        while gains(best[0] * lower**2, best[1] * upper**2):
            pass
        if not gains(best[0] * lower, best[1] * upper):
            gains(best[0] / lower, best[1] / upper)
    return best


def _improves(after: Array, before: Array) -> bool:
    """By the mean alone, an accurate output would give up many decibels for a hopeless one to gain few."""
    balance = np.log(np.maximum(after, _HARMLESS) / np.maximum(before, _HARMLESS)).sum()
    return bool(after.mean() * _LEAST_GAIN < before.mean() and balance <= 0)


def _enough_db(context: Context, meter: NoiseMeter) -> float:
    return context.recipe.steps.clipping.sqnr or (np.inf if context.constraints.target.integer_only else _ACCURATE_DB)


STEP = Step("clipping", "Clipping ranges", clip_by_output_error, ("standard", "max"), enough_db=_enough_db)
