"""Build the prepared module from a planned graph."""

import copy
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir
import torch
from torch import nn

from bittrue._differentiable.ops import attributes_of
from bittrue._graph.access import attribute, constant, name_of, static_shape
from bittrue._graph.clamps import clamp_limits, clamps_after
from bittrue._graph.editing import aliases
from bittrue._graph.layers import Layer, as_layer
from bittrue._graph.traits import Kind, Trait, has, kind_of
from bittrue._numerics.formats import Format, fit_qparams
from bittrue._plan.plan import Mode, Origin, Placement, Role, Spec
from bittrue.torch._hooks import HookFactory, Site
from bittrue.torch._operations import LayerOperation, Operation
from bittrue.torch._prepared import Call, Prepared
from bittrue.torch._quantizers import Quantizer, Tracking

_DYNAMIC = Format(8, signed=False, symmetric=False)


@dataclass(frozen=True)
class Style:
    """How one kind of tensor is quantized."""

    tracking: Tracking
    preprocess: HookFactory | None
    replacement: HookFactory | None


class Assembly:
    def __init__(self, prepared: Prepared, module: nn.Module, weights: Style, activations: Style) -> None:
        self._prepared, self._weights, self._activations = prepared, weights, activations
        self._state, self._plan = prepared._origin.state, prepared._origin.state.plan
        self._parts, self._parameters = (
            dict(module.named_modules()),
            dict(module.named_parameters(remove_duplicate=False)),
        )
        self._groups: dict[str, Quantizer] = {}  # by the tensor that owns the quantization parameters
        self._requantized: dict[ir.Value, Quantizer] = {}
        self._tied: dict[nn.Parameter, nn.Parameter] = {}

    def run(self) -> None:
        graph, absorbed = self._state.model.graph, set[ir.Node | None]()
        for value in graph.inputs:
            self._enter(value)
        for node in (node for node in graph if node not in absorbed):
            layer, placement = as_layer(node), self._plan.nodes.get(name_of(node), Placement(Mode.FLOAT))
            operation = Operation(node.op_type, attributes_of(node)) if layer is None else self._layer(layer)
            results = list(node.outputs) if layer is None else [layer.output]
            clamps = clamps_after(results[0])[: len(placement.fused)]
            fused = list(dict.fromkeys([node, results[0].producer() or node, *clamps]))
            absorbed.update(fused)
            results = [clamps[-1].outputs[0]] if clamps else results
            operation.clamps = [
                (torch.tensor(ends[0]), torch.tensor(ends[1])) for ends in map(clamp_limits, clamps) if ends
            ]
            names = [name for one in fused for name in aliases(one) if name in self._parts or name == node.name]
            operation.dropout = next(
                (part.p for name in names if type(part := self._parts.get(name)) is nn.Dropout), 0.0
            )
            if has(node, Trait.TAKES_SHAPE) and self._prepared._origin.terms.target.integer_only:
                operation.any_batch = (-1, *static_shape(node.outputs[0])[1:])
            inputs = node.inputs if layer is None else [layer.input]
            call = Call(
                name_of(node),
                list(dict.fromkeys(names)),
                operation,
                [name_of(value) if value else "" for value in inputs],
                [*map(name_of, results)],
            )
            self._prepared._attach(call.name, operation)
            for value in filter(None, inputs):
                if value.is_initializer() and value.name not in self._prepared._constants:
                    self._add_constant(value)
            self._connect(call, node, placement, results)
            self._prepared._calls.append(call)

    def _connect(self, call: Call, node: ir.Node, placement: Placement, results: list[ir.Value]) -> None:
        for index, name in enumerate(call.inputs):
            if (spec := self._plan.overrides.get((name, call.name))) is not None:
                call.input_quantizers[index] = self._activation_quantizer(f"{name}:{call.name}", spec)
        if placement.mode is Mode.DYNAMIC:
            start = fit_qparams(_DYNAMIC, 0, 1)
            call.input_quantizers[0] = self._attached(
                f"{call.inputs[0]}:{call.name}",
                Spec(Role.ACTIVATION, _DYNAMIC, Origin.OBSERVED, qparams=start),
                self._activations,
            )
        call.source_quantizer = call.input_quantizers.get(0, self._group_of(call.inputs[0]) if call.inputs else None)
        # Quantizing commutes with copying, so a group is quantized where its values are first computed with.
        copies = kind_of(node) is Kind.MOVE and attribute(node, "mode") != "linear" and not placement.fused
        for value in results:
            name, quantizer = name_of(value), self._group_of(name_of(value))
            if quantizer is not None and copies and self._requantized.get(node.inputs[0] or value) is quantizer:
                self._requantized[value] = quantizer
            elif quantizer is not None and self._is_sink(name):
                self._requantized[value] = self._prepared._quantizers[name] = quantizer
            call.operation.result_quantizers.append(self._prepared._quantizers.get(name))

    def _enter(self, value: ir.Value) -> None:
        if (quantizer := self._group_of(name_of(value))) is not None and self._is_sink(name_of(value)):
            self._requantized[value] = self._prepared._quantizers[name_of(value)] = quantizer
            self._prepared._entering.append(name_of(value))

    def _owner(self, name: str) -> str:
        spec = self._plan.specs[name]
        return spec.sources[0] if spec.origin is Origin.SHARED else name

    def _is_sink(self, name: str) -> bool:
        spec = self._plan.specs[self._owner(name)]
        return spec.origin is not Origin.OBSERVED or name in spec.sources

    def _group_of(self, name: str) -> Quantizer | None:
        if name not in self._plan.specs:
            return None
        if (owner := self._owner(name)) not in self._groups:
            self._groups[owner] = self._activation_quantizer(owner, self._plan.specs[owner])
        return self._groups[owner]

    def _activation_quantizer(self, name: str, spec: Spec) -> Quantizer:
        if spec.origin is Origin.OBSERVED and spec.role is Role.ACTIVATION:
            return self._attached(name, spec, self._activations)
        tracking = self._activations.tracking._replace(
            kind="abs_max" if spec.role is Role.CONSTANT else "range_abs_max", window=1
        )
        quantizer = self._attached(name, spec, Style(tracking, None, None))
        quantizer.dictated = spec.origin is Origin.GIVEN
        return quantizer

    def _attached(self, name: str, spec: Spec, style: Style) -> Quantizer:
        quantizer = _quantizer(name, spec, style)
        self._prepared._attach(f"quantizers.{name.replace('.', '_')}", quantizer)
        return quantizer

    def _add_constant(self, value: ir.Value) -> None:
        tensor, name = torch.tensor(constant(value)), name_of(value)
        self._prepared._constants[name] = self._prepared._attach(
            name, self._parameter(name, tensor) if name in self._parameters else tensor
        )
        self._enter(value)

    def _parameter(self, name: str, tensor: torch.Tensor) -> nn.Parameter:
        """Tied parameters stay tied, and frozen ones frozen."""
        original = self._parameters.get(name)
        fresh = nn.Parameter(tensor, original is None or original.requires_grad)
        if (
            original is None
            or original.shape != tensor.shape
            or not torch.equal(original.detach().cpu().float(), tensor)
        ):
            return fresh
        return self._tied.setdefault(original, fresh)

    def _layer(self, layer: Layer) -> LayerOperation:
        bias = constant(layer.bias)
        parts = [self._parts[name] for name in dict.fromkeys(aliases(layer.node)) if name in self._parts]
        weights, offsets = torch.tensor(layer.weights), None if bias is None else torch.tensor(bias)
        operation = LayerOperation(layer.node.op_type, attributes_of(layer.node), weights, offsets, layer.weight_axis)
        unfolded = _unfolded(parts, operation)
        operation.weight = self._parameter(f"{layer.name}.weight", unfolded.weight.data)
        operation.bias = None if unfolded.bias is None else self._parameter(f"{layer.name}.bias", unfolded.bias.data)
        operation.norm = unfolded.norm
        if (spec := self._plan.specs.get(name_of(layer.weight))) is not None:
            operation.weight_quantizer = _quantizer(name_of(layer.weight), spec, self._weights)
            rounded = self._plan.specs.get(name_of(layer.bias or layer.weight))
            operation.rounds_bias = (
                rounded is not None and rounded.role is Role.BIAS and not rounded.format.power_of_two
            )
        return operation


