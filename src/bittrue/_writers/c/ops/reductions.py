"""Sums and the logarithm of the softmax in C."""

from bittrue._device.ops.pooling import Mean
from bittrue._device.ops.reductions import LogSoftmax, Sum
from bittrue._device.program.operation import Op
from bittrue._writers.c.kernel import Kernel, KernelWriter
from bittrue._writers.c.ops import pooling
from bittrue._writers.c.syntax import loop


def _log_softmax(kernel: Kernel, op: LogSoftmax) -> str:
    depth, powers = op.output.shape[-1], kernel.constant("powers", op.powers)
    difference = f"clamp((int64_t){kernel.scaled(op.scaling, 'row[c] - peak')} - offset, INT32_MIN, 0)"
    result = kernel.clamped(f"peak - row[c] > {op.reach} ? -255 : shift_half_away({difference}, 22)")
    lines = [
        f"const int8_t *row = {kernel.inputs[0]} + r * {depth};\nint32_t peak = row[0], sum = 0;",
        loop("c", depth, "peak = row[c] > peak ? row[c] : peak;"),
        loop("c", depth, f"sum += shift_half_away({powers}[peak - row[c]], 12);"),
        "const int32_t offset = logarithm(sum);",
        loop("c", depth, f"*y++ = {result};"),
    ]
    return loop("r", op.output.size // depth, "\n".join(lines))


KERNELS: dict[type[Op], KernelWriter] = {Sum: pooling.KERNELS[Mean], LogSoftmax: _log_softmax}
