"""Clean up after lowering: remove dead operations, and no-op or consecutive reshapes."""

from collections import Counter
from dataclasses import replace

from bittrue._device.program.operation import Op, Reshape, Tensor
from bittrue._device.program.program import Program


def tidy(program: Program) -> Program:
    outputs = [port.tensor for port in program.outputs]
    origins: dict[Tensor, Tensor] = {}
    renamed: dict[Tensor, Tensor] = {}
    for op in program.ops:
        if isinstance(op, Reshape):
            origin = origins[op.output] = origins.get(op.inputs[0], op.inputs[0])
            if origin.shape == op.output.shape and op.output not in outputs:
                renamed[op.output] = origin

    # An output replaces the tensor that it aliases, unless that is an input, a constant or aliased twice.
    namings = [(origins[tensor], tensor) for tensor in outputs if origins[tensor].shape == tensor.shape]
    claims = Counter([*(origin for origin, _ in namings), *(port.tensor for port in program.inputs)])
    promoted = {origin: tensor for origin, tensor in namings if claims[origin] == 1 and origin.codes is None}

    def final(tensor: Tensor) -> Tensor:
        tensor = renamed.get(tensor, tensor)
        return promoted.get(tensor, tensor)

    needed, ops = set(outputs), list[Op]()
    for op in reversed(program.ops):
        results = tuple(map(final, op.outputs))
        idle = isinstance(op, Reshape) and final(origins[op.output]) is final(op.output)
        if op.variables or (needed.intersection(results) and not idle):
            inputs = (origins[op.output],) if isinstance(op, Reshape) else op.inputs
            ops.append(replace(op, inputs=tuple(map(final, inputs)), outputs=results))
            needed.update(ops[-1].inputs)
    return replace(program, ops=tuple(reversed(ops)))
