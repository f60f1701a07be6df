"""Pooling and reductions as TFLite operators."""

from typing import Any

import numpy as np

from bittrue._device.ops.pooling import Mean, Pool
from bittrue._device.program.operation import Op
from bittrue._writers.tflite.writer import Entry, Writer


def _pool(writer: Writer, op: Pool) -> None:
    source = writer.padded(op.inputs[0], op.window, np.iinfo(op.output.dtype).min)
    options: dict[str, Any] = writer.window_options(op.window) | {
        "filterHeight": op.window.kernel[0],
        "filterWidth": op.window.kernel[1],
    }
    writer.flat.add("AVERAGE_POOL_2D" if op.average else "MAX_POOL_2D", [source], op.output, "Pool2D", **options)


def _mean(writer: Writer, op: Mean) -> None:
    writer.flat.add("MEAN", [*op.inputs, writer.flat.numbers(op.axes)], op.output, "Reducer", keepDims=True)


WRITERS: dict[type[Op], Entry] = {Pool: Entry(_pool), Mean: Entry(_mean)}
