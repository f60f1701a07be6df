"""Place the program's tensors in one block of memory, by when they are needed."""

from collections.abc import Iterable
from dataclasses import dataclass

from bittrue._integer.operation import Reshape, Tensor
from bittrue._integer.program import Program

ALIGNMENT = 8


@dataclass(frozen=True)
class Arena:
    """Inputs and outputs belong to the caller, and a reshape of one lives there too. Variables share with nothing."""

    size: int
    places: dict[Tensor, int | Tensor]  # an offset, or an input or output


@dataclass(eq=False)
class _Buffer:
    size: int
    first: int
    last: int
    port: Tensor | None = None


def plan_arena(source: Program) -> Arena:
    buffers = _buffers(source)
    inner = [buffer for buffer in dict.fromkeys(buffers.values()) if buffer.port is None]
    orders = [
        sorted(inner, key=lambda buffer: -buffer.size),
        sorted(inner, key=lambda buffer: -buffer.size * (buffer.last - buffer.first + 1)),
        inner,
    ]
    offsets = min(map(_first_fit, orders), key=_end)
    return Arena(
        max(_end(offsets), ALIGNMENT), {tensor: buffer.port or offsets[buffer] for tensor, buffer in buffers.items()}
    )


def _buffers(source: Program) -> dict[Tensor, _Buffer]:
    buffers = {port.tensor: _Buffer(0, 0, 0, port.tensor) for port in source.inputs}
    buffers |= {tensor: _Buffer(_aligned_size(tensor), 0, len(source.ops)) for tensor in source.variables}
    outputs = {port.tensor for port in source.outputs}
    last_read: dict[Tensor, int] = {}
    for at, op in reversed(list(enumerate(source.ops))):
        for tensor in op.inputs:
            last_read.setdefault(tensor, at)
        if isinstance(op, Reshape):  # what reads the result reads the same memory
            end = len(source.ops) if op.output in outputs else last_read[op.output]
            last_read[op.inputs[0]] = max(last_read[op.inputs[0]], end)
    for at, op in enumerate(source.ops):
        sources = [(tensor, buffers[tensor]) for tensor in op.inputs if tensor.codes is None]
        for result in op.outputs:
            spare = [
                buffer
                for tensor, buffer in sources
                if buffer.port is None
                and buffer.last == at
                and (tensor.shape, tensor.dtype) == (result.shape, result.dtype)
            ]
            if isinstance(op, Reshape) and not (result in outputs and sources[0][1].port):
                buffer = sources[0][1]
            elif op.in_place and spare and result is op.outputs[0] and result not in outputs:
                buffer = spare[0]
            else:
                buffer = _Buffer(_aligned_size(result), at, at)
            buffer.last = max(buffer.last, last_read.get(result, at))
            buffer.port = result if result in outputs else buffer.port
            buffers[result] = buffer
    return buffers


def _aligned_size(tensor: Tensor) -> int:
    return -(-tensor.nbytes // ALIGNMENT) * ALIGNMENT


def _first_fit(buffers: Iterable[_Buffer]) -> dict[_Buffer, int]:
    offsets: dict[_Buffer, int] = {}
    for buffer in buffers:
        offset = 0
        rivals = [other for other in offsets if other.first <= buffer.last and buffer.first <= other.last]
        for other in sorted(rivals, key=offsets.__getitem__):
            if offset + buffer.size <= offsets[other]:
                break
            offset = max(offset, offsets[other] + other.size)
        offsets[buffer] = offset
    return offsets


def _end(offsets: dict[_Buffer, int]) -> int:
    return max((offset + buffer.size for buffer, offset in offsets.items()), default=0)
