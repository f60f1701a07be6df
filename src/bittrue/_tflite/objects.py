"""Work on a TFLite file through flatbuffers' object API: unpack it, copy parts between models, and pack it."""

import copy
import functools
from collections.abc import Iterator
from typing import Any

import numpy as np

from bittrue._support.arrays import Array
from bittrue._support.extras import require, tflite_schema

_ALIGNMENT = 16


def unpack(content: bytes) -> Any:
    if content[4:8] != b"TFL3":
        raise ValueError("it lacks the mark TFL3")
    model = tflite_schema().ModelT.InitFromPackedBuf(content, 0)
    for buffer in model.buffers or ():
        if buffer.offset > 1:  # large files keep their weights behind the flatbuffer
            buffer.data = np.frombuffer(content, np.uint8, buffer.size, buffer.offset)
            buffer.offset = buffer.size = 0
    return model


def pack(model: Any) -> bytes:
    """Serialize a model. Equal buffers, and equal vectors of scales or zero points, are stored once."""
    model, numbers = copy.copy(model), {b"": 0}
    places = [numbers.setdefault(b"" if one.data is None else bytes(one.data), len(numbers)) for one in model.buffers]

    def renumbered(item: Any) -> Any:
        item = copy.copy(item)
        item.buffer = places[item.buffer]
        return item

    model.subgraphs = list(map(copy.copy, model.subgraphs))
    for graph in model.subgraphs:
        graph.tensors = list(map(renumbered, graph.tensors or ()))
    model.metadata = list(map(renumbered, model.metadata or ()))
    model.buffers = [_AlignedBuffer(content) for content in numbers]
    builder = _sharing_builder()
    builder.Finish(model.Pack(builder), file_identifier=b"TFL3")
    return bytes(builder.Output())


def _sharing_builder() -> Any:
    vectors: dict[tuple[str, bytes], int] = {}

    class Builder(require("flatbuffers", "tflite", "Writing TFLite files").Builder):  # type: ignore[misc]
        def CreateNumpyVector(self, array: Array) -> Any:  # noqa: N802 (the name that flatbuffers calls)
            # Shapes stay apart, since a kernel may write to one.
            if array.dtype == np.int32 or (array.dtype.str, array.tobytes()) not in vectors:
                vectors[array.dtype.str, array.tobytes()] = super().CreateNumpyVector(array)
            return vectors[array.dtype.str, array.tobytes()]

    return Builder(1024)


def empty_model(name: str = "main") -> Any:
    schema = tflite_schema()
    return schema.ModelT(3, [], [schema.SubGraphT([], [], [], [], name)], buffers=[schema.BufferT()])


def indices(numbers: Any) -> list[int]:
    return [] if numbers is None else list(map(int, numbers))


def frozen(item: Any) -> object:
    """A hashable key that is equal for equal schema objects."""
    if isinstance(item, np.ndarray):
        return item.tobytes()
    if isinstance(item, list | tuple):
        return tuple(map(frozen, item))
    fields = item if isinstance(item, dict) else getattr(item, "__dict__", None)
    return item if fields is None else frozen(list(fields.items()))


def builtin_code(kind: str, version: int) -> Any:
    number = getattr(tflite_schema().BuiltinOperator, kind)
    return tflite_schema().OperatorCodeT(min(number, 127), None, version, number)


def code_kind(code: Any) -> str:
    """The name of a builtin operator, as in CONV_2D, or a custom operator's own."""
    number = max(code.builtinCode, code.deprecatedBuiltinCode)
    custom = (code.customCode or b"").decode(errors="replace")
    return custom or enum_names("BuiltinOperator").get(number, f"operator {number}")


def operator_kind(model: Any, operator: Any) -> str:
    return code_kind(model.operatorCodes[operator.opcodeIndex])


@functools.cache
def enum_names(enumeration: str) -> dict[int, str]:
    """The members of one of the schema's enumerations, by number."""
    return {number: name for name, number in vars(getattr(tflite_schema(), enumeration)).items() if name.isupper()}


def code_index(model: Any, code: Any) -> int:
    """The index of an operator code in the model's list. A new code is appended."""
    known = [vars(one) for one in model.operatorCodes]
    if vars(code) not in known:
        model.operatorCodes.append(code)
    return [*known, vars(code)].index(vars(code))


