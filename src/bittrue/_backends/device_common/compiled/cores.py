"""The cores that `--cpu` accepts, with their compilers and the QEMU boards that emulate them."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Toolchain:
    prefix: str  # of gcc, nm and objdump
    emulator: str
    board_code: str  # the file that starts the board, and counts
    flags: str
    linking: str
    options: str  # of the emulator
    install: str

    @property
    def compiler(self) -> str:
        return f"{self.prefix}gcc"


ARM = Toolchain(
    "arm-none-eabi-",
    "qemu-system-arm",
    "cortex_m.h",
    "-mthumb",
    "",
    "-icount shift=6",
    "On Debian or Ubuntu: sudo apt install gcc-arm-none-eabi libnewlib-arm-none-eabi qemu-system-arm. "
    "On macOS: brew install qemu && brew install --cask gcc-arm-embedded.",
)
RISC_V = Toolchain(
    "riscv64-unknown-elf-",
    "qemu-system-riscv32",
    "risc_v.h",
    "-ffreestanding -mcmodel=medany -msmall-data-limit=0",
    "-nostdlib -lgcc",
    "-icount shift=0 -bios none",
    "On Debian or Ubuntu: sudo apt install gcc-riscv64-unknown-elf qemu-system-misc.",
)


@dataclass(frozen=True)
class Core:
    flags: str  # for the compiler
    board: str
    ram: int = 0x21000000  # the address of the board's 16 MB
    boot: int = 0
    tools: Toolchain = ARM
    has_timings: bool = False  # whether `cycles.py` knows it


CORES = {
    "cortex-m0": Core("-mcpu=cortex-m0", "mps2-an385"),
    "cortex-m0plus": Core("-mcpu=cortex-m0plus", "mps2-an385"),
    "cortex-m3": Core("-mcpu=cortex-m3", "mps2-an385"),
    "cortex-m4": Core("-mcpu=cortex-m4 -mfloat-abi=hard -mfpu=fpv4-sp-d16", "mps2-an386", has_timings=True),
    "cortex-m7": Core("-mcpu=cortex-m7 -mfloat-abi=hard -mfpu=fpv5-d16", "mps2-an500", 0x60000000),
    "cortex-m33": Core("-mcpu=cortex-m33 -mfloat-abi=hard -mfpu=fpv5-sp-d16", "mps2-an505", 0x80000000, 0x10000000),
    "cortex-m55": Core("-mcpu=cortex-m55 -mfloat-abi=hard", "mps3-an547", 0x60000000),
    # Named by its architecture, since GCC knows the core only from 12.3 on.
    "cortex-m85": Core("-march=armv8.1-m.main+mve.fp+fp.dp -mfloat-abi=hard", "mps3-an547", 0x60000000),
    "rv32imac": Core("-march=rv32imac -mabi=ilp32", "virt", 0x80001000, 0x80000000, RISC_V),
}
