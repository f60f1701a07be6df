"""Assemble a TFLite file from tensors and operators."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from bittrue._device.program.operation import UNKNOWN, Tensor
from bittrue._device.program.program import Program
from bittrue._device.program.unquantized import is_quantized
from bittrue._plan.device.options import DeviceOptions
from bittrue._support.arrays import Array
from bittrue._support.extras import tflite_schema
from bittrue._tflite.objects import Copier, builtin_code, code_index, empty_model, indices, unpack
from bittrue._writers.tflite.versions import least_version

_USUAL_VERSIONS = (2, 3)  # for most operators, the first versions that take int8 and int16
_PACKED_VERSIONS = {"CONV_2D": 7, "DEPTHWISE_CONV_2D": 7, "FULLY_CONNECTED": 10}  # the first that take INT4


@dataclass(frozen=True)
class TfliteDialect:
    """What the runtime that loads the file supports. The defaults are those of TFLite Micro."""

    signature_subgraphs: bool = False  # a subgraph for each signature; else one graph computes them all
    flexible_int4_dense: bool = False  # FULLY_CONNECTED takes packed weights with several scales, or a float input
    loops: bool = False  # a recurrent layer of fixed sizes is a WHILE; else its steps are unrolled
    metadata: Mapping[str, bytes] = field(default_factory=dict)  # entries to add to the file's


class FlatModel:
    def __init__(self, options: DeviceOptions, dialect: TfliteDialect) -> None:
        self.schema = tflite_schema()
        self.model = empty_model()
        self._graph, self._options, self._dialect = self.model.subgraphs[0], options, dialect
        self._indices: dict[Tensor, int] = {}
        self._narrow: dict[int, Array] = {}  # the codes of constants that fit 4 bits
        self._handles: dict[tuple[int, Tensor], int] = {}
        self._initializer: Any = None

    def index(self, tensor: Tensor, axis: int = 0, dtype: np.dtype[np.integer] | None = None) -> int:
        if tensor not in self._indices:
            parameters = self._quantization(tensor, axis) if is_quantized(tensor) else None
            self._indices[tensor] = self._add(
                tensor.name, tensor.shape, dtype or tensor.dtype, tensor.codes, parameters
            )
            self._graph.tensors[-1].isVariable = tensor.variable
            if self._options.packs_weights and tensor.codes is not None and tensor.qparams.format.bits <= 4:
                self._narrow[self._indices[tensor]] = tensor.codes
        return self._indices[tensor]

    def _pack_weights(self, kind: str, inputs: Sequence[int]) -> bool:
        """Store a layer's 4-bit weights two to a byte, if its kernel takes them so."""
        types, tensors = self.schema.TensorType, self._graph.tensors
        if kind not in _PACKED_VERSIONS or inputs[1] not in self._narrow:
            return False
        codes, (source, weights) = self._narrow[inputs[1]], (tensors[index] for index in inputs[:2])
        if kind != "FULLY_CONNECTED" or self._dialect.flexible_int4_dense:
            has_kernel = source.type == types.INT8 or (kind == "FULLY_CONNECTED" and source.type == types.FLOAT32)
        else:
            has_kernel = source.type == types.INT8 and len(weights.quantization.scale) == 1
        if not has_kernel:
            return False
        nibbles = np.append(codes.ravel(), [0] * (codes.size % 2)).astype(np.int8).view(np.uint8) & 15
        weights.type, self.model.buffers[weights.buffer].data = (
            types.INT4,
            (nibbles[::2] | nibbles[1::2] << 4).tobytes(),
        )
        return True

    def _quantization(self, tensor: Tensor, axis: int) -> Any:
        schema, scale = self.schema, tensor.qparams.scale
        if (block := tensor.qparams.format.block) is not None:
            scales = self._add(f"{tensor.name}_scales", scale.shape, np.dtype(np.float16), scale, None)
            details = schema.BlockwiseQuantizationT(scales, -1, block)
            return schema.QuantizationParametersT(
                detailsType=schema.QuantizationDetails.BlockwiseQuantization, details=details
            )
        scale = np.ravel(scale).astype(np.float32)
        zero_point = np.broadcast_to(tensor.qparams.zero_point, scale.shape).astype(np.int64)
        return schema.QuantizationParametersT(scale=scale, zeroPoint=zero_point, quantizedDimension=axis)

    def inline(self, content: bytes, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> None:
        """Copy the operators of another TFLite model, with these tensors as its inputs and outputs."""
        other = unpack(content)
        graph = other.subgraphs[0]
        ports = [*indices(graph.inputs), *indices(graph.outputs)]
        places = dict(zip(ports, map(self.index, (*inputs, *outputs)), strict=True))
        for theirs in indices(graph.outputs):  # the graph has no type for a resource or a list
            self._graph.tensors[places[theirs]].type = graph.tensors[theirs].type
        copier = Copier(other, graph, self.model, self._graph, places)
        for operator in graph.operators:
            copier.operator(operator)

    def numbers(self, values: Any) -> int:
        array = np.array(values, np.int32)
        return self._add(f"sizes_{len(self._graph.tensors)}", array.shape, array.dtype, array, None)

    def handle(self, variable: Tensor) -> int:
        """The tensor index of a resource variable's handle, in the current subgraph."""
        if (key := (id(self._graph), variable)) not in self._handles:
            tensors = self._graph.tensors
            self.add("VAR_HANDLE", [], [], "VarHandle", (1, 1), container="", sharedName=variable.name)
            self._handles[key], self._graph.operators[-1].outputs = len(tensors), [len(tensors)]
            tensors.append(self.schema.TensorT([], self.schema.TensorType.RESOURCE, 0, variable.name, hasRank=True))
        return self._handles[key]

    @contextmanager
    def initializing(self) -> Iterator[None]:
        """Operators added in this block go to the CALL_ONCE subgraph, which runs at the start of the first call."""
        main = self._graph
        if self._initializer is None:
            self._initializer = self.schema.SubGraphT([], [], [], [], "initialize")
            self.add("CALL_ONCE", [], [], "CallOnce", (1, 1), initSubgraphIndex=len(self.model.subgraphs))
            main.operators.insert(0, main.operators.pop())
            self.model.subgraphs.append(self._initializer)
        self._graph = self._initializer
        yield
        self._graph = main

    @contextmanager
    def subgraph(self, name: str) -> Iterator[int]:
        """Operators added in this block go to a new subgraph, whose index is yielded."""
        outer, narrow = self._graph, self._narrow
        self._graph, self._narrow = self.schema.SubGraphT([], [], [], [], name), {}
        self.model.subgraphs.append(self._graph)
        yield len(self.model.subgraphs) - 1
        self._graph, self._narrow = outer, narrow

    def add(
        self,
        kind: str,
        inputs: Sequence[Tensor | int],
        outputs: Tensor | Sequence[Tensor],
        options: str = "",
        versions: tuple[int, int] = _USUAL_VERSIONS,
        intermediates: Sequence[Tensor] = (),
        **fields: Any,
    ) -> None:
        """Add an operator. `versions` are for int8 and int16. `fields` fill the options table that `options` names."""
        schema, results = self.schema, [outputs] if isinstance(outputs, Tensor) else outputs
        version = versions[any(tensor.dtype.itemsize > 1 for tensor in results)]
        if not any(map(is_quantized, (*results, *(one for one in inputs if isinstance(one, Tensor))))):
            version = version if versions[0] == versions[1] else 1
        sources = [self.index(one) if isinstance(one, Tensor) else one for one in inputs]
        version = max(version, _PACKED_VERSIONS[kind]) if self._pack_weights(kind, sources) else version
        written = [self.index(one) for one in results]
        tensors = [self._graph.tensors[at] for at in (*sources, *written) if at >= 0]
        code = builtin_code(kind, max(version, least_version(kind, tensors, fields)))
        operator = schema.OperatorT(code_index(self.model, code), sources, written)
        operator.intermediates = [self.index(one) for one in intermediates] or None
        if options:
            operator.builtinOptionsType = getattr(schema.BuiltinOptions, f"{options}Options")
            operator.builtinOptions = getattr(schema, f"{options}OptionsT")(**fields)
        self._graph.operators.append(operator)

    def set_ports(self, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> None:
        self._graph.inputs, self._graph.outputs = [*map(self.index, inputs)], [*map(self.index, outputs)]

    def finish(self, program: Program) -> Any:
        """The model as the schema's objects, without signatures and metadata."""
        self.set_ports(*([port.tensor for port in side] for side in (program.inputs, program.outputs)))
        return self.model

    def _add(
        self, name: str, shape: tuple[int, ...], dtype: np.dtype[Any], codes: Array | None, quantization: Any
    ) -> int:
        if codes is not None:
            self.model.buffers.append(self.schema.BufferT(codes.astype(dtype).tobytes()))
        buffer = 0 if codes is None else len(self.model.buffers) - 1
        number = getattr(self.schema.TensorType, "STRING" if dtype.hasobject else dtype.name.upper())
        tensor = self.schema.TensorT(list(map(abs, shape)), number, buffer, name, quantization, hasRank=True)
        tensor.shapeSignature = list(shape) if UNKNOWN in shape else None
        self._graph.tensors.append(tensor)
        return len(self._graph.tensors) - 1
