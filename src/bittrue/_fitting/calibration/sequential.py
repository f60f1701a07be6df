"""Go through the quantized graph layer by layer, and refit each layer to the inputs that it actually gets."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

import onnx_ir as ir

from bittrue._backends.backend import Backend
from bittrue._data.samples.samples import Samples
from bittrue._fitting.calibration.piecewise import PiecewiseExecutor
from bittrue._graph.core.access import constant, input_at, name_of, values_by_name
from bittrue._graph.core.traits import Trait, has
from bittrue._graph.patterns.layers import Layer
from bittrue._plan.plan import Plan, State
from bittrue._support.arrays import Array
from bittrue._support.files.mapping import release
from bittrue._support.process.progress import Progress

_Value = TypeVar("_Value")


@dataclass(frozen=True)
class StoredTensor:
    """A tensor as the graph stores it: real = (stored - zero_point) * scale. Integers are cheaper to process."""

    node: ir.Node
    value: ir.Value
    scale: float = 1.0
    zero_point: int = 0


class SequentialPass:
    """Layers must be read in execution order, and each only once."""

    def __init__(self, state: State, backend: Backend, samples: Samples, watched: Sequence[str] = ()) -> None:
        self._state = state
        self._lowering = backend.lowering(state, watched)
        self._values = values_by_name(self._lowering.model)
        self._executor = PiecewiseExecutor(self._lowering.model, samples, backend.optimization)
        self.batches = len(self._executor)

    def stored(self, layer: Layer, watched: str | None = None) -> StoredTensor:
        """The stored form of the layer's input, or of a watched tensor after the layer."""
        node = self._lowering.nodes[layer.name]
        value = node.inputs[0] if watched is None else self._values[watched]
        assert value is not None
        dq = value.producer()
        placement = self._state.plan.nodes.get(layer.name)  # none in the float graph
        padded = watched is None and placement is not None and placement.padding
        if dq is not None and has(dq, Trait.DEQUANTIZES) and value.graph is self._lowering.model.graph:
            codes, scale, zero_point = (dq.inputs[0], constant(dq.inputs[1]), constant(input_at(dq, 2)))
            if padded and codes is not None and (pad := codes.producer()) is not None:
                codes = pad.inputs[0]
            if codes is not None and scale is not None and zero_point is not None and scale.size == 1:
                return StoredTensor(node, codes, scale.item(), zero_point.item())
        return StoredTensor(node, value)

    def read(
        self, tensors: Sequence[StoredTensor], work: Callable[[int, list[list[Array]]], _Value]
    ) -> Iterator[_Value]:
        """See `PiecewiseExecutor.read`. Consume all results before the next call."""
        return self._executor.read([(tensor.node, tensor.value) for tensor in tensors], work)

    def refit(
        self, layers: Sequence[Layer], fit: Callable[[Layer, Plan], Plan], progress: Progress, title: str
    ) -> State:
        """`fit` may change the integers and scales of the layer's weight, and its bias correction."""
        plan = self._state.plan
        for layer in progress.track(layers, title, len(layers)):
            plan = fit(layer, plan)
            release(layer.weights)
            self._lowering.update(map(name_of, filter(None, (layer.weight, layer.bias))), plan)
        return replace(self._state, plan=plan)
