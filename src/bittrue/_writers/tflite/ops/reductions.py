"""Sums and the logarithm of the softmax as TFLite operators."""

from bittrue._device.ops.reductions import LogSoftmax, Sum
from bittrue._device.program.operation import Op
from bittrue._writers.tflite.writer import Entry, Writer


def _sum(writer: Writer, op: Sum) -> None:
    writer.flat.add("SUM", [*op.inputs, writer.flat.numbers(op.axes)], op.output, "Reducer", (2, 2), keepDims=True)


def _log_softmax(writer: Writer, op: LogSoftmax) -> None:
    writer.flat.add("LOG_SOFTMAX", op.inputs, op.output, "LogSoftmax")


WRITERS: dict[type[Op], Entry] = {Sum: Entry(_sum), LogSoftmax: Entry(_log_softmax)}
