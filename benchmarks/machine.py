"""The CPU that a table is measured on, from Linux's /proc/cpuinfo."""

import os
import platform
import re
from pathlib import Path


def _cpuinfo(key: str) -> str:
    found = re.search(rf"^{key}\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    return found[1] if found else ""


def has_vnni() -> bool:
    """Without these instructions, x86 kernels for unsigned activations and signed weights can saturate."""
    return not {"avx512_vnni", "avx_vnni"}.isdisjoint(_cpuinfo("flags").split())


def description() -> str:
    name, cores = _cpuinfo("model name") or platform.machine(), len(os.sched_getaffinity(0))
    return f"{name}, {cores} cores, {'with' if has_vnni() else 'without'} VNNI"
