"""Error-compensated rounding (GPTQ): round each layer's weights so that their errors cancel on its real inputs."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from bittrue._fitting.biases import with_estimated_bias
from bittrue._fitting.calibration.covariances import DrawnPatches, draw_patches
from bittrue._fitting.calibration.sequential import SequentialPass
from bittrue._fitting.context import Context
from bittrue._fitting.layer_rounding import MeasuredInputs, RoundedLayer, column_blocks, measure_inputs, round_layer
from bittrue._fitting.weights import layer_specs
from bittrue._graph.core.access import name_of
from bittrue._graph.core.serial import is_huge
from bittrue._graph.patterns.layers import Layer
from bittrue._graph.patterns.residuals import residual_streams
from bittrue._plan.plan import Mode, Plan, Spec, State
from bittrue._steps.step import Step
from bittrue._support.files.mapping import release
from bittrue._support.process.threads import parallel_map

# These three were tried on the benchmark's classifiers and transformers, at eight bits and at four.
_WIDEST_BLOCK = 600  # inputs that share a covariance matrix
_PATCHES_PER_INPUT = 64
_REFITTING_PATCHES = 2.5  # times the recipe's number, for a refitted layer; gains 0.6 dB on int4 MobileNetV1-0.25
# From this width on, a layer's rounding hardly changes the next one's inputs, so all patches are drawn in one pass.
_FINE_BITS = 8
# For narrow weights that multiply tokens. It was chosen on SmolLM2-135M and checked on DistilGPT2, by the KL on kinds
# of text that the calibration lacked. With GPTQ's usual damping, the weights fit the calibration text and no other.
_TOKEN_DAMPING = 0.15
_WIDEST_TOKEN_BLOCK = 2048


def compensate_rounding(state: State, context: Context) -> State:
    layers, specs = state.quantized_layers(), state.plan.specs
    if not layers:
        return state
    if is_huge(state.model) or any(specs[name_of(layer.weight)].format.bits < _FINE_BITS for layer in layers):
        return _LayerByLayer(state, layers, context).run()
    walk, settings = SequentialPass(state, context.backend, context.samples), context.recipe.steps.rounding
    drawn = draw_patches(walk, layers, [_patch_count(one, context) for one in layers], context.seed, context.progress)

    def round_alone(pair: tuple[Layer, DrawnPatches]) -> RoundedLayer | None:
        layer, spec = pair[0], specs[name_of(pair[0].weight)]
        return round_layer(
            layer,
            spec,
            measure_inputs(layer, column_blocks(layer, spec, _WIDEST_BLOCK), pair[1]),
            settings.damping,
            map,
        )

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
        self._last: dict[object, MeasuredInputs] = {}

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
        rounded = round_layer(layer, self._spec(layer), self._last[key], damping, parallel_map)
        return _stored(plan, layer, rounded, self._state, self._context, stored.scale)

    def _measure(self, layer: Layer, step: float) -> MeasuredInputs:
        context, on_tokens = self._context, layer.name in self._on_tokens
        blocks = column_blocks(layer, self._spec(layer), _WIDEST_TOKEN_BLOCK if on_tokens else _WIDEST_BLOCK)
        count = _patch_count(layer, context)
        # An output head of 8 bits may also serve as the embedding, which a refit would spoil.
        if (exact := self._exact if on_tokens or not layer.works_on_rows else None) is not None:
            count = int(_REFITTING_PATCHES * context.recipe.steps.rounding.patches)

        def draw(walk: SequentialPass) -> DrawnPatches:
            residual = self._residuals.get(layer.name)
            return draw_patches(walk, [layer], [count], context.seed, context.progress, residual)[0]

        patches, floats = draw(self._walk), None if exact is None else draw(exact).chunks
        if floats is not None and step != 1:
            floats = (np.divide(chunk, np.float32(step), out=chunk) for chunk in floats)
        return measure_inputs(layer, blocks, patches, floats)


def _patch_count(layer: Layer, context: Context) -> int:
    return min(context.recipe.steps.rounding.patches, _PATCHES_PER_INPUT * layer.weights.size // layer.output_channels)


def _stored(
    plan: Plan, layer: Layer, rounded: RoundedLayer | None, state: State, context: Context, step: float = 1
) -> Plan:
    if rounded is None:
        return plan
    plan = plan.with_specs(layer_specs(layer, plan, rounded.qparams, rounded.codes))
    input_error = None if rounded.mean_error is None else rounded.mean_error * step
    return with_estimated_bias(plan, layer, state.statistics, input_error) if context.corrects_biases else plan


STEP = Step("rounding", "Rounding weights", compensate_rounding, ("standard", "max"))
