"""Give a TFLite model dynamic shapes, by comparing it with a copy that was written for other input sizes."""

from typing import Any

import numpy as np

from bittrue._support.arrays import Array
from bittrue._support.extras import tflite_schema
from bittrue._tflite.objects import builtin_code, code_index

# The operators that take the sizes of their output: the input that holds those, and the one that holds the data.
_SIZED = {"RESHAPE": (1, 0), "SLICE": (2, 0), "BROADCAST_TO": (1, 0), "TRANSPOSE_CONV": (0, 2)}
_SIZED |= {"RESIZE_BILINEAR": (1, 0), "RESIZE_NEAREST_NEIGHBOR": (1, 0)}


class _FixedSizeError(Exception):
    """The two models differ in more than their sizes."""


def can_make_dynamic(model: Any, resized: Any) -> bool:
    """Whether that is possible and worth it; `model` is changed.

    Sizes that are computed at run time slow LiteRT down, so they are not added for a dynamic batch alone.
    """
    graph, count = model.subgraphs[0], len(model.subgraphs[0].operators)
    try:
        make_dynamic(model, resized)
    except _FixedSizeError:
        return False
    return len(graph.operators) == count or any(
        -1 in (graph.tensors[at].shapeSignature or ())[1:] for at in graph.inputs
    )


def make_dynamic(model: Any, resized: Any) -> None:
    _SizeRewriter(model, resized).rewrite()


class _SizeRewriter:
    def __init__(self, model: Any, resized: Any) -> None:
        self._model, self._resized, self._schema = model, resized, tflite_schema()
        self._graph, self._other = model.subgraphs[0], resized.subgraphs[0]
        self._operators: list[Any] = []

    def rewrite(self) -> None:
        graph, other = self._graph, self._other
        if len(self._model.subgraphs) > 1 or _outline(self._model) != _outline(self._resized):
            raise _FixedSizeError
        differing = set()
        for index, (ours, theirs) in enumerate(zip(graph.tensors, other.tensors, strict=True)):
            if self._model.buffers[ours.buffer].data != self._resized.buffers[theirs.buffer].data:
                differing.add(index)
            elif ours.shape != theirs.shape:
                ours.shapeSignature = np.where(np.equal(ours.shape, theirs.shape), ours.shape, -1).tolist()
        kinds = {getattr(self._schema.BuiltinOperator, kind): kind for kind in _SIZED}
        for operator in graph.operators:
            kind = kinds.get(self._model.operatorCodes[operator.opcodeIndex].builtinCode)
            for position in (at for at, index in enumerate(operator.inputs) if index in differing):
                if kind is None or position != _SIZED[kind][0]:
                    raise _FixedSizeError
                operator.inputs[position] = self._sizes(kind, operator)
            self._operators.append(operator)
        graph.operators = self._operators

    def _sizes(self, kind: str, operator: Any) -> int:
        sizes, data = (operator.inputs[position] for position in _SIZED[kind])
        ours, theirs = self._numbers(sizes)
        varies, shapes = ours != theirs, self._shapes(data)
        if kind == "RESHAPE" and varies.sum() == 1:
            return self._constant(np.where(varies, -1, ours))
        if kind == "SLICE":
            starts = self._numbers(operator.inputs[1])[0]
            if ((starts + ours == shapes[0]) & (starts + theirs == shapes[1]))[varies].all():
                return self._constant(np.where(varies, -1, ours))
        # Else each size must follow an axis: of the data, or else of another tensor that is there by now.
        earlier = [*self._graph.inputs, *(index for one in self._operators for index in one.outputs)]
        for source in (data, *(index for index in reversed(earlier) if index < len(self._other.tensors))):
            found = _size_formulas(
                ours, theirs, *self._shapes(source), exact=source != data, open_one=kind == "RESHAPE"
            )
            if found is not None:
                axes, factors, offsets = map(self._constant, found)
                rank, int32 = len(self._shapes(source)[0]), self._schema.TensorType.INT32
                shape = self._add("SHAPE", [source], rank, "Shape", outType=int32)
                picked = self._add("GATHER", [shape, axes], len(ours), "Gather")
                return self._add(
                    "ADD", [self._add("MUL", [picked, factors], len(ours), "Mul"), offsets], len(ours), "Add"
                )
        raise _FixedSizeError

    def _numbers(self, index: int) -> list[Array]:
        pairs = ((self._model, self._graph), (self._resized, self._other))
        return [np.frombuffer(model.buffers[graph.tensors[index].buffer].data, np.int32) for model, graph in pairs]

    def _shapes(self, index: int) -> list[Array]:
        return [np.array(graph.tensors[index].shape, int) for graph in (self._graph, self._other)]

    def _constant(self, numbers: Array) -> int:
        self._model.buffers.append(self._schema.BufferT(numbers.astype(np.int32).tobytes()))
        return self._vector(len(numbers), len(self._model.buffers) - 1)

    def _vector(self, length: int, buffer: int = 0) -> int:
        tensors = self._graph.tensors
        tensors.append(self._schema.TensorT([length], self._schema.TensorType.INT32, buffer, f"sizes_{len(tensors)}"))
        return len(tensors) - 1

    def _add(self, kind: str, inputs: list[int], length: int, options: str, **fields: Any) -> int:
        schema, result = self._schema, self._vector(length)
        table = getattr(schema.BuiltinOptions, f"{options}Options"), getattr(schema, f"{options}OptionsT")(**fields)
        self._operators.append(
            schema.OperatorT(code_index(self._model, builtin_code(kind, 1)), inputs, [result], *table)
        )
        return result


def _size_formulas(ours: Array, theirs: Array, old: Array, new: Array, *, exact: bool, open_one: bool) -> Array | None:
    """[axis, factor, offset] for each size, such that it is `shape[axis] * factor + offset` in both models.

    With `exact` it must equal that axis. With `open_one`, one size may be left to the kernel, as -1.
    """
    rows = []
    for size, other in zip(ours.tolist(), theirs.tolist(), strict=True):
        ratios = [(axis, size // old[axis], 0) for axis in np.flatnonzero(old != new) if size % old[axis] == 0]
        fits = [row for row in ratios if row[1] * new[row[0]] == other and (row[1] == 1 or not exact)]
        rows.append((0, 0, size) if size == other else fits[0] if fits else (0, 0, -1))
    return np.array(rows).T if rows.count((0, 0, -1)) <= open_one and len(old) else None


def _outline(model: Any) -> object:
    graph = model.subgraphs[0]
    operators = [
        (
            vars(model.operatorCodes[one.opcodeIndex]),
            one.inputs,
            one.outputs,
            one.builtinOptions and vars(one.builtinOptions),
        )
        for one in graph.operators
    ]
    return operators, [len(tensor.shape) for tensor in graph.tensors]
