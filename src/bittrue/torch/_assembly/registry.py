"""Create quantizers and register them in the user's module, so that its `state_dict` only gains keys."""

from collections.abc import Iterator
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from bittrue._plan.plan import Spec
from bittrue._readers.pytorch.module import device_of
from bittrue._support.arrays import Array
from bittrue.torch._quantizers.hooks import Site
from bittrue.torch._quantizers.quantizer import Quantizer
from bittrue.torch._simulation.float_source import QuantizerSettings
from bittrue.torch._simulation.operations import BufferRef, QuantizedCall
from bittrue.torch._simulation.simulation import Simulation

CONTAINER = "quantizers"
_Quantizer = TypeVar("_Quantizer", bound=Quantizer)


class QuantizerContainer(nn.Module):
    """Holds the quantizers and buffers that belong to no single layer."""

    def forward(self, x: Tensor) -> Tensor:
        """The identity, in case the user's `forward` runs all of its module's children."""
        return x


class SequenceOfModules(dict[str, nn.Module | None]):
    """An `nn.Sequential`'s children, with the container hidden from `len` and `values`, so that it is not run."""

    def values(self) -> Iterator[nn.Module | None]:  # type: ignore[override]
        return iter([module for name, module in self.items() if name != CONTAINER])

    def __len__(self) -> int:
        return super().__len__() - (CONTAINER in self)


class QuantizerRegistry:
    def __init__(self, module: nn.Module, simulation: Simulation, earlier: dict[str, Quantizer]) -> None:
        """Quantizers take over the parameters and hooks of `earlier` ones, which an optimizer may already have."""
        self.module, self.simulation, self._earlier, self._container = module, simulation, earlier, QuantizerContainer()
        calls = simulation.origin.trace.calls
        self.numbers = {node: number for number, call in enumerate(calls) for node in call.nodes}
        self._dtype = next((one.dtype for one in module.parameters() if one.is_floating_point()), torch.float32)
        for path in earlier:
            owner, _, name = path.rpartition(".")
            delattr(module.get_submodule(owner), name)
        if isinstance(module, nn.Sequential):
            module._modules = SequenceOfModules(module._modules.items())  # type: ignore[assignment]
        module._modules[CONTAINER] = self._container.train(module.training)

    def operation(self, number: int) -> QuantizedCall:
        return self.simulation.operations.setdefault(number, QuantizedCall())

    def add(
        self, kind: type[_Quantizer], name: str, spec: Spec, style: QuantizerSettings, layer: str | None = None
    ) -> _Quantizer:
        """Create and register a quantizer. It stays on the CPU until `place` moves it."""
        path = f"{CONTAINER}.{self._unused_name(name)}" if layer is None else f"{layer}.weight_quantizer"
        low, high = spec.fitted.bounds()
        site, earlier = Site(name, spec.format.bits, float(np.min(low)), float(np.max(high))), self._earlier.get(path)
        if earlier is None:
            hooks: list[Any] = [factory and factory(site) for factory in (style.preprocess, style.replacement)]
        else:
            hooks = [earlier.preprocess, earlier.replacement]
        quantizer = kind(site, spec.fitted, style.estimator, *hooks)
        if earlier is not None and earlier.stretch is not None and quantizer.stretch is not None:
            earlier.stretch.data, quantizer.stretch = quantizer.stretch.data, earlier.stretch
        owner, _, attribute = path.rpartition(".")
        self.module.get_submodule(owner).add_module(attribute, quantizer)
        self.simulation.paths[path] = quantizer.train(self.module.training)
        return quantizer

    def place(self, quantizer: Quantizer) -> None:
        quantizer.to(device_of(self.module), self._dtype)

    def add_buffer(self, name: str, array: Array) -> BufferRef:
        self._container.register_buffer(
            name := self._unused_name(name), torch.tensor(array, dtype=self._dtype, device=device_of(self.module))
        )
        return BufferRef(self._container, name)

    def _unused_name(self, name: str) -> str:
        name = name.replace(".", "_")
        while hasattr(self._container, name):
            name += "_"
        return name
