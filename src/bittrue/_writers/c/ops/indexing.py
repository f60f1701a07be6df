"""Operators that give or take indices, in C."""

import math

from bittrue._device.ops.indexing import ArgMax, Gather
from bittrue._device.program.operation import Op
from bittrue._writers.c.kernel import Kernel, KernelWriter
from bittrue._writers.c.syntax import loop, type_name


def _around_axis(op: ArgMax | Gather) -> tuple[int, int, int]:
    """The number of values before the axis, along it and after it."""
    shape = op.inputs[0].shape
    return math.prod(shape[: op.axis]), shape[op.axis], math.prod(shape[op.axis + 1 :])


def _position(kernel: Kernel, op: ArgMax) -> str:
    outer, length, inner = _around_axis(op)
    lines = [
        f"const {type_name(op.inputs[0].dtype)} *row = {kernel.inputs[0]} + r * {length * inner} + i;",
        "int32_t best = 0;",
        loop("c", length, f"best = row[c * {inner}] {'<' if op.least else '>'} row[best * {inner}] ? c : best;"),
        "*y++ = best;",
    ]
    return loop("r", outer, loop("i", inner, "\n".join(lines)))


def _gather(kernel: Kernel, op: Gather) -> str:
    (outer, length, inner), (table, indices) = _around_axis(op), kernel.inputs
    entry = f"const int32_t entry = clamp({indices}[n] < 0 ? {indices}[n] + {length} : {indices}[n], 0, {length - 1});"
    copy = loop("i", inner, f"*y++ = {table}[(r * {length} + entry) * {inner} + i];")
    return loop("r", outer, loop("n", op.inputs[1].size, f"{entry}\n{copy}"))


KERNELS: dict[type[Op], KernelWriter] = {ArgMax: _position, Gather: _gather}
