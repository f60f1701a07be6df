"""Operators that give or take indices, as TFLite operators."""

from bittrue._device.ops.indexing import ArgMax, Gather
from bittrue._device.program.operation import Op
from bittrue._writers.tflite.writer import Entry, Writer

_VERSIONS = (2, 2)


def _position(writer: Writer, op: ArgMax) -> None:
    flat, kind = writer.flat, "ARG_MIN" if op.least else "ARG_MAX"
    index_type = getattr(flat.schema.TensorType, op.output.dtype.name.upper())
    flat.add(kind, [*op.inputs, flat.numbers([op.axis])], op.output, op.label, _VERSIONS, outputType=index_type)


def _gather(writer: Writer, op: Gather) -> None:
    writer.flat.add("GATHER", op.inputs, op.output, "Gather", _VERSIONS, axis=op.axis)


WRITERS: dict[type[Op], Entry] = {ArgMax: Entry(_position), Gather: Entry(_gather)}
