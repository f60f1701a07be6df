"""The part of a device back end that lowers a state to a program, and runs it."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import onnx_ir as ir

from bittrue._backends.deployment import Deployment, Kernels, Runnable, Timed
from bittrue._backends.device_common.layer_formats import layer_formats
from bittrue._backends.device_common.runner import Device
from bittrue._backends.device_common.warnings import device_warnings
from bittrue._backends.litert.interpreter import Interpreter, litert_name
from bittrue._device.float_ops import lower_float
from bittrue._device.float_ops.builder import Builtin
from bittrue._device.program.arithmetic import Arithmetic
from bittrue._device.program.lowering import lower_program
from bittrue._device.program.program import Program
from bittrue._device.program.support import unsupported_nodes
from bittrue._plan.plan import State
from bittrue._plan.target import Target
from bittrue._readers.source import SourceModel
from bittrue._support.errors import InputError
from bittrue._writers.tflite import tflite_bytes
from bittrue._writers.tflite.flatbuffer import TfliteDialect


class DeviceRuntime:
    """Runs programs on Bittrue's executor. Subclasses run them on a real interpreter."""

    tflite_dialect = TfliteDialect()
    # The guard runs each sample many times, and the executor is NumPy. The MLPerf Tiny models have 0.3 to 13 million.
    max_guard_macs: float = 20_000_000

    def __init__(self, target: Target, arithmetic: Arithmetic) -> None:
        self.target, self.arithmetic = target, arithmetic

    def require(self) -> None:
        """Raise `InputError` if the runtime's package is missing."""

    def unsupported_nodes(self, model: ir.Model) -> dict[ir.Node, str]:
        return unsupported_nodes(model, self.target, self.arithmetic)

    def program(self, state: State) -> Program:
        return lower_program(state, self.arithmetic, lower_float)

    def tflite(self, program: Program, state: State) -> bytes:
        if program.has_front_end:
            raise InputError("The model has a front end in fixed point, which only C computes. Write a .c file.")
        return tflite_bytes(program, state.model, self.tflite_dialect)

    def load(self, program: Program, state: State) -> Device:
        return self._load_stand_in(program, state)

    def deploy(self, program: Program, state: State) -> Deployment:
        device = self._load_stand_in(program, state)
        if _has_float_kernels(program):
            return Deployment(device, litert_name(), device.kernels(), None, verified_by="estimate")
        return Deployment(device, "Bittrue's bit-true executor", device.kernels(), None, verified_by="reference")

    def _load_stand_in(self, program: Program, state: State) -> Device:
        """The executor, or LiteRT for a program with float kernels, which the executor lacks."""
        if _has_float_kernels(program):
            return Device(program, Interpreter(self.tflite(program, state), *program.port_names))
        return Device(program)

    def estimated_seconds(self, state: State) -> float | None:
        return None

    def timed_in_float(self, in_float: Callable[[], State]) -> Timed | None:
        return None

    def warnings(self, program: Program, state: State) -> Iterator[str]:
        return device_warnings(program, state)

    def layer_formats(self, state: State) -> list[dict[str, Any]]:
        q_formats = bool(self.target.demands.get("activations.power_of_two"))
        return layer_formats(self.program(state), q_formats=q_formats)

    def claims(self, path: Path) -> bool:
        return False

    def open_file(self, path: Path) -> Runnable:
        raise NotImplementedError

    def deploy_file(self, source: SourceModel, planned: Kernels) -> Deployment:
        raise NotImplementedError


def _has_float_kernels(program: Program) -> bool:
    return any(isinstance(op, Builtin) for op in program.ops)
