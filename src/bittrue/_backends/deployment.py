"""What a backend gives back: a model that is written, and loaded on its runtime."""

import builtins
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

import onnx_ir as ir

from bittrue._data.samples.inputs import ModelInput
from bittrue._execution.session import Runner
from bittrue._support.arrays import Array, Tensors
from bittrue._writers.c.files import Footprint

# The written file ran on its runtime; code with the same bits ran; or other arithmetic stood in for the runtime.
VerifiedBy = Literal["file", "reference", "estimate"]


@dataclass(frozen=True)
class Kernels:
    """Counts by the runtime's own kernel names. Operators that only move data or handle sizes are left out."""

    layers: int  # convolutions, matrix products and recurrent layers
    integer_layers: int
    integer: dict[str, int]
    float: dict[str, int]
    conversions: int


@dataclass(frozen=True)
class Deployment:
    """The written model, loaded on its runtime."""

    runner: Runner
    runtime: str
    kernels: Kernels
    timed: Callable[[Tensors], Callable[[], object]] | None  # makes the call to time; None for a simulated device
    unfused: Runner | None = None
    timed_float: Callable[[Tensors], Callable[[], object]] | None = None  # where it has a float model of its own
    verified_by: VerifiedBy = field(kw_only=True)


@dataclass(frozen=True)
class Npu:
    """What an NPU's own compiler makes of the written file. Its figures are the compiler's estimates."""

    accelerator: str
    compiler: str
    cpu_operators: dict[str, int]  # those that it leaves to the CPU, by type
    cycles: int | None = None
    sram_bytes: int | None = None
    flash_bytes: int | None = None


@dataclass(frozen=True)
class Portability:
    """Where the written file will run, and what stands in the way."""

    minimum_runtime: str | None = None  # the oldest release that loads it, where that is known
    npu: Npu | None = None
    warnings: tuple[str, ...] = ()


@dataclass(frozen=True)
class MemoryUse:
    """On a device, without the code."""

    flash_bytes: int
    ram_bytes: int


@dataclass(frozen=True)
class Artifact:
    """The written model."""

    bytes: int
    deploy: Callable[[], Deployment]
    footprint: Callable[[], Footprint | None] = lambda: None
    portability: Callable[[], Portability] = Portability
    graph: Callable[[], ir.Model] | None = None  # reads an ONNX file back
    tflite: builtins.bytes | None = None
    warnings: tuple[str, ...] = ()


@dataclass(frozen=True)
class CompiledRun:
    """What came of building the written source code and running it."""

    runtime: str | None  # None unless it ran, and gave the bits that were verified
    verified_by: VerifiedBy
    footprint: Footprint
    warnings: tuple[str, ...] = ()


@dataclass(frozen=True)
class Runnable:
    """A model for `run`, with its own types at the edges."""

    inputs: list[ModelInput]
    outputs: list[str]
    run: Callable[[Mapping[str, Array]], dict[str, Any]]
    present: Callable[[Tensors], Tensors] = dict  # gives outputs the axes of the written model
