"""A file for each family of operations, which writes the bodies of their C functions."""

from bittrue._device.program.operation import Op
from bittrue._writers.c.kernel import KernelWriter
from bittrue._writers.c.ops import (
    activations,
    conversions,
    elementwise,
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
