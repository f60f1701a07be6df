"""Estimate a model's latency from its kernels' sizes. Unlike a clock, that gives the same choice on every run."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from pathlib import Path


@dataclass(frozen=True)
class KernelCall:
    name: str
    operator: str  # as the runtime calls it
    kind: str  # its row in a table of costs
    values: int  # that it writes, or reads if those are more
    macs: int = 0
    seconds: float = 0.0  # measured, where the runtime has a profiler
    in_float: bool = False  # it computes in float, or converts from or to that


@dataclass(frozen=True)
class CostModel:
    """In nanoseconds, on one thread of an x86 core with AVX2 and without VNNI."""

    per_call: float
    by_kind: Mapping[str, tuple[float, float]]  # for a value, and for a multiplication
    dot_product_kinds: frozenset[str]  # whose multiplications gain from VNNI, or from Arm's dot product
    dot_product_gain: float

    def seconds(self, calls: Iterable[KernelCall]) -> float:
        gain, total = self.dot_product_gain if has_dot_product() else 1, 0.0
        for call in calls:
            per_value, per_mac = self.by_kind[call.kind]
            per_mac /= gain if call.kind in self.dot_product_kinds else 1
            total += self.per_call * bool(call.values) + call.values * per_value + call.macs * per_mac
        return 1e-9 * total


@cache
def has_dot_product() -> bool:
    """Whether this CPU multiplies and sums four bytes in one instruction. NumPy does not list AVX-VNNI."""
    features = import_module("numpy._core._multiarray_umath").__cpu_features__
    linux = Path("/proc/cpuinfo")
    return bool(features.get("AVX512VNNI") or features.get("ASIMDDP")) or (
        linux.exists() and "vnni" in linux.read_text()
    )
