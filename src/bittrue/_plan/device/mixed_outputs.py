"""Outputs that one 8-bit scale ruins: those that join scores and pixel boxes, or the like, and anomaly scores."""

import onnx_ir as ir

from bittrue._graph.core.access import constant, name_of
from bittrue._graph.core.traits import Kind, kind_of
from bittrue._graph.core.variables import is_variable_output
from bittrue._graph.patterns.reconstruction_error import error_tensors
from bittrue._plan.device.options import DeviceOptions
from bittrue._plan.plan import Fallback, Mode, Origin, Plan, State
from bittrue._plan.target import Target

# The smaller part then has 32 codes or fewer. It is also the gap from which verification counts small channels apart.
_MIXED_RATIO = 8.0
_MIXED = "an output joins values of very different sizes here"
_SCORE = "an anomaly score sums small errors, which needs a wide accumulator"


def joined_parts(model: ir.Model, plan: Plan) -> list[str]:
    """The tensors whose ranges `mixed_joins` needs."""
    return [name_of(part) for node in _last_joins(model, plan) for part in _parts(node)]


def mixed_joins(state: State) -> list[ir.Node]:
    def is_mixed(node: ir.Node) -> bool:
        seen = (state.statistics.tensors.get(name_of(part)) for part in _parts(node))
        peaks = [peak for one in seen if one is not None and (peak := max(map(abs, one.extremes))) > 0]
        return bool(peaks) and max(peaks) > _MIXED_RATIO * min(peaks)

    return list(filter(is_mixed, _last_joins(state.model, state.plan)))


def wide_output_fallbacks(state: State, target: Target) -> dict[str, Fallback]:
    """Make the tensors that lead to such an output float, or else int16, as far as target and output types allow."""
    options, found = DeviceOptions.of(state.model), dict[str, Fallback]()
    tails = [(_tail(join), _MIXED) for join in mixed_joins(state)]
    tails += [(tail, _SCORE) for tail in error_tensors(state.model) if _is_narrow(state.plan, name_of(tail[-1]))]
    for tail, reason in tails:
        types = {options.types.get(name_of(value), "float32") for value in tail if value.is_graph_output()}
        as_float = options.float_fallback and types == {"float32"}
        if as_float or (target.widest_bits >= 16 and types <= {"float32", "int16"}):
            found |= dict.fromkeys(map(name_of, tail), Fallback(reason, wide=not as_float))
    return {name: fallback for name, fallback in found.items() if name not in state.plan.fallbacks}


def _last_joins(model: ir.Model, plan: Plan) -> list[ir.Node]:
    """The 8-bit joins with a calibrated scale, whose results are only moved on their way to the outputs."""
    joins = [node for node in model.graph if kind_of(node) is Kind.JOIN and plan.mode(name_of(node)) is Mode.INTEGER]
    return [node for node in joins if _is_narrow(plan, name_of(node.outputs[0])) and _tail(node)]


def _is_narrow(plan: Plan, name: str) -> bool:
    spec = plan.specs[plan.owner(name)] if name in plan.specs else None
    return spec is not None and spec.origin is Origin.OBSERVED and spec.format.bits <= 8


def _tail(join: ir.Node) -> list[ir.Value]:
    """The values from a join to the outputs; none if anything computes with them."""
    tail = list(join.outputs)
    for value in tail:
        for reader in value.consumers():
            if kind_of(reader) not in (Kind.MOVE, Kind.JOIN):
                return []
            tail += [result for result in reader.outputs if result not in tail]
    return [] if any(is_variable_output(name_of(value)) for value in tail) else tail


def _parts(join: ir.Node) -> list[ir.Value]:
    return [value for value in join.inputs if value is not None and constant(value) is None]
