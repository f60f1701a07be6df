"""Run an integer program, on the executor or from its file, through the interface of the user's model."""

from collections import Counter
from collections.abc import Callable, Mapping
from functools import partial
from typing import Protocol

from bittrue._backends.deployment import Kernels
from bittrue._backends.device_common.builtin_layers import builtin_layers
from bittrue._device.float_ops.branches import all_ops
from bittrue._device.float_ops.builder import Builtin
from bittrue._device.program.executor import Executor
from bittrue._device.program.input_stages import Normalize
from bittrue._device.program.program import Program
from bittrue._device.program.unquantized import Dequantize, Quantize
from bittrue._execution.session import RuntimeRefusalError
from bittrue._graph.core.variables import CONTINUES
from bittrue._support.arrays import Array, Tensors, shape_text


class Engine(Protocol):
    """An executor or interpreter. It takes and returns integers in the program's layout, with state per thread."""

    def run(self, feeds: Mapping[str, Array]) -> Tensors: ...

    def reset(self) -> None: ...


class Device:
    def __init__(self, program: Program, engine: Engine | None = None, resized: Program | None = None) -> None:
        """`resized` is the program at other input sizes. An axis that differs there is dynamic."""
        self.shapes = {
            port.name: tuple(
                size if size == other else None for size, other in zip(port.shape, alike.shape, strict=True)
            )
            for port, alike in zip(program.inputs, (resized or program).inputs, strict=True)
        }
        self.program, self._engine = program, engine or Executor(program)
        self.run_integers = self._engine.run
        self._has_variables = bool(program.variables)

    def quantize(self, feeds: Mapping[str, Array]) -> Tensors:
        return {port.name: port.qparams.quantize(feeds[port.name]) for port in self.program.inputs}

    def arrange(self, codes: Mapping[str, Array]) -> Tensors:
        for port in self.program.inputs:
            given, shape = codes[port.name].shape, self.shapes[port.name]
            if len(given) != len(shape) or any(size not in (None, one) for size, one in zip(shape, given, strict=True)):
                raise RuntimeRefusalError(f"the input {port.name!r} is fixed at {shape_text(port.shape)}")
        return {port.name: port.to_device(codes[port.name]) for port in self.program.inputs}

    def run_codes(self, codes: Mapping[str, Array]) -> Tensors:
        """Run on quantized inputs and return quantized outputs, both in the layout of the user's model."""
        if CONTINUES not in codes and self._has_variables:
            self._engine.reset()
        outputs = self.run_integers(self.arrange(codes))
        return {port.name: port.from_device(outputs[port.name]) for port in self.program.outputs}

    def run(self, feeds: Mapping[str, Array]) -> Tensors:
        codes = self.run_codes({**feeds, **self.quantize(feeds)})
        return {port.name: port.tensor.qparams.dequantize(codes[port.name]) for port in self.program.outputs}

    def call(self, feeds: Tensors) -> Callable[[], object]:
        """A function that runs once on inputs that are already converted, for timing."""
        return partial(self.run_integers, self.arrange(self.quantize(feeds)))

    def kernels(self) -> Kernels:
        ops = [op for op in all_ops(self.program) if op.computes and op.label != "DEQUANTIZE"]
        floats = [op for op in ops if isinstance(op, Builtin) and not op.is_hybrid]
        integer, in_float = (Counter(op.label for op in part) for part in (ops, floats))
        others = builtin_layers(self.program)
        # The steps of a recurrent layer share their weights.
        layers = len({(op.name, getattr(op, "weights", op)) for op in self.program.weighted}) + len(others)
        return Kernels(
            layers,
            layers - sum(layer.is_float for layer in others),
            dict((integer - in_float).most_common()),
            dict(in_float.most_common()),
            sum(isinstance(op, Quantize | Normalize | Dequantize) for op in self.program.ops),
        )
