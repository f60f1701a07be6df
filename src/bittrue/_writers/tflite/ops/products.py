"""Matrix products of two activations as TFLite operators."""

from bittrue._device.ops.products import MatMul
from bittrue._device.program.operation import Op
from bittrue._writers.tflite.writer import Entry, Writer


def _product(writer: Writer, op: MatMul) -> None:
    writer.flat.add("BATCH_MATMUL", op.inputs, op.output, "BatchMatMul", adjY=True)


WRITERS: dict[type[Op], Entry] = {MatMul: Entry(_product)}
