"""Padding in C."""

import numpy as np

from bittrue._device.ops.padding import FilledPad, ReflectPad
from bittrue._device.program.operation import Op
from bittrue._writers.c.kernel import Kernel, KernelWriter
from bittrue._writers.c.syntax import Loops, index, literal, loop, strides_of


def _filled(kernel: Kernel, op: FilledPad) -> str:
    shape, strides = op.inputs[0].shape, strides_of(op.output.shape)
    loops = Loops(shape, strides, strides_of(shape))
    copy = f"y[{loops.at(0, int(np.dot(strides, op.before)))}] = {kernel.inputs[0]}[{loops.at(1)}];"
    return f"{loop('i', op.output.size, f'y[i] = {literal(op.fill)};')}\n{loops.around(copy)}"


def _reflected(kernel: Kernel, op: ReflectPad) -> str:
    shape, places = op.inputs[0].shape, []
    for axis, (size, sides) in enumerate(zip(shape, op.sides, strict=True)):
        if size > 1 and sides.any():
            rows = np.pad(np.arange(size, dtype=np.min_scalar_type(size)), sides, "reflect")
            places.append(f"{kernel.constant(f'places{axis}', rows)}[i{axis}]")
        else:
            places.append(f"i{axis}")
    body = f"*y++ = {kernel.inputs[0]}[{index(places, strides_of(shape))}];"
    for axis, size in reversed(list(enumerate(op.output.shape))):
        body = loop(f"i{axis}", size, body)
    return body


KERNELS: dict[type[Op], KernelWriter] = {FilledPad: _filled, ReflectPad: _reflected}
