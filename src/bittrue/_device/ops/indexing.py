"""Operators that produce or take indices: argmax, and lookups such as embeddings."""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from bittrue._device.program.arithmetic import Arithmetic
from bittrue._device.program.builder import OpLowering, ProgramBuilder
from bittrue._device.program.layout import View, permuted, plain
from bittrue._device.program.operation import Op, Tensor
from bittrue._device.program.unquantized import unquantized
from bittrue._graph.core.access import attribute, constant, holds_indices, name_of, sole_reader, static_shape
from bittrue._graph.core.traits import is_op
from bittrue._support.arrays import Array


@dataclass(frozen=True, eq=False)
class ArgMax(Op):
    """The index of the first maximum. The output lacks the reduced axis."""

    axis: int
    least: bool

    computes = True

    @property
    def label(self) -> str:
        return "ArgMin" if self.least else "ArgMax"

    def run(self, *inputs: Array) -> Array:
        return np.asarray((np.argmin if self.least else np.argmax)(inputs[0], self.axis))


@dataclass(frozen=True, eq=False)
class Gather(Op):
    """A negative index counts from the end, and one out of range is clamped. TFLite raises an error on both."""

    axis: int

    def run(self, *inputs: Array) -> Array:
        table, indices = inputs
        return table.take(np.where(indices < 0, indices + table.shape[self.axis], indices), self.axis, mode="clip")


def _lower_position(builder: ProgramBuilder, node: ir.Node) -> list[View]:
    view, (result,), memory = builder.read(node), node.outputs, builder.memory
    view = builder.requantized(view, builder.in_bytes(view.tensor.qparams), node)
    axis, reader = attribute(node, "axis", 0) % len(view.shape), sole_reader(result)
    typed = reader.outputs[0] if reader is not None and _only_retypes_a_position(reader) else result
    shape = tuple(size for at, size in zip(view.order, permuted(view.shape, view.order), strict=True) if at != axis)
    places = memory.tensor(name_of(result), shape, builder.unquantized(typed))
    source = memory.arranged(view, view.order)
    memory.emit(ArgMax(name_of(node), (source,), (places,), view.order.index(axis), is_op(node, "ArgMin")))
    kept = View(places, (*view.shape[:axis], 1, *view.shape[axis + 1 :]), view.order)
    builder.views[result] = memory.reshaped(kept, static_shape(result))
    return []


def _lower_gather(builder: ProgramBuilder, node: ir.Node) -> View:
    (data, indices), memory, shape = node.inputs, builder.memory, static_shape(node.outputs[0])
    assert data is not None
    assert indices is not None
    axis, qparams = attribute(node, "axis", 0) % len(static_shape(data)), builder.qparams(node.outputs[0])
    if (numbers := constant(data)) is not None:
        qparams = builder.in_bytes(qparams)
        table = Tensor(name_of(data), numbers.shape, qparams, qparams.quantize(numbers))
    else:
        view = builder.requantized(builder.read(node), builder.in_bytes(qparams), node)
        table = memory.arranged(view, plain(len(view.shape)))
    if (fixed := constant(indices)) is not None:
        places = Tensor(name_of(indices), fixed.shape, unquantized("int32"), np.int32(fixed % table.shape[axis]))  # type: ignore[arg-type]
    else:
        places = memory.arranged(builder.views[indices], plain(len(static_shape(indices))))
    places = memory.shaped(places, (places.size,))  # LiteRT's GPU delegate takes only a vector
    stored = (*table.shape[:axis], places.size, *table.shape[axis + 1 :])
    op = Gather(name_of(node), (table, places), (builder.moved(table, node.outputs[0], stored),), axis)
    return View(memory.emit(op), shape, plain(len(shape)))


def _lower_cast(builder: ProgramBuilder, node: ir.Node) -> list[View]:
    assert node.inputs[0] is not None
    builder.views[node.outputs[0]] = builder.views[node.inputs[0]]
    return []


def _only_retypes_a_position(node: ir.Node) -> bool:
    source = node.inputs[0] if is_op(node, "Cast") and holds_indices(node.outputs[0]) else None
    return source is not None and is_op(source.producer(), "ArgMax", "ArgMin") and sole_reader(source) is node


def _cast_refusal(node: ir.Node, _: Arithmetic) -> str | None:
    """ArgMax gives either type of index, and Gather takes either."""
    source, result = node.inputs[0], node.outputs[0]
    only_looked_up = not result.is_graph_output() and all(
        is_op(use.node, "Gather") and use.idx for use in result.uses()
    )
    if _only_retypes_a_position(node) or (source is not None and holds_indices(source) and only_looked_up):
        return None
    return "inside the model"


def _refusal(node: ir.Node, _: Arithmetic) -> str | None:
    if node.inputs[0] is None or node.inputs[0].dtype != ir.DataType.FLOAT:
        return "on other types than float"
    return "that takes the last of equal values" if attribute(node, "select_last_index") else None


LOWERINGS = {
    **dict.fromkeys(("ArgMax", "ArgMin"), OpLowering(_lower_position, (ArgMax,), _refusal, has_indices=True)),
    "Gather": OpLowering(_lower_gather, (Gather,), _refusal, keeps_scale=True, moves_axes=True, has_indices=True),
    "Cast": OpLowering(_lower_cast, (), _cast_refusal, has_indices=True),
}
