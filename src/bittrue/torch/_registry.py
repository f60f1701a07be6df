"""Make quantizers, and give each a place in the user's module that only adds keys to its state_dict."""

from collections.abc import Iterator
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from bittrue._plan.plan import Spec
from bittrue._readers.pytorch.module import device_of
from bittrue._support.arrays import Array
from bittrue.torch._hooks import Site
from bittrue.torch._operations import Held, Operation
from bittrue.torch._origin import Style
from bittrue.torch._quantizers import Quantizer
from bittrue.torch._simulation import Simulation

HOLDER = "quantizers"
_Quantizer = TypeVar("_Quantizer", bound=Quantizer)


class Holder(nn.Module):
    """The quantizers that belong to no single layer."""

    def forward(self, x: Tensor) -> Tensor:
        """For a `forward` that runs all of its module's children."""
        return x


class SequenceOfModules(dict[str, nn.Module | None]):
    """The children of an `nn.Sequential`, which counts and runs the values. All else in PyTorch reads the items."""

    def values(self) -> Iterator[nn.Module | None]:  # type: ignore[override]
        return iter([module for name, module in self.items() if name != HOLDER])

    def __len__(self) -> int:
        return super().__len__() - (HOLDER in self)


class Registry:
    def __init__(self, module: nn.Module, simulation: Simulation, earlier: dict[str, Quantizer]) -> None:
        """Quantizers take over the parameters and hooks of `earlier` ones, which an optimizer may already have."""
        self.module, self.simulation, self._earlier, self._holder = module, simulation, earlier, Holder()
        calls = simulation.origin.trace.calls
        self.numbers = {node: number for number, call in enumerate(calls) for node in call.nodes}
        self._dtype = next((one.dtype for one in module.parameters() if one.is_floating_point()), torch.float32)
        for path in earlier:
            owner, _, name = path.rpartition(".")
            delattr(module.get_submodule(owner), name)
        if isinstance(module, nn.Sequential):
            module._modules = SequenceOfModules(module._modules.items())  # type: ignore[assignment]
        module._modules[HOLDER] = self._holder.train(module.training)

    def operation(self, number: int) -> Operation:
        return self.simulation.operations.setdefault(number, Operation())

    def add(self, kind: type[_Quantizer], name: str, spec: Spec, style: Style, layer: str | None = None) -> _Quantizer:
        """It is on the CPU until it is placed."""
        path = f"{HOLDER}.{self._free(name)}" if layer is None else f"{layer}.weight_quantizer"
        low, high = spec.fitted.bounds()
        site, earlier = Site(name, spec.format.bits, float(np.min(low)), float(np.max(high))), self._earlier.get(path)
        if earlier is None:
            hooks: list[Any] = [factory and factory(site) for factory in (style.preprocess, style.replacement)]
        else:
            hooks = [earlier.preprocess, earlier.replacement]
        quantizer = kind(site, spec.fitted, style.tracking, *hooks)
        if earlier is not None and earlier.stretch is not None and quantizer.stretch is not None:
            earlier.stretch.data, quantizer.stretch = quantizer.stretch.data, earlier.stretch
        owner, _, attribute = path.rpartition(".")
        self.module.get_submodule(owner).add_module(attribute, quantizer)
        self.simulation.paths[path] = quantizer.train(self.module.training)
        return quantizer

    def place(self, quantizer: Quantizer) -> None:
        quantizer.to(device_of(self.module), self._dtype)

    def hold(self, name: str, array: Array) -> Held:
        self._holder.register_buffer(
            name := self._free(name), torch.tensor(array, dtype=self._dtype, device=device_of(self.module))
        )
        return Held(self._holder, name)

    def _free(self, name: str) -> str:
        name = name.replace(".", "_")
        while hasattr(self._holder, name):
            name += "_"
        return name
