"""Operators that are copied from the user's TFLite file as they are."""

from dataclasses import dataclass
from functools import cached_property

import onnx_ir as ir

from bittrue._device.float_ops.builder import Builtin, FloatBuilder, as_view, native
from bittrue._device.program.layout import View
from bittrue._graph.core.access import name_of, static_shape
from bittrue._tflite.layers import TfliteLayer, tflite_layers
from bittrue._tflite.objects import unpack
from bittrue._tflite.passthrough import passthrough_model


@dataclass(frozen=True, eq=False)
class Passthrough(Builtin):
    content: bytes = b""  # a TFLite model of the operator alone

    @cached_property
    def layers(self) -> list[TfliteLayer]:
        """The operator itself if it is a layer, or else the layers in its subgraphs."""
        return list(tflite_layers(unpack(self.content)))


def lower_passthrough(floats: FloatBuilder, node: ir.Node) -> list[View]:
    inputs = tuple(floats.plain(floats.read(node, at)) for at in range(len(node.inputs)))
    outputs = tuple(floats.memory.tensor(name_of(one), static_shape(one), native(one)) for one in node.outputs)
    floats.memory.emit(Passthrough(name_of(node), inputs, outputs, node.op_type, "", {}, 1, 0, passthrough_model(node)))
    return list(map(as_view, outputs))
