"""Build the C for a Cortex-M, run its self-test in QEMU, and count instructions and bytes."""

import shutil
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from bittrue._backends.device_common.compiled.cores import CORES
from bittrue._backends.device_common.compiled.tools import ToolError, call
from bittrue._device.program.program import Program
from bittrue._support.arrays import Tensors
from bittrue._support.errors import InputError
from bittrue._writers.c.files import Footprint, LayerFootprint, footprint, write_c
from bittrue._writers.c.steps import write_steps

COMPILER, EMULATOR, _SYMBOL_LISTER = "arm-none-eabi-gcc", "qemu-system-arm", "arm-none-eabi-nm"
_INSTALL = (
    "On Debian or Ubuntu: sudo apt install gcc-arm-none-eabi libnewlib-arm-none-eabi qemu-system-arm. "
    "On macOS: brew install qemu && brew install --cask gcc-arm-embedded."
)
_BOARD_BYTES = 15 << 20  # the rest of its 16 MB is for the code and the stack
_LOOP_INSTRUCTIONS = 2_000_000
_HOOKS = """void before_layer(void), after_layer(int index);
#define NET_BEFORE_LAYER(index, name) before_layer()
#define NET_AFTER_LAYER(index, name) after_layer(index)
"""


def missing_tools() -> list[str]:
    return [tool for tool in (COMPILER, _SYMBOL_LISTER, EMULATOR) if not shutil.which(tool)]


def check_core(cpu: str) -> None:
    if cpu not in CORES:
        raise InputError(f"There is no core {cpu!r} for --cpu. Choose one of {', '.join(CORES)}.")
    if missing := missing_tools():
        raise InputError(f"--cpu needs {' and '.join(missing)} on the PATH. {_INSTALL}")


def emulate(
    program: Program, examples: Sequence[Tensors], cpu: str, folder: Path, flags: Sequence[str] = ()
) -> tuple[int, Footprint]:
    """Return the number of output values that differ from the executor's, and the cost of the first example."""
    core, planned = CORES[cpu], footprint(program)
    vectors = (len(examples) + 2) * sum(port.tensor.nbytes for port in (*program.inputs, *program.outputs))
    if planned.flash_bytes + planned.arena_bytes + vectors > _BOARD_BYTES:
        raise InputError("The model and its test inputs do not fit the 16 MB of the emulated board. Drop --cpu.")
    write_c(program, examples, folder / "net.c")
    (folder / "hooks.h").write_text(_HOOKS)
    for name in ("board.c", "board.ld"):
        shutil.copyfile(Path(__file__).with_name(name), folder / name)
    build = [COMPILER, "-O2", "-mthumb", *core.flags.split(), "-DNET_NO_MAIN", '-DNET_CONFIG="hooks.h"']
    try:
        call(folder, *build, *flags, "-c", "net.c")
        places = f"-Wl,--defsym=boot={core.boot},--defsym=ram={core.ram}"
        link = ["-nostartfiles", places, "-T", "board.ld", "board.c", "net_test.c", "net.o", "-o", "net.elf"]
        call(folder, *build, f"-DLOOP_INSTRUCTIONS={_LOOP_INSTRUCTIONS}", *link)
    except ToolError as error:
        raise InputError(
            f"Cannot build for {cpu}, which takes GCC 10 or later with newlib. {_INSTALL}\n{error}"
        ) from error
    machine = ["-M", core.board, "-display", "none", "-nodefaults", "-nic", "none", "-semihosting"]
    printed = call(folder, EMULATOR, *machine, "-icount", "shift=6", "-kernel", "net.elf")
    wrong, stack, idle, loop, *ticks = (int(line) for line in printed.splitlines() if line.isdigit())
    instructions = [max(round((one - idle) * _LOOP_INSTRUCTIONS / (loop - idle)), 0) for one in ticks]
    return wrong, _measured(program, replace(planned, cpu=cpu, stack_bytes=stack), instructions, folder)


def _measured(program: Program, planned: Footprint, instructions: Sequence[int], folder: Path) -> Footprint:
    rows = [line.split() for line in call(folder, _SYMBOL_LISTER, "--print-size", "net.o").splitlines()]
    symbols = [(row[3].split(".")[0], row[2].lower() == "t", int(row[1], 16)) for row in rows if len(row) == 4]
    (steps, arena), layers = write_steps(program), []
    for step, count in zip(steps, instructions, strict=True):
        code = sum(size for name, _, size in symbols if name == step.kernel.name)
        flash = sum(size for name, _, size in symbols if name in step.kernel.constants)
        layers.append(LayerFootprint(step.op.name, step.op.label, count, code, flash, arena.in_use[step.op]))
    return replace(
        planned,
        flash_bytes=sum(size for _, is_code, size in symbols if not is_code),
        code_bytes=sum(size for _, is_code, size in symbols if is_code),
        instructions=sum(instructions),
        layers=tuple(layers),
    )
