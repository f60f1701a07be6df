"""Put the quantizers of a calibrated state around the calls of the user's module."""

from dataclasses import replace

import numpy as np
import onnx_ir as ir
import torch
from torch import nn

from bittrue._data.samples.samples import Samples
from bittrue._differentiable.ops import attributes_of, is_supported
from bittrue._graph.core.access import constant, name_of, sole_reader, values_by_name
from bittrue._graph.core.traits import Kind, Trait, blends_neighbours, data_inputs, has, kind_of
from bittrue._graph.patterns.clamps import clamp_limits
from bittrue._graph.patterns.layers import as_layer
from bittrue._numerics.formats import Format, fit_qparams
from bittrue._plan.plan import Mode, Origin, Role, Spec, State
from bittrue._support.arrays import Array
from bittrue.torch._calibrated import Rescaling
from bittrue.torch._factors import ChannelFactors
from bittrue.torch._layer_assembly import LayerAssembly, on_host, watch_calls
from bittrue.torch._operations import ActivationCore, Held, Instruction, Tap, Watcher
from bittrue.torch._origin import Style
from bittrue.torch._quantizers import Quantizer
from bittrue.torch._registry import Registry
from bittrue.torch._simulation import Simulation, evaluate
from bittrue.torch._trace import tensors_in

_DYNAMIC = Format(8, signed=False, symmetric=False)


def assemble(
    module: nn.Module, simulation: Simulation, rescaling: Rescaling, start: ir.Model, state: State, samples: Samples
) -> None:
    """`start` is the graph before the steps, whose tensors are the module's own."""
    earlier = simulation.paths
    simulation.reset(rescaling)
    watchers, registry = watch_calls(module, simulation), Registry(module, simulation, earlier)
    LayerAssembly(registry, start, state, watchers).run()
    _ActivationAssembly(registry, start, state, ChannelFactors(start, state.model, samples), watchers).run()
    with simulation.observing():
        evaluate(module, simulation.origin.example)
        for quantizer in simulation.activations.values():
            if quantizer.seen and quantizer.stores_range:
                quantizer.keep_share_of(torch.stack(quantizer.seen).amax(0), 1)


