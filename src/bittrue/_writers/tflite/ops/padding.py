"""Padding as TFLite operators."""

from dataclasses import replace

import numpy as np

from bittrue._device.ops.padding import FilledPad, ReflectPad
from bittrue._device.program.operation import Op
from bittrue._writers.tflite.ops.movement import pad_versions
from bittrue._writers.tflite.writer import Entry, Writer, variant


def _filled(writer: Writer, op: FilledPad) -> None:
    filler = replace(variant(op.output, "filler", (1,)), codes=np.array([op.fill]))
    writer.flat.add("PADV2", [*op.inputs, writer.flat.numbers(op.sides), filler], op.output, versions=pad_versions(op))


def _reflected(writer: Writer, op: ReflectPad) -> None:
    writer.flat.add("MIRROR_PAD", [*op.inputs, writer.flat.numbers(op.sides)], op.output, "MirrorPad")


WRITERS: dict[type[Op], Entry] = {FilledPad: Entry(_filled), ReflectPad: Entry(_reflected)}
