"""Attach activation quantizers to the calls that produce or read each quantized tensor of the graph."""

from dataclasses import replace

import numpy as np
import onnx_ir as ir

from bittrue._differentiable.ops import attributes_of, is_supported
from bittrue._graph.core.access import constant, name_of, sole_reader, values_by_name
from bittrue._graph.core.traits import Kind, Trait, blends_neighbours, data_inputs, has, kind_of
from bittrue._graph.patterns.clamps import clamp_limits
from bittrue._graph.patterns.layers import as_layer
from bittrue._numerics.formats import Format, fit_qparams
from bittrue._plan.plan import Mode, Origin, Role, Spec, State
from bittrue._support.arrays import Array
from bittrue.torch._assembly.channel_factors import ChannelFactors
from bittrue.torch._assembly.layers import on_host
from bittrue.torch._assembly.registry import QuantizerRegistry
from bittrue.torch._calls.trace import tensors_in
from bittrue.torch._quantizers.quantizer import Quantizer
from bittrue.torch._simulation.float_source import QuantizerSettings
from bittrue.torch._simulation.operations import (
    ActivationOp,
    AppliedQuantizer,
    ArgumentRecorder,
    BufferRef,
    DecomposedActivation,
)

_DYNAMIC = Format(8, signed=False, symmetric=False)  # what DynamicQuantizeLinear gives


