"""Arithmetic with broadcasting, rectifiers and requantization as TFLite operators."""

from bittrue._device.ops.elementwise import Add, Minimum, Mul, Rectify
from bittrue._device.program.operation import Op, Requantize
from bittrue._writers.tflite.writer import Entry, Writer


def _broadcasts_five_axes(op: Op) -> bool:
    return len(op.output.shape) > 4 and op.inputs[0].shape != op.inputs[1].shape


def _add(writer: Writer, op: Add) -> None:
    name, versions = ("Sub", (2 + _broadcasts_five_axes(op), 5)) if op.subtract else ("Add", (2, 4))
    writer.flat.add(
        name.upper(),
        op.inputs,
        op.output,
        name,
        versions,
        fusedActivationFunction=writer.activation,
        potScaleInt16=False,
    )


def _mul(writer: Writer, op: Mul) -> None:
    enlarges = op.inputs[0].scale * op.inputs[1].scale >= op.output.scale
    writer.flat.add("MUL", op.inputs, op.output, "Mul", (2 + enlarges, 4), fusedActivationFunction=writer.activation)


def _requantize(writer: Writer, op: Requantize) -> None:
    writer.flat.add("QUANTIZE", op.inputs, op.output, versions=(1, 2))


def _rectify(writer: Writer, op: Rectify) -> None:
    if len(op.inputs) == 2:
        writer.flat.add("PRELU", op.inputs, op.output, versions=(1, 1))
    else:
        writer.flat.add("LEAKY_RELU", op.inputs, op.output, "LeakyRelu", (1, 2), alpha=op.slope)


def _minimum(writer: Writer, op: Minimum) -> None:
    writer.flat.add("MINIMUM", op.inputs, op.output, versions=(2 + _broadcasts_five_axes(op), 4))


WRITERS: dict[type[Op], Entry] = {
    Add: Entry(_add, fuses_activation=True),
    Mul: Entry(_mul, fuses_activation=True),
    Requantize: Entry(_requantize),
    Rectify: Entry(_rectify),
    Minimum: Entry(_minimum),
}
