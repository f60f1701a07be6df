"""Estimate a Cortex-M4's cycles, from the instructions that QEMU ran and the timings in Arm's reference manual.

Memory is taken to have no wait states, and accesses to be aligned.
"""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise

_REFILL = 2  # of the pipeline after a branch; the manual gives 1 to 3
_LISTED = re.compile(r"^ *([0-9a-f]+):\t([0-9a-f ]+)\t(\S+)\t?(.*)$", re.MULTILINE)
_TRANSLATED = re.compile(r"0x([0-9a-f]{8}):")
_ENTERED = re.compile(r"Trace \d+: \S+ \[[0-9a-f]+/([0-9a-f]+)/.*\] (\S*)")
_OF_THE_MODEL = ("step", "rows", "net_run", "mem", "__aeabi", "clamp", "scale_", "shift_", "high_", "gate_")

Instruction = tuple[int, str, str]  # its bytes, its mnemonic and its operands


def cycles_per_instruction(listing: str, log: Iterable[str]) -> float | None:
    """`listing` is from objdump, and `log` from QEMU's `-d in_asm,exec,nochain`. None if the log cannot be read."""
    listed = {
        int(at, 16): (len(raw.replace(" ", "")) // 2, mnemonic, operands)
        for at, raw, mnemonic, operands in _LISTED.findall(listing)
    }
    blocks: dict[int, list[int]] = {}
    moves = Counter(pair for pair in pairwise(_entered_blocks(log, blocks)) if pair[0] is not None)
    cycles = count = 0
    for (start, following), times in moves.items():
        if start in blocks and all(at in listed for at in blocks[start]):
            instructions = [listed[at] for at in blocks[start]]
            is_taken = following != blocks[start][-1] + instructions[-1][0]
            cycles += times * (block_cycles(instructions) + _REFILL * is_taken)
            count += times * len(instructions)
    return cycles / count if count else None


def _entered_blocks(log: Iterable[str], blocks: dict[int, list[int]]) -> Iterator[int | None]:
    """Each block's address, or None for one outside the model. It fills `blocks` with their instructions' addresses."""
    translated: list[int] = []
    for line in log:
        if entered := _ENTERED.match(line):
            if translated:
                blocks[translated[0]], translated = translated, []
            yield int(entered[1], 16) if entered[2].startswith(_OF_THE_MODEL) else None
        elif found := _TRANSLATED.match(line):
            translated.append(int(found[1], 16))


def block_cycles(instructions: Sequence[Instruction]) -> int:
    total, after_load = 0, False
    for _, mnemonic, operands in instructions:
        is_load = mnemonic.startswith(("ldr", "vldr")) and not mnemonic.startswith("ldrd")
        if mnemonic.startswith(("ldm", "stm", "push", "pop")):
            total += 2 + operands.partition("{")[2].count(",")
        elif mnemonic.startswith(("ldrd", "strd")):
            total += 3
        elif mnemonic.startswith(("sdiv", "udiv", "vdiv")):
            total += 14 if mnemonic[0] == "v" else 7
        else:
            total += 1 + (is_load and not after_load)  # loads in a row overlap
        after_load = is_load
    return total
