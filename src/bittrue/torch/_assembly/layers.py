"""Attach a weight quantizer to each layer's call, initialized to the calibrated integers."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor, nn

from bittrue._differentiable.fake import spread
from bittrue._graph.core.access import constant, name_of
from bittrue._graph.core.editing import aliases
from bittrue._graph.patterns.layers import Layer, all_layers, as_layer, weight_values
from bittrue._plan.plan import Origin, Role, Spec, State
from bittrue._support.arrays import Array
from bittrue.torch._assembly.registry import QuantizerRegistry
from bittrue.torch._calls.trace import TracedCall
from bittrue.torch._quantizers.oscillation import OscillationFreezer
from bittrue.torch._quantizers.weights import Norm, WeightLayout, WeightQuantizer, gains_of
from bittrue.torch._simulation.operations import (
    GATE_ORDERS,
    LAYER_FUNCTIONS,
    ArgumentRecorder,
    LayerCall,
    QuantizedCall,
    RecurrentCall,
    layer_parameters,
    recurrent_parameters,
    stacked_gates,
)
from bittrue.torch._simulation.rescaling import output_ratios
from bittrue.torch._simulation.simulation import Simulation, evaluate

_OSCILLATING_BITS = 4  # with more, a weight that jumps by one step changes little


def record_arguments(module: nn.Module, simulation: Simulation) -> dict[int, ArgumentRecorder]:
    """Run the example, and keep the arguments of each call that takes parameters, by the call's number."""
    calls, operations = simulation.origin.trace.calls, simulation.operations
    recorders = {number: ArgumentRecorder() for number, call in enumerate(calls) if None in call.sources}
    simulation.operations = {number: QuantizedCall(core=recorder) for number, recorder in recorders.items()}
    try:
        evaluate(module, simulation.origin.example)
    finally:
        simulation.operations = operations
    return {number: recorder for number, recorder in recorders.items() if recorder.arguments}


