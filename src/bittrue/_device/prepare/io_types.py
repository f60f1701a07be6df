"""Choose the types of a device's inputs and outputs, and give them the operators that they need."""

from collections.abc import Mapping

import numpy as np
import onnx_ir as ir

from bittrue._graph.core.access import constant, name_of, sole_reader
from bittrue._graph.core.editing import Editor, become
from bittrue._graph.core.traits import Trait, has
from bittrue._graph.core.variables import variable_names
from bittrue._graph.patterns.quantizers import PresetQuantizer
from bittrue._plan.device.full_integer import behind_cast
from bittrue._plan.device.options import keep_integer, mark_edge
from bittrue._plan.recipe import DeviceSettings
from bittrue._tflite.extras import MEDIAPIPE_METADATA, Extras


def copy_constant_outputs(model: ir.Model) -> None:
    """Add a copy for each constant output, such as a detector's anchors. An operator must write every output."""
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


def port_types(model: ir.Model, wanted: DeviceSettings, *, keep_own: bool) -> dict[str, str]:
    """The type of each input and output that has a prescribed one.

    `keep_own` keeps the types of the user's TFLite file where an app relies on them: MediaPipe Tasks takes only uint8
    and float32, and its metadata describes the types that the file had.
    """
    extras, hidden, types = Extras.of(model), variable_names(model), {}
    for ports, stated in ((model.graph.inputs, wanted.input_type), (model.graph.outputs, wanted.output_type)):
        for port in (port for port in ports if port.name not in hidden):
            own = extras.types.get(name_of(port)) if keep_own else None
            kept = own in ("uint8", "float32") and MEDIAPIPE_METADATA in extras.metadata
            if chosen := stated or (own if kept or port.dtype == ir.DataType.UINT8 else None):
                types[name_of(port)] = chosen
    return types


def raw_bytes(model: ir.Model, types: Mapping[str, str]) -> list[ir.Value]:
    """The inputs that are uint8 both in the model and on the device, and so are not rescaled."""
    inputs = [port for port in model.graph.inputs if port.dtype == ir.DataType.UINT8 and behind_cast(port) is not port]
    return [port for port in inputs if types.get(name_of(port)) == "uint8"]


def byte_quantizer(scale: float = 1, zero_point: int = 0) -> PresetQuantizer:
    return PresetQuantizer(np.asarray(scale, np.float32), np.asarray(zero_point, np.uint8), None)


def anchor_integer_ports(model: ir.Model, wanted: DeviceSettings) -> None:
    """Add an integer Identity at each integer input and output, so that it is calibrated even beside float."""
    editor, hidden = Editor(model), variable_names(model)
    for ports, stated in ((model.graph.inputs, wanted.input_type), (model.graph.outputs, wanted.output_type)):
        for port in list(ports) if stated not in (None, "float32") else ():
            if port.name not in hidden and (inner := behind_cast(port)).dtype == ir.DataType.FLOAT:
                keep_integer(editor.append_to(inner, "Identity"))


def take_ids_as_integers(model: ir.Model) -> None:
    """Keras gives an embedding float ids by default. The device takes them as the integers that they are cast to."""
    for port in model.graph.inputs:
        cast = sole_reader(port) if port.dtype == ir.DataType.FLOAT else None
        uses = cast.outputs[0].uses() if cast is not None and has(cast, Trait.CASTS) else ()
        if cast is not None and uses and all(has(use.node, Trait.LOOKS_UP) and use.idx for use in uses):
            mark_edge(cast)
