"""Fake quantization with straight-through gradients, for block reconstruction and quantization-aware training."""

from typing import Any

import torch
from torch import Tensor

from bittrue._numerics.formats import Format


class _FakeQuantize(torch.autograd.Function):
    """The input's gradient is straight-through inside the range. The scale's is that of LSQ (Esser et al. 2020).

    It makes few passes over the tensor, since those are most of the time that quantization adds to training.
    """

    @staticmethod
    def forward(context: Any, x: Tensor, scale: Tensor, lowest: int, highest: int) -> Tensor:
        steps, learns = x / scale, context.needs_input_grad[1]
        codes = steps.clamp(lowest, highest).round_()
        context.save_for_backward(steps, codes if learns else None)
        context.limits, context.scale_shape = (lowest - 0.5, highest + 0.5), scale.shape
        return codes * scale if learns else codes.mul_(scale)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        steps, codes = context.saved_tensors

        def zero_where_clipped(values: Tensor) -> Any:
            return torch.ops.aten.hardtanh_backward.default(values, steps, *context.limits)

        of_scale = None
        if codes is not None:
            of_scale = (gradient * (codes - zero_where_clipped(steps))).sum_to_size(context.scale_shape)
        return zero_where_clipped(gradient), of_scale, None, None


def fake_quantize(x: Tensor, scale: Tensor, zero_point: Tensor | int, form: Format) -> Tensor:
    """Quantize and dequantize. It computes in at least float32, since half precision cannot tell the codes apart."""
    if isinstance(zero_point, Tensor):  # one for each channel
        return (fake_quantize(x + zero_point * scale, scale, 0, form) - zero_point * scale).to(x.dtype)
    result: Tensor = _FakeQuantize.apply(widened(x), scale, form.lowest - zero_point, form.highest - zero_point)  # type: ignore[no-untyped-call]
    return result if result.dtype == x.dtype else result.to(x.dtype)


def widened(x: Tensor) -> Tensor:
    """Half precision as float32, and wider types as they are."""
    return x if x.itemsize >= 4 else x.float()


def straight_through(x: Tensor, value: Tensor) -> Tensor:
    """`value`, with the gradient of `x`."""
    return value.detach() + (x - x.detach())


def spread(numbers: Tensor, form: Format, rank: int) -> Tensor:
    """Reshape per-channel numbers so that they broadcast along the format's axis."""
    return numbers if form.axis is None else numbers.reshape(-1, *[1] * (rank - 1 - form.axis))