def _unfolded(parts: list[nn.Module], folded: LayerOperation) -> LayerOperation:
    """The user's own layer and batch norm, if folding just those two gives these weights."""
    norm = next((part for part in parts if isinstance(part, nn.modules.batchnorm._BatchNorm)), None)
    weight, bias = (getattr(parts[0], name, None) if parts else None for name in ("weight", "bias"))
    if (
        norm is None
        or weight is None
        or weight.shape != folded.weight.shape
        or weight.shape[folded.axis] != norm.num_features
    ):
        return folded
    tensors = [None if one is None else one.detach().to("cpu", torch.float32, copy=True) for one in (weight, bias)]
    assert tensors[0] is not None
    candidate = LayerOperation(folded.op_type, folded.attributes, tensors[0], tensors[1], folded.axis)
    candidate.norm = copy.deepcopy(norm).to("cpu", torch.float32)
    pairs = zip(candidate._folded(), (folded.weight, folded.bias), strict=False)
    return (
        candidate
        if all(a is not None and b is not None and torch.allclose(a, b, rtol=1e-3, atol=1e-5) for a, b in pairs)
        else folded
    )


def _quantizer(name: str, spec: Spec, style: Style) -> Quantizer:
    low, high = spec.fitted.bounds()
    site = Site(name, spec.format.bits, float(np.min(low)), float(np.max(high)))
    hooks = [factory and factory(site) for factory in (style.preprocess, style.replacement)]
    return Quantizer(site, spec.fitted, style.tracking, *hooks)
