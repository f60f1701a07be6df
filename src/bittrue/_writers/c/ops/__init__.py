"""A file for each family of operations, which writes the bodies of their C functions."""

from bittrue._device.program.operation import Op
from bittrue._writers.c.kernel import Kernel, KernelCall, KernelWriter
from bittrue._writers.c.ops import (
    activations,
    conversions,
    elementwise,
    front_end,
    functions,
    indexing,
    linear,
    movement,
    padding,
    pooling,
    products,
    recurrent,
    reductions,
    resampling,
    softmax,
    variables,
)

KERNELS: dict[type[Op], KernelWriter] = {
    **activations.KERNELS,
    **conversions.KERNELS,
    **elementwise.KERNELS,
    **front_end.KERNELS,
    **functions.KERNELS,
    **indexing.KERNELS,
    **linear.KERNELS,
    **movement.KERNELS,
    **padding.KERNELS,
    **pooling.KERNELS,
    **products.KERNELS,
    **recurrent.KERNELS,
    **reductions.KERNELS,
    **resampling.KERNELS,
    **softmax.KERNELS,
    **variables.KERNELS,
}


def write_call(op: Op, name: str, *, unpacks_once: bool = False) -> KernelCall:
    kernel = Kernel(op, name, unpacks_once=unpacks_once)
    return KernelCall(op, kernel, KERNELS[type(op)](kernel, op))
