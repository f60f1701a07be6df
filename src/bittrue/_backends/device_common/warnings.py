"""Warnings about a device's file: float operators, ignored inputs, and outputs that mix or widen their ranges."""

from collections.abc import Iterator

from bittrue._backends.device_common.builtin_layers import builtin_layers
from bittrue._device.float_ops.branches import all_ops
from bittrue._device.float_ops.builder import Builtin
from bittrue._device.prepare.control_flow import fixed_switches
from bittrue._device.prepare.unsupported import cut_flags
from bittrue._device.program.program import Program
from bittrue._device.program.unquantized import Dequantize, Quantize
from bittrue._graph.core.access import constant, name_of
from bittrue._plan.device.mixed_outputs import mixed_joins
from bittrue._plan.plan import Mode, State
from bittrue._support.errors import counted, listing, percent


def device_warnings(program: Program, state: State) -> Iterator[str]:
    yield from _float_cost(program, state)
    for name, value in fixed_switches(state.model).items():
        yield (
            f"The file ignores input {name!r}, and always does what the model does for {value}, its value in all "
            "samples. Quantize the model once for each value that you need."
        )
    for join in mixed_joins(state)[-1:]:
        parts = [name_of(value) for value in join.inputs if value is not None and constant(value) is None]
        yield (
            f"An output joins values of very different sizes (at {join.name}), and one 8-bit scale wipes out the small "
            f"ones. Give each part an output of its own: {cut_flags((), parts)}."
        )
    widened = [port for port in program.outputs if port.name in state.plan.fallbacks]
    if widened:
        kinds = [f"{port.name!r} is {port.tensor.dtype.name}" for port in widened]
        yield f"Output {listing(kinds)}, because {state.plan.fallbacks[widened[0].name].reason}."


def _float_cost(program: Program, state: State) -> Iterator[str]:
    floats = [op for op in all_ops(program) if isinstance(op, Builtin) and op.kind != "DEQUANTIZE"]
    if not floats or not any(placement.mode is Mode.INTEGER for placement in state.plan.nodes.values()):
        return
    computed = [op for op in all_ops(program) if op.computes and op.label != "DEQUANTIZE"]
    values, in_float = (sum(tensor.size for op in ops for tensor in op.outputs) for ops in (computed, floats))
    layers = builtin_layers(program, with_attention=True)
    macs, total = sum(one.macs for one in layers if one.is_float), program.macs + sum(one.macs for one in layers)
    rounds = "" if all(layer.is_exact for layer in layers) else " (with one round of each loop of unknown length)"
    conversions = sum(isinstance(op, Quantize | Dequantize) for op in program.ops)
    kinds = listing(sorted({op.kind for op in floats}), 4)
    yield (
        f"The file keeps {counted(len(floats), 'operator')} in float ({kinds}): "
        f"{percent(macs / max(total, 1))} of its multiply-accumulates{rounds}, {percent(in_float / values)} of the "
        f"values that it computes, and {counted(conversions, 'conversion')}. An integer-only accelerator leaves these "
        "to the CPU; --integer-only names the cut that avoids them."
    )