class ActivationAssembly:
    """A tensor that matches no call trains in float, and is calibrated when the module is converted."""

    def __init__(
        self,
        registry: QuantizerRegistry,
        start: ir.Model,
        state: State,
        factors: ChannelFactors,
        recorders: dict[int, ArgumentRecorder],
    ) -> None:
        self._registry, self._simulation = registry, registry.simulation
        self._factors, self._recorders = factors, recorders
        self._graph, self._plan, self._values = state.model.graph, state.plan, values_by_name(state.model)
        self._calls = self._simulation.origin.trace.calls
        self._originals = {name_of(node): node for node in start.graph}
        self._producers = {
            call.result: number for number, call in enumerate(self._calls) if call.result in self._values
        }
        self._groups: dict[str, Quantizer] = {}  # by the tensor that owns the quantization parameters
        tensors = [*self._graph.inputs, *(value for node in self._graph for value in node.outputs)]
        earliest = {self._earliest_copy(value) for value in tensors if self._needs_quantizer(value)}
        self._waiting = {value: None for value in tensors if value in earliest}

    def run(self) -> None:
        for result, number in self._producers.items():
            for place in range(len(self._calls[number].sources)):
                self._decompose_activation(self._values[result or ""], number, place)
        for value in self._waiting:
            self._add_activation(value)
        for node in self._graph:
            self._add_per_reader(node)

    def _needs_quantizer(self, value: ir.Value) -> bool:
        """Whether it has a fixed or shared range, or is among the tensors on which its group's range is observed."""
        if value.name not in self._plan.specs:
            return False
        spec = self._plan.specs[self._plan.owner(name_of(value))]
        return spec.origin is not Origin.OBSERVED or value.name in spec.sources

    def _earliest_copy(self, value: ir.Value) -> ir.Value:
        """Follow reshapes and copies upstream. Quantizing commutes with them, and there no dropout has scaled it."""
        head, owner = value, self._plan.owner(name_of(value))
        while (node := value.producer()) and kind_of(node) is Kind.MOVE and not blends_neighbours(node):
            source = node.inputs[0]
            if source is None or source.name not in self._plan.specs or self._plan.owner(name_of(source)) != owner:
                break
            value = source
            head = value if value.name in self._producers or value.is_graph_input() else head
        return head

    def _add_activation(self, value: ir.Value) -> None:
        name = name_of(value)
        if value.is_graph_input():
            for number, call in enumerate(self._calls):
                for at in [at for at, source in enumerate(call.sources) if source == name and call.nodes]:
                    self._quantize_input(number, at, self._quantizer_of(name))
            return
        # The last nodes of a call may only reshape or rescale its result.
        result = value
        while result.name not in self._producers and (reader := sole_reader(result)) and self._only_rescales(reader):
            result = reader.outputs[0]
        if (producer := self._producers.get(name_of(result))) is not None:
            if (factors := self._factors.between(name, name_of(result))) is not None:
                self._registry.operation(producer).results.append(
                    AppliedQuantizer(self._quantizer_of(name), self._factor_buffer(name, factors))
                )
            return
        for reader, index in value.uses():
            if (found := self._locate_input(reader, index)) is not None:
                number, at, factors = found
                self._quantize_input(number, at, self._quantizer_of(name), self._factor_buffer(name, factors))

    def _quantize_input(self, number: int, place: int, quantizer: Quantizer, factors: BufferRef | None = None) -> None:
        self._registry.operation(number).inputs.append((place, AppliedQuantizer(quantizer, factors)))

    def _only_rescales(self, node: ir.Node) -> bool:
        is_new = name_of(node) not in self._originals
        return has(node, Trait.RESHAPES) or (is_new and has(node, Trait.MULTIPLIES))

    def _add_per_reader(self, node: ir.Node) -> None:
        """Add quantizers for the node's constants, and for inputs that have their own or a dynamic range there."""
        reader, style = name_of(node), self._simulation.origin.activations
        for index, value in enumerate(node.inputs):
            if value is None:
                continue
            name, spec = name_of(value), self._plan.overrides.get((name_of(value), reader))
            if value.is_initializer() and name in self._plan.specs and self._plan.specs[name].role is Role.CONSTANT:
                self._add_constant(value, node)
                continue
            is_dynamic = index == 0 and self._plan.mode(reader) is Mode.DYNAMIC
            if is_dynamic:
                spec = Spec(Role.ACTIVATION, _DYNAMIC, Origin.OBSERVED, qparams=fit_qparams(_DYNAMIC, 0, 1))
            if spec is not None and (found := self._locate_input(node, index)) is not None:
                own = replace(style, estimator=style.estimator._replace(kind="abs_max")) if is_dynamic else style
                quantizer = self._simulation.per_reader[name, reader] = self._new(f"{name}:{reader}", spec, own)
                self._quantize_input(found[0], found[1], quantizer, self._factor_buffer(name, found[2]))
        if (layer := as_layer(node)) is not None and reader in self._simulation.layers:
            name = name_of(layer.input)
            group = self._groups.get(self._plan.owner(name)) if name in self._plan.specs else None
            self._simulation.layers[reader][1].input_quantizer = self._simulation.per_reader.get((name, reader), group)

    def _add_constant(self, value: ir.Value, node: ir.Node) -> None:
        """Quantize a constant operand. A scalar is exact in its own range, and needs no quantizer."""
        number, array = self._registry.numbers.get(name_of(node)), constant(value)
        if number is None or number not in self._recorders or array is None or array.size == 1:
            return
        recorder = self._recorders[number]
        for at, tensor in enumerate(tensors_in((recorder.arguments, recorder.keywords))):
            if self._calls[number].sources[at] is None and tensor.numel() == array.size:
                own = on_host(tensor).numpy()
                if np.allclose(own.ravel(), array.ravel(), atol=1e-12):
                    self._quantize_input(number, at, self._quantizer_of(name_of(value)))
                    return

    def _locate_input(self, node: ir.Node, index: int) -> tuple[int, int, Array] | None:
        """The number of the node's call, this input's place among the call's tensors, and its channel factors."""
        number, original = self._registry.numbers.get(name_of(node)), self._originals.get(name_of(node))
        value = node.inputs[index]
        if number is None or original is None or value is None or index >= len(original.inputs):
            return None
        before, sources = name_of(original.inputs[index] or value), self._calls[number].sources
        places = [at for at, source in enumerate(sources) if source is not None]
        if len(places) > 1 or len(data_inputs(node)) > 1:
            places = [at for at in places if self._name_of_source(sources[at]) == before]
        factors = self._factors.between(name_of(value), before)
        return None if not places or factors is None else (number, places[0], factors)

    def _name_of_source(self, source: int | str | None) -> str | None:
        """The source's name in the graph, looking through calls that left no node, such as dropout."""
        while isinstance(source, int):
            call = self._calls[source]
            if call.result in self._values or not call.is_identity:
                return call.result
            source = call.sources[0]
        return source

    def _decompose_activation(self, result: ir.Value, number: int, place: int) -> None:
        """Simulate an activation function of the argument at `place` op by op, if tensors inside it are quantized."""
        call, shape, inner, waiting = self._calls[number], self._factors.shape(name_of(result)), {result}, [result]
        source = self._name_of_source(call.sources[place])
        if source is None or None in call.sources:  # a parameter would not train within it
            return
        while waiting:
            node = (value := waiting.pop()).producer()
            if node is None or kind_of(node) not in (Kind.ARITHMETIC, Kind.CLAMP) or has(node, Trait.POOLS):
                return
            foreign = value is not result and value.name in self._producers
            if foreign or not is_supported(node) or self._factors.shape(name_of(value)) != shape:
                return
            found = {one for one in node.inputs if one and not one.is_initializer() and one.name != source} - inner
            inner |= found
            waiting += found
        quantized = {value for value in inner if value in self._waiting and value is not result}
        ends = [self._factors.between(name, name) for name in (source, name_of(result))]
        if not quantized or ends[0] is None or ends[1] is None:
            return
        core = DecomposedActivation(
            source, place, (self._factor_buffer(source, ends[0]), self._factor_buffer(name_of(result), ends[1])), {}, []
        )
        for node in (node for node in self._graph if node.outputs[0] in inner):
            output = name_of(node.outputs[0])
            core.ops.append(self._activation_op(node, core, quantized=node.outputs[0] in quantized))
            if node.outputs[0] in quantized:
                del self._waiting[self._values[output]]
        self._registry.operation(number).core = core

    def _activation_op(self, node: ir.Node, core: DecomposedActivation, *, quantized: bool) -> ActivationOp:
        output, inputs = name_of(node.outputs[0]), [name_of(value) for value in node.inputs if value]
        arrays = {name: array for name in inputs if (array := constant(self._values[name])) is not None}
        if (limits := clamp_limits(node)) is not None:
            arrays = dict(zip((f"{output}_low", f"{output}_high"), limits, strict=True))
            inputs = [inputs[0], *arrays]
        for name, array in arrays.items():
            if name in self._plan.specs:
                qparams = self._plan.specs[name].fitted
                array = qparams.dequantize(qparams.quantize(array.ravel())).reshape(array.shape)
            core.constants[name] = self._registry.add_buffer(name, array)
        op_type = node.op_type if limits is None else ""
        return ActivationOp(
            op_type, attributes_of(node), inputs, output, self._quantizer_of(output) if quantized else None
        )

    def _factor_buffer(self, name: str, factors: Array) -> BufferRef | None:
        return self._registry.add_buffer(f"{name}_factors", factors) if factors.ndim else None

    def _quantizer_of(self, name: str) -> Quantizer:
        if (owner := self._plan.owner(name)) not in self._groups:
            self._groups[owner] = self._new(owner, self._plan.specs[owner], self._simulation.origin.activations)
        self._simulation.activations[name] = self._groups[owner]
        return self._groups[owner]

    def _new(self, name: str, spec: Spec, style: QuantizerSettings) -> Quantizer:
        if spec.origin is not Origin.OBSERVED or spec.role is not Role.ACTIVATION:
            kind = "abs_max" if spec.role is Role.CONSTANT else "range_abs_max"
            style = QuantizerSettings(style.estimator._replace(kind=kind, window=1))  # type: ignore[arg-type]
        quantizer = self._registry.add(Quantizer, name, spec, style)
        quantizer.is_fixed = spec.origin is Origin.GIVEN
        self._registry.place(quantizer)
        return quantizer
