"""The names of a classifier's classes, for the header."""

import onnx_ir as ir

from bittrue._graph.device_options import DeviceOptions
from bittrue._graph.tflite_extras import Extras
from bittrue._integer.program import Program


def class_names(model: ir.Model, program: Program) -> list[str]:
    """The user's, or else those in a TFLite file's metadata: a text file with a line for each value of an output."""
    sizes, files = {port.tensor.size for port in program.outputs}, Extras.from_properties(model.metadata_props).files
    texts = (content.decode("utf-8-sig", "replace") for name, content in files.items() if name.endswith(".txt"))
    listed = (lines for text in texts if len(lines := text.strip().splitlines()) in sizes)
    return DeviceOptions.of(model).class_names or next(listed, [])
