"""Build the C for this machine, and run its self-test."""

import os
import re
import shutil
from collections.abc import Sequence
from pathlib import Path

from bittrue._device.program.program import Program
from bittrue._support.arrays import Tensors
from bittrue._support.process.tools import call
from bittrue._writers.c.files import write_c

_MAIN = """#include <stdio.h>
long net_self_test(void);
int main(void) { return printf("%ld values differ\\n", net_self_test()) < 0; }
"""


def host_compiler() -> str | None:
    """The path of the C compiler. BITTRUE_CC overrides it, and an empty BITTRUE_CC means none."""
    names = [os.environ["BITTRUE_CC"]] if "BITTRUE_CC" in os.environ else ["cc", "gcc", "clang"]
    return next((str(Path(path).absolute()) for name in names if name and (path := shutil.which(name))), None)


def run_on_host(program: Program, examples: Sequence[Tensors], compiler: str, folder: Path) -> int:
    """The number of output values that differ from the executor's."""
    write_c(program, examples, folder / "net.c")
    (folder / "main.c").write_text(_MAIN)
    call(folder, compiler, "-std=c99", "-O1", "-DNET_NO_MAIN", "net.c", "net_test.c", "main.c", "-o", "net.exe")
    return int(re.findall(r"(\d+) values differ", call(folder, str(folder / "net.exe")))[0])
