"""A loop's body as affine maps between its nonlinear operators, however an exporter spelt them."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from bittrue._graph.core.access import attribute, constant, input_at
from bittrue._graph.core.traits import RESHAPES, is_op
from bittrue._support.arrays import Array

FUNCTIONS: dict[str, Callable[..., Array]] = {
    "Sigmoid": lambda x: (1 + np.tanh(x / 2)) / 2,
    "Tanh": np.tanh,
    "Mul": np.multiply,
}


@dataclass(frozen=True, eq=False)
class Source:
    """An input of the body, or one of `FUNCTIONS`."""

    function: str = ""
    operands: tuple["Term", ...] = ()


@dataclass(frozen=True, eq=False)
class Term:
    """One row of values: the sum of each source times its matrix, and a bias."""

    matrices: Mapping[Source, Array]
    bias: Array

    @staticmethod
    def of(source: Source, width: int) -> "Term":
        return Term({source: np.eye(width, dtype=np.float32)}, np.zeros(width, np.float32))

    def mapped(self, linear: Callable[[Array], Array]) -> "Term":
        return Term({source: linear(matrix) for source, matrix in self.matrices.items()}, linear(self.bias))

    def part(self, columns: slice) -> "Term":
        return self.mapped(lambda array: array[..., columns])

    def __add__(self, other: "Term") -> "Term":
        sources = {**self.matrices, **other.matrices}
        sums = {one: np.asarray(self.matrices.get(one, 0) + other.matrices.get(one, 0)) for one in sources}
        return Term(sums, self.bias + other.bias)

    def __neg__(self) -> "Term":
        return self.mapped(np.negative)

    def value(self, known: dict[Source, Array]) -> Array:
        for source in (source for source in self.matrices if source not in known):
            known[source] = FUNCTIONS[source.function](*(operand.value(known) for operand in source.operands))
        return np.asarray(sum(known[source] @ matrix for source, matrix in self.matrices.items()) + self.bias)


def trace(body: ir.Graph, terms: dict[ir.Value, Term]) -> list[Source]:
    """Add each value that follows from `terms` row by row. Returns the nonlinear operators."""
    sources = []
    for node in body:
        operands = [terms.get(value) or _as_bias(value) for value in node.inputs if value is not None]
        if node.domain or terms.keys().isdisjoint(node.inputs):
            continue
        known = [one for one in operands if one is not None]
        if node.op_type in FUNCTIONS and terms.keys() >= set(node.inputs):
            if len({len(one.bias) for one in known}) == 1:
                sources.append(Source(node.op_type, tuple(known)))
                terms[node.outputs[0]] = Term.of(sources[-1], len(known[0].bias))
        elif is_op(node, "Add", "Sub", "Mul") and len(known) == 2:
            terms.update(zip(node.outputs, _arithmetic(node, *known), strict=False))
        elif (first := node.inputs[0]) is not None and first in terms:
            terms.update(zip(node.outputs, _linear(node, terms[first]), strict=False))
    return sources


def _as_bias(value: ir.Value | None) -> Term | None:
    array = constant(value)
    is_row = array is not None and array.dtype.kind == "f" and array.shape[-1:] in ((), (array.size,))
    return Term({}, np.ravel(array)) if array is not None and is_row else None


def _arithmetic(node: ir.Node, first: Term, second: Term) -> list[Term]:
    if len({len(one.bias) for one in (first, second) if one.matrices or len(one.bias) > 1}) > 1:
        return []
    if is_op(node, "Mul"):
        term, factors = (first, second.bias) if first.matrices else (second, first.bias)
        return [term.mapped(lambda array: array * factors)]
    return [first + (second if is_op(node, "Add") else -second)]


def _linear(node: ir.Node, term: Term) -> list[Term]:
    width, operands = len(term.bias), [constant(input_at(node, at)) for at in range(1, 5)]
    shape = node.outputs[0].shape
    if is_op(node, "Identity") or (is_op(node, *RESHAPES) and shape and shape[-1] == width):
        return [term]
    if is_op(node, "Gemm", "MatMul") and (weights := operands[0]) is not None and weights.ndim == 2:
        matrix = (weights.T if attribute(node, "transB") else weights) * attribute(node, "alpha", 1)
        bias = Term({}, np.zeros(1)) if input_at(node, 2) is None else _as_bias(node.inputs[2])
        if bias is None or attribute(node, "transA") or attribute(node, "beta", 1) != 1 or len(matrix) != width:
            return []
        return [term.mapped(lambda array: array @ matrix) + bias]
    last = (-1, len(shape or "..") - 1)
    if is_op(node, "Split") and attribute(node, "axis", 0) in last:
        count = len(node.outputs)
        ends = np.cumsum([-(-width // count)] * count if operands[0] is None else operands[0]).tolist()
        return [term.part(slice(start, end)) for start, end in zip([0, *ends], ends, strict=False)]
    if is_op(node, "Slice") and all(one is not None and one.size == 1 for one in operands[:3]):
        start, end, axis, step = (None if one is None else one.item() for one in operands)
        return [term.part(slice(start, end, step))] if axis in last else []
    return []
