"""Fake-quantize a layer's weights as they will be exported, without changing the module's parameters."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from bittrue._differentiable.fake import spread, widened
from bittrue._fitting.weights import ACCUMULATOR_LIMIT
from bittrue.torch._calls.scopes import is_recomputing
from bittrue.torch._quantizers.oscillation import OscillationFreezer
from bittrue.torch._quantizers.quantizer import Quantizer

Norm = nn.modules.batchnorm._BatchNorm
# How far from its calibrated integer a weight may start, in steps. On the edge, the first update would undo compensated
# rounding; further in, a usual learning rate moves few integers of 2 bits. Tried on the benchmark's network, from 0.35.
_STARTING_DISTANCE = 0.48
# A calibrated scale this much coarser than the weights need was set by the bias, and must not bind them as they grow.
_WIDEST_SHARE = 4.0
_SMALLEST_GAIN = 1e-12


@dataclass(frozen=True)
class WeightLayout:
    """Where the output channels lie in a layer's weights."""

    axis: int  # of the output channels
    groups: int = 1  # of a transposed convolution, whose groups lie along the first axis

    def along_outputs(self, vector: Tensor, weights: Tensor) -> Tensor:
        if self.groups == 1:
            return vector.reshape(-1, *[1] * (weights.ndim - 1 - self.axis))
        rows = vector.reshape(self.groups, -1).repeat_interleave(len(weights) // self.groups, 0)
        return rows.reshape(*rows.shape, *[1] * (weights.ndim - 2))


class ExportedWeights(NamedTuple):
    """A layer's tensors as the graph gets them."""

    float_weights: Tensor
    weights: Tensor
    bias_shift: Tensor | None  # from correction and rounding


class WeightQuantizer(Quantizer):
    """The graph's weights are the module's, times a batch norm's gains and the factors of equalization.

    `offset` moves each to the integer that calibration chose. With a scale for each channel, the scale takes up what
    the gains have changed since the start, so that a batch norm's statistics never move an integer.
    """

    MOVES_SLOWLY = True
    output_factors: Tensor
    input_factors: Tensor
    first_gains: Tensor
    offset: Tensor
    pair_share: Tensor
    bias_rest: Tensor  # of the graph's float bias: what was folded into it besides the module's bias and batch norm
    bias_offset: Tensor  # from bias correction
    freezer: OscillationFreezer | None

    def arrange(self, layout: WeightLayout, weights: Tensor, output_factors: Tensor, input_factors: Tensor) -> None:
        """Register the buffers that depend on the layer's shape."""
        self.layout, self.rounds_bias, self.has_bias = layout, False, False
        self.exported: ExportedWeights | None = None
        self.register_buffer("output_factors", output_factors)
        self.register_buffer("input_factors", input_factors)
        self.register_buffer("first_gains", torch.ones_like(output_factors))
        self.register_buffer("offset", torch.zeros_like(weights))
        self.register_buffer("pair_share", torch.ones_like(self.ends[0]))
        self.register_buffer("bias_rest", torch.zeros_like(output_factors))
        self.register_buffer("bias_offset", torch.zeros_like(output_factors))
        self.register_module("freezer", None)

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *rest: Any) -> None:
        """A checkpoint that did not hold oscillating weights resumes without that."""
        if f"{prefix}offset" in state_dict and f"{prefix}freezer.codes" not in state_dict:
            self.freezer = None
        super()._load_from_state_dict(state_dict, prefix, *rest)

    @torch.no_grad()
    def start_at(self, weights: Tensor, calibrated: Tensor) -> None:
        """Set the offsets and the range so that the module's `weights` quantize to the `calibrated` ones."""
        if self.has_hooks:
            return
        factors, scale = self.factors(weights, self.first_gains), self._scale_for(self.ends)
        scaled, reach = weights * factors, _STARTING_DISTANCE * spread(scale, self.format, weights.ndim)
        start = torch.clamp(scaled, calibrated - reach, calibrated + reach)
        self.offset.copy_((start - scaled) / factors)
        self.set_clipping_ratio(seen := self.extremes(start), _WIDEST_SHARE)
        if not self.is_fixed:
            self.ends.copy_(torch.where(scale > _WIDEST_SHARE * self._scale_for(seen), seen, self.ends))
        if (paired := self._paired_scale(start)) is not None:
            self.pair_share.copy_((scale / paired).clamp(max=1))

    def factors(self, weights: Tensor, gains: Tensor | None) -> Tensor:
        """What the module's weights are multiplied by to give the graph's."""
        outputs = widened(self.output_factors)
        return self.layout.along_outputs(outputs if gains is None else outputs * gains, weights) * self.input_factors

    def extremes(self, x: Tensor, factors: Tensor | None = None) -> Tensor:
        x = widened(x.detach()) if factors is None else x.detach() * factors
        others = [axis for axis in range(x.ndim) if axis != self.format.axis]
        return torch.stack([-x.amin(others), x.amax(others)]).clamp(min=0)

    def quantize_layer(
        self, weights: Tensor, bias: Tensor | None, norm: Norm | None, input_scale: Tensor | None, *, learns: bool
    ) -> tuple[Tensor, Tensor | None]:
        """The weights to compute with, and what to add to the bias. A norm that `learns` takes a batch's own mean."""
        form, moved = self.format, weights + self.offset
        absorbs = norm is not None and form.axis is not None and self.layout.groups == 1
        absorbs = absorbs and not form.power_of_two and not self.has_hooks
        if norm is None or not absorbs:
            gains = held = None if norm is None else gains_of(norm)
        else:
            held = self.first_gains if norm.weight is None else self.first_gains.copysign(norm.weight.detach())
            gains = None if learns else gains_of(norm)
        factors, growth = self.factors(weights, held), gains / held if absorbs and gains is not None else None  # type: ignore[operator]
        rounds = self.rounds_bias and input_scale is not None and not learns
        graph_bias = self.graph_bias(bias, norm) if rounds else None
        least = None if self.training else self._least_scale(moved.detach() * factors, graph_bias, input_scale, growth)
        quantized = self.forward(moved, factors, least)
        if self.freezer is not None and self.scale is not None:
            step = spread(self.scale, form, weights.ndim) / factors
            quantized = self.freezer(quantized, step, observe=self.training and not is_recomputing())
        if learns and norm is not None and norm.momentum is not None:
            if not is_recomputing():  # the running mean takes over from bias correction
                self.bias_offset.mul_(1 - norm.momentum)
            return quantized, None
        if growth is not None and self.scale is not None:
            vars(self)["scale"] = self.scale * growth
        shift = self.bias_offset if self.has_bias else None
        if graph_bias is not None and input_scale is not None and self.scale is not None:
            step = input_scale * self.scale
            shift = self.bias_offset + ((graph_bias / step).round() * step - graph_bias)
        if self.seen is not None:
            factors = self.factors(weights, gains)
            self.exported = ExportedWeights(weights * factors, quantized * factors, shift)
        if shift is not None:
            shift = shift / (self.output_factors if norm is None else self.output_factors * gains_of(norm))
        return quantized, None if shift is None else shift.to(weights.dtype)

    @torch.no_grad()
    def graph_bias(self, bias: Tensor | None, norm: Norm | None) -> Tensor:
        """The float bias in the graph, with the batch norm, equalization and bias correction applied."""
        folded = torch.zeros_like(self.bias_rest) if bias is None else widened(bias)
        if norm is not None and norm.running_mean is not None:
            folded = gains_of(norm) * (folded - norm.running_mean) + (0 if norm.bias is None else norm.bias)
        return folded * self.output_factors + self.bias_rest + self.bias_offset

    def _least_scale(
        self, weights: Tensor, bias: Tensor | None, input_scale: Tensor | None, growth: Tensor | None
    ) -> Tensor | None:
        """The smallest scale at which no pair of weights saturates and the bias fits the accumulator."""
        least = None if (paired := self._paired_scale(weights)) is None else paired * self.pair_share
        if bias is None or input_scale is None:
            return least
        fitting = bias.abs() / (input_scale * ACCUMULATOR_LIMIT * (1 if growth is None else growth))
        fitting = fitting.max() if self.format.axis is None else fitting
        return fitting if least is None else torch.maximum(least, fitting)

    def _paired_scale(self, weights: Tensor) -> Tensor | None:
        form = self.format
        if form.pair_limit is None:
            return None
        rows = weights.movedim(self.layout.axis, 0)
        run = rows.shape[1] if form.pairs_by_position else rows[0].numel()
        if run < 2:
            return None
        runs = rows.movedim(1, -1).reshape(len(rows), -1, run)
        least = (runs[..., 0 : run - 1 : 2] + runs[..., 1::2]).abs_().amax((1, 2)) / (form.pair_limit - 1)
        return least.max() if form.axis is None else least


def gains_of(norm: Norm) -> Tensor:
    """The factor by which a batch norm multiplies each channel in eval mode. It is never zero."""
    assert norm.running_var is not None
    gains = torch.rsqrt(widened(norm.running_var) + norm.eps) * (1 if norm.weight is None else norm.weight.detach())
    return torch.where(gains == 0, _SMALLEST_GAIN, gains)
