"""Which operators, in which forms, the integer program can express."""

import math

import numpy as np
import onnx_ir as ir

from bittrue._device.ops import LOWERINGS
from bittrue._device.prepare.control_flow import fixed_switches
from bittrue._device.prepare.form import REWRITTEN_OPS
from bittrue._device.program.arithmetic import Arithmetic, Tflite
from bittrue._graph.core.access import constant, is_static, static_shape
from bittrue._graph.core.editing import op_types
from bittrue._graph.core.traits import Kind, data_inputs, kind_of
from bittrue._plan.device.full_integer import behind_cast, edge_nodes
from bittrue._plan.target import Target
from bittrue._support import limits
from bittrue._support.errors import InputError

# These have no lowering: they are decomposed into the others before planning, where their operands allow it.
SPELT_OUT_OPS = REWRITTEN_OPS.difference(LOWERINGS)
PROGRAM_OPS = SPELT_OUT_OPS.union(LOWERINGS)


def unsupported_nodes(model: ir.Model, target: Target, arithmetic: Arithmetic) -> dict[ir.Node, str]:
    """The nodes that cannot be lowered, each with a phrase that completes "no integer kernel for"."""
    edges = edge_nodes(model.graph)
    found = {node: _unsupported(node, target, arithmetic) for node in model.graph if node not in edges}
    return {node: fault for node, fault in found.items() if fault is not None}


def check_ports(model: ir.Model, *, float_fallback: bool) -> None:
    for value in model.graph.inputs:
        if not float_fallback and not behind_cast(value).uses() and value.name not in fixed_switches(model):
            raise InputError(
                f"No operator reads the input {value.name!r}, so it has no scale. Remove it from the model."
            )
    for value in model.graph.outputs:
        if behind_cast(value).producer() is None or model.graph.outputs.count(value) > 1:
            raise InputError(
                f"The output {value.name!r} only repeats or casts an input, a constant or another output. Remove it."
            )


def _unsupported(node: ir.Node, target: Target, arithmetic: Arithmetic) -> str | None:
    kind = op_types(node)[1]
    if node.domain or node.op_type not in target.integer_ops:
        return kind
    if node.op_type in SPELT_OUT_OPS:
        return f"{kind} with these operands"
    values = [*data_inputs(node), *(value for value in node.outputs if value.name)]
    if not LOWERINGS[node.op_type].has_indices and not all(map(_holds_floats, values)):
        return f"{kind} on other types than float"
    if not all(map(is_static, values)):
        return "operators whose shapes depend on the data"
    if any(math.prod(static_shape(value)) > limits.INPUT_VALUES for value in values):
        return f"{kind} on more than {limits.INPUT_VALUES:,} values"
    if not all(np.isfinite(array).all() for value in values if (array := constant(value)) is not None):
        return f"{kind} with NaN or infinity"
    detail = _unsupported_form(node, arithmetic, max(len(static_shape(value)) for value in values))
    return detail and f"{kind} {detail}"


def _holds_floats(value: ir.Value) -> bool:
    return value.dtype in (ir.DataType.FLOAT, None)


def _unsupported_form(node: ir.Node, arithmetic: Arithmetic, rank: int) -> str | None:
    lowering = LOWERINGS[node.op_type]
    parameters = [value for value in node.inputs if value is not None and value not in data_inputs(node)]
    # Layers and clamps have messages of their own for this.
    checks_itself = lowering.has_indices or kind_of(node) in (Kind.LINEAR, Kind.CLAMP)
    if not checks_itself and any(constant(value) is None for value in parameters):
        return "with computed sizes or indices"
    if lowering.refusal and (reason := lowering.refusal(node, arithmetic)):
        return reason
    most = lowering.max_tflite_axes
    return f"on more than {most} axes" if isinstance(arithmetic, Tflite) and most and rank > most else None
