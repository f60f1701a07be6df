"""Activation functions as TFLite operators."""

from bittrue._device.ops.activations import Lookup, WideSigmoid
from bittrue._device.program.operation import Op
from bittrue._writers.tflite.writer import Entry, Writer

_OPERATORS = {"Sigmoid": ("LOGISTIC", (2, 3)), "Tanh": ("TANH", (2, 3)), "HardSwish": ("HARD_SWISH", (1, 1))}


def _activation(writer: Writer, op: Lookup | WideSigmoid) -> None:
    kind, versions = _OPERATORS[op.function]
    writer.flat.add(kind, op.inputs, op.output, versions=versions)


WRITERS: dict[type[Op], Entry] = {Lookup: Entry(_activation), WideSigmoid: Entry(_activation)}
