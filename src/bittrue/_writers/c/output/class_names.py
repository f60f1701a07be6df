"""The names of a classifier's classes, for the header."""

import onnx_ir as ir

from bittrue._device.program.program import Program
from bittrue._plan.device.options import DeviceOptions
from bittrue._tflite.extras import Extras


def class_names(model: ir.Model, program: Program) -> list[str]:
    """The user's, or else those in a TFLite file's metadata: a text file with a line for each value of an output."""
    sizes, files = {port.tensor.size for port in program.outputs}, Extras.of(model).files
    texts = (content.decode("utf-8-sig", "replace") for name, content in files.items() if name.endswith(".txt"))
    listed = (lines for text in texts if len(lines := text.strip().splitlines()) in sizes)
    return DeviceOptions.of(model).class_names or next(listed, [])
