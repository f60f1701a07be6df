"""Write a function for each operation, and plan the memory that they need."""

from dataclasses import dataclass

from bittrue._device.program.arena import Arena, MemoryNeeds, plan_arena
from bittrue._device.program.operation import Op, Reshape
from bittrue._device.program.program import Program
from bittrue._writers.c.fusion import fused
from bittrue._writers.c.kernel import Kernel
from bittrue._writers.c.ops import KERNELS


@dataclass(frozen=True)
class KernelCall:
    op: Op
    kernel: Kernel
    body: str

    def constant_bytes(self, *, helium: bool) -> int:
        constants = self.kernel.constants | (self.kernel.helium_constants if helium else {})
        return sum(array.nbytes for array in constants.values())


def write_steps(program: Program) -> tuple[list[KernelCall], Arena]:
    """A reshape has no step, unless it copies one of the inputs and outputs to another."""
    program, steps = fused(program), []
    for number, op in enumerate(program.ops):
        kernel = Kernel(op, f"step{number}")
        steps.append(KernelCall(op, kernel, KERNELS[type(op)](kernel, op)))
    arena = plan_arena(program, {step.op: MemoryNeeds(step.kernel.scratch_bytes, step.kernel.lead) for step in steps})

    def is_view(op: Op) -> bool:
        return isinstance(op, Reshape) and arena.ports.get(op.output) is arena.ports.get(op.inputs[0])

    return [step for step in steps if not is_view(step.op)], arena
