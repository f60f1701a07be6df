"""Fake quantizers, with the ways in which they follow a tensor's range."""

import math
from typing import Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor, distributed, nn

from bittrue._differentiable.fake import fake_quantize, spread, straight_through
from bittrue._numerics.formats import EMPTY_RANGE_SCALE, QParams
from bittrue.torch._hooks import Site

RangeType = Literal["abs_max", "channel_wise_abs_max", "range_abs_max", "moving_average_abs_max", "lsq"]


class Tracking(NamedTuple):
    kind: RangeType
    window: int
    rate: float


class Quantizer(nn.Module):
    """Both ends of the range are followed, so that an asymmetric format loses no bit after a ReLU.

    `ends` is [2, scale]: how far the range reaches below zero and above it.
    """

    ends: Tensor
    history: Tensor
    calls: Tensor
    frozen: Tensor

    def __init__(
        self,
        site: Site,
        start: QParams,
        tracking: Tracking,
        preprocess: nn.Module | None,
        replacement: nn.Module | None,
    ) -> None:
        super().__init__()
        self.site, self.format, self.tracking = site, start.format, tracking
        self.preprocess, self.replacement = preprocess, replacement
        low, high = start.bounds()
        self.register_buffer("ends", torch.tensor(np.stack([-low, high]), dtype=torch.float32))
        self.register_buffer(
            "history", torch.zeros(tracking.window * (tracking.kind == "range_abs_max"), *self.ends.shape)
        )
        self.register_buffer("calls", torch.zeros((), dtype=torch.int64))
        self.register_buffer("frozen", torch.tensor(False))
        self.dictated = False  # by the target's kernel
        # As a logarithm, a step stays positive, and one learning rate suits steps of any size.
        self.stretch = (
            nn.Parameter(torch.zeros_like(self.ends[0])) if tracking.kind == "lsq" and replacement is None else None
        )
        self.scale: Tensor | None = None  # of the latest call
        self._zero_point = torch.zeros(())

    def forward(self, x: Tensor, least_scale: Tensor | None = None) -> Tensor:
        x = x if self.preprocess is None else self.preprocess(x)
        if self.replacement is not None:
            return self.replacement(x)  # type: ignore[no-any-return]
        scale, zero_point = self._parameters_for(self._follow(x.detach()), x.numel(), least_scale)
        self.scale, self._zero_point = scale.detach(), zero_point
        return fake_quantize(
            x, spread(scale, self.format, x.ndim), spread(zero_point, self.format, x.ndim), self.format
        )

    def qparams(self) -> QParams:
        """That of the latest call."""
        assert self.scale is not None
        return QParams(self.format, self.scale.cpu().numpy(), self._zero_point.cpu().numpy().astype(self.format.dtype))

    def _follow(self, x: Tensor) -> Tensor:
        kind = self.tracking.kind
        stored = kind in ("range_abs_max", "moving_average_abs_max")
        if kind == "lsq" or self.dictated or (stored and (self.frozen or not self.training)) or not x.numel():
            return self.ends.clone()
        rows = x.reshape(-1) if self.format.axis is None else x.movedim(self.format.axis, 0).flatten(1)
        seen = torch.stack([-rows.amin(-1), rows.amax(-1)]).clamp(min=0).float()
        if not stored:
            return seen
        if distributed.is_available() and distributed.is_initialized():
            distributed.all_reduce(seen, distributed.ReduceOp.MAX)
        if kind == "range_abs_max":
            self.history[self.calls % len(self.history)] = seen
            self.ends.copy_(self.history.amax(0))
        else:  # the example counts as the first batch, and the weights of all batches add up to one
            rate = self.tracking.rate
            self.ends.lerp_(seen, (1 - rate) / (1 - rate ** (int(self.calls) + 2)))
        self.calls += 1
        return self.ends.clone()

    def _parameters_for(self, ends: Tensor, size: int, least_scale: Tensor | None) -> tuple[Tensor, Tensor]:
        form, (below, above) = self.format, ends
        if form.symmetric:
            scale = torch.maximum(below / (form.middle - form.lowest), above / (form.highest - form.middle))
        else:
            scale = (below + above) / (form.highest - form.lowest)
        scale = torch.where(scale > 0, scale, EMPTY_RANGE_SCALE)
        zero_point = torch.full_like(scale, form.middle) if form.symmetric else form.lowest + (below / scale).round()
        if self.stretch is not None:
            # LSQ's own damping, so that plain SGD moves a step no faster than the weights.
            stretch = straight_through(self.stretch / math.sqrt(max(size / scale.numel(), 1)), self.stretch)
            scale = scale * (straight_through(0 * stretch, stretch) if self.frozen else stretch).exp()
        if least_scale is not None:
            scale = straight_through(scale, torch.maximum(scale, least_scale))
        if form.power_of_two:
            scale = straight_through(scale, torch.exp2(torch.ceil(torch.log2(scale) - 1e-5)))
        return scale, zero_point
