"""A recurrent layer in C: a loop over the functions of one step, whose tensors lie in the scratch memory."""

from bittrue._device.program.arena import MemoryNeeds, plan_arena
from bittrue._device.program.operation import Tensor
from bittrue._device.program.program import Port, Program
from bittrue._device.program.recurrence import Recurrence
from bittrue._writers.c.kernel import Kernel, KernelCall
from bittrue._writers.c.ops import write_call
from bittrue._writers.c.syntax import loop


def write_recurrence(op: Recurrence, name: str) -> KernelCall:
    kernel = Kernel(op, name)
    kernel.parts = [write_call(inner, f"{name}part{number}") for number, inner in enumerate(op.body)]
    inputs, outputs = (tuple(Port(one.name, one, (0, 1)) for one in side) for side in ((op.row, *op.state), op.updated))
    needs = {part.op: MemoryNeeds(part.kernel.scratch_bytes) for part in kernel.parts}
    arena = plan_arena(Program(inputs, outputs, op.body), needs)
    scratch, (rows, *first), (sequence, *state) = kernel.scratch(arena.size), kernel.inputs, kernel.outputs
    kernel.include("copy.h")

    def place(tensor: Tensor) -> str:
        return f"{scratch} + {arena.offsets[tensor]}"

    def copy(to: str, source: str, tensor: Tensor) -> str:
        return f"bt_copy((int8_t *)({to}), (const int8_t *)({source}), {tensor.nbytes});"

    step = [f"const int32_t at = {f'{op.length - 1} - step' if op.backwards else 'step'};"]
    step += [copy(place(op.row), f"{rows} + at * {op.row.size}", op.row)]
    step += [copy(place(tensor), kept, tensor) for tensor, kept in zip(op.state, state, strict=True)]
    for part in kernel.parts:
        pointers = [place(tensor) for tensor in (*part.op.inputs, *part.op.outputs) if tensor.codes is None]
        step.append(part.statement(pointers, f"{scratch} + {arena.scratch.get(part.op)}"))
    step += [copy(kept, place(tensor), tensor) for tensor, kept in zip(op.updated, state, strict=True)]
    step += [copy(f"{sequence} + at * {op.updated[0].size}", state[0], op.updated[0])]
    start = [copy(kept, given, tensor) for kept, given, tensor in zip(state, first, op.state, strict=True)]
    return KernelCall(op, kernel, "\n".join([*start, loop("step", op.length, "\n".join(step))]))
