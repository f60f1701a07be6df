"""Write an integer program as TFLite operators that compute the same bits."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import onnx_ir as ir

from bittrue._device.program.operation import Computation, Op
from bittrue._device.program.program import Program
from bittrue._device.program.recurrence import Recurrence
from bittrue._plan.device.options import DeviceOptions
from bittrue._tflite.extras import Extras
from bittrue._tflite.objects import with_shared_constants
from bittrue._writers.tflite.clamps import write_clamped
from bittrue._writers.tflite.dynamic_sizes import make_dynamic
from bittrue._writers.tflite.flatbuffer import FlatModel, TfliteDialect
from bittrue._writers.tflite.ops import WRITERS
from bittrue._writers.tflite.recurrence import write_recurrence
from bittrue._writers.tflite.signatures import add_signatures, joined_signatures, signature_part, with_metadata
from bittrue._writers.tflite.writer import Writer

_MICRO = TfliteDialect()


def tflite_bytes(
    program: Program, model: ir.Model, dialect: TfliteDialect = _MICRO, resized: Program | None = None
) -> bytes:
    """The file's content. `model` supplies signatures and metadata. `resized` shows which sizes are dynamic."""
    options, extras = DeviceOptions.of(model), Extras.of(model)
    program = program.as_loops() if dialect.loops and resized is None else program

    def written(part: Callable[[Program], Program]) -> Any:
        flat = flat_model(part(program), options, dialect)
        if resized is not None:
            make_dynamic(flat, flat_model(part(resized), options, dialect))
        return with_shared_constants(flat)

    if dialect.signature_subgraphs and extras.subgraphs:
        parts = {key: written(partial(signature_part, *ports[1:])) for key, ports in extras.subgraphs.items()}
        flat = joined_signatures(parts, extras)
    else:
        flat = written(lambda whole: whole)
        add_signatures(flat, extras)
    flat.description = model.doc_string or "Quantized by Bittrue"
    return with_metadata(flat, replace(extras, metadata={**extras.metadata, **dialect.metadata}))


def flat_model(program: Program, options: DeviceOptions, dialect: TfliteDialect) -> Any:
    flat = FlatModel(options, dialect)

    def write(op: Op) -> None:
        if isinstance(op, Recurrence):
            write_recurrence(flat, op, write)
        elif isinstance(op, Computation):
            write_clamped(flat, WRITERS[type(op)], op)
        else:
            WRITERS[type(op)].write(Writer(flat), op)

    for op in program.ops:
        write(op)
    return flat.finish(program)
