"""The interface of an output file format, and the value that says which format a run writes."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

import onnx_ir as ir

from bittrue._backends.deployment import Artifact, CompiledRun, MemoryUse
from bittrue._data.samples.samples import Samples
from bittrue._plan.plan import State
from bittrue._plan.recipe import DeviceSettings
from bittrue._plan.target import Target


class FileFormat(ABC):
    """How one kind of output file is checked, written, measured and verified."""

    name: ClassVar[str]  # the suffix without its dot, as in the recipe's `file_format`
    payload: ClassVar[str]  # the format whose size and verification it shares: a .cc file embeds a .tflite file
    is_compiled: ClassVar[bool] = False  # whether it is source code that Bittrue can compile and run

    @property
    def is_available(self) -> bool:
        """Whether the packages that writing it takes are installed."""
        return True

    @abstractmethod
    def check_path(self, path: Path, protected: Iterable[Path]) -> None:
        """Refuse an output path for reasons of this format. No file in `protected` may be replaced."""

    @abstractmethod
    def write(self, state: State, path: Path) -> None:
        """Write the file and its side files."""

    def side_files(self, path: Path, device: DeviceSettings, model: Callable[[], ir.Model]) -> Sequence[Path]:
        """The other files that writing `path` would replace."""
        return ()

    def owns(self, side_file: Path, path: Path, device: DeviceSettings) -> bool:
        """Whether an existing side file is from an earlier export to `path`, and was not edited since."""
        return False

    @abstractmethod
    def build(self, state: State) -> AbstractContextManager[Artifact]:
        """Write a temporary copy of the model, to measure and verify inside the `with` block."""

    def compile_and_run(self, state: State, samples: Samples | None, cpu: str | None) -> CompiledRun | None:
        """Verify source code on this machine, or on an emulated `cpu`. None if nothing was compiled."""
        return None

    def code_bytes(self, state: State, cpu: str | None) -> int:
        """Of source code that is compiled for `cpu`. Zero where that is not known."""
        return 0

    def memory_use(self, state: State) -> MemoryUse:
        """Flash and RAM on a device. Only the formats of targets that take budgets have it."""
        raise NotImplementedError


@dataclass(frozen=True)
class OutputSpec:
    """What a run will write. `Backend.output_spec` makes it from the recipe, into which the flags are merged.

    The two formats are the same if the recipe names one. In Python the path may come only after the run. A target with
    several formats is then sized as its first, and its budgets are for its source code, which is verified as well.
    """

    target: Target
    device: DeviceSettings  # with the budgets
    file_format: FileFormat
    budget_format: FileFormat

    @property
    def has_budget(self) -> bool:
        return self.device.max_flash is not None or self.device.max_ram is not None
