"""Install old releases of the runtimes side by side, and run files on them."""

import json
import os
import subprocess
import sys
from pathlib import Path

WHEELS = Path(__file__).parents[1] / "benchmarks/.cache/runtimes"
_RUNNER = Path(__file__).with_name("run_on_old_runtime.py")
_MICRO_WHEELS = {
    "2023-12": "20231208000723",
    "2024-06": "20240618201315",
    "2025-01": "20250107191040",
    "2025-07": "20250708201804",
    "2026-02": "20260202175109",
    "2026-10": "20261023182759",
}
_FIRST_PATCHES = {"ONNX Runtime 1.24": 1, "LiteRT 1.0": 1, "LiteRT 2.4": 1}  # where there is no usable .0


def requirement_for(release: str) -> str:
    """The wheel of a release, as a summary names it."""
    name, version = release.rsplit(" ", 1)
    if name == "TFLite Micro of":
        return f"tflite-micro==0.dev{_MICRO_WHEELS[version]}"
    package = {"ONNX Runtime": "onnxruntime", "TensorFlow Lite": "tflite-runtime", "LiteRT": "ai-edge-litert"}[name]
    return f"{package}=={version}.{_FIRST_PATCHES.get(release, 0)}"


def _installed(requirement: str) -> Path:
    folder = WHEELS / requirement.replace("==", "-")
    if not folder.exists():
        draft = folder.with_name(f"{folder.name}.partial")
        pip = [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--no-compile", "--upgrade"]
        subprocess.run([*pip, "--target", draft, requirement], check=True, capture_output=True)
        draft.rename(folder)
    return folder


def run_on(requirement: str, files: list[Path]) -> dict[Path, str | None]:
    """For each file the fault, or None if it gave the outputs in NAME.npz. A crash costs only its own file."""
    # Old wheels are built against NumPy 1, and the new ones run beside it.
    path = os.pathsep.join(str(_installed(one)) for one in (requirement, "numpy==1.26.4"))
    environment = os.environ | {"PYTHONPATH": path, "ORT_DISABLE_TELEMETRY": "1"}
    found: dict[Path, str | None] = {}
    while waiting := [file for file in files if file not in found]:
        command = [sys.executable, _RUNNER, requirement.split("==")[0], *waiting]
        finished = subprocess.run(command, env=environment, capture_output=True, text=True, errors="replace")
        faults = [
            json.loads(line.removeprefix("fault ")) for line in finished.stdout.splitlines() if line[:6] == "fault "
        ]
        if "ready" not in finished.stdout:
            sys.exit(f"{requirement} does not start:\n{finished.stderr}")
        found |= dict(zip(waiting, [*faults, "it crashed"], strict=False))
    return found
