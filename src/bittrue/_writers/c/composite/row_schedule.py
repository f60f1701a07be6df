"""Run a network's first layers row by row, so that each tensor between them needs a buffer of only a few rows."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from bittrue._device.ops.activations import Lookup
from bittrue._device.ops.elementwise import Add, Minimum, Mul, Rectify
from bittrue._device.ops.linear import LinearOp
from bittrue._device.ops.pooling import Pool
from bittrue._device.program.operation import Op, Requantize, Tensor
from bittrue._device.program.program import Program
from bittrue._device.program.unquantized import Quantize
from bittrue._support.arrays import Array

_POINTWISE = (Add, Lookup, Minimum, Mul, Quantize, Rectify, Requantize)
_TALLEST_BUFFER = 255  # rows, since the schedule holds them in bytes


@dataclass(frozen=True, eq=False)
class Rows(Op):
    """Consecutive operations from one picture to another."""

    chain: tuple[Op, ...]

    def run(self, *inputs: Array) -> Array:
        values = {self.inputs[0]: inputs[0]}
        for op in self.chain:
            op.apply(values)
        return values[self.output]


def row_prefixes(program: Program) -> Iterator[Rows]:
    """Ever longer runs of the first operations, each up to a place where only one tensor is still needed."""
    source, *others = (port.tensor for port in program.inputs)
    last_read = {tensor: at for at, op in enumerate(program.ops) for tensor in op.inputs}
    last_read |= dict.fromkeys((port.tensor for port in program.outputs), len(program.ops))
    made = [source]
    for at, op in enumerate(() if others else program.ops):
        if not _runs_by_rows(op) or at >= _TALLEST_BUFFER // 4:
            return
        if all(last_read.get(tensor, at) <= at for tensor in made):
            yield Rows(f"{program.ops[0].name} to {op.name}", (source,), op.outputs, program.ops[: at + 1])
        made.append(op.output)


def _runs_by_rows(op: Op) -> bool:
    varying = [tensor for tensor in op.inputs if tensor.codes is None]
    if op.variables or any(len(tensor.shape) != 4 or tensor.shape[0] > 1 for tensor in (*varying, *op.outputs)):
        return False
    if isinstance(op, _POINTWISE):
        return all(one.shape == op.output.shape if one.codes is None else one.shape[1] == 1 for one in op.inputs)
    if not isinstance(op, LinearOp | Pool) or (isinstance(op, LinearOp) and op.kind == "TransposedConv"):
        return False
    # Padding is a row of zero points, which a pooling would count, and which must be the same in each byte.
    can_pad = isinstance(op, LinearOp) and (op.inputs[0].dtype.itemsize == 1 or not op.inputs[0].zero_point)
    return can_pad or not (op.window.before[0] or op.window.after[0])


def rows_read(op: Op, row: int) -> range:
    """Those under zero or past the end are padding."""
    if not isinstance(op, LinearOp | Pool):
        return range(row, row + 1)
    return range(first := row * op.window.strides[0] - op.window.before[0], first + op.window.reach[0])


def for_one_row(op: Op) -> Op:
    """The operation from the rows that it reads, padding included, to one row of its output."""
    height = len(rows_read(op, 0))
    inputs = tuple(
        one if one.codes is not None else replace(one, shape=(1, height, *one.shape[2:])) for one in op.inputs
    )
    op = replace(op, inputs=inputs, outputs=(replace(op.output, shape=(1, 1, *op.output.shape[2:])),))
    if isinstance(op, LinearOp | Pool):
        whole = op.window
        band = replace(whole, area=(height, whole.area[1]), stops=(1, whole.stops[1]), before=(0, whole.before[1]))
        return replace(op, window=band)
    return op


class Action(NamedTuple):
    """What happens to a tensor's buffer. Places count its rows."""

    kind: str  # "make" a row at `place`, "pad" one there, or "shift" `sources[0]` rows from there to the start
    tensor: Tensor
    place: int
    sources: tuple[int, ...] = ()  # for "make", the place in each input's buffer


class Schedule:
    """A row is made only when a later one needs it. The input's rows are made by reading them."""

    def __init__(self, rows: Rows) -> None:
        self._rows, self._writers = rows, {op.output: op for op in rows.chain}
        tensors = [rows.inputs[0], *self._writers]
        self._readers = {tensor: [op for op in rows.chain if tensor in op.inputs] for tensor in tensors}
        self.heights = dict.fromkeys(tensors[:-1], 1)
        for _ in range(2):  # the first round finds the heights
            self._made = {one: min([0, *(rows_read(op, 0).start for op in self._readers[one])]) for one in tensors}
            self._first = dict(self._made)  # the row at the start of each buffer
            self.actions: list[Action] = []
            self.lead = 0  # as in `MemoryNeeds`
            self._make(rows.output, rows.output.shape[1])

    @property
    def fits_bytes(self) -> bool:
        return max(self.heights.values()) <= _TALLEST_BUFFER

    def _make(self, tensor: Tensor, end: int) -> None:
        while (row := self._made[tensor]) < end:
            is_real, op = 0 <= row < tensor.shape[1], self._writers.get(tensor)
            inputs: Sequence[Tensor] = [one for one in op.inputs if one.codes is None] if op and is_real else ()
            read = rows_read(op, row) if op else range(0)
            for one in inputs:
                self._make(one, read.stop)
            sources = tuple(read.start - self._first[one] for one in inputs)
            self.actions.append(Action("make" if is_real else "pad", tensor, self._place(tensor, row), sources))
            self._made[tensor] += 1

    def _place(self, tensor: Tensor, row: int) -> int:
        source = self._rows.inputs[0]
        if tensor is self._rows.output:
            if self._made[source] < source.shape[1]:
                self.lead = max(
                    self.lead, (row + 1) * row_bytes(tensor) - max(self._made[source], 0) * row_bytes(source)
                )
            return 0
        needed = min(row, *(rows_read(op, max(self._made[op.output], 0)).start for op in self._readers[tensor]))
        self.heights[tensor] = max(self.heights[tensor], row - needed + 1)
        if row - self._first[tensor] >= self.heights[tensor]:
            if row > needed:
                self.actions.append(Action("shift", tensor, needed - self._first[tensor], (row - needed,)))
            self._first[tensor] = needed
        return row - self._first[tensor]


def row_bytes(tensor: Tensor) -> int:
    return tensor.nbytes // tensor.shape[1]
