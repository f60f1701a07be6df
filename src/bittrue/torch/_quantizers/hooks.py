"""Hooks: the user's own modules that run before a quantizer or replace it."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

_SMALLEST_LIMIT = 1e-6


@dataclass(frozen=True)
class Site:
    """Where a hook goes: the tensor's name, its width, and the range that it had on the example."""

    __module__ = "bittrue.torch"

    name: str
    bits: int
    low: float
    high: float


HookFactory = Callable[[Site], nn.Module | None]


class Pact(nn.Module):
    """A clip to plus and minus a learned limit (Choi et al. 2018), which starts at the observed range."""

    __module__ = "bittrue.torch"

    def __init__(self, site: Site, *, weight_decay: float = 1e-4, lr: float | None = None) -> None:
        super().__init__()
        self.limit = nn.Parameter(torch.tensor(max(-site.low, site.high, _SMALLEST_LIMIT)))
        self.optimizer_settings = {"weight_decay": weight_decay} | ({} if lr is None else {"lr": lr})

    def forward(self, x: Tensor) -> Tensor:
        limit = self.limit.abs().clamp(min=_SMALLEST_LIMIT)
        return torch.clamp(x, -limit, limit)
