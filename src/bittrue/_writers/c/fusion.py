"""Merge neighbouring operations into one that gives the same bits."""

from collections import Counter
from dataclasses import replace

import numpy as np

from bittrue._device.ops.activations import Lookup
from bittrue._device.ops.elementwise import Add, Minimum, Mul, Rectify
from bittrue._device.ops.linear import LinearOp
from bittrue._device.ops.movement import Pad
from bittrue._device.program.executor import execute
from bittrue._device.program.operation import Op, Requantize, Tensor
from bittrue._device.program.program import Port, Program

_POINTWISE = (Add, Lookup, Minimum, Mul, Rectify, Requantize)
_CODES = np.arange(-128, 128, dtype=np.int8)


def fused(program: Program) -> Program:
    """Fold padding into the layer that reads it, and each chain of functions of one byte into a lookup table."""
    producers: dict[Tensor, Op] = {}
    for op in program.ops:
        merged = _with_padding(op, producers) or _as_table(op, producers) or op
        producers |= dict.fromkeys(op.outputs, merged)
    ops = [producers[op.outputs[0]] if op.outputs else op for op in program.ops]
    readers = Counter([*(tensor for op in ops for tensor in op.inputs), *(port.tensor for port in program.outputs)])
    for op in ops[::-1]:
        if isinstance(op, (Pad, Lookup)) and not readers[op.output]:
            ops.remove(op)
            readers.subtract(op.inputs)
    return replace(program, ops=tuple(ops))


def _with_padding(op: Op, producers: dict[Tensor, Op]) -> Op | None:
    if not isinstance(op, LinearOp) or op.kind not in ("Conv", "DepthwiseConv"):
        return None
    pad = producers.get(op.inputs[0])
    if type(pad) is not Pad or pad.inputs[0].shape[::3] != pad.output.shape[::3] or pad.variables:
        return None
    before = tuple(np.add(op.window.before, pad.before[1:3]).tolist())
    return replace(op, inputs=pad.inputs, window=replace(op.window, area=pad.inputs[0].shape[1:3], before=before))


def _as_table(op: Op, producers: dict[Tensor, Op]) -> Op | None:
    if not isinstance(op, _POINTWISE) or op.variables:
        return None
    if any(tensor.dtype != np.int8 for tensor in (*op.inputs, op.output)):
        return None
    if any(tensor.size > 1 if tensor.codes is not None else tensor.shape != op.output.shape for tensor in op.inputs):
        return None
    varying = [tensor for tensor in op.inputs if tensor.codes is None]
    tables = {tensor: table for tensor in varying if isinstance(table := producers.get(tensor), Lookup)}
    tables = {tensor: table for tensor, table in tables.items() if table.inputs[0].dtype == np.int8}
    sources = {tables[tensor].inputs[0] if tensor in tables else tensor for tensor in varying}
    if len(sources) != 1 or (not tables and isinstance(op, (Lookup, Requantize))):
        return None
    (source,) = sources
    if source.variable or source.codes is not None:
        return None
    label = " + ".join([*(table.label for table in tables.values()), op.label])
    return Lookup(op.name, (source,), op.outputs, (-128, 127), label, _tabulated([*tables.values(), op], source), 0)


def _tabulated(ops: list[Op], source: Tensor) -> np.ndarray:
    """The last operation's result for each code of the source."""
    rows = {
        tensor: replace(tensor, shape=_CODES.shape)
        if tensor.codes is None
        else replace(tensor, shape=(1,), codes=tensor.codes.ravel())
        for op in ops
        for tensor in (*op.inputs, op.output)
    }
    on_rows = [replace(op, inputs=tuple(rows[one] for one in op.inputs), outputs=(rows[op.output],)) for op in ops]
    program = Program((Port("x", rows[source], (0,)),), (Port("y", on_rows[-1].output, (0,)),), tuple(on_rows))
    return execute(program, {"x": _CODES})["y"]
