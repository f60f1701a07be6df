"""Variables as TFLite's resource variables, which a subgraph under CALL_ONCE fills."""

from dataclasses import replace

import numpy as np

from bittrue._device.ops.variables import AssignVariable, ReadVariable
from bittrue._device.program.operation import Op
from bittrue._writers.tflite.writer import Entry, Writer

_VERSIONS = (1, 1)


def _read(writer: Writer, op: ReadVariable) -> None:
    flat, (variable,) = writer.flat, op.inputs
    codes = np.full(variable.shape, variable.zero_point) if op.initial is None else op.initial
    with flat.initializing():
        first = replace(variable, name=f"{op.name}/initial", codes=codes, variable=False)
        flat.add("ASSIGN_VARIABLE", [flat.handle(variable), first], [], versions=_VERSIONS)
    flat.add("READ_VARIABLE", [flat.handle(variable)], op.output, versions=_VERSIONS)


def _assign(writer: Writer, op: AssignVariable) -> None:
    codes, variable = op.inputs
    writer.flat.add("ASSIGN_VARIABLE", [writer.flat.handle(variable), codes], [], versions=_VERSIONS)


WRITERS: dict[type[Op], Entry] = {ReadVariable: Entry(_read), AssignVariable: Entry(_assign)}
