"""Write an integer program as TFLite operators that compute the same bits."""

import onnx_ir as ir

from bittrue._graph.tflite_extras import Extras
from bittrue._integer.operation import Computation
from bittrue._integer.program import Program
from bittrue._writers.flatbuffer import FlatModel
from bittrue._writers.tflite.clamps import write_clamped
from bittrue._writers.tflite.ops import WRITERS
from bittrue._writers.tflite.writer import Writer


def tflite_bytes(program: Program, model: ir.Model) -> bytes:
    """`model` supplies the signatures and the metadata."""
    flat = FlatModel()
    for op in program.ops:
        entry = WRITERS[type(op)]
        if isinstance(op, Computation):
            write_clamped(flat, entry, op)
        else:
            entry.write(Writer(flat), op)
    return flat.to_bytes(
        program, Extras.from_properties(model.metadata_props), model.doc_string or "Quantized by Bittrue"
    )
