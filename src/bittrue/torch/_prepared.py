"""The class that `prepare_qat` mixes into a copy of the user's module."""

import copy
import functools
import itertools
import types
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import nullcontext
from typing import Any, Self, cast

import torch
from torch import Tensor, nn

from bittrue._readers.pytorch.module import call_arguments, device_of, evaluating
from bittrue._support.errors import InputError
from bittrue.torch._assembly.registry import CONTAINER
from bittrue.torch._calls.scopes import CallRouter, ScopedForward, is_recomputing, never_compiled, run_module
from bittrue.torch._checkpoints.state_dict import extra_entries, prepare_loading
from bittrue.torch._quantizers.distributed import is_distributed, reducing_ranges
from bittrue.torch._quantizers.quantizer import Quantizer
from bittrue.torch._quantizers.weights import Norm
from bittrue.torch._simulation.baseline import Baseline, is_of_another_model
from bittrue.torch._simulation.distillation import Distillation
from bittrue.torch._simulation.simulation import Simulation

_COMPILED = "_orig_mod"  # the child of such a wrapper


class Prepared(nn.Module):
    """A copy of your module, and an instance of its class too. In eval mode it computes what the exported file will."""

    __module__ = "bittrue.torch"

    _router: CallRouter
    _distillation: Distillation | None = None
    _baseline: Baseline | None = None

    @never_compiled
    def forward(self, *arguments: Any, **keywords: Any) -> Any:
        is_training = self.training and not is_recomputing() and isinstance(self._router, Simulation)
        with reducing_ranges(self._simulation.paths.values()) if is_training and is_distributed() else nullcontext():
            outputs = run_module(self._router, self, "", super().forward, arguments, keywords)
        if self._distillation is not None and is_training and torch.is_grad_enabled():
            self._distillation.compare(outputs, arguments, keywords)
        return outputs

    def distillation_loss(self) -> Tensor:
        """The distance of the latest training call's outputs from the float module's, times `distill`."""
        if self._distillation is None or self._distillation.loss is None:
            raise InputError(
                "There is no distillation loss. Prepare with distill=1, and call the module in training mode."
            )
        return self._distillation.loss

    def freeze_batch_norm(self, frozen: bool = True) -> None:
        """Make batch norms use their running statistics in training too, as the exported file will."""
        self._simulation.freeze_norms(frozen)

    def freeze_ranges(self, frozen: bool = True) -> None:
        """Keep stored and learned ranges as they are, as eval mode does."""
        for quantizer in self._quantizers():
            quantizer.frozen = frozen

    @torch.no_grad()
    def estimate_batch_norm(self, batches: Iterable[Any]) -> None:
        """Re-estimate the running statistics of batch norms. Call it after the last training step.

        Each batch is a tensor, a dict of arguments, or a tuple that starts with the inputs. Batch norms that are in
        eval mode and have not been trained stay as they are.
        """
        simulation, device, batches = self._simulation, device_of(self), iter(batches)
        if (first := next(batches, None)) is None:
            raise InputError("There are no batches to estimate statistics on. Give some of the training data.")
        norms = [part for part in self.modules() if isinstance(part, Norm) and part.track_running_stats]
        momenta = {norm: norm.momentum for norm in norms if norm.training or norm in simulation.learning_norms}
        names, frozen = list(simulation.origin.example), simulation.norms_frozen
        with evaluating(self):
            try:
                simulation.freeze_norms(False)
                for count, batch in enumerate(itertools.chain([first], batches), 1):
                    for norm in momenta:
                        norm.training, norm.momentum = True, 1 / count
                    parts = batch if isinstance(batch, tuple | list) else [batch]
                    given = batch if isinstance(batch, Mapping) else dict(zip(names, parts, strict=False))
                    arguments, keywords = call_arguments(self, {name: given[name].to(device) for name in names})
                    self(*arguments, **keywords)
            finally:
                simulation.freeze_norms(frozen)
                for norm, momentum in momenta.items():
                    norm.momentum = momentum
        simulation.norms_are_fresh = True

    def hook_parameters(self) -> list[nn.Parameter]:
        """The parameters of the hooks."""
        return [parameter for hook in self._hooks() for parameter in hook.parameters()]

    def model_parameters(self) -> list[nn.Parameter]:
        """All parameters but those of the hooks, including the learned steps."""
        hooked = set(self.hook_parameters())
        return [parameter for parameter in self.parameters() if parameter not in hooked]

    def parameter_groups(self) -> list[dict[str, Any]]:
        """For one optimizer: the model's parameters, the learned steps, and each hook's with its own settings."""
        steps = {part.stretch: None for part in self._quantizers() if part.stretch is not None}
        groups: list[dict[str, Any]] = [
            {"params": [parameter for parameter in self.model_parameters() if parameter not in steps]},
            {"params": list(steps), "weight_decay": 0.0},
            *({"params": list(hook.parameters()), **getattr(hook, "optimizer_settings", {})} for hook in self._hooks()),
        ]
        return [group for group in groups if group["params"]]

    @property
    def _simulation(self) -> Simulation:
        assert isinstance(self._router, Simulation)
        return self._router

    def _quantizers(self) -> list[Quantizer]:
        return [part for part in self.modules() if isinstance(part, Quantizer)]

    def _hooks(self) -> Iterator[nn.Module]:
        yield from dict.fromkeys(
            hook for part in self._quantizers() for hook in (part.preprocess, part.replacement) if hook is not None
        )

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        if self._distillation is not None:  # which is no child, so that it is neither saved nor trained
            self._distillation.teacher._apply(fn)  # type: ignore[no-untyped-call]
        return super()._apply(fn, recurse)  # type: ignore[no-any-return,no-untyped-call]

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if isinstance(self._router, Simulation):
            destination.update({prefix + key: value for key, value in extra_entries(self._router).items()})

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *rest: Any) -> None:
        if isinstance(self._router, Simulation):
            prepare_loading(self, self._router, state_dict, prefix)
            if is_of_another_model(self, state_dict, prefix):
                self._baseline = None
        super()._load_from_state_dict(state_dict, prefix, *rest)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return _uninitialized, (type(self).__bases__[1],), self.__getstate__()  # type: ignore[no-untyped-call]