class _ActivationAssembly:
    """A tensor for which no call is found trains in float, and is calibrated when the module is converted."""

    def __init__(
        self, registry: Registry, start: ir.Model, state: State, factors: ChannelFactors, watchers: dict[int, Watcher]
    ) -> None:
        self._registry, self._simulation, self._factors, self._watchers = (
            registry,
            registry.simulation,
            factors,
            watchers,
        )
        self._graph, self._plan, self._values = state.model.graph, state.plan, values_by_name(state.model)
        self._calls = self._simulation.origin.trace.calls
        self._originals = {name_of(node): node for node in start.graph}
        self._makers = {call.result: number for number, call in enumerate(self._calls) if call.result in self._values}
        self._groups: dict[str, Quantizer] = {}  # by the tensor that owns the quantization parameters
        tensors = [*self._graph.inputs, *(value for node in self._graph for value in node.outputs)]
        heads = {self._head(value) for value in tensors if self._is_sink(value)}
        self._waiting = {value: None for value in tensors if value in heads}

    def run(self) -> None:
        for result, number in self._makers.items():
            for place in range(len(self._calls[number].sources)):
                self._spell_out(self._values[result or ""], number, place)
        for value in self._waiting:
            self._add_activation(value)
        for node in self._graph:
            self._add_readings(node)

    def _is_sink(self, value: ir.Value) -> bool:
        if value.name not in self._plan.specs:
            return False
        spec = self._plan.specs[self._plan.owner(name_of(value))]
        return spec.origin is not Origin.OBSERVED or value.name in spec.sources

    def _head(self, value: ir.Value) -> ir.Value:
        """Quantizing commutes with copying. Where a value is first computed, no dropout has scaled it yet."""
        head, owner = value, self._plan.owner(name_of(value))
        while (node := value.producer()) and kind_of(node) is Kind.MOVE and not blends_neighbours(node):
            source = node.inputs[0]
            if source is None or source.name not in self._plan.specs or self._plan.owner(name_of(source)) != owner:
                break
            value = source
            head = value if value.name in self._makers or value.is_graph_input() else head
        return head

    def _add_activation(self, value: ir.Value) -> None:
        name = name_of(value)
        if value.is_graph_input():
            for number, call in enumerate(self._calls):
                places = [at for at, source in enumerate(call.sources) if source == name and call.nodes]
                for at in places:
                    self._registry.operation(number).inputs.append((at, Tap(self._applied(name), None)))
            return
        # The last nodes of a call may only reshape or rescale its result.
        result = value
        while result.name not in self._makers and (reader := sole_reader(result)) and self._only_rescales(reader):
            result = reader.outputs[0]
        if (maker := self._makers.get(name_of(result))) is not None:
            if (factors := self._factors.between(name, name_of(result))) is not None:
                self._registry.operation(maker).results.append(Tap(self._applied(name), self._held(name, factors)))
            return
        for reader, index in value.uses():
            if (found := self._reading(reader, index)) is not None:
                number, at, factors = found
                self._registry.operation(number).inputs.append(
                    (at, Tap(self._applied(name), self._held(name, factors)))
                )

    def _only_rescales(self, node: ir.Node) -> bool:
        is_new = name_of(node) not in self._originals
        return has(node, Trait.RESHAPES) or (is_new and has(node, Trait.MULTIPLIES))

    def _add_readings(self, node: ir.Node) -> None:
        """Of constants, and of tensors that this node alone reads in its own way."""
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
            if spec is not None and (found := self._reading(node, index)) is not None:
                own = replace(style, tracking=style.tracking._replace(kind="abs_max")) if is_dynamic else style
                quantizer = self._simulation.readings[name, reader] = self._new(f"{name}:{reader}", spec, own)
                self._registry.operation(found[0]).inputs.append((found[1], Tap(quantizer, self._held(name, found[2]))))
        if (layer := as_layer(node)) is not None and reader in self._simulation.layers:
            name = name_of(layer.input)
            group = self._groups.get(self._plan.owner(name)) if name in self._plan.specs else None
            self._simulation.layers[reader][1].input_quantizer = self._simulation.readings.get((name, reader), group)

    def _add_constant(self, value: ir.Value, node: ir.Node) -> None:
        """A single number is exact in a range of its own, and needs no quantizer."""
        number, array = self._registry.numbers.get(name_of(node)), constant(value)
        if number is None or number not in self._watchers or array is None or array.size == 1:
            return
        watcher = self._watchers[number]
        for at, tensor in enumerate(tensors_in((watcher.arguments, watcher.keywords))):
            if self._calls[number].sources[at] is None and tensor.numel() == array.size:
                own = on_host(tensor).numpy()
                if np.allclose(own.ravel(), array.ravel(), atol=1e-12):
                    self._registry.operation(number).inputs.append((at, Tap(self._applied(name_of(value)), None)))
                    return

    def _reading(self, node: ir.Node, index: int) -> tuple[int, int, Array] | None:
        """The call that a node belongs to, the place of this input among its tensors, and the input's factors."""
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
        """Through the calls that left nothing in the graph, such as dropout."""
        while isinstance(source, int):
            call = self._calls[source]
            if call.result in self._values or not call.passes_on:
                return call.result
            source = call.sources[0]
        return source

    def _spell_out(self, result: ir.Value, number: int, place: int) -> None:
        """If the call's result is an activation function of its tensor at `place`, with quantized tensors inside."""
        call, shape, inner, waiting = self._calls[number], self._factors.shape(name_of(result)), {result}, [result]
        source = self._name_of_source(call.sources[place])
        if source is None or None in call.sources:  # a parameter would not train within it
            return
        while waiting:
            node = (value := waiting.pop()).producer()
            if node is None or kind_of(node) not in (Kind.ARITHMETIC, Kind.CLAMP) or has(node, Trait.POOLS):
                return
            foreign = value is not result and value.name in self._makers
            if foreign or not is_supported(node) or self._factors.shape(name_of(value)) != shape:
                return
            found = {one for one in node.inputs if one and not one.is_initializer() and one.name != source} - inner
            inner |= found
            waiting += found
        quantized = {value for value in inner if value in self._waiting and value is not result}
        ends = [self._factors.between(name, name) for name in (source, name_of(result))]
        if not quantized or ends[0] is None or ends[1] is None:
            return
        core = ActivationCore(
            source, place, (self._held(source, ends[0]), self._held(name_of(result), ends[1])), {}, []
        )
        for node in (node for node in self._graph if node.outputs[0] in inner):
            output = name_of(node.outputs[0])
            core.instructions.append(self._instruction(node, core, quantized=node.outputs[0] in quantized))
            if node.outputs[0] in quantized:
                del self._waiting[self._values[output]]
        self._registry.operation(number).core = core

    def _instruction(self, node: ir.Node, core: ActivationCore, *, quantized: bool) -> Instruction:
        output, inputs = name_of(node.outputs[0]), [name_of(value) for value in node.inputs if value]
        arrays = {name: array for name in inputs if (array := constant(self._values[name])) is not None}
        if (limits := clamp_limits(node)) is not None:
            arrays = dict(zip((f"{output}_low", f"{output}_high"), limits, strict=True))
            inputs = [inputs[0], *arrays]
        for name, array in arrays.items():
            if name in self._plan.specs:
                qparams = self._plan.specs[name].fitted
                array = qparams.dequantize(qparams.quantize(array.ravel())).reshape(array.shape)
            core.constants[name] = self._registry.hold(name, array)
        op_type = node.op_type if limits is None else ""
        return Instruction(op_type, attributes_of(node), inputs, output, self._applied(output) if quantized else None)

    def _held(self, name: str, factors: Array) -> Held | None:
        return self._registry.hold(f"{name}_factors", factors) if factors.ndim else None

    def _applied(self, name: str) -> Quantizer:
        if (owner := self._plan.owner(name)) not in self._groups:
            self._groups[owner] = self._new(owner, self._plan.specs[owner], self._simulation.origin.activations)
        self._simulation.activations[name] = self._groups[owner]
        return self._groups[owner]

    def _new(self, name: str, spec: Spec, style: Style) -> Quantizer:
        if spec.origin is not Origin.OBSERVED or spec.role is not Role.ACTIVATION:
            kind = "abs_max" if spec.role is Role.CONSTANT else "range_abs_max"
            style = Style(style.tracking._replace(kind=kind, window=1))  # type: ignore[arg-type]
        quantizer = self._registry.add(Quantizer, name, spec, style)
        quantizer.dictated = spec.origin is Origin.GIVEN
        self._registry.place(quantizer)
        return quantizer
