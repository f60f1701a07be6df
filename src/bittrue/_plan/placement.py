"""Decide which operators compute in integer.

Layers with weights are the anchors. Any other operator goes integer only on a path from one anchor to the
next, where float would cost two conversions. Input scaling, masks, size arithmetic and output decoding lie
on no such path, so they stay float without a rule of their own.
"""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from bittrue._graph.core.access import all_nodes, constant, holds_indices, input_at, name_of, reads
from bittrue._graph.core.traits import Kind, Trait, data_inputs, has, kind_of, traits_of
from bittrue._graph.patterns.clamps import clamps_after
from bittrue._graph.patterns.indirect_weights import indirect_weights
from bittrue._graph.patterns.layers import as_layer, is_embedding, weight_values
from bittrue._graph.patterns.predicted_lengths import length_predictors
from bittrue._numerics.formats import Format, QParams
from bittrue._plan.plan import Fallback, Mode, Placement
from bittrue._plan.recipe import is_default_int8
from bittrue._plan.rules import NodeSettings
from bittrue._plan.target import Target
from bittrue._support.errors import InputError
from bittrue._support.files.mapping import release

SKIPPED = "skipped, as asked"


def place_nodes(
    model: ir.Model, by_node: Mapping[str, NodeSettings], target: Target, fallbacks: Mapping[str, Fallback]
) -> dict[str, Placement]:
    return _Placer(all_nodes(model.graph), by_node, target, fallbacks).place()


def written_values(node: ir.Node, placement: Placement) -> list[ir.Value]:
    """What an integer node writes as integers: its outputs, seen through the clamps fused into it."""
    if placement.float_output:
        return []
    if placement.fused:
        return [clamps_after(node.outputs[0])[len(placement.fused) - 1].outputs[0]]
    return [value for value in node.outputs if value.name and not holds_indices(value)]


def preset_qparams(value: ir.Value) -> QParams | None:
    """The parameters of the per-tensor quantizer that the model already has on an activation."""
    node, readers = value.producer(), value.consumers()
    if not has(node, Trait.DEQUANTIZES):
        all_quantize = all(has(reader, Trait.QUANTIZES) for reader in readers)
        node = readers[0] if readers and all_quantize and not value.is_graph_output() else None
    if node is None:
        return None
    scale, zero_point = constant(node.inputs[1]), constant(input_at(node, 2))
    if input_at(node, 2) is None:
        codes = node.inputs[0] if has(node, Trait.DEQUANTIZES) else node.outputs[0]
        zero_point = np.zeros((), codes.dtype.numpy()) if codes is not None and codes.dtype else None
    if scale is None or scale.size != 1 or zero_point is None or zero_point.dtype.kind not in "iu":
        return None
    form = Format(8 * zero_point.itemsize, signed=zero_point.dtype.kind == "i", symmetric=False)
    return QParams(form, scale.astype(np.float32).reshape(()), zero_point.reshape(()))


