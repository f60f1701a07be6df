"""Variables in C."""

from bittrue._device.ops.variables import AssignVariable, ReadVariable, VariableAccess
from bittrue._device.program.operation import Op
from bittrue._writers.c.kernel import Kernel, KernelWriter
from bittrue._writers.c.syntax import loop, type_name


def _copy(kernel: Kernel, op: VariableAccess) -> str:
    value, destination = f"{kernel.inputs[0]}[i]", (kernel.outputs or kernel.inputs)[-1]
    if op.mask is not None:
        value = f"({type_name(op.mask.dtype)})({value} ^ {kernel.constant('mask', op.mask)}[i])"
    return loop("i", op.inputs[0].size, f"{destination}[i] = {value};")


KERNELS: dict[type[Op], KernelWriter] = {ReadVariable: _copy, AssignVariable: _copy}
