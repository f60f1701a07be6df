"""SSD equalization (Meller et al., "Same, Same But Different"): measure four sets of factors per pair of layers."""

from dataclasses import replace

import numpy as np
import onnx_ir as ir

from bittrue._data.samples.samples import Samples
from bittrue._data.sources.columns import Spool
from bittrue._execution.pieces import PieceRunner, cut_piece
from bittrue._execution.running import run_batch
from bittrue._execution.taps import Tapped, Taps
from bittrue._fitting.context import Context
from bittrue._fitting.plan import fit_plan
from bittrue._fitting.weights import fit_weights
from bittrue._graph.core.access import name_of
from bittrue._graph.core.editing import Editor
from bittrue._graph.core.extract import ancestors, places
from bittrue._graph.patterns.coupled_channels import EqualizationGroup, find_equalization_groups
from bittrue._graph.patterns.layers import Layer, all_layers
from bittrue._numerics.ranges import choose_qparams
from bittrue._numerics.statistics import Sketch, TensorStatistics
from bittrue._plan.plan import Origin, Plan, State
from bittrue._steps.equalization.groups import adjustable_groups, bound_channels, factor_limits
from bittrue._steps.equalization.rescaling import rescale
from bittrue._steps.step import Step
from bittrue._support.arrays import Array
from bittrue._support.process.progress import Progress
from bittrue._writers.onnx.probe import probe

_TINY = 1e-8
_QUIETEST_ACTIVATION = 0.01  # floor for a channel's peak; heuristic, as are the limits in `candidate_factors`


def equalize_pairs(state: State, context: Context) -> State:
    settings, model = context.recipe.steps.ssd, state.model.clone()
    samples, editor = context.samples.few(settings.samples), Editor(model)
    pairs = [pair for pair in adjustable_groups(model, state.plan) if _is_pair(pair, model)]
    limits = {pair: factor_limits(pair, state) for pair in pairs if not bound_channels(pair, state.plan, context).any()}
    applied = {pair: np.ones(pair.channels) for pair in limits}
    changed = False
    for _ in range(settings.iterations):
        settled = True
        for pair, (low, high) in context.progress.track(limits.items(), "Equalizing pairs", len(limits)):
            trial = _Trial(model, pair, samples, state.plan, context)
            candidates = [factors.clip(low / applied[pair], high / applied[pair]) for factors in trial.candidates()]
            losses = [trial.loss(factors) for factors in candidates]
            if losses and min(losses) < settings.threshold * trial.loss(np.ones(pair.channels)):
                best = candidates[int(np.argmin(losses))]
                rescale(editor, pair, best)
                applied[pair] *= best
                changed, settled = True, False
        if settled:
            break
    return fit_plan(State(model, Plan(fallbacks=state.plan.fallbacks)), context) if changed else state


def _is_pair(group: EqualizationGroup, model: ir.Model) -> bool:
    """Whether one layer writes the group's channels, and only layers read them."""
    if len(group.sources) != 1 or not group.sinks or group.open_sinks or group.open_sources:
        return False
    source = group.sources[0]
    if any(layer.node.graph is not model.graph for layer in (source, *group.sinks)):
        return False
    between = ancestors(places(model.graph), [sink.input for sink in group.sinks], [source.output])
    return all(node.outputs[0] in group.axes for node in between)


