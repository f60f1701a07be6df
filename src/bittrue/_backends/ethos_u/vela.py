"""Compile a TFLite file with Vela, and read its estimates."""

import csv
import subprocess
import sys
import tempfile
from collections import Counter
from importlib import metadata
from pathlib import Path

from bittrue._backends.deployment import Npu
from bittrue._backends.litert.releases import operator_names
from bittrue._support.errors import InputError, suggest
from bittrue._support.extras import has_module, require

ACCELERATORS = (
    *(f"ethos-u55-{macs}" for macs in (32, 64, 128, 256)),
    *(f"ethos-u65-{macs}" for macs in (256, 512)),
    *(f"ethos-u85-{macs}" for macs in (128, 256, 512, 1024, 2048)),
)
DEFAULT_ACCELERATOR = "ethos-u55-256"  # as in Vela
_MEMORIES = ("dram", "on_chip_flash", "off_chip_flash")  # in which Vela's default systems keep the weights


def is_installed() -> bool:
    return has_module("ethosu")


def check_accelerator(name: str) -> None:
    if name not in ACCELERATORS:
        raise InputError(f"Vela has no accelerator {name!r}. {suggest(name, ACCELERATORS)}")
    require("ethosu.vela", "ethos-u", "Compiling for an accelerator")


def compile_for(accelerator: str, content: bytes) -> tuple[bytes, Npu]:
    """Return the compiled file and Vela's report. Vela runs in a subprocess, since it prints and exits."""
    with tempfile.TemporaryDirectory(prefix="bittrue-") as name:
        folder = Path(name)
        (source := folder / "model.tflite").write_bytes(content)
        options = ["--accelerator-config", accelerator, "--output-dir", name]
        command = [sys.executable, "-P", "-m", "ethosu.vela", str(source), *options]
        finished = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
        if finished.returncode:
            cause = (finished.stdout + finished.stderr).strip().rpartition("\n")[2]
            raise InputError(f"Vela cannot compile the model: {cause}. Find the operator at fault with --stop-at.")
        compiled = (folder / "model_vela.tflite").read_bytes()
        (row,) = csv.DictReader(next(folder.glob("model_summary_*.csv")).read_text(encoding="utf-8").splitlines())
    left = Counter(name for name in operator_names(compiled) if name != "ethos-u")
    return compiled, Npu(
        accelerator,
        f"Vela {metadata.version('ethos-u-vela')}",
        dict(left.most_common()),
        round(float(row["cycles_total"])),
        round(1024 * float(row["sram_memory_used"])),
        round(1024 * sum(float(row[f"{memory}_memory_used"]) for memory in _MEMORIES)),
    )