@functools.cache
def _prepared_class(own: type[nn.Module]) -> type[Prepared]:
    """A subclass of both. It keeps the name and `forward` signature of the user's, which training frameworks read."""

    @functools.wraps(own.forward)
    def forward(self: Prepared, *arguments: Any, **keywords: Any) -> Any:
        return Prepared.forward(self, *arguments, **keywords)

    members = {"forward": forward, "__module__": own.__module__, "__doc__": own.__doc__}
    if getattr(own, "__getitem__", None) is nn.Sequential.__getitem__:
        members["__getitem__"] = _item_of_sequence
    return cast(type[Prepared], types.new_class(own.__name__, (Prepared, own), {}, lambda body: body.update(members)))


def _item_of_sequence(module: nn.Module, index: Any) -> Any:
    """Index an `nn.Sequential` as if the quantizers were not among its children."""
    return nn.Sequential(OrderedDict(item for item in module._modules.items() if item[0] != CONTAINER))[index]  # type: ignore[misc]


def _uninitialized(own: Any) -> Prepared:
    return object.__new__(_prepared_class(own))


def route(module: nn.Module, router: CallRouter) -> Prepared:
    """Change the module in place, so that every call within it goes through the router."""
    for path, part in module.named_modules():
        if path:
            vars(part)["forward"] = ScopedForward(part, path, router)
    vars(module)["_router"] = router
    module.__class__ = _prepared_class(cast(Any, type(module)))
    return cast(Prepared, module)


def uncompiled(module: nn.Module) -> nn.Module:
    """Without the wrappers of `torch.compile`, at any depth. A module that has some is copied."""
    if not any(hasattr(part, _COMPILED) for part in module.modules()):
        return module
    plain = copy.copy(module := getattr(module, _COMPILED, module))
    plain._modules = {name: None if child is None else uncompiled(child) for name, child in module._modules.items()}
    return uncompiled(plain) if hasattr(plain, _COMPILED) else plain


def copy_of(module: nn.Module) -> nn.Module:
    """A deep copy. Pruning and weight normalization leave non-leaf tensors, which plain `deepcopy` refuses."""
    tensors = [one for part in module.modules() for one in vars(part).values() if isinstance(one, Tensor)]
    return copy.deepcopy(module, {id(one): one.detach().clone() for one in tensors if not one.is_leaf})
