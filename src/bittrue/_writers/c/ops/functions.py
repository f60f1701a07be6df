"""Functions of one value in C."""

from bittrue._device.ops.activations import Lookup
from bittrue._device.ops.functions import Abs, FunctionTable, Rsqrt
from bittrue._device.program.operation import Op
from bittrue._writers.c.kernel import Kernel, KernelWriter
from bittrue._writers.c.ops import activations
from bittrue._writers.c.syntax import loop


def _abs(kernel: Kernel, op: Abs) -> str:
    kind = "int32_t" if op.scaling.twice else "int64_t"
    result = kernel.clamped(kernel.scaled(op.scaling, "a < 0 ? -a : a"))
    return loop("i", op.output.size, f"const {kind} a = {kernel.centered(0, 'i')};\ny[i] = {result};")


def _rsqrt(kernel: Kernel, op: Rsqrt) -> str:
    result = kernel.clamped(kernel.scaled(op.scaling, "reciprocal_root(a)"))
    body = f"const int32_t a = {kernel.centered(0, 'i')};\ny[i] = ({kernel.type})(a > 0 ? {result} : {op.limits[1]});"
    return loop("i", op.output.size, body)


KERNELS: dict[type[Op], KernelWriter] = {Abs: _abs, Rsqrt: _rsqrt, FunctionTable: activations.KERNELS[Lookup]}
