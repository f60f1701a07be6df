"""Build an ONNX graph from TFLite tensors.

An image is kept channels-last, channels-first or both, as consumers need.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from bittrue._graph.canonical.opsets import CANONICAL_OPSET
from bittrue._graph.core.access import constant, name_of
from bittrue._graph.core.editing import Editor, Names, hand_over
from bittrue._graph.core.variables import set_initial_value, variable_ports
from bittrue._support.arrays import Array
from bittrue._support.errors import InputError
from bittrue._tflite.extras import FILE_NAMES
from bittrue._tflite.objects import enum_names, indices, operator_kind
from bittrue._tflite.passthrough import PASSTHROUGH_DOMAIN
from bittrue._tflite.sparse import densified

TO_FIRST, TO_LAST = (0, 3, 1, 2), (0, 2, 3, 1)
_IR_VERSION = 10


@dataclass(frozen=True)
class Operator:
    kind: str
    inputs: list[int]  # -1 where one is left out
    outputs: list[int]
    options: Any
    stored: Any = None  # as the schema's object


def text(raw: bytes | None) -> str:
    return (raw or b"").decode(errors="replace")


class GraphBuilder:
    def __init__(self, flat: Any, number: int = 0) -> None:
        subgraph = flat.subgraphs[number]
        self._flat, self._tensors = flat, subgraph.tensors
        self._types, self.activations = enum_names("TensorType"), enum_names("ActivationFunctionType")
        self.operators = [
            Operator(operator_kind(flat, op), indices(op.inputs), indices(op.outputs), op.builtinOptions, op)
            for op in subgraph.operators or ()
        ]
        self.inputs, self.outputs = indices(subgraph.inputs), indices(subgraph.outputs)
        self._takes_any_size = any(
            -1 in indices(self._tensors[at].shapeSignature)[1:] for at in indices(subgraph.inputs)
        )
        ports, names = list(dict.fromkeys([*indices(subgraph.inputs), *self.outputs])), Names()
        self._port_names = {index: names.fresh(text(self._tensors[index].name) or f"tensor_{index}") for index in ports}
        graph = ir.Graph([], [], nodes=[], opset_imports={"": CANONICAL_OPSET}, name=text(subgraph.name) or "main")
        self._editor = Editor(ir.Model(graph, ir_version=_IR_VERSION))
        self._editor.value_names, self.nodes = names, graph
        self._file_names = graph.meta[FILE_NAMES] = dict[str, str]()
        self.rounds = False
        self.aliases: dict[int, int] = {}  # constants that an operator only converts
        self.flattened: dict[int, int] = {}  # the image that a matrix was reshaped from
        self._values: dict[tuple[int, bool], ir.Value] = {}  # by tensor, and whether its channels come first
        self._computed_first: set[int] = set()
        self.initial_values: dict[str, Array] = {}  # of variables, by name
        self.variables: dict[str, ir.Value] = {}  # each one's current value
        self._variable_inputs: dict[str, ir.Value] = {}
        for index in indices(subgraph.inputs):
            graph.inputs.append(self._declared(index))
            self.define(index, graph.inputs[-1], first=False)

    def finish(self) -> ir.Model:
        graph = self._editor.model.graph
        for index in dict.fromkeys(self.outputs):
            result = self.node("Identity", [self.value(index, first=False)], index)
            hand_over(self._declared(index), result)
            graph.outputs.append(result)
        for name, port in self._variable_inputs.items():
            graph.append(node := self._editor.node("Identity", [self.variables[name]], variable_ports(name)[1]))
            node.outputs[0].type, node.outputs[0].shape = port.type, port.shape
            graph.outputs.append(node.outputs[0])
        return self._editor.model

    def subgraph(self, number: int) -> "GraphBuilder":
        return GraphBuilder(self._flat, number)

    def add_loop(self, body: ir.Graph, rounds: int, carried: Sequence[int], index: int) -> list[ir.Value]:
        """Add a Loop over the graph of another builder, whose constants move here."""
        constants, name = [*body.initializers.values()], self.name(index)
        body.initializers.clear()
        for value in (*constants, *body.inputs, *(value for node in body for value in node.outputs)):
            value.name = self._editor.value_names.fresh(f"{name}/{value.name or 'round'}")
        for node in body:
            node.name = self._editor.node_names.fresh(f"{name}/{node.name or 'round'}")
        for value in constants:
            self.nodes.register_initializer(value)
        given = [self.constant(index, np.array(rounds)), self.constant(index, np.array(True))]
        first = self.node("Loop", [*given, *(self.value(one, first=False) for one in carried)], index, body=body)
        return [first, *self.more_outputs(self.nodes[-1], len(body.outputs) - 2)]

    def declare_variable(self, name: str, index: int | None, shape: Sequence[int]) -> ir.Value:
        """Add the graph input for a variable's value at the start of a call.

        It defines the tensor `index`, if given.
        """
        port_name = self._editor.value_names.fresh(variable_ports(name)[0])
        port = ir.Value(name=port_name, type=ir.TensorType(ir.DataType.FLOAT), shape=ir.Shape(shape))
        if name in self.initial_values and self.initial_values[name].any():
            set_initial_value(port, self.initial_values[name])
        self._editor.model.graph.inputs.append(port)
        self._variable_inputs[name] = self.variables[name] = port
        if index is not None:
            self.define(index, port, first=False)
            self.variables[name] = self.value(index, first=False)
        return self.variables[name]

    def more_outputs(self, node: ir.Node, count: int) -> Sequence[ir.Value]:
        node.resize_outputs(1 + count)
        for value in node.outputs[1:]:
            value.name = self._editor.value_names.fresh(f"{node.name}_state")
        return node.outputs[1:]

    def scale(self, index: int) -> Array:
        return self._quantization(index, np.dtype(np.int64))[0]

    def real_numbers(self, index: int) -> Array | None:
        """The dequantized values of a constant tensor, or None if it is not constant."""
        if (array := self.stored(index)) is None:
            return None
        parameters = self._tensors[self.aliases.get(index, index)].quantization
        return constant(self.parameter(index, array, parameters and parameters.quantizedDimension, keep_integers=False))

    def name(self, index: int) -> str:
        """A tensor's name. Converters join the names of fused operators with semicolons, and only the first is kept."""
        return self._port_names.get(index) or text(self._tensors[index].name).split(";")[0] or f"tensor_{index}"

    def shape(self, index: int) -> tuple[int, ...]:
        shape = self._tensors[index].shape
        return () if shape is None else tuple(map(int, shape))

    def set_shape(self, index: int, shape: Sequence[int]) -> None:
        self._tensors[index].shape = list(shape)

    def open_shape(self, index: int) -> tuple[int, ...]:
        """A tensor's shape, with -1 for each dynamic axis."""
        signature, shape = indices(self._tensors[index].shapeSignature), self.shape(index)
        if self._takes_any_size and signature:
            return tuple(signature)
        return (-1, *shape[1:]) if signature and signature[0] < 0 else shape

    def varies(self, index: int) -> bool:
        """Whether a tensor has a dynamic axis, in a model whose inputs have one besides the batch."""
        return self._takes_any_size and -1 in self.open_shape(index)

    def type_name(self, index: int) -> str:
        return self._types[self._tensors[index].type]

    def data_type(self, index: int) -> ir.DataType:
        """A tensor's type in the graph: float if it is quantized, and uint8 if ONNX lacks its type."""
        if self.is_quantized(index) or "FLOAT" in self.type_name(index):
            return ir.DataType.FLOAT
        return ir.DataType.__members__.get(self.type_name(index), ir.DataType.UINT8)

    def is_constant(self, index: int) -> bool:
        return bool(self.buffer(self._tensors[self.aliases.get(index, index)].buffer))

    def is_quantized(self, index: int) -> bool:
        parameters = self._tensors[index].quantization
        has_scale = parameters is not None and parameters.scale is not None and len(parameters.scale) > 0
        return has_scale and "INT" in self._types[self._tensors[index].type]

    def is_first(self, index: int) -> bool:
        """Whether a tensor was computed channels-first."""
        return index in self._computed_first

    def buffer(self, number: int) -> memoryview:
        buffer = self._flat.buffers[number]
        return memoryview(b"" if buffer.data is None else buffer.data)

    def stored(self, index: int) -> Array | None:
        """A constant's values as the file stores them, unpacked and dense. None if the tensor is not constant."""
        index = self.aliases.get(index, index)
        tensor, shape = self._tensors[index], self.shape(index)
        if not (data := self.buffer(tensor.buffer)):
            return None
        if tensor.sparsity is not None:
            return densified(np.frombuffer(data, self._types[tensor.type].lower()), tensor.sparsity, shape)
        if (kind := self._types[tensor.type]) == "INT4":
            packed = np.frombuffer(data, np.int8)
            codes = np.stack([(packed << 4) >> 4, packed >> 4], axis=1).ravel()[: math.prod(shape)].reshape(shape)
            if not hasattr(blocks := tensor.quantization and tensor.quantization.details, "blockSize"):
                return codes
            scales = np.asarray(self.stored(blocks.scales), np.float32).reshape(-1, 1)
            return np.asarray(codes.reshape(-1, blocks.blockSize) * scales).reshape(shape)
        return np.frombuffer(data, kind.lower(), math.prod(shape)).reshape(shape)

    def numbers(self, operator: Operator, position: int) -> Array:
        if (array := self.stored(operator.inputs[position])) is None:
            raise InputError(
                f"{operator.kind} at {self.name(operator.outputs[0])!r} has computed parameters, and Bittrue reads "
                "only constant ones. Convert the model with fixed shapes."
            )
        return array

    def parameter(self, index: int, array: Array, axis: int | None, *, keep_integers: bool) -> ir.Value:
        """Add a weight or bias. `array` is its stored values, rearranged so that the quantized dimension is `axis`."""
        index = self.aliases.get(index, index)
        if not self.is_quantized(index):
            return self.constant(index, array.astype(np.float32) if array.dtype.kind == "f" else array)
        scale, zero_point = self._quantization(index, np.dtype(np.int64))
        self.rounds = True
        if keep_integers and np.abs(array).max() < 1 << 31:
            codes = array.astype(np.int32) if array.itemsize > 4 else array
            parts = [self.constant(index, part) for part in (codes, scale, zero_point.astype(codes.dtype))]
            return self.node("DequantizeLinear", parts, index, **({"axis": axis} if scale.ndim else {}))
        spread = [-1 if at == axis else 1 for at in range(array.ndim)]
        return self.constant(index, ((array - zero_point.reshape(spread)) * scale.reshape(spread)).astype(np.float32))

    def value(self, index: int, *, first: bool) -> ir.Value:
        """The graph value of a tensor.

        With `first` it is channels-first, and widened to four axes as in broadcasting.
        """
        if (index, first) in self._values:
            return self._values[index, first]
        shape = self.shape(index)
        wide = (1,) * (4 - len(shape)) + shape
        if (array := self.stored(index)) is not None:
            parameters = self._tensors[self.aliases.get(index, index)].quantization
            axis = parameters.quantizedDimension if parameters else 0
            if first:
                array, axis = array.reshape(wide).transpose(TO_FIRST), TO_FIRST.index((axis + 4 - len(shape)) % 4)
            return self.parameter(index, array, axis, keep_integers=index not in self.aliases)
        other = self._values[index, not first]
        other = self.reshape(other, wide, index) if len(shape) < 4 else other
        self._values[index, first] = self.node("Transpose", [other], index, perm=TO_FIRST if first else TO_LAST)
        self._file_names[name_of(self._values[index, first])] = self.name(index)
        return self._values[index, first]

    def define(self, index: int, value: ir.Value, *, first: bool) -> None:
        self._file_names[name_of(value)] = self.name(index)
        if self.is_quantized(index):
            self.rounds = True
            dtype = np.dtype(self._types[self._tensors[index].type].lower())
            scale, zero_point = self._quantization(index, dtype)
            if dtype == np.int8:  # the same values, in the type that ONNX Runtime has kernels for
                zero_point = np.asarray(zero_point.astype(np.int16) + 128).astype(np.uint8)
            parameters = [self.constant(index, scale), self.constant(index, zero_point)]
            value = self.node(
                "DequantizeLinear", [self.node("QuantizeLinear", [value, *parameters], index), *parameters], index
            )
        self._values[index, first], self._file_names[name_of(value)] = value, self.name(index)
        if first:
            self._computed_first.add(index)

    def node(self, op_type: str, inputs: Sequence[ir.Value | None], index: int, **attributes: Any) -> ir.Value:
        node = self._editor.node(op_type, inputs, self.name(index), **attributes)
        self._editor.model.graph.append(node)
        return node.outputs[0]

    def append(self, node: ir.Node, results: Sequence[int]) -> None:
        """Add a pass-through node, and name it and its outputs after the tensors `results`."""
        node.name = self._editor.node_names.fresh(self.name(results[0]))
        for value, index in zip(node.outputs, results, strict=True):
            value.name = self._editor.value_names.fresh(self.name(index))
        self.nodes.opset_imports[PASSTHROUGH_DOMAIN] = 1
        self.nodes.append(node)

    def constant(self, index: int, array: Array | Sequence[int]) -> ir.Value:
        return self._editor.constant(self.name(index), np.asarray(array, order="C"))

    def reshape(self, value: ir.Value, shape: Sequence[int], index: int) -> ir.Value:
        return self.node("Reshape", [value, self.constant(index, np.array(shape, np.int64))], index)

    def _quantization(self, index: int, dtype: np.dtype[np.generic]) -> tuple[Array, Array]:
        parameters = self._tensors[index].quantization
        scale = np.asarray(parameters.scale, np.float32)
        zero_point = np.broadcast_to(0 if parameters.zeroPoint is None else parameters.zeroPoint, scale.shape).astype(
            dtype
        )
        if not (np.isfinite(scale) & (scale >= 0)).all():
            raise ValueError(f"{self.name(index)} has a scale that is negative or not finite")
        return (scale.reshape(()), zero_point.reshape(())) if scale.size == 1 else (scale, zero_point)

    def _declared(self, index: int) -> ir.Value:
        # Dynamic axes other than the batch stay unnamed, since the file does not say which are equal.
        sizes = [size if size >= 0 else None if axis else "batch" for axis, size in enumerate(self.open_shape(index))]
        return ir.Value(name=self.name(index), type=ir.TensorType(self.data_type(index)), shape=ir.Shape(sizes))
