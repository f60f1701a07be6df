"""The fake quantizer and its range estimators (observers)."""

import math
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from bittrue._differentiable.fake import fake_quantize, spread, straight_through, widened
from bittrue._numerics.formats import EMPTY_RANGE_SCALE, QParams
from bittrue.torch._calls.scopes import is_recomputing
from bittrue.torch._quantizers.hooks import Site

RangeType = Literal["abs_max", "channel_wise_abs_max", "range_abs_max", "moving_average_abs_max", "lsq"]
# A scale that is a power of two starts with a range in the middle of those that give it.
_MID_OCTAVE = 0.75
# Ranges move slowly, and measuring them costs as much as quantizing. So after its first steps, training measures
# moving averages and the extremes of weights only now and then. Tried on the benchmark's network.
_FIRST_STEPS, _INTERVAL = 8, 4


class RangeEstimator(NamedTuple):
    kind: RangeType
    window: int
    rate: float


class Observation(NamedTuple):
    ends: Tensor
    calls: int  # before this one
    steps: int  # since the last observation


@dataclass(frozen=True)
class _CachedScale:
    """The scale and zero point for one version of the tensor `ends`."""

    ends: Tensor
    version: int
    scale: Tensor
    zero_point: Tensor | int

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()  # a copy of `ends` counts its versions anew


class ModuleWithScalars(nn.Module):
    """Saves its `SAVED` attributes in the `state_dict`. As Python numbers, they are read without a device sync."""

    SAVED: ClassVar[tuple[str, ...]] = ()

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination.update({prefix + name: torch.tensor(getattr(self, name)) for name in self.SAVED})

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *rest: Any) -> None:
        for name in self.SAVED:
            if prefix + name in state_dict:
                setattr(self, name, type(getattr(self, name))(state_dict.pop(prefix + name).item()))
        super()._load_from_state_dict(state_dict, prefix, *rest)