class _Placer:
    def __init__(
        self,
        nodes: list[ir.Node],
        by_node: Mapping[str, NodeSettings],
        target: Target,
        fallbacks: Mapping[str, Fallback],
    ) -> None:
        self._nodes, self._settings, self._target, self._fallbacks = nodes, by_node, target, fallbacks
        self._sizes, self._length_predictors = _size_arithmetic(nodes), length_predictors(nodes)
        self._placed: dict[ir.Node, Placement] = {}
        self._anchors: set[ir.Node] = set()
        self._in_integer: set[ir.Value] = set()

    def place(self) -> dict[str, Placement]:
        for node in self._nodes:
            if (placement := self._place_weighted(node)) is not None:
                self._placed[node] = placement
                if placement.mode is Mode.INTEGER:
                    self._anchors.add(node)
                    self._in_integer.update(data_inputs(node), written_values(node, placement))
        for node in self._nodes:
            if node not in self._placed and (placement := self._place_follower(node)) is not None:
                self._placed[node] = placement
                self._in_integer.update(written_values(node, placement))
        for node in reversed(self._nodes):
            if self._is_integer(node):
                self._settle(node)
        for node in self._nodes:
            leftover = node not in self._placed and not self._settings[name_of(node)].skip
            if leftover and (placement := self._target.place_leftover(node, self._in_integer)):
                self._placed[node] = placement
        return {name_of(node): self._placed[node] for node in self._nodes if node in self._placed}

    def _place_weighted(self, node: ir.Node) -> Placement | None:
        if kind_of(node) not in (Kind.LINEAR, Kind.RECURRENT) and not weight_values(node):
            return None
        settings, layer = self._settings[name_of(node)], as_layer(node)
        if not weight_values(node):
            return _place_weightless(node)
        if settings.skip or settings.weights.bits is None:
            return Placement(Mode.FLOAT, SKIPPED)
        if self._sizes.issuperset(node.outputs) and not is_embedding(node):
            return Placement(Mode.FLOAT, "it computes from sizes, not from data")
        if node in self._length_predictors and "format" not in settings.weights.model_fields_set:
            return Placement(Mode.FLOAT, "it predicts a length, which the least error would change")
        for weight in weight_values(node):
            if not is_finite(weight):
                return Placement(Mode.FLOAT, "its weights hold NaN or infinity")
            if name_of(weight) in self._fallbacks and not self._fallbacks[name_of(weight)].dynamic:
                return Placement(Mode.FLOAT, self._fallbacks[name_of(weight)].reason)
        if is_embedding(node) or indirect_weights(node):
            return Placement(Mode.WEIGHTS)
        if settings.activations.format == "float":
            return Placement(Mode.WEIGHTS, self._target.weights_only_reason)
        if not self._target.has_integer_kernel(node):
            return Placement(Mode.WEIGHTS, f"{self._target.name} has no integer {node.op_type}")
        if layer is None or not is_finite(layer.bias):
            return Placement(Mode.WEIGHTS, "no integer kernel takes its weights or bias in this form")
        if layer.is_transposed and layer.groups > 1 and not layer.is_depthwise:
            return Placement(Mode.WEIGHTS, "in groups, its weights have no axis of output channels to scale")
        fallback = self._fallbacks.get(name_of(layer.input))
        if settings.activations.format == "dynamic" or (fallback and fallback.dynamic and not layer.is_convolution):
            if Mode.DYNAMIC not in self._target.modes:
                raise InputError(
                    f"{self._target.name} has no dynamic activations (at {node.name}). Choose int8 or float."
                )
            if not self._target.has_dynamic_kernel(layer):
                return Placement(Mode.WEIGHTS, f"this release of the runtime has no dynamic {node.op_type}")
            if settings.weights.bits > self._target.kernel_bits or not settings.weights.symmetric:
                return Placement(Mode.WEIGHTS, "dynamic kernels take symmetric weights of up to 8 bits")
            return Placement(
                Mode.DYNAMIC, by_row=not layer.is_convolution and settings.activations.granularity == "row"
            )
        if name_of(layer.weight) in self._fallbacks and is_default_int8(settings.weights, settings.activations):
            return Placement(Mode.DYNAMIC)
        if self._target.is_faster_in_float(layer) and not settings.activations.model_fields_set:
            return Placement(Mode.WEIGHTS, "its integer kernel is slower than the float one")
        placement = self._integer(node)
        if node.op_type in self._target.float_output_ops:
            placement = Placement(Mode.INTEGER, float_output=True)
        for value in (layer.input, *written_values(node, placement)):
            if name_of(value) in self._fallbacks:
                return Placement(Mode.WEIGHTS, self._fallbacks[name_of(value)].reason)
        return replace(placement, padding=self._target.channel_padding(layer, settings.weights, settings.activations))

    def _place_follower(self, node: ir.Node) -> Placement | None:
        settings = self._settings[name_of(node)]
        if not self._target.has_integer_kernel(node) or kind_of(node) is Kind.LINEAR:
            return None
        if settings.skip or settings.activations.bits is None:
            return None
        inputs, placement = data_inputs(node), self._integer(node)
        ready = [value for value in inputs if value in self._in_integer or _came_integer(value)]
        others = [value for value in inputs if value not in ready]
        if not ready or not all(_is_float_constant(value) or _is_gate(value, ready) for value in others):
            return None
        if any(name_of(value) in self._fallbacks for value in (*inputs, *written_values(node, placement))):
            return None
        return placement

    def _settle(self, node: ir.Node) -> None:
        """Once all readers are placed: return dead-end integer operators to float, and decide on integer outputs."""
        placement = self._placed[node]
        if placement.float_output:
            integer = self._integer(node)
            result = written_values(node, integer)[0]
            readers = [self._reads_as_integer(*use) for use in result.uses()]
            wanted = bool(readers) and all(readers) and not result.is_graph_output()
            if self._target.quantizes_result(result, read_as_integer=wanted) or preset_qparams(result):
                self._placed[node] = integer
        elif node not in self._anchors:
            uses = [use for value in written_values(node, placement) for use in value.uses()]
            if not any(self._reads_as_integer(*use) for use in uses):
                del self._placed[node]

    def _integer(self, node: ir.Node) -> Placement:
        fused = []
        for clamp in clamps_after(node.outputs[0]) if len(node.outputs) == 1 else []:
            if self._settings[name_of(clamp)].skip:
                break
            fused.append(name_of(clamp))
        return Placement(Mode.INTEGER, fused=tuple(fused))

    def _is_integer(self, node: ir.Node) -> bool:
        return node in self._placed and self._placed[node].mode is Mode.INTEGER

    def _reads_as_integer(self, node: ir.Node, index: int) -> bool:
        count = traits_of(node).data_inputs
        return self._is_integer(node) and (count is None or index < count)


