"""A block of the quantized graph as a PyTorch module, with trainable rounding, scales and biases (AdaRound)."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from bittrue._differentiable.fake import fake_quantize, spread
from bittrue._differentiable.ops import attributes_of, call
from bittrue._graph.core.access import constant, name_of
from bittrue._graph.core.traits import Kind, kind_of
from bittrue._graph.patterns.blocks import Block
from bittrue._graph.patterns.layers import Layer
from bittrue._numerics.formats import QParams
from bittrue._numerics.pairs import bound_pairs
from bittrue._plan.plan import Origin, Plan, Role, Spec
from bittrue._support.arrays import Array

# The sigmoid is stretched past 0 and 1 and then cut, so that it can reach both (Nagel et al. 2020).
_MARGIN = 0.1
_STRETCH = 1.2  # one, and a margin on each side
_DECIDED_LOGIT = 9.0  # any beyond the cut would do
# How far the start leans from the float weight towards the integer that compensated rounding chose.
# The four-bit benchmark (ResNet-8, ResNet-18, MobileNetV2) is measured with this value only.
_START_BLEND = 0.6


class SoftLayer(nn.Module):
    """A layer with soft rounding: each weight lies between its integer and the neighbour on the float value's side."""

    lower: Tensor
    unpruned: Tensor  # a weight of zero stays zero
    scale: Tensor
    bias: Tensor

    def __init__(self, layer: Layer, plan: Plan) -> None:
        super().__init__()
        spec = plan.specs[name_of(layer.weight)]
        assert spec.codes is not None
        self.layer, self._qparams, form = layer, spec.fitted, spec.format
        zero_point = form.spread(self._qparams.zero_point, spec.codes.shape).astype(np.float32)
        exact = layer.weights / form.spread(self._qparams.scale, spec.codes.shape) + zero_point
        lower = (spec.codes.astype(np.float32) - (exact < spec.codes)).clip(form.lowest, form.highest - 1)
        start = (1 - _START_BLEND) * (exact - lower).clip(0, 1) + _START_BLEND * (spec.codes - lower)
        self.register_buffer("lower", torch.tensor(lower - zero_point))
        self.register_buffer("unpruned", torch.tensor(layer.weights != 0))
        self.register_buffer("scale", spread(torch.tensor(self._qparams.scale), form, lower.ndim))
        self.logits = nn.Parameter(torch.logit(torch.tensor((start + _MARGIN) / _STRETCH, dtype=torch.float32)))
        self.stretch = nn.Parameter(torch.zeros_like(self.scale), requires_grad=not form.power_of_two)
        bias = np.zeros(layer.output_channels, np.float32) if (given := constant(layer.bias)) is None else given
        self.register_buffer(
            "bias", torch.tensor(np.add(bias, plan.corrections.get(name_of(layer.bias or layer.weight), 0)))
        )
        self.shift = nn.Parameter(torch.zeros_like(self.bias))
        # A bias moves in units of what one step of every weight would do to a typical input.
        self._unit = torch.tensor(
            np.abs(layer.to_matrix(layer.weights)).mean(axis=2).ravel() * np.sqrt(lower.size / layer.output_channels)
        )
        self.fractions = torch.zeros(())

    def forward(self) -> dict[str, Tensor]:
        self.fractions = nn.functional.hardtanh(torch.sigmoid(self.logits) * _STRETCH - _MARGIN, 0, 1)
        steps = (self.lower + self.fractions) * self.unpruned
        found = {name_of(self.layer.weight): steps * (self.scale * self.stretch.exp())}
        return found | ({name_of(self.layer.bias): self._bias()} if self.layer.bias else {})

    @torch.no_grad()
    def decide(self) -> None:
        """Fix the rounding, so that scales and biases can adapt to the final integers."""
        if self.logits.requires_grad:
            self.logits.copy_(torch.where(self.logits >= 0, _DECIDED_LOGIT, -_DECIDED_LOGIT)).requires_grad_(False)

    def _bias(self) -> Tensor:
        return self.bias + self.shift * self._unit.to(self.bias)

    @torch.no_grad()
    def hardened(self) -> tuple[QParams, Array, Array]:
        """The quantization parameters, the integers and the bias."""
        qparams, form = self._qparams, self._qparams.format
        steps = ((self.lower + (self.logits >= 0)) * self.unpruned).cpu().numpy()
        codes = (steps + form.spread(qparams.zero_point, steps.shape)).astype(form.dtype)
        if form.pair_limit is not None:
            codes = self.layer.from_matrix(
                bound_pairs(self.layer.in_pairs(codes, by_position=form.pairs_by_position), form.pair_limit)
            )
        scale = (self.scale * self.stretch.exp()).cpu().numpy().reshape(qparams.scale.shape)
        return QParams(form, scale, qparams.zero_point), codes, self._bias().cpu().numpy()