class LayerAssembly:
    """A layer that matches no call trains in float, and is quantized when the module is converted."""

    def __init__(
        self, registry: QuantizerRegistry, start: ir.Model, state: State, recorders: Mapping[int, ArgumentRecorder]
    ) -> None:
        self._registry, self._simulation, self._state, self._recorders = registry, registry.simulation, state, recorders
        self._calls, self._factors = self._simulation.origin.trace.calls, self._simulation.rescaling.factors()
        self._originals = {layer.name: layer for layer in all_layers(start)}

    def run(self) -> None:
        for node in self._state.model.graph:
            number = self._registry.numbers.get(name_of(node))
            planned = [value for value in weight_values(node) if value.name in self._state.plan.specs]
            if number is None or number not in self._recorders or not planned:
                continue
            function, layer = self._calls[number].function, as_layer(node)
            if layer is not None and function in LAYER_FUNCTIONS and layer.name in self._originals:
                self._add_layer(layer, number)
            elif function in GATE_ORDERS:
                for weight in planned:
                    self._add_recurrent(weight, number)

    def _add_layer(self, layer: Layer, number: int) -> None:
        signature, recorder = LAYER_FUNCTIONS[self._calls[number].function], self._recorders[number]
        given, bias = layer_parameters(signature, recorder.arguments, recorder.keywords)
        transposed = signature.matrix_axis not in (None, layer.weight_axis)
        if not isinstance(given, Tensor) or (given.T if transposed else given).shape != layer.weights.shape:
            return
        weights, plan = on_host(given.T if transposed else given), self._state.plan
        norm = folded_norm(self._registry.module, self._calls, layer.node)
        grouped = layer.is_transposed and layer.groups > 1 and not layer.is_depthwise
        layout = WeightLayout(layer.weight_axis, layer.groups if grouped else 1)
        gains = torch.ones(layer.output_channels) if norm is None else on_host(gains_of(norm))
        # Besides a batch norm, other factors may have been folded in.
        original, folded = self._originals[layer.name].weights, weights * layout.along_outputs(gains, weights)
        static = torch.tensor(output_ratios(layer, original, folded.numpy()))
        if not _is_close(folded * layout.along_outputs(static, weights), original):
            return
        ones = np.ones(layer.output_channels, np.float32), np.ones(layer.input_channels, np.float32)
        outputs, inputs = self._factors.get(name_of(layer.weight), ones)
        quantizer = self._quantizer(layer.weight, layer.name, number, given)
        quantizer.arrange(layout, weights, static * torch.tensor(outputs), _along_inputs(layer, inputs))
        quantizer.first_gains.copy_(gains)
        self._start(quantizer, weights, plan.specs[name_of(layer.weight)])
        self._registry.place(quantizer)
        if layer.bias is not None:
            with torch.no_grad():
                quantizer.bias_rest.copy_(
                    torch.tensor(constant(layer.bias)) - on_host(quantizer.graph_bias(bias, norm))
                )
            quantizer.bias_offset.copy_(torch.tensor(plan.corrections.get(name_of(layer.bias), np.float32(0))))
            spec = plan.specs.get(name_of(layer.bias))
            quantizer.has_bias = True
            quantizer.rounds_bias = spec is not None and spec.role is Role.BIAS and not spec.format.power_of_two
        core = LayerCall(signature, transposed, quantizer, norm, norm_frozen=self._simulation.norms_frozen)
        self._registry.operation(number).core, self._simulation.layers[layer.name] = core, (number, core)

    def _add_recurrent(self, weight: ir.Value, number: int) -> None:
        arguments, order = self._recorders[number].arguments, GATE_ORDERS[self._calls[number].function]
        parameters, wanted = arguments[recurrent_parameters(arguments)], constant(weight)
        assert wanted is not None
        operation = self._registry.operation(number)
        core = operation.core if isinstance(operation.core, RecurrentCall) else RecurrentCall(order)
        taken = {place for places, _ in core.weights for place in places}
        free = [at for at, one in enumerate(parameters) if one.shape == wanted.shape[1:] and at not in taken]
        arranged = {at: stacked_gates([on_host(parameters[at])], order)[0] for at in free}
        places = [at for matrix in wanted for at in [at for at in free if _is_close(arranged[at], matrix)][:1]]
        if len(places) != len(wanted):
            return
        weights, quantizer = torch.tensor(wanted), self._quantizer(weight, None, number, parameters[places[0]])
        quantizer.arrange(WeightLayout(1), weights, torch.ones(wanted.shape[1]), torch.ones(()))
        self._start(quantizer, weights, self._state.plan.specs[name_of(weight)])
        self._registry.place(quantizer)
        core.weights.append((places, quantizer))
        operation.core = core

    def _quantizer(self, weight: ir.Value, layer: str | None, number: int, given: Tensor) -> WeightQuantizer:
        name, path = name_of(weight), self._calls[number].path
        owner = path if layer == path and path else None
        spec, style = self._state.plan.specs[name], self._simulation.origin.weights
        quantizer = self._registry.add(WeightQuantizer, name, spec, style, owner)
        quantizer.is_fixed = spec.origin is Origin.GIVEN
        if isinstance(given, nn.Parameter) and not given.requires_grad:
            quantizer.requires_grad_(False)
        self._simulation.weights[name] = quantizer
        return quantizer

    def _start(self, quantizer: WeightQuantizer, weights: Tensor, spec: Spec) -> None:
        assert spec.codes is not None
        calibrated = torch.tensor(spec.fitted.dequantize(spec.codes))
        quantizer.start_at(weights, calibrated)
        wanted = self._simulation.origin.freezes_oscillations
        if (spec.format.bits <= _OSCILLATING_BITS if wanted is None else wanted) and quantizer.replacement is None:
            scale = spread(torch.tensor(spec.fitted.scale), spec.format, weights.ndim)
            quantizer.freezer = OscillationFreezer((calibrated / scale).round())


def folded_norm(module: nn.Module, calls: list[TracedCall], node: ir.Node) -> Norm | None:
    """The batch norm that was folded into this node, if any."""
    folded = set(aliases(node))
    paths = [call.path for call in calls if call.function == "batch_norm" and not folded.isdisjoint(call.nodes)]
    parts = map(module.get_submodule, paths)
    return next((part for part in parts if isinstance(part, Norm) and part.running_var is not None), None)


def on_host(tensor: Tensor) -> Tensor:
    return tensor.detach().to("cpu", torch.float32)


def _is_close(tensor: Tensor, array: Array) -> bool:
    return bool(np.allclose(tensor.numpy(), array, rtol=1e-3, atol=1e-6 * np.abs(array).max() + 1e-9))


def _along_inputs(layer: Layer, factors: Array) -> Tensor:
    """Per-input-channel factors, shaped to broadcast over the weights."""
    kept: list[Any] = [slice(None) if axis < 2 else slice(1) for axis in range(layer.weights.ndim)]
    if layer.groups == 1:
        kept[layer.weight_axis] = slice(1)
    return torch.tensor(layer.along_inputs(factors)[tuple(kept)])
