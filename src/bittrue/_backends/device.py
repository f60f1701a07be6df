"""Run an integer program, on the executor or from its file, through the interface of the user's model."""

from collections import Counter
from collections.abc import Mapping
from typing import Protocol

from bittrue._backends.deployment import Kernels
from bittrue._execution.session import RuntimeRefusalError
from bittrue._graph.variables import CONTINUES
from bittrue._integer.executor import Executor
from bittrue._integer.program import Program
from bittrue._support.arrays import Array, Tensors, shape_text


class Engine(Protocol):
    """Takes and gives codes in the program's own layout. Each thread has variables of its own."""

    def run(self, feeds: Mapping[str, Array]) -> Tensors: ...

    def reset(self) -> None: ...


class Device:
    def __init__(self, program: Program, engine: Engine | None = None) -> None:
        self.program, self._engine = program, engine or Executor(program)
        self.run_integers = self._engine.run
        self._has_variables = bool(program.variables)

    def quantize(self, feeds: Mapping[str, Array]) -> Tensors:
        return {port.name: port.tensor.qparams.quantize(feeds[port.name]) for port in self.program.inputs}

    def arrange(self, codes: Mapping[str, Array]) -> Tensors:
        for port in self.program.inputs:
            if codes[port.name].shape != port.shape:
                raise RuntimeRefusalError(f"the input {port.name!r} is fixed at {shape_text(port.shape)}")
        return {port.name: port.to_device(codes[port.name]) for port in self.program.inputs}

    def run_codes(self, codes: Mapping[str, Array]) -> Tensors:
        """Integers in and out, with the axes of the user's model."""
        if CONTINUES not in codes and self._has_variables:
            self._engine.reset()
        outputs = self.run_integers(self.arrange(codes))
        return {port.name: port.from_device(outputs[port.name]) for port in self.program.outputs}

    def run(self, feeds: Mapping[str, Array]) -> Tensors:
        codes = self.run_codes({**feeds, **self.quantize(feeds)})
        return {port.name: port.tensor.qparams.dequantize(codes[port.name]) for port in self.program.outputs}

    def kernels(self) -> Kernels:
        counts = Counter(op.label for op in self.program.ops if op.computes)
        layers = len(self.program.layers)
        return Kernels(layers, layers, dict(counts.most_common()), {}, 0)