class SoftStep(nn.Module):
    """An activation's quantizer, with a learned scale and a fixed zero point."""

    def __init__(self, spec: Spec, *, learns: bool) -> None:
        super().__init__()
        self._qparams = spec.fitted
        self.stretch = nn.Parameter(torch.zeros(()), requires_grad=learns and not spec.format.power_of_two)

    def forward(self, x: Tensor) -> Tensor:
        qparams = self._qparams
        return fake_quantize(x, float(qparams.scale) * self.stretch.exp(), int(qparams.zero_point), qparams.format)

    def hardened(self) -> QParams:
        return replace(self._qparams, scale=np.asarray(self._qparams.scale * np.exp(self.stretch.item()), np.float32))


class SoftBlock(nn.Module):
    """Runs many samples at once. They are stacked on a new first axis, whatever the graph's own batch axis is."""

    def __init__(self, block: Block, layers: Sequence[Layer], plan: Plan, drop: float, device: torch.device) -> None:
        super().__init__()
        self._block, self._drop, self._generator = block, drop, torch.Generator(device).manual_seed(0)
        self._attributes = {node: attributes_of(node) for node in block.nodes}
        self.layers = [SoftLayer(layer, plan) for layer in layers]
        self._constants = {
            name_of(value): torch.tensor(array, device=device)
            for node in block.nodes
            for value in node.inputs
            if value is not None and (array := constant(value)) is not None
        }
        # Beside coarser weights, the rounding of activations hardly changes what is best, and costs most of the time.
        coarsest = min(plan.specs[name_of(layer.weight)].format.bits for layer in layers)
        written = {name_of(value) for node in block.nodes for value in node.outputs}
        owners = {
            name: spec.sources[0] if spec.origin is Origin.SHARED else name
            for name, spec in plan.specs.items()
            if spec.role is Role.ACTIVATION and spec.format.bits <= coarsest
        }
        self._owners = {name: owner for name, owner in owners.items() if name in written}
        self.steps: dict[str, SoftStep] = {}
        for owner in dict.fromkeys(self._owners.values()):
            is_inside = all(name in written for name in owners if owners[name] == owner)
            learns = is_inside and plan.specs[owner].origin is Origin.OBSERVED
            self.steps[owner] = SoftStep(plan.specs[owner], learns=learns)
        self._bounds = {
            name: (float(spec.fitted.bounds()[0]), float(spec.fitted.bounds()[1]))
            for name in written - self._owners.keys()
            if (spec := plan.specs.get(name)) is not None
        }
        self._parts = nn.ModuleList([*self.layers, *self.steps.values()]).to(device)

    def forward(self, quantized: Mapping[str, Tensor], exact: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """The block's outputs, given its inputs in the quantized graph and in the float graph."""
        stacked = {
            name: self._dropped(array, exact[name]) if self.steps and array.is_floating_point() else array
            for name, array in quantized.items()
        }
        single = dict(self._constants)
        for name, array in quantized.items():
            if not array.is_floating_point() and (array == array[:1]).all():  # sizes must be plain numbers
                single[name] = stacked.pop(name)[0]
        for layer in self.layers:
            single |= layer()
        for node in self._block.nodes:
            names = [name_of(value) if value is not None else "" for value in node.inputs]
            varies = [name in stacked and kind_of(node) is not Kind.SHAPE for name in names]
            inputs = [
                stacked[name] if flag else stacked[name][0] if name in stacked else single.get(name)
                for name, flag in zip(names, varies, strict=True)
            ]
            run = partial(call, node.op_type, attributes=self._attributes[node])
            results = (
                torch.vmap(run, ([0 if flag else None for flag in varies],))(inputs) if any(varies) else run(inputs)
            )
            for value, result in zip(node.outputs, results, strict=False):
                if (owner := self._owners.get(name_of(value))) is not None and kind_of(node) is not Kind.MOVE:
                    result = self._dropped(self.steps[owner](result), result)
                elif value.name in self._bounds and kind_of(node) is not Kind.MOVE:
                    result = nn.functional.hardtanh(result, *self._bounds[name_of(value)])
                (stacked if any(varies) else single)[name_of(value)] = result
        return {name_of(value): stacked[name_of(value)] for value in self._block.outputs if value.name in stacked}

    def _dropped(self, quantized: Tensor, exact: Tensor) -> Tensor:
        """QDrop (Wei et al. 2022): leave some values unquantized, so that weights do not fit one pattern of noise."""
        if not self._drop:
            return quantized
        draws = torch.rand(exact.shape, generator=self._generator, device=exact.device)
        return torch.where(draws < self._drop, exact, quantized)
