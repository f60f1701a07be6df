"""Freeze weights that keep jumping between two integers (Nagel et al. 2022)."""

import torch
from torch import Tensor, nn

# Rates are moving averages over about 1 / _MOMENTUM steps. Both lie within what the paper tried on MobileNetV2.
_MOMENTUM = 0.01
_HIGHEST_RATE = 0.02  # reversals a step


class OscillationFreezer(nn.Module):
    """A weight that reverses too often stays at the integer where it has spent most of its time."""

    codes: Tensor  # of the last step, counted from the zero point
    mean_codes: Tensor
    direction: Tensor  # of the last change
    rate: Tensor  # which stays as it is once it has passed the limit

    def __init__(self, codes: Tensor) -> None:
        super().__init__()
        self.register_buffer("codes", codes.clone())
        self.register_buffer("mean_codes", codes.clone())
        self.register_buffer("direction", torch.zeros_like(codes))
        self.register_buffer("rate", torch.zeros_like(codes))

    def forward(self, quantized: Tensor, step: Tensor, *, observe: bool) -> Tensor:
        if observe:
            self._observe((quantized.detach() / step).round().to(self.codes.dtype))
        return torch.where(self.rate > _HIGHEST_RATE, self.mean_codes.round() * step.to(quantized.dtype), quantized)

    def _observe(self, codes: Tensor) -> None:
        pace = (self.rate <= _HIGHEST_RATE).to(codes.dtype) * _MOMENTUM
        change = (codes - self.codes).sign()
        self.rate.lerp_((change * self.direction).neg().clamp(min=0), pace)
        self.mean_codes.lerp_(codes, pace)
        self.direction.add_(change, alpha=2).sign_()
        self.codes.copy_(codes)
