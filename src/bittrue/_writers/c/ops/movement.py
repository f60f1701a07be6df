"""Copies and rearrangements in C."""

import numpy as np

from bittrue._device.ops.movement import Concat, Pad, Slice
from bittrue._device.program.operation import Op, Reshape, Shape, Transpose
from bittrue._writers.c.kernel import Kernel, KernelWriter
from bittrue._writers.c.syntax import Loops, loop, strides_of


def _copy(
    kernel: Kernel, shape: Shape, at: int, reading: list[int], first_read: int = 0, first_written: int = 0
) -> str:
    loops = Loops(shape, strides_of(kernel.op.output.shape), reading)
    return loops.around(f"y[{loops.at(0, first_written)}] = {kernel.inputs[at]}[{loops.at(1, first_read)}];")


def _reshape(kernel: Kernel, op: Reshape) -> str:
    return _copy(kernel, op.output.shape, 0, strides_of(op.output.shape))


def _transpose(kernel: Kernel, op: Transpose) -> str:
    return _copy(kernel, op.output.shape, 0, [strides_of(op.inputs[0].shape)[axis] for axis in op.order])


def _slice(kernel: Kernel, op: Slice) -> str:
    strides = strides_of(op.inputs[0].shape)
    return _copy(kernel, op.output.shape, 0, np.multiply(strides, op.steps).tolist(), int(np.dot(strides, op.starts)))


def _pad_channels(kernel: Kernel, op: Pad) -> str:
    """Pad in one pass, so that the output can overwrite the input."""
    source, result, size = op.inputs[0], op.output, op.output.dtype.itemsize
    before, kept, width = op.before[-1] * size, source.shape[-1] * size, result.shape[-1] * size
    kernel.include("copy.h")
    kernel.lead = result.nbytes - source.nbytes
    body = f"""
        int8_t *to = (int8_t *)y + i * {width};
        bt_copy(to + {before}, (const int8_t *){kernel.inputs[0]} + i * {kept}, {kept});
        bt_fill(to, {result.zero_point}, {before});
        bt_fill(to + {before + kept}, {result.zero_point}, {width - before - kept});"""
    return loop("i", result.nbytes // width, body)


def _pad(kernel: Kernel, op: Pad) -> str:
    if op.inputs[0].shape[:-1] == op.output.shape[:-1] and (op.output.dtype.itemsize == 1 or not op.output.zero_point):
        return _pad_channels(kernel, op)
    shape, corner = op.inputs[0].shape, int(np.dot(strides_of(op.output.shape), op.before))
    return (
        loop("i", op.output.size, f"y[i] = {op.output.zero_point};")
        + "\n"
        + _copy(kernel, shape, 0, strides_of(shape), 0, corner)
    )


def _concat(kernel: Kernel, op: Concat) -> str:
    starts = np.cumsum([0, *(part.shape[op.axis] for part in op.inputs)]) * strides_of(op.output.shape)[op.axis]
    return "\n".join(
        _copy(kernel, part.shape, at, strides_of(part.shape), 0, int(starts[at])) for at, part in enumerate(op.inputs)
    )


KERNELS: dict[type[Op], KernelWriter] = {
    Reshape: _reshape,
    Transpose: _transpose,
    Slice: _slice,
    Pad: _pad,
    Concat: _concat,
}
