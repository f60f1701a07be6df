"""Handle operators without an integer kernel: leave them in float, or refuse them and name the cut to make."""

import shlex
from collections import defaultdict
from collections.abc import Collection, Mapping

import onnx_ir as ir

from bittrue._device.float_ops import float_refusals, micro_refusals
from bittrue._graph.core.access import all_nodes, is_static, name_of, reads
from bittrue._graph.core.cuts import cut_advice
from bittrue._plan.device.options import float_reason, keep_float
from bittrue._support.errors import InputError, listing
from bittrue._tflite.passthrough import is_passthrough


def refusal(
    model: ir.Model,
    opening: str,
    faults: Mapping[ir.Node, str],
    names: Mapping[str, str],
    other: str,
    front: Collection[ir.Node] = (),
) -> InputError:
    """An error that names all unsupported operators, and the cut that removes them. `other` is another remedy.

    `names` gives the name in the user's file for each tensor that has one. The cut also leaves out `front`.
    """
    by_fault = defaultdict(list)
    for node, fault in faults.items():
        by_fault[fault].append(name_of(node))
    listed = ", ".join(f"{fault} (at {listing(nodes, 2)})" for fault, nodes in by_fault.items())
    starts, stops = cut_advice(model.graph, [*faults, *front], names)
    flags = cut_flags(*(dict.fromkeys(names[name] for name in side) for side in (starts, stops)))
    advice = f"Cut that part off with {flags}" if flags else "No cut keeps most of the layers. Replace that part"
    return InputError(f"{opening} {listed}. {advice}, or {other}.")


def cut_flags(starts: Collection[str], stops: Collection[str]) -> str:
    sides = {"--start-at": starts, "--stop-at": stops}
    return " ".join(f"{flag} {shlex.quote(name)}" for flag, names in sides.items() for name in names)


def leave_in_float(
    model: ir.Model,
    faults: Mapping[ir.Node, str],
    quantizers: Collection[str],
    target: str,
    names: Mapping[str, str],
    *,
    fixed_shapes: bool,
) -> None:
    """Mark the `faults` as float, or refuse them. `fixed_shapes` is for a runtime that plans all memory ahead."""
    varying = [node for node in faults if not all(is_static(value) for value in node.outputs if value.name)]
    if fixed_shapes and varying:
        unplanned = dict.fromkeys(varying, "operators whose shapes depend on the data")
        raise refusal(model, f"{target} has no kernel for", unplanned, names, "use the target litert")
    if impossible := float_refusals(model, list(faults)):
        raise refusal(model, f"{target} has no kernel for", impossible, names, "use the target onnxruntime")
    for node, fault in faults.items():
        keep_float(
            node, f"{fault} passes through unchanged" if is_passthrough(node) else f"no integer kernel for {fault}"
        )
    for node in all_nodes(model.graph):
        if node.graph is not model.graph:
            keep_float(node, "in a branch that the data chooses")
    for node in float_front_end(model, quantizers) if faults else ():
        if node not in faults:
            keep_float(node, "it comes before the model's own first quantizer")


def check_micro_kernels(model: ir.Model, names: Mapping[str, str]) -> None:
    """Refuse float operators that TFLite Micro's resolver lacks. Call it after `leave_in_float`."""
    if missing := micro_refusals(model, [node for node in model.graph if float_reason(node)]):
        other = "write a .tflite file and register a kernel of your own"
        raise refusal(model, "TFLite Micro has no kernel for", missing, names, other)


def float_front_end(model: ir.Model, quantizers: Collection[str]) -> list[ir.Node]:
    """The nodes before the first quantizer, in a model that came with integer weights."""
    if not any(name in quantizers for name in model.graph.initializers):
        return []
    quantized, front = set[ir.Value](), []
    for node in model.graph:
        if any(value in quantized or value.name in quantizers for value in reads(node)):
            quantized.update(node.outputs)
        else:
            front.append(node)
    return front
