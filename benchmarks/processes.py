"""Wall time, CPU time and peak memory of a whole process."""

import json
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from benchmarks.subjects import ROOT, Subject

# A child's peak includes its parent's at the fork, so a tiny launcher stands between it and the benchmark.
_LAUNCHER = """
import json, resource, subprocess, sys, time
start = time.perf_counter()
status = subprocess.run(sys.argv[1:], stdout=subprocess.DEVNULL).returncode
usage = resource.getrusage(resource.RUSAGE_CHILDREN)
peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
print(json.dumps([status == 0, time.perf_counter() - start, usage.ru_utime + usage.ru_stime, peak / 1e6]))
"""


@dataclass(frozen=True)
class Cost:
    succeeded: bool
    seconds: float
    cpu_seconds: float
    peak_mb: float


def measure(command: list[str]) -> Cost:
    launch = [sys.executable, "-S", "-c", _LAUNCHER, *command]
    finished = subprocess.run(launch, capture_output=True, text=True, check=True, cwd=ROOT)
    cost = Cost(*json.loads(finished.stdout))
    if not cost.succeeded:
        print(f"failed: {' '.join(command)}\n{finished.stderr[-600:]}", file=sys.stderr)
    return cost


def bittrue_command(subject: Subject, output: Path, *options: str, data: Path | None = None) -> list[str]:
    source = str(data or subject.calibration)
    arguments = ["quantize", str(subject.model), "--data", source, *subject.options(), *options, "-o", str(output)]
    return [sys.executable, "-m", "bittrue", *arguments]


def peer_command(peer: str, name: str, output: Path) -> list[str]:
    return [sys.executable, "-m", "benchmarks.peers", peer, name, str(output)]
