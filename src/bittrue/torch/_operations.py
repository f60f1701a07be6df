"""One module for each operator of the graph, so that each can be recorded under its name."""

from typing import Any

import torch
from torch import Tensor, nn

from bittrue._differentiable.fake import straight_through
from bittrue._differentiable.ops import call
from bittrue._graph.traits import Trait, traits_named
from bittrue._steps.weights import ACCUMULATOR_LIMIT
from bittrue.torch._quantizers import Quantizer


class Operation(nn.Module):
    """The clamps after it, the quantizers of its results and any dropout are all part of its call."""

    def __init__(self, op_type: str, attributes: dict[str, Any]) -> None:
        super().__init__()
        self.op_type, self.attributes = op_type, attributes
        self.clamps: list[tuple[Tensor, Tensor]] = []
        self.result_quantizers: list[Quantizer | None] = []  # shared, so the prepared module owns them
        self.dropout = 0.0
        self.any_batch: tuple[int, ...] | None = None  # the shape of a Reshape that was planned for one sample

    def forward(self, *inputs: Tensor | None, input_scale: Tensor | None = None) -> Tensor | tuple[Tensor, ...]:
        results = list(self.compute(inputs, input_scale))
        for low, high in self.clamps:
            if low.numel() == high.numel() == 1:
                results[0] = nn.functional.hardtanh(results[0], low.item(), high.item())
            else:
                results[0] = torch.clamp(results[0], low.to(results[0]), high.to(results[0]))
        for at, quantizer in enumerate(self.result_quantizers):
            results[at] = results[at] if quantizer is None else quantizer(results[at])
        if self.dropout:
            results[0] = nn.functional.dropout(results[0], self.dropout, self.training)
        return results[0] if len(results) == 1 else tuple(results)

    def compute(self, inputs: tuple[Tensor | None, ...], input_scale: Tensor | None) -> tuple[Tensor, ...]:
        if self.any_batch is not None and inputs[0] is not None:
            return (inputs[0].reshape(self.any_batch),)
        return call(self.op_type, inputs, self.attributes)

    def extra_repr(self) -> str:
        return self.op_type


class LayerOperation(Operation):
    """The quantizer always sees the weights with the batch norm folded in, as they will be exported."""

    weight_quantizer: Quantizer | None
    norm: nn.modules.batchnorm._BatchNorm | None
    norm_frozen: Tensor

    def __init__(
        self, op_type: str, attributes: dict[str, Any], weight: Tensor, bias: Tensor | None, axis: int
    ) -> None:
        super().__init__(op_type, attributes)
        self.weight, self.bias = nn.Parameter(weight), None if bias is None else nn.Parameter(bias)
        self.axis, self.rounds_bias = axis, False
        self.register_module("weight_quantizer", None)
        self.register_module("norm", None)
        self.register_buffer("norm_frozen", torch.tensor(False))
        self.latest: tuple[Tensor, Tensor | None] | None = None  # the weights and bias of the latest call

    def compute(self, inputs: tuple[Tensor | None, ...], input_scale: Tensor | None) -> tuple[Tensor, ...]:
        weight, bias, gains = self._folded()
        if (quantizer := self.weight_quantizer) is not None:
            weight = quantizer(weight, self._least_scale(weight.detach(), bias, input_scale))
        self.latest = weight.detach(), None if bias is None else bias.detach()
        if self.norm is not None and gains is not None and self.training and not self.norm_frozen:
            # Undoing the fold lets the batch norm see the layer's own output, and keep learning its statistics.
            (result,) = call(self.op_type, (inputs[0], weight / self._along_outputs(gains), self.bias), self.attributes)
            return (self.norm(result),)
        if (
            bias is not None
            and self.rounds_bias
            and input_scale is not None
            and quantizer
            and quantizer.scale is not None
        ):
            step = input_scale * quantizer.scale
            bias = straight_through(bias, (bias / step).round() * step)
        if Trait.NO_BIAS_INPUT in traits_named(self.op_type).flags:
            (result,) = call(self.op_type, (inputs[0], weight), {})
            return (result if bias is None else result + bias,)
        return call(self.op_type, (inputs[0], weight, bias), self.attributes)

    def _folded(self) -> tuple[Tensor, Tensor | None, Tensor | None]:
        norm = self.norm
        if norm is None or norm.running_var is None or norm.running_mean is None:
            return self.weight, self.bias, None
        gains = torch.rsqrt(norm.running_var + norm.eps) * (1 if norm.weight is None else norm.weight)
        gains = straight_through(gains, torch.where(gains == 0, 1e-12, gains))
        bias = gains * ((0 if self.bias is None else self.bias) - norm.running_mean) + (
            0 if norm.bias is None else norm.bias
        )
        return self.weight * self._along_outputs(gains), bias, gains

    def _along_outputs(self, vector: Tensor) -> Tensor:
        return vector.reshape(-1, *[1] * (self.weight.ndim - 1 - self.axis))

    def _least_scale(self, weight: Tensor, bias: Tensor | None, input_scale: Tensor | None) -> Tensor:
        """What the target asks: no pair may saturate, even if both round up, and the bias must fit."""
        assert self.weight_quantizer is not None
        form, rows = self.weight_quantizer.format, weight.movedim(self.axis, 0)
        least = torch.zeros(len(rows), device=weight.device)
        run = rows.shape[1] if form.pairs_by_position else rows[0].numel()
        if form.pair_limit is not None and run > 1:
            pairs = rows.movedim(1, -1).reshape(len(rows), -1, run)[..., : run // 2 * 2].reshape(len(rows), -1, 2)
            least = pairs.sum(-1).abs().amax(-1) / (form.pair_limit - 1)
        if self.rounds_bias and bias is not None and input_scale is not None:
            least = torch.maximum(least, bias.detach().abs() / input_scale / ACCUMULATOR_LIMIT)
        return least.max() if form.axis is None else least
