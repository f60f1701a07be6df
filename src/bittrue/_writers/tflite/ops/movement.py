"""Copies and rearrangements as TFLite operators."""

import numpy as np

from bittrue._device.ops.movement import Concat, Pad, Slice
from bittrue._device.program.operation import Op, Reshape, Transpose
from bittrue._writers.tflite.writer import Entry, Writer, variant

_MAX_CONCAT_INPUTS = 10  # of TFLite Micro's kernel


def _reshape(writer: Writer, op: Reshape) -> None:
    writer.flat.add("RESHAPE", [*op.inputs, writer.flat.numbers(op.output.shape)], op.output, versions=(1, 1))


def _transpose(writer: Writer, op: Transpose) -> None:
    versions = (4 if len(op.order) > 4 else 2, 5)
    writer.flat.add("TRANSPOSE", [*op.inputs, writer.flat.numbers(op.order)], op.output, versions=versions)


def write_slice(writer: Writer, op: Slice) -> None:
    (source,), numbers = op.inputs, writer.flat.numbers
    if set(op.steps) == {1}:
        versions = (5, 5) if len(source.shape) > 4 else (2, 4)
        writer.flat.add("SLICE", [source, numbers(op.starts), numbers(op.output.shape)], op.output, versions=versions)
        return
    ends = op.starts + np.multiply(op.steps, np.subtract(op.output.shape, 1)) + np.sign(op.steps)
    open_ends = sum(1 << axis for axis, end in enumerate(ends) if end < 0)
    writer.flat.add(
        "STRIDED_SLICE",
        [source, *map(numbers, (op.starts, ends, op.steps))],
        op.output,
        "StridedSlice",
        (2, 4),
        endMask=open_ends,
    )


def pad_versions(op: Op) -> tuple[int, int]:
    return (4, 4) if len(op.output.shape) > 4 else (2, 3)


def _pad(writer: Writer, op: Pad) -> None:
    after = np.subtract(op.output.shape, op.inputs[0].shape) - op.before
    sides = writer.flat.numbers(np.transpose([op.before, after]))
    writer.flat.add("PAD", [*op.inputs, sides], op.output, versions=pad_versions(op))


def _concat(writer: Writer, op: Concat) -> None:
    parts = op.inputs
    while len(parts) > _MAX_CONCAT_INPUTS:
        shape = list(op.output.shape)
        shape[op.axis] = sum(part.shape[op.axis] for part in parts[:_MAX_CONCAT_INPUTS])
        joined = variant(op.output, f"first_{shape[op.axis]}", tuple(shape))
        writer.flat.add("CONCATENATION", parts[:_MAX_CONCAT_INPUTS], joined, "Concatenation", axis=op.axis)
        parts = (joined, *parts[_MAX_CONCAT_INPUTS:])
    writer.flat.add("CONCATENATION", parts, op.output, "Concatenation", axis=op.axis)


WRITERS: dict[type[Op], Entry] = {
    Reshape: Entry(_reshape),
    Transpose: Entry(_transpose),
    Slice: Entry(write_slice),
    Pad: Entry(_pad),
    Concat: Entry(_concat),
}