def _came_integer(value: ir.Value) -> bool:
    return has(value.producer(), Trait.DEQUANTIZES) and preset_qparams(value) is not None


def _place_weightless(node: ir.Node) -> Placement | None:
    for value in node.inputs[:3]:
        source = None if value is None else value.producer()
        while source is not None and kind_of(source) is Kind.MOVE and source.inputs[0] is not None:
            source = source.inputs[0].producer()
        if source and has(source, Trait.DEQUANTIZES) and constant(source.inputs[0]) is not None:
            return Placement(Mode.PREQUANTIZED, "it is pre-quantized, and keeps its values")
    if has(node, Trait.NO_BIAS_INPUT) and all(constant(value) is None for value in node.inputs):
        return None  # a product of two activations, as in attention, is not a layer
    return Placement(Mode.FLOAT, "its weights are not a constant float32 matrix")


def is_finite(value: ir.Value | None) -> bool:
    array = constant(value)
    finite = array is None or bool(np.isfinite([array.min(initial=0), array.max(initial=0)]).all())
    release(array)
    return finite


def _is_float_constant(value: ir.Value) -> bool:
    array = constant(value)
    return array is not None and array.dtype == np.float32 and array.size > 0 and is_finite(value)


def _is_gate(value: ir.Value, gated: list[ir.Value]) -> bool:
    """A factor in [0, 1] from a side branch is safe to quantize, and keeps the main branch in integer."""
    producer = value.producer()
    while producer is not None and kind_of(producer) is Kind.MOVE and producer.inputs[0] is not None:
        producer = producer.inputs[0].producer()
    return producer is not None and traits_of(producer).gate and input_at(producer, 0) not in gated


def _size_arithmetic(nodes: list[ir.Node]) -> set[ir.Value]:
    """Values that depend on the shapes of the model's inputs and on nothing else of them."""
    sizes: set[ir.Value] = set()
    for node in nodes:
        variable = [value for value in reads(node) if not value.is_initializer()]
        from_sizes = bool(variable) and sizes.issuperset(variable) and traits_of(node).foldable
        if kind_of(node) is Kind.SHAPE or from_sizes:
            sizes.update(node.outputs)
    return sizes
