"""Set the ranges of the noisiest tensors by the error at the outputs.

A tensor's own error cannot tell whether its extremes matter. Those of silence in a spectrogram, say, do not.
"""

from dataclasses import replace

import numpy as np

from bittrue._evaluation.noise import NoiseMeter
from bittrue._evaluation.sensitivity import WEIGHT_RELIEF_DB, Search, Suspect, decibels, suspects_of
from bittrue._numerics.formats import fit_qparams
from bittrue._plan.plan import Mode, Role, State
from bittrue._steps.context import Context
from bittrue._steps.edits import with_qparams
from bittrue._support.arrays import Array
from bittrue._writers.probe import probe

_SCREENING_SAMPLES = 12
_MOST_SAMPLES = 128  # the extremes are rare, so the search needs many
_LEAST_SHARE_DB = 5.0  # a third of the noise
_SHRINKING = 0.85
_PATIENCE = 2
_LEAST_GAIN = 1.03
_HARMLESS = 1e-4


def clip_by_output_error(state: State, context: Context) -> State:
    assert context.calibration is not None
    # A dynamic range is the cure for these, where the target has one.
    tokens = {
        layer.input.name
        for layer in state.quantized_layers()
        if layer.works_on_rows and Mode.DYNAMIC in context.terms.target.modes
    }
    activations = tuple(
        one
        for one in suspects_of(state.plan)[0]
        if state.plan.specs[one[0]].role is Role.ACTIVATION and tokens.isdisjoint(one)
    )
    if not activations:
        return state
    screen = NoiseMeter(state.model, context.watched, context.calibration.few(_SCREENING_SAMPLES), context.seed)
    if not screen.has_signal:
        return state
    weights = tuple((name,) for name, spec in state.plan.specs.items() if spec.role is Role.WEIGHT)
    search, rest = Search(state, screen, activations, 0), Search(state, screen, weights, WEIGHT_RELIEF_DB)
    if not search.remove_below(decibels(search.remaining() + rest.remaining()) + _LEAST_SHARE_DB):
        return state
    meter = NoiseMeter(state.model, context.watched, context.calibration.few(_MOST_SAMPLES), context.seed)
    for suspect in search.fragile:
        qparams = state.plan.specs[suspect[0]].fitted
        if (ends := _best_range(state, meter, suspect)) != tuple(map(float, qparams.bounds())):
            state = with_qparams(state, suspect[0], fit_qparams(qparams.format, *ends))
    return state


def _best_range(state: State, meter: NoiseMeter, suspect: Suspect) -> tuple[float, float]:
    specs = state.plan.specs
    form, (low, high) = specs[suspect[0]].format, map(float, specs[suspect[0]].fitted.bounds())

    def errors(ends: tuple[float, float]) -> Array:
        plan = state.plan.with_specs({name: replace(specs[name], qparams=fit_qparams(form, *ends)) for name in suspect})
        return meter.measure(probe(replace(state, plan=plan), suspect), "float")

    best, least = (low, high), errors((low, high))
    step = 0.5 if form.power_of_two else _SHRINKING
    moves = [(step, step)] if form.symmetric else [(step, 1.0)] * (low < 0) + [(1.0, step)] * (high > 0)
    for lower, upper in moves:
        ends, misses = best, 0
        while misses < _PATIENCE:
            ends, misses = (ends[0] * lower, ends[1] * upper), misses + 1
            if _improves(found := errors(ends), least):
                best, least, misses = ends, found, 0
    return best


def _improves(after: Array, before: Array) -> bool:
    """By the mean alone, an accurate output would give up many decibels for a hopeless one to gain few."""
    balance = np.log(np.maximum(after, _HARMLESS) / np.maximum(before, _HARMLESS)).sum()
    return bool(after.mean() * _LEAST_GAIN < before.mean() and balance <= 0)
