"""Fake quantization in as few passes over a tensor as PyTorch allows, since they are most of what training adds."""

from typing import Any

import torch
from torch import Tensor

from bittrue._numerics.formats import Format


class _FakeQuantize(torch.autograd.Function):
    """Straight through inside the range. The step's gradient is that of LSQ (Esser et al. 2020)."""

    @staticmethod
    def forward(context: Any, x: Tensor, step: Tensor, lowest: int, highest: int) -> Tensor:
        steps = x / step
        result = steps.clamp(lowest, highest).round_().mul_(step)
        # The caller may change the result in place.
        context.save_for_backward(steps, *((x, result.clone(), step) if context.needs_input_grad[1] else ()))
        context.limits = lowest - 0.5, highest + 0.5
        return result

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        steps, *for_step = context.saved_tensors
        inside, slope = torch.ops.aten.hardtanh_backward.default(gradient, steps, *context.limits), None
        if for_step:
            x, result, step = for_step
            slope = (gradient * result).addcmul_(inside, x, value=-1).sum_to_size(step.shape) / step
        return inside, slope, None, None


def fake_quantize(x: Tensor, step: Tensor, zero_point: Tensor | int, form: Format) -> Tensor:
    """Half precision cannot tell the codes apart, so is widened meanwhile."""
    if isinstance(zero_point, Tensor):  # one for each channel
        return (fake_quantize(x + zero_point * step, step, 0, form) - zero_point * step).to(x.dtype)
    result: Tensor = _FakeQuantize.apply(widened(x), step, form.lowest - zero_point, form.highest - zero_point)  # type: ignore[no-untyped-call]
    return result if result.dtype == x.dtype else result.to(x.dtype)


def widened(x: Tensor) -> Tensor:
    return x if x.itemsize >= 4 else x.float()
