"""A file for each family of operations, which writes the bodies of their C functions."""

from bittrue._integer.operation import Op
from bittrue._writers.c.kernel import KernelWriter
from bittrue._writers.c.ops import activations, elementwise, linear, movement, pooling, resampling, softmax, variables

KERNELS: dict[type[Op], KernelWriter] = {
    **activations.KERNELS,
    **elementwise.KERNELS,
    **linear.KERNELS,
    **movement.KERNELS,
    **pooling.KERNELS,
    **resampling.KERNELS,
    **softmax.KERNELS,
    **variables.KERNELS,
}
