"""Activation functions in C."""

import numpy as np

from bittrue._device.ops.activations import Lookup, WideSigmoid
from bittrue._device.program.operation import Op
from bittrue._writers.c.kernel import Kernel, KernelWriter, interpolated
from bittrue._writers.c.syntax import loop


def _lookup(kernel: Kernel, op: Lookup) -> str:
    table, lowest = kernel.constant("table", op.table), np.iinfo(op.inputs[0].dtype).min
    result = kernel.clamped(interpolated(table, "offset", op.shift), centered=False)
    return loop(
        "i", op.output.size, f"const uint32_t offset = (uint32_t){kernel.inputs[0]}[i] + {-lowest}u;\ny[i] = {result};"
    )


def _wide_sigmoid(kernel: Kernel, op: WideSigmoid) -> str:
    table, tanh = kernel.constant("table", op.table), op.function == "Tanh"
    shift, ceiling = (8, 0xFFFF << 8) if tanh else (9, 0x7FFF << 10)
    result = "shift_half_up(value, 8) - 32768" if tanh else "shift_half_up(value, 10)"
    body = f"""
        const int32_t place = (int32_t){kernel.scaled(op.scaling, f"{kernel.inputs[0]}[i]")};
        const int32_t size = place < 0 ? -place : place, at = size >> {shift};
        int32_t value = {ceiling};
        if (at < {len(op.table) - 1}) {{
        value = (int32_t){table}[at] * {1 << shift} + (size & {(1 << shift) - 1}) * ({table}[at + 1] - {table}[at]);
        }}
        value = place < 0 ? {(1 << (16 + shift)) - 1} - value : value;
        y[i] = {kernel.clamped(result, centered=False)};"""
    return loop("i", op.output.size, body)


KERNELS: dict[type[Op], KernelWriter] = {Lookup: _lookup, WideSigmoid: _wide_sigmoid}
