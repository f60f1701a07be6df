"""Build the C for a microcontroller, run its self-test in QEMU, and count instructions and bytes."""

import shutil
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from bittrue._backends.device_common.compiled.cores import ARM, CORES, Core, Toolchain
from bittrue._backends.device_common.compiled.cycles import cycles_per_instruction
from bittrue._device.program.program import Program
from bittrue._support.arrays import Tensors
from bittrue._support.errors import InputError
from bittrue._support.process.tools import ToolError, call
from bittrue._writers.c.files import Footprint, LayerFootprint, footprint, write_c
from bittrue._writers.c.output.banner import write_generated
from bittrue._writers.c.output.interface import Interface
from bittrue._writers.c.output.self_test import self_test
from bittrue._writers.c.steps import write_steps

_BOARD_BYTES = 15 << 20  # the rest of its 16 MB is for the code and the stack
_LOOP_INSTRUCTIONS = 2_000_000
_MOST_TRACED = 30_000_000  # instructions, whose log then has about 100 MB
_HOOKS = """void before_layer(void), after_layer(int index);
#define NET_BEFORE_LAYER(index, name) before_layer()
#define NET_AFTER_LAYER(index, name) after_layer(index)
"""


def missing_tools(tools: Toolchain = ARM) -> list[str]:
    return [tool for tool in (tools.compiler, f"{tools.prefix}nm", tools.emulator) if not shutil.which(tool)]


def check_core(cpu: str) -> None:
    if cpu not in CORES:
        raise InputError(f"There is no core {cpu!r} for --cpu. Choose one of {', '.join(CORES)}.")
    if missing := missing_tools(CORES[cpu].tools):
        raise InputError(f"--cpu needs {' and '.join(missing)} on the PATH. {CORES[cpu].tools.install}")


def emulate(
    program: Program, examples: Sequence[Tensors], cpu: str, folder: Path, flags: Sequence[str] = ()
) -> tuple[int, Footprint]:
    """Return the number of output values that differ from the executor's, and the cost of the first example."""
    core, planned = CORES[cpu], footprint(program)
    vectors = (len(examples) + 2) * sum(port.tensor.nbytes for port in (*program.inputs, *program.outputs))
    if planned.flash_bytes + planned.arena_bytes + vectors > _BOARD_BYTES:
        raise InputError("The model and its test inputs do not fit the 16 MB of the emulated board. Drop --cpu.")
    _compile(program, examples, cpu, folder, flags)
    printed = _link_and_run(cpu, folder, _LOOP_INSTRUCTIONS, *core.tools.options.split())
    wrong, stack, idle, loop, *ticks = (int(line) for line in printed.splitlines() if line.isdigit())
    instructions = [max(round((one - idle) * _LOOP_INSTRUCTIONS / (loop - idle)), 0) for one in ticks]
    return wrong, _measured(program, replace(planned, cpu=cpu, stack_bytes=stack), instructions, _symbols(core, folder))


def with_cycles(program: Program, measured: Footprint, folder: Path) -> Footprint:
    """Trace one more inference, in the folder that `emulate` has built in."""
    cpu, instructions = measured.cpu or "", measured.instructions or 0
    if not CORES[cpu].has_timings or instructions > _MOST_TRACED:
        return measured
    write_generated(folder / "net_test.c", self_test(Interface(program, "net"), (), has_main=False))
    _link_and_run(cpu, folder, 0, "-d", "in_asm,exec,nochain", "-D", "trace.log")
    with (folder / "trace.log").open(errors="replace") as log:
        ratio = cycles_per_instruction(call(folder, f"{CORES[cpu].tools.prefix}objdump", "-d", "net.elf"), log)
    return replace(measured, cycles=None if ratio is None else round(ratio * instructions))


def compiled_code_bytes(program: Program, cpu: str) -> int:
    with tempfile.TemporaryDirectory(prefix="bittrue-") as folder:
        _compile(program, (), cpu, Path(folder), ())
        return sum(size for _, is_code, size in _symbols(CORES[cpu], Path(folder)) if is_code)


def _compile(program: Program, examples: Sequence[Tensors], cpu: str, folder: Path, flags: Sequence[str]) -> None:
    write_c(program, examples, folder / "net.c")
    (folder / "hooks.h").write_text(_HOOKS)
    _build(cpu, folder, *flags, "-c", "net.c")


def _link_and_run(cpu: str, folder: Path, loop_instructions: int, *options: str) -> str:
    core, tools = CORES[cpu], CORES[cpu].tools
    for name in ("board.c", "board.ld", tools.board_code):
        shutil.copyfile(Path(__file__).with_name(name), folder / name)
    settings = f"-DLOOP_INSTRUCTIONS={loop_instructions}", f'-DBOARD_CODE="{tools.board_code}"'
    link = ["-nostartfiles", f"-Wl,--defsym=boot={core.boot},--defsym=ram={core.ram}", "-T", "board.ld"]
    _build(cpu, folder, *settings, *link, "board.c", "net_test.c", "net.o", *tools.linking.split(), "-o", "net.elf")
    machine = ["-M", core.board, "-display", "none", "-nodefaults", "-nic", "none", "-semihosting"]
    return call(folder, tools.emulator, *machine, *options, "-kernel", "net.elf")


def _build(cpu: str, folder: Path, *arguments: str) -> None:
    core, tools = CORES[cpu], CORES[cpu].tools
    flags = ["-O2", *tools.flags.split(), *core.flags.split(), "-DNET_NO_MAIN", '-DNET_CONFIG="hooks.h"']
    try:
        call(folder, tools.compiler, *flags, *arguments)
    except ToolError as error:
        raise InputError(f"Cannot build for {cpu}, which takes GCC 10 or later. {tools.install}\n{error}") from error


def _symbols(core: Core, folder: Path) -> list[tuple[str, bool, int]]:
    """Each one's name, whether it is code, and its bytes."""
    rows = [line.split() for line in call(folder, f"{core.tools.prefix}nm", "--print-size", "net.o").splitlines()]
    return [(row[3].split(".")[0], row[2].lower() == "t", int(row[1], 16)) for row in rows if len(row) == 4]


def _measured(
    program: Program, planned: Footprint, instructions: Sequence[int], symbols: Sequence[tuple[str, bool, int]]
) -> Footprint:
    (steps, arena), layers = write_steps(program), []
    for step, count in zip(steps, instructions, strict=True):
        kernels = {part.kernel.name for part in step.with_parts()}
        own = [(is_code, size) for name, is_code, size in symbols if name.partition("_")[0] in kernels]
        code, flash = (sum(size for is_code, size in own if is_code == wanted) for wanted in (True, False))
        layers.append(LayerFootprint(step.op.name, step.op.label, count, code, flash, arena.in_use[step.op]))
    return replace(
        planned,
        flash_bytes=sum(size for _, is_code, size in symbols if not is_code),
        code_bytes=sum(size for _, is_code, size in symbols if is_code),
        instructions=sum(instructions),
        layers=tuple(layers),
    )
