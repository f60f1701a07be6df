"""The values that a back end returns: a written model, and that model loaded on its runtime."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from bittrue._backends.cost_model import KernelCall
from bittrue._data.samples.inputs import ModelInput
from bittrue._execution.session import Runner
from bittrue._support.arrays import Array, Tensors
from bittrue._writers.c.files import Footprint

# file: the written file ran on its runtime. reference: bit-identical code ran. estimate: other arithmetic ran.
VerifiedBy = Literal["file", "reference", "estimate"]
Timed = Callable[[Tensors], Callable[[], object]]  # makes the call to time


@dataclass(frozen=True)
class Kernels:
    """Counts by the runtime's own kernel names. Operators that only move data or handle sizes are left out."""

    layers: int  # convolutions, matrix products and recurrent layers
    integer_layers: int
    integer: dict[str, int]
    float: dict[str, int]
    conversions: int


@dataclass(frozen=True)
class PhaseSpeed:
    tokens: int  # of the prompt in prefill, and of the cache in decoding
    float_ms: float
    quantized_ms: float
    speedup: float


@dataclass(frozen=True)
class Deployment:
    """The written model, loaded on its runtime."""

    runner: Runner
    runtime: str
    kernels: Kernels
    timed: Timed | None  # None for a simulated device
    unfused: Runner | None = None
    timed_float: Timed | None = None  # the float model on the same runtime
    profile: Callable[[Tensors], list[KernelCall]] | None = None
    # A decoder's prefill and decoding by the runtime's own benchmark, beside those of the given float file.
    benchmark: Callable[[Path], tuple[PhaseSpeed, PhaseSpeed]] | None = None
    verified_by: VerifiedBy = field(kw_only=True)


@dataclass(frozen=True)
class Npu:
    """The NPU compiler's report on the written file. Its figures are estimates."""

    accelerator: str
    compiler: str
    cpu_operators: dict[str, int]  # those that it leaves to the CPU, by type
    cycles: int | None = None
    sram_bytes: int | None = None
    flash_bytes: int | None = None


@dataclass(frozen=True)
class Portability:
    """Which runtimes and NPUs accept the written file."""

    minimum_runtime: str | None = None  # the oldest release that loads it, where that is known
    npu: Npu | None = None
    warnings: tuple[str, ...] = ()
    contrib_operators: Sequence[str] = ()  # ONNX Runtime's own, which other runtimes lack
    integer_providers: Callable[[Kernels], list[str]] = lambda _: []


@dataclass(frozen=True)
class MemoryUse:
    """A model's memory on a device, not counting code."""

    flash_bytes: int
    ram_bytes: int


@dataclass(frozen=True)
class Layout:
    """An input or output of a device's file."""

    name: str
    dtype: str
    shape: list[int]
    axes: list[int]  # for each of its axes, that of the float model
    transposed: bool  # whether that changes the order of its values


@dataclass(frozen=True)
class Artifact:
    """A written model. The callables do their work only when it is needed."""

    bytes: int
    deploy: Callable[[], Deployment]
    footprint: Callable[[], Footprint | None] = lambda: None
    portability: Callable[[], Portability] = Portability
    weight_share: Callable[[], float] | None = None  # of integer weights; None means: count them in the QDQ graph
    payload: str = "onnx"  # the format that `deploy` loads
    warnings: tuple[str, ...] = ()
    layouts: Sequence[Layout] = ()  # where they can differ from the float model's


@dataclass(frozen=True)
class CompiledRun:
    """The result of compiling the written C and running its self-test."""

    runtime: str | None  # None unless it ran, and gave the bits that were verified
    verified_by: VerifiedBy
    footprint: Footprint
    warnings: tuple[str, ...] = ()


@dataclass(frozen=True)
class Runnable:
    """A model loaded for `bittrue.run`. It takes and returns the file's own input and output types."""

    inputs: list[ModelInput]
    outputs: list[str]
    run: Callable[[Mapping[str, Array]], dict[str, Any]]
    present: Callable[[Tensors], Tensors] = dict  # transposes outputs to the written model's layout
