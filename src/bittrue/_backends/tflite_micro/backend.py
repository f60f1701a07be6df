"""The executor has the bits of TFLite Micro's reference kernels, so it stands in for the device."""

import onnx_ir as ir

from bittrue._backends.litert.target import TfliteTarget
from bittrue._backends.program_backend import ProgramBackend
from bittrue._graph.access import attribute
from bittrue._graph.traits import is_op
from bittrue._integer.arithmetic import Tflite
from bittrue._integer.ops.functions import is_table


class _Rules(TfliteTarget):
    def is_byte_only(self, node: ir.Node) -> bool:
        blends = is_op(node, "Resize") and attribute(node, "mode") == "linear"
        return super().is_byte_only(node) or blends or is_table(node)


class TfliteMicro(ProgramBackend):
    target = _Rules(
        "tflite-micro",
        "TFLite Micro, or C with the same bits: int8, or int16 activations with int8 weights",
        (".tflite", ".c", ".cc"),
    )
    arithmetic = Tflite()


BACKEND = TfliteMicro()