def called_subgraphs(operator: Any) -> Iterator[tuple[Any, str]]:
    """The (options, field name) pairs through which an operator such as WHILE refers to subgraphs."""
    for options in filter(None, (operator.builtinOptions, operator.builtinOptions2)):
        yield from ((options, name) for name in vars(options) if name.endswith("SubgraphIndex"))


class Copier:
    """Copies tensors and operators between subgraphs. `tensors` maps the source's indices to those already copied."""

    def __init__(self, source: Any, graph: Any, destination: Any, into: Any, tensors: dict[int, int]) -> None:
        self._source, self._graph, self._destination, self._into = source, graph, destination, into
        self.tensors = tensors

    def tensor(self, index: int) -> int:
        if index >= 0 and index not in self.tensors:
            tensor = copy.copy(self._graph.tensors[index])
            if hasattr(details := tensor.quantization and tensor.quantization.details, "scales"):
                tensor.quantization = copy.copy(tensor.quantization)
                tensor.quantization.details = copy.copy(details)
                tensor.quantization.details.scales = self.tensor(details.scales)
                tensor.quantization.details.zeroPoints = self.tensor(details.zeroPoints)
            self._destination.buffers.append(self._source.buffers[tensor.buffer])
            tensor.buffer = len(self._destination.buffers) - 1
            self.tensors[index] = len(self._into.tensors)
            self._into.tensors.append(tensor)
        return self.tensors.get(index, -1)

    def operator(self, original: Any) -> None:
        operator = copy.copy(original)
        operator.builtinOptions = copy.copy(original.builtinOptions)
        operator.builtinOptions2 = copy.copy(original.builtinOptions2)
        operator.opcodeIndex = code_index(self._destination, self._source.operatorCodes[original.opcodeIndex])
        for side in ("inputs", "outputs", "intermediates"):
            if getattr(original, side) is not None:
                setattr(operator, side, list(map(self.tensor, indices(getattr(original, side)))))
        for options, name in called_subgraphs(operator):
            setattr(options, name, copy_subgraph(self._source, getattr(options, name), self._destination))
        self._into.operators.append(operator)


def with_shared_constants(source: Any) -> Any:
    """A copy whose main subgraph has no duplicate constants and no unused tensors."""
    model, graph = empty_model(), source.subgraphs[0]
    copier, first = Copier(source, graph, model, model.subgraphs[0], {}), dict[object, int]()
    model.subgraphs[0].inputs = list(map(copier.tensor, graph.inputs))
    for operator in graph.operators:
        for index in (index for index in operator.inputs if index >= 0 and index not in copier.tensors):
            tensor = graph.tensors[index]
            if (data := source.buffers[tensor.buffer].data) is not None and len(data):
                key = bytes(data), frozen([tensor.shape, tensor.type, tensor.quantization])
                copier.tensors[index] = copier.tensor(first.setdefault(key, index))
        copier.operator(operator)
    model.subgraphs[0].outputs = list(map(copier.tensor, graph.outputs))
    return model


def copy_subgraph(source: Any, number: int, destination: Any) -> int:
    graph, place = source.subgraphs[number], len(destination.subgraphs)
    destination.subgraphs.append(into := tflite_schema().SubGraphT([], [], [], [], graph.name))
    copier = Copier(source, graph, destination, into, {})
    for index in range(len(graph.tensors or ())):
        copier.tensor(index)
    for operator in graph.operators or ():
        copier.operator(operator)
    into.inputs, into.outputs = (list(map(copier.tensor, indices(side))) for side in (graph.inputs, graph.outputs))
    return place


class _AlignedBuffer:
    """A buffer aligned to 16 bytes. Kernels read weights in place, and the generated code ignores `force_align`."""

    def __init__(self, content: bytes) -> None:
        self._content = content

    def Pack(self, builder: Any) -> Any:  # noqa: N802 (the name that flatbuffers calls)
        schema = tflite_schema()
        if not self._content:
            return schema.BufferT().Pack(builder)
        builder.Prep(_ALIGNMENT, len(self._content))
        data = builder.CreateByteVector(self._content)
        schema.BufferStart(builder)
        schema.BufferAddData(builder, data)
        return schema.BufferEnd(builder)