class Quantizer(ModuleWithScalars):
    """Fake-quantizes a tensor, and tracks both ends of its range.

    `ends` is [2, scale]: how far the range reaches below zero and above it. `share` is the ratio of the calibrated
    range to the example's extremes. Observers apply the same ratio, or their first steps would undo the clipping.
    """

    SAVED = ("calls", "frozen")
    MOVES_SLOWLY: ClassVar[bool] = False  # whether its tensor is much the same from one step to the next
    ends: Tensor
    share: Tensor
    history: Tensor

    def __init__(
        self,
        site: Site,
        start: QParams,
        estimator: RangeEstimator,
        preprocess: nn.Module | None = None,
        replacement: nn.Module | None = None,
    ) -> None:
        super().__init__()
        self.site, self.format, self.estimator = site, start.format, estimator
        self.preprocess, self.replacement = preprocess, replacement
        low, high = start.bounds()
        ends = np.stack([-low, high]) * (_MID_OCTAVE if self.format.power_of_two else 1)
        self.register_buffer("ends", torch.tensor(ends, dtype=torch.float32))
        self.register_buffer("share", torch.ones_like(self.ends))
        self.register_buffer(
            "history", torch.zeros(estimator.window * (estimator.kind == "range_abs_max"), *self.ends.shape)
        )
        self.calls, self.frozen = 0, False
        self.is_fixed = False  # whether the target's kernel prescribes the range
        # As a logarithm, a step stays positive, and one learning rate suits steps of any size.
        self.stretch = (
            nn.Parameter(torch.zeros_like(self.ends[0])) if estimator.kind == "lsq" and replacement is None else None
        )
        self.scale: Tensor | None = None  # of the latest call
        self.zero_point: Tensor | int = 0  # likewise
        self._cached: _CachedScale | None = None
        self.waiting: dict[Quantizer, Observation] | None = None  # in a distributed step, observations go there
        self.seen: list[Tensor] | None = None  # while it is a list, each call adds its extremes

    @property
    def has_hooks(self) -> bool:
        return self.preprocess is not None or self.replacement is not None

    @property
    def stores_range(self) -> bool:
        return self.estimator.kind in ("range_abs_max", "moving_average_abs_max")

    def forward(self, x: Tensor, factors: Tensor | None = None, least_scale: Tensor | None = None) -> Tensor:
        """`factors` are those by which equalization has multiplied the channels of `x` in the exported graph."""
        if factors is not None and self.has_hooks:
            return self.forward(x * factors, None, least_scale).div(factors).to(x.dtype)
        x = x if self.preprocess is None else self.preprocess(x)
        if self.replacement is not None:
            return self.replacement(x)  # type: ignore[no-any-return]
        scale, zero_point = self._scale_and_zero_point(self._range_for(x, factors))
        scale = self._adjusted(scale, x.numel(), least_scale)
        vars(self).update(scale=scale.detach(), zero_point=zero_point)  # a module's own assignment is slow
        if self.format.axis is not None:
            scale = spread(scale, self.format, x.ndim)
            zero_point = zero_point if isinstance(zero_point, int) else spread(zero_point, self.format, x.ndim)
        return fake_quantize(x, scale if factors is None else scale / factors, zero_point, self.format)

    def qparams(self) -> QParams:
        """The quantization parameters of the latest call."""
        assert self.scale is not None
        scale, zero_point = self.scale.float().cpu().numpy(), torch.as_tensor(self.zero_point).cpu().numpy()
        return QParams(self.format, scale, np.full(scale.shape, zero_point, self.format.dtype))

    def set_clipping_ratio(self, seen: Tensor, most: float) -> None:
        """Set `share` from the extremes `seen`. A ratio above `most` is ignored."""
        ends = widened(self.ends)
        share = self._scale_for(ends) / self._scale_for(seen) if self.format.symmetric else ends / seen
        self.share.copy_(torch.where((share > 0) & (share <= most), share, 1))

    def extremes(self, x: Tensor, factors: Tensor | None = None) -> Tensor:
        x = widened(x.detach())
        if factors is None:
            low, high = torch.aminmax(x)
        else:  # which are positive, and lie along one axis
            others = [axis for axis in range(x.ndim) if axis != x.ndim - factors.ndim]
            low, high = (x.amin(others), x.amax(others)) if others else (x, x)
            low, high = (low * factors.flatten()).min(), (high * factors.flatten()).max()
        return torch.stack([-low, high]).clamp(min=0)

    def _range_for(self, x: Tensor, factors: Tensor | None) -> Tensor:
        """The `ends` for this call. In training, the estimator is updated first."""
        if self.seen is not None and x.numel():
            self.seen.append(self.extremes(x, factors))
        kind, calls = self.estimator.kind, self.calls
        if kind == "lsq" or self.is_fixed or not x.numel():
            return self.ends
        if not self.stores_range and not (self.training and self.MOVES_SLOWLY):
            return self.extremes(x, factors) * self.share
        if (self.frozen and self.stores_range) or not self.training or is_recomputing():
            return self.ends
        vars(self)["calls"] += 1
        steps = 1 if kind == "range_abs_max" or calls <= _FIRST_STEPS else _INTERVAL
        if calls % steps == 0:
            observation = Observation(self.extremes(x, factors) * self.share, calls, steps)
            if self.waiting is None:
                self.observe(*observation)
            else:
                earlier = self.waiting.get(self, observation)
                self.waiting[self] = observation._replace(ends=torch.maximum(earlier.ends, observation.ends))
        return self.ends

    def observe(self, seen: Tensor, calls: int, steps: int) -> None:
        # A step that overflows in half precision is skipped, and must not spoil the range.
        seen = torch.where(seen < math.inf, seen.to(self.ends.dtype), self.ends)
        if self.estimator.kind == "range_abs_max":
            self.history[calls % len(self.history)] = seen
            self.ends.copy_(self.history.amax(0))
        elif self.stores_range:  # the example counts as the first batch, and the weights of all add up to one
            rate = self.estimator.rate
            self.ends.lerp_(seen, (1 - rate**steps) / (1 - rate ** (calls + 2)))
        else:
            self.ends.copy_(seen)

    def _scale_and_zero_point(self, ends: Tensor) -> tuple[Tensor, Tensor | int]:
        form, cached = self.format, self._cached
        if cached is not None and cached.ends is ends and cached.version == ends._version:
            return cached.scale, cached.zero_point
        scale = self._scale_for(widened(ends))
        zero_point: Tensor | int = form.middle if form.symmetric else form.lowest + (ends[0] / scale).round()
        if isinstance(zero_point, Tensor) and not zero_point.ndim:  # limits that are numbers spare two passes
            zero_point = 0 if zero_point.is_meta else int(zero_point.nan_to_num())
        if ends is self.ends and torch.is_grad_enabled():
            vars(self)["_cached"] = _CachedScale(ends, ends._version, scale, zero_point)
        return scale, zero_point

    def _adjusted(self, scale: Tensor, size: int, least_scale: Tensor | None) -> Tensor:
        """The scale after its learned factor, its lower bound, and rounding up to a power of two."""
        if (stretch := self.stretch) is not None:
            # LSQ's own damping, so that plain SGD moves a step no faster than the weights. A frozen step keeps a
            # gradient of zero, since DistributedDataParallel waits for one.
            damping = 0 if self.frozen else 1 / math.sqrt(max(size / scale.numel(), 1))
            scale = scale * torch.lerp(stretch.detach(), stretch, damping).exp()
        if least_scale is not None:
            scale = straight_through(scale, torch.maximum(scale, least_scale))
        if self.format.power_of_two:
            scale = straight_through(scale, torch.exp2(torch.ceil(torch.log2(scale) - 1e-5)))
        return scale

    def _scale_for(self, ends: Tensor) -> Tensor:
        form, (below, above) = self.format, ends
        if form.symmetric:
            scale = torch.maximum(below / (form.middle - form.lowest), above / (form.highest - form.middle))
        else:
            scale = (below + above) / (form.highest - form.lowest)
        return torch.where(scale > 0, scale, EMPTY_RANGE_SCALE)
