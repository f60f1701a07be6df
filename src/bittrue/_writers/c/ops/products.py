"""Matrix products of two activations in C."""

from bittrue._device.ops.products import MatMul
from bittrue._device.program.operation import Op
from bittrue._writers.c.kernel import Kernel, KernelWriter
from bittrue._writers.c.syntax import Loops, loop, strides_of


def _product(kernel: Kernel, op: MatMul) -> str:
    (*left, _), (*right, column, _) = (strides_of(tensor.shape) for tensor in op.inputs)
    loops = Loops(op.output.shape, strides_of(op.output.shape), [*left, 0], [*right, 0, column])
    kind = "int32_t" if op.scaling.twice else "int64_t"
    first, second = (kernel.centered(at, f"{loops.at(at + 1)} + k") for at in (0, 1))
    summing = loop("k", op.inputs[0].shape[-1], f"sum += ({kind})({first}) * ({second});")
    result = kernel.clamped(kernel.scaled(op.scaling, "sum"))
    return loops.around(f"{kind} sum = 0;\n{summing}\ny[{loops.at(0)}] = {result};")


KERNELS: dict[type[Op], KernelWriter] = {MatMul: _product}
