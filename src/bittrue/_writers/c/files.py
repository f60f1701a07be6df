"""Write the source, the header and the self-test, and count the memory that they take."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from bittrue._device.program.program import Program
from bittrue._support.arrays import Tensors
from bittrue._support.errors import InputError
from bittrue._writers.c.composite.row_schedule import Rows
from bittrue._writers.c.constants import constant_bytes
from bittrue._writers.c.output.banner import write_generated
from bittrue._writers.c.output.entry_points import extra_entry_points
from bittrue._writers.c.output.header import header
from bittrue._writers.c.output.interface import Interface
from bittrue._writers.c.output.library_files import library_files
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
    """The model's cost as C. The fields from `cpu` to `cycles` are measured on an emulated core, if one is named."""

    flash_bytes: int  # weights, biases and tables; the code comes on top
    arena_bytes: int
    ram_bytes: int  # with the inputs and outputs, which have their places in the arena
    macs: int
    cpu: str | None = None
    instructions: int | None = None  # of one inference
    code_bytes: int | None = None
    stack_bytes: int | None = None
    layers: tuple[LayerFootprint, ...] = ()
    cycles: int | None = None  # an estimate
    by_rows: int = 0  # how many of the first operations run row by row
    holds_input: bool = True  # whether the arena has a place for it
    slow_layers: tuple[str, ...] = ()  # that only the general loops can compute


def footprint(program: Program) -> Footprint:
    steps, arena = write_steps(program)
    slow = [part.op.name for step in steps for part in step.with_parts() if part.kernel.is_slow]
    by_rows = sum(len(step.op.chain) for step in steps if isinstance(step.op, Rows))
    cost = Footprint(constant_bytes(steps), arena.size, arena.size, program.macs, by_rows=by_rows)
    return replace(cost, holds_input=arena.holds_inputs, slow_layers=tuple(dict.fromkeys(slow)))


def c_side_files(path: Path) -> tuple[Path, Path]:
    """The header and the self-test."""
    return path.with_suffix(".h"), path.with_name(f"{path.stem}_test.c")


def check_c_name(path: Path) -> None:
    if not re.fullmatch(r"[\w .+-]+", path.stem):
        raise InputError(f"Cannot write {path}: C cannot include a header of that name. Use letters, digits and _.")


def write_c(
    program: Program,
    examples: Sequence[Tensors],
    path: Path,
    class_names: Sequence[str] = (),
    *,
    is_library: bool = False,
) -> None:
    """`examples` are inputs for the self-test, as the program takes them."""
    check_c_name(path)
    interface, (steps, arena) = Interface(program.as_loops(), path.stem), write_steps(program)
    extras = extra_entry_points(interface, steps, arena)
    contents = (
        source(interface, steps, arena, extras),
        header(interface, arena, len(steps), class_names, extras),
        self_test(Interface(program, path.stem), examples, has_main=not is_library),
    )
    for file, parts in zip((path, *c_side_files(path)), contents, strict=True):
        write_generated(file, parts)
    for name, text in library_files(path.stem).items() if is_library else ():
        (path.parent / name).parent.mkdir(exist_ok=True)
        (path.parent / name).write_text(text, encoding="utf-8", newline="\n")
