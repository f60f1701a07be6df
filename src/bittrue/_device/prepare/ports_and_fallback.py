"""What is settled before a device's plan is made: which operators stay float, and the types at the edges."""

import shlex
from collections import defaultdict
from collections.abc import Collection, Mapping

import numpy as np
import onnx_ir as ir

from bittrue._device.float_ops import float_refusals, micro_refusals
from bittrue._graph.core.access import all_nodes, constant, is_static, name_of, reads
from bittrue._graph.core.cuts import cut_advice
from bittrue._graph.core.editing import Editor, become
from bittrue._graph.core.variables import variable_names
from bittrue._graph.patterns.quantizers import PresetQuantizer
from bittrue._plan.device.integer_only import behind_cast
from bittrue._plan.device.options import float_reason, keep_float, keep_integer
from bittrue._plan.recipe import DeviceSettings
from bittrue._support.errors import InputError, listing
from bittrue._tflite.extras import MEDIAPIPE_METADATA, Extras
from bittrue._tflite.passthrough import is_passthrough


def refusal(
    model: ir.Model,
    opening: str,
    faults: Mapping[ir.Node, str],
    names: Mapping[str, str],
    other: str,
    front: Collection[ir.Node] = (),
) -> InputError:
    """Names every operator at once, and the cut that leaves them out. `other` is another remedy.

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


def copy_constant_outputs(model: ir.Model) -> None:
    """On a device an operator must write each output, even one that holds a detector's anchors."""
    editor = Editor(model)
    for at, value in enumerate(model.graph.outputs):
        if (array := constant(value)) is not None:
            stored = editor.constant(f"{value.name}_stored", array)
            value.replace_all_uses_with(stored, replace_graph_outputs=True)
            del model.graph.initializers[name_of(value)]
            model.graph.append(copy := editor.node("Identity", [stored], f"{value.name}_copy"))
            (result,) = copy.outputs
            result.name, result.type, result.shape = value.name, stored.type, stored.shape
            model.graph.outputs[at] = result
        elif (cast := value.producer()) is not None:
            source = behind_cast(value)
            if source.producer() is None and source.dtype == value.dtype:
                become(cast, "Identity", source)


def leave_in_float(
    model: ir.Model,
    faults: Mapping[ir.Node, str],
    quantizers: Collection[str],
    target: str,
    names: Mapping[str, str],
    *,
    fixed_shapes: bool,
) -> None:
    """`fixed_shapes` is for a runtime that plans all memory ahead."""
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
    """For firmware, whose resolver must name every operator. It goes after `leave_in_float`."""
    if missing := micro_refusals(model, [node for node in model.graph if float_reason(node)]):
        other = "write a .tflite file and register a kernel of your own"
        raise refusal(model, "TFLite Micro has no kernel for", missing, names, other)


def float_front_end(model: ir.Model, quantizers: Collection[str]) -> list[ir.Node]:
    """Of a model that came with integer weights, the nodes before its first quantizer."""
    if not any(name in quantizers for name in model.graph.initializers):
        return []
    quantized, front = set[ir.Value](), []
    for node in model.graph:
        if any(value in quantized or value.name in quantizers for value in reads(node)):
            quantized.update(node.outputs)
        else:
            front.append(node)
    return front


def port_types(model: ir.Model, wanted: DeviceSettings, *, keep_own: bool) -> dict[str, str]:
    """The type of each input and output that has a prescribed one.

    `keep_own` keeps the types of the user's TFLite file where an app relies on them: MediaPipe Tasks takes only uint8
    and float32, and its metadata describes the types that the file had.
    """
    extras, hidden, types = Extras.from_properties(model.metadata_props), variable_names(model), {}
    for ports, stated in ((model.graph.inputs, wanted.input_type), (model.graph.outputs, wanted.output_type)):
        for port in (port for port in ports if port.name not in hidden):
            own = extras.types.get(name_of(port)) if keep_own else None
            kept = own in ("uint8", "float32") and MEDIAPIPE_METADATA in extras.metadata
            if chosen := stated or (own if kept or port.dtype == ir.DataType.UINT8 else None):
                types[name_of(port)] = chosen
    return types


def raw_bytes(model: ir.Model, types: Mapping[str, str]) -> list[ir.Value]:
    """The inputs that are uint8 in the model and on the device, where a code is then its own value."""
    inputs = [port for port in model.graph.inputs if port.dtype == ir.DataType.UINT8 and behind_cast(port) is not port]
    return [port for port in inputs if types.get(name_of(port)) == "uint8"]


def byte_quantizer(scale: float = 1, zero_point: int = 0) -> PresetQuantizer:
    return PresetQuantizer(np.asarray(scale, np.float32), np.asarray(zero_point, np.uint8), None)


def anchor_integer_ports(model: ir.Model, wanted: DeviceSettings) -> None:
    """An integer type needs a calibrated range, even where the operator beside it stays float."""
    editor, hidden = Editor(model), variable_names(model)
    for ports, stated in ((model.graph.inputs, wanted.input_type), (model.graph.outputs, wanted.output_type)):
        for port in list(ports) if stated not in (None, "float32") else ():
            if port.name not in hidden and (inner := behind_cast(port)).dtype == ir.DataType.FLOAT:
                keep_integer(editor.append_to(inner, "Identity"))
