"""Resizing as TFLite operators."""

from bittrue._device.ops.resampling import Resize
from bittrue._device.program.operation import Op, Tensor
from bittrue._writers.tflite.writer import Entry, Writer


def _resize(writer: Writer, op: Resize) -> None:
    kind, options = (
        ("RESIZE_BILINEAR", "ResizeBilinear") if op.linear else ("RESIZE_NEAREST_NEIGHBOR", "ResizeNearestNeighbor")
    )
    inputs: list[Tensor | int] = [*op.inputs, writer.flat.numbers(op.output.shape[1:3])]
    writer.flat.add(
        kind,
        inputs,
        op.output,
        options,
        (2 + (op.sampling == "half_pixel" or (op.sampling == "align_corners" and not op.linear)), 4),
        alignCorners=op.sampling == "align_corners",
        halfPixelCenters=op.sampling == "half_pixel",
    )


WRITERS: dict[type[Op], Entry] = {Resize: Entry(_resize)}
