"""Pooling and reductions in C."""

import math

import numpy as np

from bittrue._integer.operation import Op
from bittrue._integer.ops.pooling import Mean, Pool
from bittrue._writers.c.kernel import Kernel, KernelWriter
from bittrue._writers.c.syntax import Loops, literal, loop, strides_of


def _pool(kernel: Kernel, op: Pool) -> str:
    container = np.iinfo(op.output.dtype)
    if op.average:
        total = "int32_t" if math.prod(op.window.kernel) << container.bits < 1 << 31 else "int64_t"
        start, step = f"{total} sum = 0, count = 0;", "sum += pixel[c];\n++count;"
        result = f"({kernel.type})((sum + (sum < 0 ? -count : count) / 2) / count)"
    else:
        start, step, result = (
            f"{kernel.type} peak = {literal(container.min)};",
            "peak = pixel[c] > peak ? pixel[c] : peak;",
            "peak",
        )
    return kernel.over_pixels(
        loop("c", op.output.shape[3], f"{start}\n{kernel.over_taps(op.window, step)}\n*y++ = {result};")
    )


def _mean(kernel: Kernel, op: Mean) -> str:
    shape, kind = op.inputs[0].shape, "int32_t" if op.scaling.twice else "int64_t"
    outer = Loops(op.output.shape, strides_of(op.output.shape), strides_of(shape))
    inner = Loops([size if axis in op.axes else 1 for axis, size in enumerate(shape)], strides_of(shape), counter="j")
    summing = inner.around(f"sum += {kernel.centered(0, f'{outer.at(1)} + {inner.at(0)}')};")
    return outer.around(
        f"{kind} sum = 0;\n{summing}\ny[{outer.at(0)}] = {kernel.clamped(kernel.scaled(op.scaling, 'sum'))};"
    )


KERNELS: dict[type[Op], KernelWriter] = {Pool: _pool, Mean: _mean}
