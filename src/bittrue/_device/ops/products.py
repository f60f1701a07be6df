"""Matrix products of two activations, as in attention."""

from dataclasses import dataclass

import onnx_ir as ir

from bittrue._device.ops.linear import product_scaling
from bittrue._device.program.arithmetic import Arithmetic
from bittrue._device.program.builder import OpLowering, ProgramBuilder
from bittrue._device.program.layout import View, plain
from bittrue._device.program.operation import Computation, Tensor
from bittrue._graph.core.access import constant, static_shape
from bittrue._numerics.fixed_point import Scaling
from bittrue._support.arrays import Array

_MAX_DEPTH = 1 << 15  # so that a sum of products of two bytes fits in 32 bits


@dataclass(frozen=True, eq=False)
class MatMul(Computation):
    """Both inputs have the output's rank, and are summed along their last axis. The leading axes broadcast."""

    scaling: Scaling

    @property
    def macs(self) -> int:
        return self.output.size * self.inputs[0].shape[-1]

    def run(self, *inputs: Array) -> Array:
        rows, columns = map(Tensor.centered, self.inputs, inputs)
        return self.scaling.apply(rows @ columns.swapaxes(-1, -2)) + self.output.zero_point


def _lower_product(builder: ProgramBuilder, node: ir.Node) -> View:
    memory, shape = builder.memory, static_shape(node.outputs[0])
    rank, views = len(shape), [builder.read(node, at) for at in (0, 1)]
    left, right = (memory.reshaped(view, (1,) * (rank - len(view.shape)) + view.shape) for view in views)
    inputs = memory.arranged(left, plain(rank)), memory.arranged(right, (*range(rank - 2), rank - 1, rank - 2))
    head = builder.head(node, inputs, shape)
    op = MatMul(*head, product_scaling(builder.arithmetic, *inputs, head.output))
    return View(memory.emit(op), shape, plain(rank))


def _refusal(node: ir.Node, _: Arithmetic) -> str | None:
    if any(constant(value) is not None for value in node.inputs):
        return "with a constant that is not one matrix on the right"
    if min(len(static_shape(value)) for value in node.inputs) < 2:
        return "of a vector"
    return f"over more than {_MAX_DEPTH} values" if static_shape(node.inputs[0])[-1] > _MAX_DEPTH else None


LOWERINGS = {"MatMul": OpLowering(_lower_product, (MatMul,), _refusal, moves_axes=True)}
