"""An If whose condition depends on the data, as TFLite's IF with a subgraph for each branch."""

from collections.abc import Callable, Iterator
from copy import copy
from dataclasses import dataclass

import onnx_ir as ir

from bittrue._device.float_ops.builder import Builtin, as_view, native, shape_of
from bittrue._device.float_ops.dynamic import DynamicBuilder
from bittrue._device.program.builder import ProgramBuilder
from bittrue._device.program.layout import Memory, View, plain
from bittrue._device.program.operation import UNKNOWN, Op, Tensor
from bittrue._device.program.program import Port, Program
from bittrue._graph.core.access import attribute, constant, name_of, reads


@dataclass(frozen=True, eq=False)
class Branches(Builtin):
    """The first input is the condition. Each branch takes all the others."""

    programs: tuple[Program, ...] = ()  # for true, and for false


def all_ops(program: Program) -> Iterator[Op]:
    """All operations, including those inside branches."""
    for op in program.ops:
        yield op
        for branch in op.programs if isinstance(op, Branches) else ():
            yield from all_ops(branch)


def lower_if(lower: Callable[[ProgramBuilder, ir.Node], None], floats: DynamicBuilder, node: ir.Node) -> list[View]:
    """Lower an If. `lower` is called for each node in its branches."""
    used = [value for value in dict.fromkeys(reads(node)) if constant(value) is None]
    inputs = tuple(floats.plain(floats.view(value)) for value in (*filter(None, node.inputs), *used))
    outputs = tuple(floats.memory.tensor(name_of(one), shape_of(one), native(one)) for one in node.outputs)
    bodies = [attribute(node, name) for name in ("then_branch", "else_branch")]
    programs = tuple(_program(lower, floats, node, body, used) for body in bodies)
    floats.memory.emit(Branches(name_of(node), inputs, outputs, "IF", "If", {}, 1, 0, programs))
    views = [as_view(tensor) for tensor, value in zip(outputs, node.outputs, strict=True) if value.name]
    # IF leaves an empty result without a buffer, which an app could not read.
    return [as_view(_copied(floats, view)) if UNKNOWN in view.shape else view for view in views]


def _copied(floats: DynamicBuilder, view: View) -> Tensor:
    sizes = floats.lengths(view, plain(len(view.shape)))
    return floats.emit("RESHAPE", [floats.plain(view), sizes.tensor], view.shape)


def _program(
    lower: Callable[[ProgramBuilder, ir.Node], None],
    outer: ProgramBuilder,
    owner: ir.Node,
    body: ir.Graph,
    used: list[ir.Value],
) -> Program:
    inner = copy(outer)
    inner.memory = Memory([])
    inner.views = {
        value: as_view(inner.memory.tensor(name_of(value), shape_of(value), native(value))) for value in used
    }
    inputs = [view.tensor for view in inner.views.values()]
    for node in body:
        lower(inner, node)
    floats = DynamicBuilder(inner, owner)
    outputs = [_copied(floats, floats.view(value)) for value in body.outputs]  # none may be an input or a constant
    ports = (tuple(Port(one.name, one, plain(len(one.shape))) for one in side) for side in (inputs, outputs))
    return Program(next(ports), next(ports), tuple(inner.memory.ops))