class _Trial:
    """A pair of layers cut out of the model, with its inputs there. Each loss is measured on a copy."""

    def __init__(
        self, model: ir.Model, pair: EqualizationGroup, samples: Samples, plan: Plan, context: Context
    ) -> None:
        self._pair, self._plan, self._context = pair, plan, context
        source, outputs = pair.sources[0], [sink.output for sink in pair.sinks]
        name, taps, spool = name_of(source.input), Taps(model, [name_of(source.input)]), Spool()
        for arrays in samples.map(lambda batch: run_batch(taps.run, batch)[name], Progress(), ""):
            for array in arrays:
                if array.size and np.isfinite(array).all():
                    spool.append(array)
        self._given, self._rows = {name: spool}, range(len(spool))
        if self._rows:
            nodes = ancestors(places(model.graph), outputs, [source.input])
            self._piece = cut_piece(model, nodes, outputs, self._given)
            self._wanted = PieceRunner(self._piece, "float").store(self._given, self._rows)

    def candidates(self) -> list[Array]:
        pair, source = self._pair, self._pair.sources[0]
        if not self._rows:
            return []
        first = np.abs(source.to_matrix(source.weights)).max(axis=2).ravel()
        second = np.max([_input_peaks(sink, pair.channels) for sink in pair.sinks], axis=0)
        name, axis = name_of(pair.sinks[0].input), pair.sinks[0].channel_axis
        seen = [found[name] for found in self._observe(self._piece, {name: axis})]
        peaks = np.mean([np.maximum(one.high, -one.low).reshape(pair.channels, -1).max(axis=1) for one in seen], axis=0)
        return candidate_factors(first, second, peaks, self._context.recipe.steps.ssd.channel_ratio)

    def loss(self, factors: Array) -> float:
        """The mean squared error of the pair's outputs, with its ranges and weights fitted afresh."""
        piece, plan = self._piece.clone(), self._plan
        pair = next(found for found in find_equalization_groups(piece) if found.sources and found.sinks)
        rescale(Editor(piece), pair, factors)
        layers = all_layers(piece)
        inputs = [name for name in dict.fromkeys(name_of(layer.input) for layer in layers) if name in plan.specs]
        inputs = [name for name in inputs if plan.specs[name].origin not in (Origin.FIXED, Origin.GIVEN)]
        seen = self._observe(piece, dict.fromkeys(inputs))
        for name in inputs:
            spec = plan.specs[name]
            qparams = choose_qparams(TensorStatistics.of([found[name] for found in seen]), spec.format, spec.method)
            plan = plan.with_specs({name: replace(spec, qparams=qparams)})
        fitted = fit_weights(State(piece, replace(plan, corrections={})), self._context)
        runner = PieceRunner(probe(fitted, [*inputs, *(name_of(layer.weight) for layer in layers)]), "float")

        def errors(row: int, actual: Tapped) -> list[float]:
            return [np.square(actual[name][0] - wanted[row]).mean() for name, wanted in self._wanted.items()]

        return float(np.mean(list(runner.map(self._given, self._rows, errors))))

    def _observe(self, piece: ir.Model, axes: dict[str, int | None]) -> list[dict[str, Sketch]]:
        def describe(row: int, tapped: Tapped) -> dict[str, Sketch]:
            return {name: Sketch.of(arrays[0], axes[name]) for name, arrays in tapped.items()}

        return list(PieceRunner(piece, "float", axes).map(self._given, self._rows, describe))


def candidate_factors(first: Array, second: Array, activations: Array, channel_ratio: float) -> list[Array]:
    """Four sets of factors, from each channel's largest weight in the first and the second layer, and its peak."""

    def room(peaks: Array) -> Array:
        floored = np.maximum(peaks, channel_ratio * peaks.max())
        return np.asarray((floored.max() + _TINY) / (floored + _TINY))

    writing, reading, between = room(first), room(second), room(np.maximum(activations, _QUIETEST_ACTIVATION))
    two_step = np.minimum(np.minimum(writing, between) / reading, 8)
    return [
        np.sqrt((second + _TINY) / (first + _TINY)).clip(0.1, 10),
        np.minimum(writing, between),
        (two_step / two_step.min()).clip(1, 2),
        np.sqrt(between * np.sqrt(writing / reading)).clip(1, 2),
    ]


def _input_peaks(layer: Layer, channels: int) -> Array:
    peaks = layer.by_channel(np.abs(layer.weights)).max(axis=(1, 2))
    return np.asarray(peaks.reshape(channels, -1).max(axis=1))


STEP = Step("ssd", "Equalizing pairs", equalize_pairs, (), once_per_search=True)
