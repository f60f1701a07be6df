"""Softmax as TFLite operators."""

from bittrue._device.ops.softmax import Softmax
from bittrue._device.program.operation import Op
from bittrue._writers.tflite.writer import Entry, Writer


def _softmax(writer: Writer, op: Softmax) -> None:
    writer.flat.add("SOFTMAX", op.inputs, op.output, "Softmax", beta=1.0)


WRITERS: dict[type[Op], Entry] = {Softmax: Entry(_softmax)}
