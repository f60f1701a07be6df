"""Write a computation's output limits: as a fused activation where TFLite has one, and else as operators."""

from dataclasses import replace

import numpy as np

from bittrue._device.program.operation import Computation, Requantize
from bittrue._writers.tflite.flatbuffer import FlatModel
from bittrue._writers.tflite.writer import Entry, Writer, variant

_FUSED_ACTIVATIONS = {"NONE": (-np.inf, np.inf), "RELU": (0, np.inf), "RELU6": (0, 6), "RELU_N1_TO_1": (-1, 1)}


def write_clamped(flat: FlatModel, entry: Entry, op: Computation) -> None:
    result, container = op.output, np.iinfo(op.output.dtype)
    full_range = replace(result.qparams, format=replace(result.qparams.format, bits=container.bits, narrow=False))
    for name, ends in _FUSED_ACTIVATIONS.items():
        if (entry.fuses_activation or name == "NONE") and tuple(
            full_range.quantize(np.array(ends)).tolist()
        ) == op.limits:
            entry.write(Writer(flat, getattr(flat.schema.ActivationFunctionType, name)), op)
            return
    steps = [
        (kind, end)
        for kind, end in zip(("MAXIMUM", "MINIMUM"), op.limits, strict=True)
        if container.min < end < container.max or op.limits[0] == op.limits[1]
    ]
    if isinstance(op, Requantize) and op.inputs[0].qparams.same_as(result.qparams):
        current = op.inputs[0]
    else:
        current = variant(result, "unclamped")
        entry.write(Writer(flat), replace(op, outputs=(current,)))
    for kind, end in steps:
        limit = replace(variant(result, kind.lower(), (1,)), codes=np.array([end]))
        source, current = current, result if kind == steps[-1][0] else variant(result, "floored")
        flat.add(kind, [source, limit], current, versions=(2 + (len(result.shape) > 4), 4))
