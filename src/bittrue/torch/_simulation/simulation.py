"""The quantizers of one prepared module, and the calls at which they act."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from bittrue._readers.pytorch.module import as_tensors, call_arguments, evaluating
from bittrue._support.arrays import Tensors
from bittrue.torch._calls.scopes import CallRouter, Function, Key, Scope
from bittrue.torch._calls.trace import tensors_in
from bittrue.torch._quantizers.quantizer import Quantizer
from bittrue.torch._quantizers.weights import Norm, WeightQuantizer
from bittrue.torch._simulation.float_source import FloatSource
from bittrue.torch._simulation.operations import LayerCall, QuantizedCall
from bittrue.torch._simulation.rescaling import Rescaling


class Simulation(CallRouter):
    """Routes each traced call to its `QuantizedCall`. The dicts' keys are names in the calibrated graph."""

    def __init__(self, origin: FloatSource, rescaling: Rescaling) -> None:
        super().__init__()
        self.origin, self.scopes, self.norms_frozen = origin, origin.trace.scopes, False
        self.learning_norms: dict[Norm, None] = {}  # those that have updated their statistics
        self.norms_are_fresh = True  # whether their statistics were measured after the last training step
        self.reset(rescaling)

    def reset(self, rescaling: Rescaling) -> None:
        self.rescaling = rescaling
        self.operations: dict[int, QuantizedCall] = {}  # by the number of the call
        self.layers: dict[str, tuple[int, LayerCall]] = {}  # by node, with the number of its call
        self.weights: dict[str, WeightQuantizer] = {}
        self.activations: dict[str, Quantizer] = {}  # by the tensor that each is applied to
        self.per_reader: dict[tuple[str, str], Quantizer] = {}  # by tensor and reading node
        self.paths: dict[str, Quantizer] = {}  # all of them, by their names in the module

    def freeze_norms(self, frozen: bool) -> None:
        self.norms_frozen = frozen
        for _, layer in self.layers.values():
            layer.norm_frozen = frozen

    def call(self, scope: Scope, key: Key, function: Function, arguments: Sequence[Any], keywords: Any) -> Any:
        operation = self.operations.get(scope.calls.get(key, -1))
        return function(*arguments, **keywords) if operation is None else operation(function, arguments, keywords)

    def run(self, module: nn.Module, forward: Function, arguments: Sequence[Any], keywords: Any) -> Any:
        if isinstance(module, Norm) and module.training and module.track_running_stats:
            if self.norms_frozen:
                with evaluating(module):
                    return forward(*arguments, **keywords)
            self.learning_norms[module], self.norms_are_fresh = None, False
        return forward(*arguments, **keywords)

    @contextmanager
    def observing(self) -> Iterator[None]:
        """Within the block, quantizers keep their inputs' extremes, and weight quantizers what they would export."""
        for quantizer in self.paths.values():
            quantizer.seen = []
        try:
            yield
        finally:
            for quantizer in self.paths.values():
                quantizer.seen = None
            for quantizer in self.weights.values():
                quantizer.exported = None


@torch.no_grad()
def evaluate(module: nn.Module, feeds: Tensors) -> list[Tensor]:
    """The module's outputs in eval mode. Forward hooks on the module itself run, as they do in the export."""
    arguments, keywords = call_arguments(module, as_tensors(module, feeds))
    with evaluating(module):
        return tensors_in(module(*arguments, **keywords))
