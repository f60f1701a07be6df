"""Pair the layers of a float graph with those of its quantized counterpart."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from bittrue._backends.backend import Backend
from bittrue._execution.session import Optimization
from bittrue._graph.core.access import name_of
from bittrue._graph.patterns.activations import distinguishable_range
from bittrue._graph.patterns.clamps import clamp_limits, clamps_after, past_clamps
from bittrue._graph.patterns.layers import Layer, all_layers
from bittrue._numerics.formats import QParams
from bittrue._plan.plan import Mode, Origin, Role, State
from bittrue._support.arrays import Array
from bittrue._writers.onnx.probe import probe


@dataclass(frozen=True)
class LayerPair:
    layer: Layer  # of the float graph
    counterpart: str  # the tensor of the quantized graph that stands for its result
    qparams: QParams | None  # of that tensor
    format: str
    rescaled: bool = False  # by a factor for each channel, as equalization does
    saturates: bool = False  # on x86 without VNNI

    @property
    def result(self) -> ir.Value:
        return result_of(self.layer)

    @property
    def limits(self) -> tuple[Array, Array]:
        low, high = np.asarray(-np.inf, np.float32), np.asarray(np.inf, np.float32)
        for limits in filter(None, map(clamp_limits, clamps_after(self.layer.output))):
            low, high = np.clip(low, *limits), np.clip(high, *limits)
        return low, np.asarray(np.inf, np.float32) if self.rescaled else high

    def is_harmlessly_clipped(self, wanted: Array, actual: Array) -> Array:
        """Which values are clipped only where the next activation saturates, so that it is no error."""
        if self.qparams is None:
            return np.zeros(wanted.shape, bool)
        (bottom, top), bits, slack = self.qparams.bounds(), self.qparams.format.bits, self.qparams.scale / 2
        low, high = distinguishable_range(self.result, lambda _: bits)
        is_cut = ((wanted < low) & (actual < bottom + slack)) | ((wanted > high) & (actual > top - slack))
        return np.asarray(is_cut & ~is_cut.all())  # some values must be left to show


@dataclass(frozen=True)
class Pairing:
    reference: ir.Model
    quantized: ir.Model
    optimization: Optimization
    pairs: list[LayerPair]
    # The float graph with one layer quantized, given each result's gains by channel; None if nothing of it is.
    isolate: Callable[[LayerPair, Mapping[str, Array]], ir.Model | None]


def result_of(layer: Layer) -> ir.Value:
    """A layer's output after its Relu or Clip."""
    return past_clamps(layer.output)


def _tensors_by_layer(state: State) -> dict[str, list[str]]:
    """The quantized tensors attributed to each layer: its weight, its output, and an input that no layer wrote."""
    specs, layers = state.plan.specs, all_layers(state.model)
    owner = {name: spec.sources[0] if spec.origin is Origin.SHARED else name for name, spec in specs.items()}
    claims: dict[str, str] = {}
    for value, layer in [*((result_of(layer), layer) for layer in layers), *((layer.input, layer) for layer in layers)]:
        if name_of(value) in owner:
            claims.setdefault(owner[name_of(value)], layer.name)
    found = defaultdict(list, {layer.name: [name_of(layer.weight)] * (layer.weight.name in specs) for layer in layers})
    for name, spec in specs.items():
        if spec.role is Role.ACTIVATION and spec.origin is not Origin.FIXED and owner[name] in claims:
            found[claims[owner[name]]].append(name)
    return dict(found)


def pair_state(state: State, backend: Backend) -> Pairing:
    """Pair a run's layers. Its own float graph is the reference, since equalization has rescaled it."""
    plan, tensors, pairs = state.plan, _tensors_by_layer(state), []
    for layer in all_layers(state.model):
        name, weight = name_of(result_of(layer)), plan.specs.get(name_of(layer.weight))
        source = (
            plan.reading(name_of(layer.input), layer.name).format.name
            if plan.mode(layer.name) is Mode.INTEGER
            else "float"
        )
        source = "dynamic" if plan.mode(layer.name) is Mode.DYNAMIC else source
        qparams = plan.specs[name].qparams if name in plan.specs else None
        pairs.append(LayerPair(layer, name, qparams, f"{weight.format.name if weight else 'float'} x {source}"))
    quantized = backend.lower(state, [pair.counterpart for pair in pairs])
    return Pairing(
        state.model,
        quantized,
        backend.optimization,
        pairs,
        lambda pair, _: probe(state, own) if (own := tensors[pair.layer.name]) else None,
    )
