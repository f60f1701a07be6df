"""Write the source, the header and the self-test, and count the memory that they take."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from bittrue._device.program.program import Program
from bittrue._support.arrays import Tensors
from bittrue._support.errors import InputError
from bittrue._writers.c.output.banner import write_generated
from bittrue._writers.c.output.header import header
from bittrue._writers.c.output.interface import Interface
from bittrue._writers.c.output.self_test import self_test
from bittrue._writers.c.output.source import source
from bittrue._writers.c.steps import write_steps


@dataclass(frozen=True)
class LayerFootprint:
    name: str
    operator: str
    instructions: int
    code_bytes: int
    flash_bytes: int
    ram_bytes: int  # of the arena, while it runs


@dataclass(frozen=True)
class Footprint:
    """The model's cost as C. The fields from `cpu` on are measured on an emulated core, if one is asked for."""

    flash_bytes: int  # weights, biases and tables; the code comes on top
    arena_bytes: int
    ram_bytes: int  # with the inputs and outputs, which have their places in the arena
    macs: int
    cpu: str | None = None
    instructions: int | None = None  # of one inference
    code_bytes: int | None = None
    stack_bytes: int | None = None
    layers: tuple[LayerFootprint, ...] = ()


def footprint(program: Program) -> Footprint:
    steps, arena = write_steps(program)
    flash = max(sum(step.constant_bytes(helium=helium) for step in steps) for helium in (False, True))
    return Footprint(flash, arena.size, arena.size, program.macs)


def c_side_files(path: Path) -> tuple[Path, Path]:
    """The header and the self-test."""
    return path.with_suffix(".h"), path.with_name(f"{path.stem}_test.c")


def check_c_name(path: Path) -> None:
    if not re.fullmatch(r"[\w .+-]+", path.stem):
        raise InputError(f"Cannot write {path}: C cannot include a header of that name. Use letters, digits and _.")


def write_c(program: Program, examples: Sequence[Tensors], path: Path, class_names: Sequence[str] = ()) -> None:
    """`examples` are inputs for the self-test, as the program takes them."""
    check_c_name(path)
    interface, (steps, arena) = Interface(program, path.stem), write_steps(program)
    contents = (
        source(interface, steps, arena),
        header(interface, arena, len(steps), class_names),
        self_test(interface, examples),
    )
    for file, parts in zip((path, *c_side_files(path)), contents, strict=True):
        write_generated(file, parts)
