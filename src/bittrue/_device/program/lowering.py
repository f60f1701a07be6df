"""Lower a state to an integer program. `support.py` has already refused what `ops/` cannot lower."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial

import onnx_ir as ir

from bittrue._device.ops import LOWERINGS
from bittrue._device.ops.elementwise import cap_channels
from bittrue._device.program.arithmetic import Arithmetic
from bittrue._device.program.builder import ProgramBuilder
from bittrue._device.program.layout import channels_last, plain
from bittrue._device.program.operation import Shape
from bittrue._device.program.ports import Ports
from bittrue._device.program.program import Program
from bittrue._device.program.tidying import tidy
from bittrue._device.program.variables import with_variables
from bittrue._graph.core.access import constant, is_static, name_of, rank_of
from bittrue._graph.core.traits import Kind, kind_of
from bittrue._graph.core.variables import variable_state_map
from bittrue._plan.device.front_end import FRONT_END
from bittrue._plan.device.full_integer import behind_cast
from bittrue._plan.device.options import DeviceOptions
from bittrue._plan.plan import Mode, State

FloatLowering = Callable[[ProgramBuilder, ir.Node], None]


def lower_program(state: State, arithmetic: Arithmetic, lower_float: FloatLowering | None = None) -> Program:
    """`lower_float` lowers the nodes that stay float, on targets with a float fallback."""
    program = _lowered(state, arithmetic, lower_float, keeps_loops=False)
    if not any(kind_of(node) is Kind.RECURRENT for node in state.model.graph):
        return program
    return replace(program, with_loops=cache(partial(_lowered, state, arithmetic, lower_float, keeps_loops=True)))


def _lowered(state: State, arithmetic: Arithmetic, lower_float: FloatLowering | None, *, keeps_loops: bool) -> Program:
    graph, builder = state.model.graph, ProgramBuilder(state, arithmetic, keeps_loops=keeps_loops)
    images, ports = _images(graph), Ports(state, builder)

    def order(value: ir.Value) -> Shape:
        is_signal = value.is_graph_input() and FRONT_END.get(state.model) is not None
        is_image = behind_cast(value) in images and is_static(value) and not is_signal
        return (channels_last if is_image else plain)(rank_of(value) or 0)

    inputs = {name_of(value): ports.input(value, order(value)) for value in graph.inputs}
    for node in (node for node in graph if node.name in state.plan.nodes):
        if lower_float is None or state.plan.mode(name_of(node)) is Mode.INTEGER:
            _lower(builder, node)
        else:
            lower_float(builder, node)
    fed = {output: inputs[name] for output, name in variable_state_map(map(name_of, graph.outputs)).items()}
    outputs = tuple(ports.output(value, order(value), fed.get(name_of(value))) for value in graph.outputs)
    program = tidy(with_variables(Program(tuple(inputs.values()), outputs, tuple(builder.memory.ops)), graph))
    return replace(program, max_ram=DeviceOptions.of(state.model).max_ram)


def _lower(builder: ProgramBuilder, node: ir.Node) -> None:
    lowering = LOWERINGS[node.op_type]
    views = lowering.lower(builder, node)
    for view, value in zip(views if isinstance(views, list) else [views], builder.written(node), strict=True):
        qparams, result = builder.qparams(value), view
        low, high = builder.limits(node, qparams)
        if lowering.keeps_scale:
            result = builder.requantized(result, qparams, node, (int(low), int(high.max())))
        if high.min() < high.max():
            result = cap_channels(builder, node, value, result, high)
        builder.views[value] = result


def _images(graph: ir.Graph) -> set[ir.Value]:
    """The values whose second axis holds channels, as far as the operators around them tell."""
    entries = {node: LOWERINGS[node.op_type] for node in graph if node.op_type in LOWERINGS}

    def keeps_axes(node: ir.Node) -> bool:
        moves = node in entries and entries[node].moves_axes
        return not moves and bool(node.inputs) and rank_of(node.inputs[0]) == rank_of(node.outputs[0])

    found: set[ir.Value] = set()
    waiting = [node for node, entry in entries.items() if entry.reads_images]
    while waiting:
        node = waiting.pop()
        rank = rank_of(node.outputs[0])
        for value in (*node.inputs, *node.outputs):
            if value is not None and value not in found and constant(value) is None and rank_of(value) == rank:
                found.add(value)
                waiting += filter(keeps_axes, filter(None, [value.producer(), *value.consumers()]))
    return found
