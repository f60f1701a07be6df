"""The memory planner: give each tensor an offset in one arena, by its lifetime."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from bittrue._device.program.operation import Op, Reshape, Tensor
from bittrue._device.program.program import Program

ALIGNMENT = 8


@dataclass(frozen=True)
class MemoryNeeds:
    """The memory that an operation's code needs, in bytes."""

    scratch: int = 0
    lead: int | None = None  # the output may overlap the first input, if it starts at least this far before it


@dataclass(frozen=True)
class Arena:
    """Inputs and outputs have offsets too, though the caller may keep them elsewhere. Variables share no memory."""

    size: int
    offsets: dict[Tensor, int]
    scratch: dict[Op, int]
    ports: dict[Tensor, Tensor]  # the input or output that a tensor is, or is a reshape of
    in_use: dict[Op, int]  # the bytes that hold something while it runs
    holds_inputs: bool = True


@dataclass(eq=False)
class _Buffer:
    size: int
    first: int
    last: int
    leads: dict["_Buffer", int] = field(default_factory=dict)  # over the buffer that it may overlap


def plan_arena(program: Program, needs: Mapping[Op, MemoryNeeds], *, holds_inputs: bool = True) -> Arena:
    buffers, ports = _buffers(program, needs)
    for port in () if holds_inputs else program.inputs:
        buffers[port.tensor].size = 0
        for buffer in buffers.values():
            buffer.leads.pop(buffers[port.tensor], None)
    scratch = {
        op: _Buffer(_aligned(needs[op].scratch), at, at) for at, op in enumerate(program.ops) if needs[op].scratch
    }
    every = sorted([*dict.fromkeys(buffers.values()), *scratch.values()], key=lambda buffer: buffer.first)
    orders = [
        sorted(every, key=lambda buffer: -buffer.size),
        sorted(every, key=lambda buffer: (-buffer.size, -buffer.first)),
        sorted(every, key=lambda buffer: -buffer.size * (buffer.last - buffer.first + 1)),
        [*dict.fromkeys(buffers.values()), *scratch.values()],
        [*reversed(dict.fromkeys(buffers.values())), *scratch.values()],
    ]
    offsets = min((_place(order, downwards=downwards) for order in orders for downwards in (False, True)), key=_end)
    return Arena(
        max(_end(offsets), ALIGNMENT),
        {tensor: offsets[buffer] for tensor, buffer in buffers.items()},
        {op: offsets[buffer] for op, buffer in scratch.items()},
        ports,
        {op: _covered(offsets, at) for at, op in enumerate(program.ops)},
        holds_inputs,
    )


def _buffers(program: Program, needs: Mapping[Op, MemoryNeeds]) -> tuple[dict[Tensor, _Buffer], dict[Tensor, Tensor]]:
    end, outputs = len(program.ops), {port.tensor for port in program.outputs}
    last_read = dict.fromkeys(outputs, end)
    for at, op in reversed(list(enumerate(program.ops))):
        for tensor in op.inputs:
            last_read.setdefault(tensor, at)
        if isinstance(op, Reshape):  # what reads the result reads the same memory
            last_read[op.inputs[0]] = max(last_read[op.inputs[0]], last_read[op.output])
    inputs = [port.tensor for port in program.inputs]
    buffers = {tensor: _Buffer(_aligned(tensor.nbytes), -1, last_read.get(tensor, -1)) for tensor in inputs}
    buffers |= {tensor: _Buffer(_aligned(tensor.nbytes), -1, end) for tensor in program.variables}
    origins, named = {tensor: tensor for tensor in buffers}, {tensor: tensor for tensor in inputs}
    for at, op in enumerate(program.ops):
        ending = [tensor for tensor in op.inputs if tensor.codes is None and buffers[tensor].last == at]
        for result in op.outputs:
            spare = [tensor for tensor in ending if (tensor.shape, tensor.nbytes) == (result.shape, result.nbytes)]
            origins[result], buffer = result, _Buffer(_aligned(result.nbytes), at, at)
            is_view = isinstance(op, Reshape) and op.inputs[0].codes is None
            if is_view and not (result in outputs and origins[op.inputs[0]] in named):
                origins[result], buffer = origins[op.inputs[0]], buffers[op.inputs[0]]
            elif op.in_place and spare and result is op.outputs[0]:
                buffer = buffers[spare[0]]
            elif (lead := needs[op].lead) is not None and op.inputs[0] in ending:
                buffer.leads[buffers[op.inputs[0]]] = _aligned(lead)
            buffer.last = max(buffer.last, last_read.get(result, at))
            buffers[result] = buffer
            if result in outputs:
                named[origins[result]] = result
    return buffers, {tensor: named[origin] for tensor, origin in origins.items() if origin in named}


def _aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


def _place(buffers: Iterable[_Buffer], *, downwards: bool) -> dict[_Buffer, int]:
    """Greedily give each buffer the lowest offset that grows the arena least. It may also grow `downwards`."""
    offsets: dict[_Buffer, int] = {}
    bottom = top = 0
    for buffer in buffers:
        barred = [  # it may not start strictly between these
            (start - buffer.leads.get(other, buffer.size), start + other.leads.get(buffer, other.size))
            for other, start in offsets.items()
            if other.first <= buffer.last and buffer.first <= other.last
        ]
        starts = {bottom, *(edge for edges in barred for edge in edges if downwards or edge >= 0)}
        offsets[buffer] = min(
            (start for start in starts if not any(low < start < high for low, high in barred)),
            key=lambda start: (max(top, start + buffer.size) - min(bottom, start), start),
        )
        bottom, top = min(bottom, offsets[buffer]), max(top, offsets[buffer] + buffer.size)
    return {buffer: offset - bottom for buffer, offset in offsets.items()}


def _covered(offsets: dict[_Buffer, int], at: int) -> int:
    total = reached = 0
    for start, size in sorted((start, one.size) for one, start in offsets.items() if one.first <= at <= one.last):
        total += max(start + size - max(start, reached), 0)
        reached = max(reached, start + size)
    return total


def _end(offsets: dict[_Buffer, int]) -> int:
    return max((offset + buffer.size for buffer, offset in offsets.items()), default=0)
