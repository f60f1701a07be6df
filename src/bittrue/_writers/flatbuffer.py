"""Assemble a TFLite file from tensors and operators."""

import io
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from bittrue._graph.tflite_extras import Extras
from bittrue._integer.operation import Tensor
from bittrue._integer.program import Program
from bittrue._support.arrays import Array
from bittrue._support.extras import require, tflite_schema

_ALIGNMENT = 16
_USUAL_VERSIONS = (2, 3)  # of most operators, the first versions that take int8 and int16


class FlatModel:
    def __init__(self) -> None:
        self.schema = schema = tflite_schema()
        self._graph = schema.SubGraphT(tensors=[], operators=[], name="main")
        self._model = schema.ModelT(version=3, operatorCodes=[], subgraphs=[self._graph], buffers=[schema.BufferT()])
        self._indices: dict[Tensor, int] = {}
        self._codes: dict[tuple[str, int], int] = {}
        self._handles: dict[tuple[int, Tensor], int] = {}
        self._initializer: Any = None

    def index(self, tensor: Tensor, axis: int = 0, dtype: np.dtype[np.integer] | None = None) -> int:
        if tensor not in self._indices:
            scale = np.ravel(tensor.qparams.scale).astype(np.float32)
            zero_point = np.broadcast_to(tensor.qparams.zero_point, scale.shape).astype(np.int64)
            parameters = self.schema.QuantizationParametersT(scale=scale, zeroPoint=zero_point, quantizedDimension=axis)
            self._indices[tensor] = self._add(
                tensor.name, tensor.shape, dtype or tensor.dtype, tensor.codes, parameters
            )
            self._graph.tensors[-1].isVariable = tensor.variable
        return self._indices[tensor]

    def numbers(self, values: Any) -> int:
        array = np.array(values, np.int32)
        return self._add(f"sizes_{len(self._graph.tensors)}", array.shape, array.dtype, array, None)

    def handle(self, variable: Tensor) -> int:
        """Of a resource variable, in the subgraph that is being written."""
        if (key := (id(self._graph), variable)) not in self._handles:
            tensors = self._graph.tensors
            self.add("VAR_HANDLE", [], [], "VarHandle", (1, 1), container="", sharedName=variable.name)
            self._handles[key], self._graph.operators[-1].outputs = len(tensors), [len(tensors)]
            tensors.append(self.schema.TensorT([], self.schema.TensorType.RESOURCE, 0, variable.name, hasRank=True))
        return self._handles[key]

    @contextmanager
    def initializing(self) -> Iterator[None]:
        """What is added in this block runs once, at the start of the first call."""
        main = self._graph
        if self._initializer is None:
            self._initializer = self.schema.SubGraphT([], [], [], [], "initialize")
            self.add("CALL_ONCE", [], [], "CallOnce", (1, 1), initSubgraphIndex=len(self._model.subgraphs))
            main.operators.insert(0, main.operators.pop())
            self._model.subgraphs.append(self._initializer)
        self._graph = self._initializer
        yield
        self._graph = main

    def add(
        self,
        kind: str,
        inputs: Sequence[Tensor | int],
        outputs: Tensor | Sequence[Tensor],
        options: str = "",
        versions: tuple[int, int] = _USUAL_VERSIONS,
        **fields: Any,
    ) -> None:
        """`versions` are those to write for int8 and for int16. `fields` fill the table that `options` names."""
        schema, results = self.schema, [outputs] if isinstance(outputs, Tensor) else outputs
        version = versions[any(tensor.dtype.itemsize > 1 for tensor in results)]
        if (kind, version) not in self._codes:
            self._codes[kind, version], number = len(self._codes), getattr(schema.BuiltinOperator, kind)
            self._model.operatorCodes.append(schema.OperatorCodeT(min(number, 127), None, version, number))
        sources = [self.index(one) if isinstance(one, Tensor) else one for one in inputs]
        operator = schema.OperatorT(self._codes[kind, version], sources, [self.index(one) for one in results])
        if options:
            operator.builtinOptionsType = getattr(schema.BuiltinOptions, f"{options}Options")
            operator.builtinOptions = getattr(schema, f"{options}OptionsT")(**fields)
        self._graph.operators.append(operator)

    def to_bytes(self, program: Program, extras: Extras, description: str) -> bytes:
        schema, model = self.schema, self._model
        ports = [{port.name: self.index(port.tensor) for port in side} for side in (program.inputs, program.outputs)]
        self._graph.inputs, self._graph.outputs = (list(side.values()) for side in ports)
        model.description, model.signatureDefs = description, []
        for key, sides in (
            extras.signatures or {"serving_default": [{name: name for name in side} for side in ports]}
        ).items():
            maps = [
                [schema.TensorMapT(name, known[tensor]) for name, tensor in side.items() if tensor in known]
                for side, known in zip(sides, ports, strict=True)
            ]
            model.signatureDefs.append(schema.SignatureDefT(*maps, key, 0))
        model.metadata = [schema.MetadataT(name, self._buffer(content)) for name, content in extras.metadata.items()]
        builder = require("flatbuffers", "tflite", "Writing TFLite files").Builder(1024)
        builder.Finish(model.Pack(builder), file_identifier=b"TFL3")
        file = io.BytesIO(builder.Output())
        if extras.files:
            with zipfile.ZipFile(file, "a") as archive:
                for name, content in extras.files.items():
                    archive.writestr(zipfile.ZipInfo(name), content)
        return file.getvalue()

    def _add(
        self, name: str, shape: tuple[int, ...], dtype: np.dtype[np.integer], codes: Array | None, quantization: Any
    ) -> int:
        buffer = 0 if codes is None else self._buffer(codes.astype(dtype).tobytes())
        kind = getattr(self.schema.TensorType, dtype.name.upper())
        self._graph.tensors.append(self.schema.TensorT(list(shape), kind, buffer, name, quantization, hasRank=True))
        return len(self._graph.tensors) - 1

    def _buffer(self, content: bytes) -> int:
        self._model.buffers.append(_AlignedBuffer(self.schema, content))
        return len(self._model.buffers) - 1


class _AlignedBuffer:
    """Kernels read weights in place, and the generated code ignores the alignment that the schema asks for."""

    def __init__(self, schema: Any, content: bytes) -> None:
        self._schema, self._content = schema, content

    def Pack(self, builder: Any) -> Any:  # noqa: N802 (the name that flatbuffers calls)
        builder.Prep(_ALIGNMENT, len(self._content))
        data = builder.CreateByteVector(self._content)
        self._schema.BufferStart(builder)
        self._schema.BufferAddData(builder, data)
        return self._schema.BufferEnd(builder)
