"""A uniform view of convolutions and matrix products: each output channel is a row of weights times an input patch."""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from bittrue._graph.core.access import all_nodes, attribute, constant, input_at, name_of, sole_reader, static_shape
from bittrue._graph.core.traits import Kind, Trait, has, kind_of, traits_of
from bittrue._graph.patterns.indirect_weights import indirect_weights
from bittrue._support.arrays import Array

# Rows per column: 40 and 65 in the token embeddings of DistilBERT and GPT-2, 0.7 and 1.3 in their position embeddings.
_WORDS_PER_WIDTH = 4
_WIDE_EMBEDDING = 32  # narrower tables can also hold anchors or coordinates, which the model's own decisions pick
_NARROWEST_EMBEDDING = 4  # below this, a scale for each row costs most of what the integers save


@dataclass(frozen=True)
class Layer:
    """A convolution or matrix product with constant float32 weights."""

    node: ir.Node
    input: ir.Value
    weight: ir.Value
    bias: ir.Value | None  # for a MatMul, the constant of the Add that follows it
    output: ir.Value  # with the bias added

    @property
    def name(self) -> str:
        return name_of(self.node)

    @property
    def weights(self) -> Array:
        array = constant(self.weight)
        assert array is not None
        return array

    @property
    def is_convolution(self) -> bool:
        return has(self.node, Trait.CONVOLVES)

    @property
    def is_transposed(self) -> bool:
        return has(self.node, Trait.TRANSPOSED)

    @property
    def works_on_rows(self) -> bool:
        """Whether it may get several rows for each sample, as a transformer's layers do for its tokens."""
        maker = self.input.producer()
        source = maker.inputs[0] if maker is not None and has(maker, Trait.TAKES_SHAPE) else None
        joined = source is not None and (
            not source.shape or not isinstance(last := source.shape[-1], int) or last == self.input_channels
        )
        return not self.is_convolution and (self.input.shape is None or len(self.input.shape) > 2 or joined)

    @property
    def groups(self) -> int:
        return int(attribute(self.node, "group", 1))

    @property
    def channel_axis(self) -> int:
        """The channel axis of the input and the output, counted from the end."""
        return 1 - self.weights.ndim

    @property
    def input_channels(self) -> int:
        shape = self.weights.shape
        if self.is_convolution:
            return int(shape[0] if self.is_transposed else shape[1] * self.groups)
        return int(shape[1 - self.weight_axis])

    @property
    def output_channels(self) -> int:
        shape = self.weights.shape
        return int(shape[1] * self.groups if self.is_transposed else shape[self.weight_axis])

    @property
    def is_depthwise(self) -> bool:
        return self.groups > 1 and self.weights.shape[:2] == (self.groups, 1)

    @property
    def weight_axis(self) -> int:
        """The axis of output channels. In a grouped ConvTranspose one index serves a channel of each group."""
        if self.is_transposed:
            return 0 if self.is_depthwise else 1
        return 0 if self.is_convolution or attribute(self.node, "transB", 0) else 1

    def to_matrix(self, weights: Array) -> Array:
        """[group, output channel, reduction], reducing over kernel positions and then input channels."""
        if not self.is_convolution:
            return (weights if self.weight_axis == 0 else weights.T)[None]
        grouped = weights.reshape(self.groups, -1, *weights.shape[1:])
        rows = np.moveaxis(grouped, 1 if self.is_transposed else 2, -1)
        return rows.reshape(*rows.shape[:2], -1)

    def from_matrix(self, matrix: Array) -> Array:
        shape = self.weights.shape
        matrix = matrix.reshape(*matrix.shape[:2], -1)
        if not self.is_convolution:
            return np.ascontiguousarray(matrix[0] if self.weight_axis == 0 else matrix[0].T)
        rows = matrix.reshape(*matrix.shape[:2], *shape[2:], -1)
        return np.ascontiguousarray(np.moveaxis(rows, -1, 1 if self.is_transposed else 2)).reshape(shape)

    def by_channel(self, weights: Array) -> Array:
        """[group, output channel, kernel position, input channel]."""
        matrix = self.to_matrix(weights)
        return matrix.reshape(*matrix.shape[:2], -1, self.input_channels // self.groups)

    def in_pairs(self, weights: Array, *, by_position: bool) -> Array:
        """The weights as [group, output channel, run, reduction]. A kernel sums adjacent pairs within each run."""
        return self.by_channel(weights) if by_position else self.to_matrix(weights)[:, :, None]

    def along_inputs(self, numbers: Array) -> Array:
        """One number for each input channel, laid out in the shape of the weights."""
        spread = np.broadcast_to(
            numbers.astype(np.float32).reshape(self.groups, 1, 1, -1), self.by_channel(self.weights).shape
        )
        return self.from_matrix(spread.reshape(*spread.shape[:2], -1))

    def scale_inputs(self, factors: Array) -> Array:
        """The weights, with each input channel multiplied by its factor."""
        return np.asarray(self.weights * self.along_inputs(factors))

    def scale_outputs(self, factors: Array) -> Array:
        """The weights, with each output channel multiplied by its factor."""
        factors = factors.astype(np.float32)
        if self.is_transposed:
            return self.from_matrix(self.to_matrix(self.weights) * factors.reshape(self.groups, -1, 1))
        trailing = self.weights.ndim - 1 - self.weight_axis
        return np.asarray(self.weights * factors.reshape(-1, *[1] * trailing))


def as_layer(node: ir.Node | None) -> Layer | None:
    if node is None or kind_of(node) is not Kind.LINEAR:
        return None
    source, weight = input_at(node, 0), input_at(node, 1)
    weights = _float_constant(weight)
    if source is None or weight is None or weights is None or constant(source) is not None:
        return None
    output = node.outputs[0]
    if not has(node, Trait.NO_BIAS_INPUT):
        bias = input_at(node, 2)
        if attribute(node, "transA", 0) or (bias is not None and constant(bias) is None):
            return None
        return Layer(node, source, weight, bias, output)
    if weights.ndim != 2:
        return None
    adder = sole_reader(output)
    if adder is not None and has(adder, Trait.ADDS):
        for operand in adder.inputs:
            if (array := constant(operand)) is not None and array.shape == weights.shape[1:]:
                return Layer(node, source, weight, operand, adder.outputs[0])
    return Layer(node, source, weight, None, output)


def all_layers(model: ir.Model) -> list[Layer]:
    return [layer for layer in map(as_layer, all_nodes(model.graph)) if layer is not None]


def weight_inputs(node: ir.Node) -> dict[int, int | None]:
    """The inputs of a node that are float weights, each with the axis of its output channels."""
    if (layer := as_layer(node)) is not None:
        return {1: layer.weight_axis}
    if kind_of(node) is Kind.RECURRENT:
        return {index: 1 for index in (1, 2) if _float_constant(input_at(node, index)) is not None}
    if is_embedding(node):
        return {0: 0}
    if indirect := indirect_weights(node):
        return indirect
    if kind_of(node) is not Kind.LINEAR:
        found = {index: (_float_constant(input_at(node, index)), axis) for index, axis in traits_of(node).weights}
        return {index: axis % one.ndim for index, (one, axis) in found.items() if one is not None and one.ndim > 1}
    axes: dict[int, int | None] = {}
    for index in (0, 1):
        if (weights := _float_constant(input_at(node, index))) is not None:
            if has(node, Trait.CONVOLVES):
                axes[index] = int(has(node, Trait.TRANSPOSED)) if index else None
            elif weights.ndim > 1:
                transposed = bool(attribute(node, ("transA", "transB")[index], 0))
                axes[index] = weights.ndim - (1 if bool(index) != transposed else 2)
    return axes


def is_embedding(node: ir.Node) -> bool:
    table = _float_constant(node.inputs[0]) if has(node, Trait.LOOKS_UP) and attribute(node, "axis", 0) == 0 else None
    if table is None or table.ndim != 2 or table.shape[1] < _NARROWEST_EMBEDDING:
        return False
    return table.shape[1] >= _WIDE_EMBEDDING or _is_given(node.inputs[1])


def _is_given(indices: ir.Value | None) -> bool:
    """Whether indices come from the model's inputs, with no layer or discrete operator on the way."""
    waiting, seen = [indices], set[ir.Node]()
    while waiting:
        if (value := waiting.pop()) is not None and (node := value.producer()) is not None and node not in seen:
            if kind_of(node) in (Kind.LINEAR, Kind.RECURRENT, Kind.DECISION, Kind.CONTROL):
                return False
            seen.add(node)
            waiting += node.inputs
    return True


def vocabularies(model: ir.Model) -> set[int]:
    """The row counts of the token embeddings. Position embeddings have far fewer rows for their width."""
    shapes = [static_shape(node.inputs[0]) for node in all_nodes(model.graph) if is_embedding(node)]
    return {length for length, width in shapes if length > _WORDS_PER_WIDTH * width}


def weight_values(node: ir.Node) -> list[ir.Value]:
    return [value for index in weight_inputs(node) if (value := node.inputs[index]) is not None]


def has_other_weights(node: ir.Node) -> bool:
    """Whether a node reads constant float matrices that are not recognized as weights, nor scales of integer ones."""
    arrays = [array for array in map(constant, node.inputs) if array is not None]
    kinds = {array.dtype.kind for array in arrays if sum(size > 1 for size in array.shape) > 1}
    may_have = (kind_of(node) is Kind.OTHER and not has(node, Trait.ROTATES)) or has(node, Trait.LOOKS_UP)
    return kinds == {"f"} and may_have and not weight_inputs(node)


def _float_constant(value: ir.Value | None) -> Array | None:
    array = constant(value)
    return array if array is not None and array.dtype == np.float32 and array.size else None
