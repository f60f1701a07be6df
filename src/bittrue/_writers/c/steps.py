"""Write a function for each operation, and plan the memory that they need."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import lru_cache

from bittrue._device.ops.linear import LinearOp
from bittrue._device.program.arena import Arena, MemoryNeeds, plan_arena
from bittrue._device.program.operation import Op, Reshape
from bittrue._device.program.program import Program
from bittrue._device.program.recurrence import Recurrence
from bittrue._writers.c.composite.recurrence import write_recurrence
from bittrue._writers.c.composite.row_schedule import row_prefixes
from bittrue._writers.c.composite.rows import write_rows
from bittrue._writers.c.fast_paths.layer_tables import has_nibbles
from bittrue._writers.c.fusion import fused
from bittrue._writers.c.kernel import KernelCall
from bittrue._writers.c.ops import write_call

Steps = tuple[list[KernelCall], Arena]
_UNPACKING_BYTES = 5000  # that the arena may grow by without a budget: room for 64 by 64 weights


@lru_cache(maxsize=2)
def write_steps(program: Program) -> Steps:
    """A reshape has no step, unless it copies one of the inputs and outputs to another."""
    program = fused(program.as_loops())
    steps = [
        write_recurrence(op, f"step{number}") if isinstance(op, Recurrence) else write_call(op, f"step{number}")
        for number, op in enumerate(program.ops)
    ]
    steps, arena = _within_budget(program, steps)
    steps, arena = _unpacking_once(program, steps, arena)

    def is_view(op: Op) -> bool:
        return isinstance(op, Reshape) and arena.ports.get(op.output) is arena.ports.get(op.inputs[0])

    return [step for step in steps if not is_view(step.op)], arena


def _planned(program: Program, steps: Sequence[KernelCall], *, holds_inputs: bool = True) -> Arena:
    needs = {step.op: MemoryNeeds(step.kernel.scratch_bytes, step.kernel.lead) for step in steps}
    return plan_arena(replace(program, ops=tuple(needs)), needs, holds_inputs=holds_inputs)


def _within_budget(program: Program, steps: list[KernelCall]) -> Steps:
    """The first way that fits: whole tensors, then ever more layers by rows, then the same without the input."""

    def ways() -> Iterator[Steps]:
        yield steps, _planned(program, steps)
        by_rows = []
        for rows in row_prefixes(program):
            if (first := write_rows(rows, "rows")) is not None:
                by_rows.append([first, *steps[len(rows.chain) :]])
                yield by_rows[-1], _planned(program, by_rows[-1])
        # Wide activations are narrowed first, since that leaves the interface as it is.
        if all(layer.output.dtype.itemsize == 1 for layer in program.layers):
            yield from ((some, _planned(program, some, holds_inputs=False)) for some in by_rows)

    tried = []
    for way in ways():
        if program.max_ram is None or way[1].size <= program.max_ram:
            return way
        tried.append(way)
    return min(tried, key=lambda way: way[1].size)


def _unpacking_once(program: Program, steps: list[KernelCall], arena: Arena) -> Steps:
    """Let convolutions unpack all their 4-bit weights at once, as far as the arena has room."""
    room = arena.size + _UNPACKING_BYTES if program.max_ram is None else max(arena.size, program.max_ram)
    for at, step in enumerate(steps):
        if isinstance(op := step.op, LinearOp) and has_nibbles(op) and arena.in_use[op] + op.weights.size <= room:
            changed = [*steps[:at], write_call(op, step.kernel.name, unpacks_once=True), *steps[at + 1 :]]
            if (planned := _planned(program, changed, holds_inputs=arena.holds_inputs)).size <= room:
                steps, arena = changed, planned
    return steps, arena
