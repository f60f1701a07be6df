"""The cores that `--cpu` accepts, and the QEMU boards that emulate them."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Core:
    flags: str  # for the compiler
    board: str
    ram: int = 0x21000000  # the address of the board's 16 MB
    boot: int = 0


CORES = {
    "cortex-m0": Core("-mcpu=cortex-m0", "mps2-an385"),
    "cortex-m0plus": Core("-mcpu=cortex-m0plus", "mps2-an385"),
    "cortex-m3": Core("-mcpu=cortex-m3", "mps2-an385"),
    "cortex-m4": Core("-mcpu=cortex-m4 -mfloat-abi=hard -mfpu=fpv4-sp-d16", "mps2-an386"),
    "cortex-m7": Core("-mcpu=cortex-m7 -mfloat-abi=hard -mfpu=fpv5-d16", "mps2-an500", 0x60000000),
    "cortex-m33": Core("-mcpu=cortex-m33 -mfloat-abi=hard -mfpu=fpv5-sp-d16", "mps2-an505", 0x80000000, 0x10000000),
    "cortex-m55": Core("-mcpu=cortex-m55 -mfloat-abi=hard", "mps3-an547", 0x60000000),
    # Named by its architecture, since GCC knows the core only from 12.3 on.
    "cortex-m85": Core("-march=armv8.1-m.main+mve.fp+fp.dp -mfloat-abi=hard", "mps3-an547", 0x60000000),
}
