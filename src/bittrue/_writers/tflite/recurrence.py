"""A recurrent layer as a WHILE, whose size does not grow with the number of steps."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from bittrue._device.ops.movement import Slice
from bittrue._device.program.operation import Op, Tensor
from bittrue._device.program.recurrence import Recurrence
from bittrue._device.program.unquantized import unquantized
from bittrue._writers.tflite.flatbuffer import FlatModel
from bittrue._writers.tflite.writer import variant


def write_recurrence(flat: FlatModel, op: Recurrence, write: Callable[[Op], None]) -> None:
    """Each round takes the row at one end of the inputs, and adds its result at the other end of the outputs.

    So no kernel needs a computed index, and all tensors keep their sizes.
    """
    (rows, *first), (sequence, *last) = op.inputs, op.outputs
    count = Tensor("round", (1,), unquantized("int32"))

    def carried(like: tuple[Tensor, ...] = (count, rows, sequence, *first)) -> list[Tensor]:
        return [variant(one, "carried") for one in like]

    with flat.subgraph(f"{op.name}_test") as test:
        given, going = carried(), Tensor("going", (1,), unquantized("bool"))
        flat.add("LESS", [given[0], flat.numbers([op.length])], going, versions=(1, 1))
        flat.set_ports(given, [going])
    with flat.subgraph(f"{op.name}_step") as body:
        given, results = carried((count, rows, sequence)), carried((count, rows, sequence))
        flat.add("ADD", [given[0], flat.numbers([1])], results[0], "Add", (1, 1))
        batch = op.row.shape[0]
        start = rows.shape[0] - batch if op.backwards else 0
        write(Slice(op.name, (given[1],), (op.row,), (start, 0), (1, 1)))
        for inner in op.body:
            write(inner)
        for old, part, new in zip(given[1:], (op.row, op.updated[0]), results[1:], strict=True):
            rest = variant(old, "rest", (old.shape[0] - batch, old.shape[1]))
            write(Slice(op.name, (old,), (rest,), (0 if op.backwards else batch, 0), (1, 1)))
            flat.add("CONCATENATION", [part, rest] if op.backwards else [rest, part], new, "Concatenation", axis=0)
        flat.set_ports([*given, *op.state], [*results, *op.updated])
    # Any values do to start from, and these cost no constant of the sequence's size.
    empty, seed = variant(sequence, "empty"), replace(variant(sequence, "zero", (1, 1)), codes=np.zeros((1, 1)))
    flat.add("PAD", [seed, flat.numbers([[0, size - 1] for size in sequence.shape])], empty)
    ends = [*carried((count, rows)), sequence, *last]
    inputs: list[Tensor | int] = [flat.numbers([0]), rows, empty, *first]
    flat.add("WHILE", inputs, ends, "While", (1, 1), condSubgraphIndex=test, bodySubgraphIndex=body)
