"""Run an integer program exactly, in NumPy."""

import threading
from collections.abc import Mapping

import numpy as np

from bittrue._device.program.operation import Tensor
from bittrue._device.program.program import Program
from bittrue._support.arrays import Array, Tensors


class Executor(threading.local):
    """Keeps the program's variables between calls, separately for each thread."""

    def __init__(self, program: Program) -> None:
        self._program = program
        self.reset()

    def reset(self) -> None:
        self._state: dict[Tensor, Array] = {
            tensor: np.full(tensor.shape, tensor.zero_point, tensor.dtype) for tensor in self._program.variables
        }

    def run(self, feeds: Mapping[str, Array]) -> Tensors:
        """Map quantized inputs to quantized outputs, both in the program's layout."""
        program = self._program
        values = self._state | {port.tensor: feeds[port.name] for port in program.inputs}
        last_reader = {tensor: op for op in program.ops for tensor in op.inputs}
        outputs = {port.tensor for port in program.outputs}
        for op in program.ops:
            op.apply(values)
            for tensor in op.inputs:
                if last_reader[tensor] is op and tensor not in outputs:
                    values.pop(tensor, None)
        return {port.name: values[port.tensor] for port in program.outputs}


def execute(program: Program, feeds: Mapping[str, Array]) -> Tensors:
    """Run once, from the reset state."""
    return Executor(program).run(feeds)
