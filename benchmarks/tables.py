"""Each function measures the rows of one table in docs/benchmarks/ for one model."""

import json
import statistics
import sys
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from pathlib import Path

from benchmarks import scoring
from benchmarks.boxes import box_f1, yolox_boxes
from benchmarks.pages import Row
from benchmarks.peers import PEERS, TRANSFORMER_PEERS
from benchmarks.preparation import prepare
from benchmarks.processes import bittrue_command, measure, peer_command
from benchmarks.subjects import TRANSFORMERS

PER_TENSOR = 'weights.granularity = "tensor"\n'
DEFAULT_TOOL = "Bittrue standard"


def side_by_side(name: str, folder: Path, repeats: int, patterns: Sequence[str] = ()) -> Iterator[Row]:
    """Accuracy, latency and quantization time of each tool whose name matches a pattern, or else of all."""
    subject = prepare(name)
    ours = {f"Bittrue {effort}": ("--effort", effort) for effort in ("standard", "fast")}
    if name.startswith("mobilenet"):
        (folder / "recipe.toml").write_text(PER_TENSOR)
        ours["Bittrue, per-tensor weights"] = ("--recipe", str(folder / "recipe.toml"))
    if name in TRANSFORMERS:
        ours["Bittrue dynamic, fast"] = ("--activations", "dynamic", "--effort", "fast")
    known = [*ours, *(TRANSFORMER_PEERS if name in TRANSFORMERS else PEERS)]
    tools = [tool for tool in known if any(fnmatchcase(tool, pattern) for pattern in patterns or ["*"])]
    if not tools:
        sys.exit(f"--tools matches none of the tools for {name}: {'; '.join(known)}")
    files = {tool: folder / f"{index}.onnx" for index, tool in enumerate(tools)}
    commands = {
        tool: bittrue_command(subject, path, *ours[tool]) if tool in ours else peer_command(tool, name, path)
        for tool, path in files.items()
    }
    rounds = [{tool: measure(commands[tool]) for tool in tools} for _ in range(repeats)]

    outputs = {"float": scoring.first_outputs(subject, subject.model)}
    files["float"] = subject.model
    for tool in (tool for tool in tools if rounds[-1][tool].succeeded):
        try:
            outputs[tool] = scoring.first_outputs(subject, files[tool])
        except Exception as error:  # a peer's file may not load, and that is its result
            print(f"{tool}'s file fails: {error}", file=sys.stderr)
    latency = dict(zip(outputs, scoring.latencies_ms(subject, [files[tool] for tool in outputs]), strict=True))
    labels = subject.labels()
    for tool in ("float", *tools):
        row = {"Model": subject.title if tool == "float" else "", "Tool": tool}
        if tool not in outputs:
            yield row | {"SQNR dB": "no working file"}
            continue
        row["SQNR dB"] = "" if tool == "float" else f"{scoring.sqnr_db(outputs['float'], outputs[tool]):.1f}"
        if labels is not None:
            top1, change, margin = scoring.accuracy_change(outputs["float"], outputs[tool], labels)
            row["Top-1 %"] = f"{top1:.1f}" + ("" if tool == "float" else f" ({change:+.1f} ± {margin:.1f})")
        if name == "yolox" and tool != "float":
            row["Box F1"] = f"{box_f1(*([*map(yolox_boxes, outputs[one])] for one in ('float', tool))):.2f}"
        if name in TRANSFORMERS and tool != "float":
            row["Agreement %"] = f"{scoring.agreement(outputs['float'], outputs[tool]):.1f}"
        row["Latency ms"] = f"{latency[tool]:.3g}"
        row["MB"] = f"{files[tool].stat().st_size / 1e6:.3g}"
        if tool != "float":
            row["Integer layers"] = scoring.integer_layers(files[tool])
            row["Tool s"] = f"{statistics.median(costs[tool].seconds for costs in rounds):.1f}"
            row["Tool CPU s"] = f"{statistics.median(costs[tool].cpu_seconds for costs in rounds):.1f}"
            row["Tool peak MB"] = f"{statistics.median(costs[tool].peak_mb for costs in rounds):.0f}"
        yield row


def memory_by_samples(name: str, folder: Path, repeats: int) -> Iterator[Row]:
    subject = prepare(name)
    many = folder / "many"
    many.mkdir()
    for copy in range(10):
        for file in subject.calibration.iterdir():
            (many / f"{copy}_{file.name}").symlink_to(file.resolve())
    for method in ("minmax", "percentile", "kl", "mse"):
        recipe = folder / "recipe.toml"
        recipe.write_text(f"activations.range = {json.dumps(method)}\n")
        options = ("--effort", "fast", "--recipe", str(recipe))
        few = measure(bittrue_command(subject, folder / "few.onnx", *options))
        lots = measure(bittrue_command(subject, folder / "many.onnx", *options, data=many))
        outputs = [scoring.first_outputs(subject, path) for path in (subject.model, folder / "few.onnx")]
        yield {
            "Model": subject.title if method == "minmax" else "",
            "Range": method,
            "SQNR dB": f"{scoring.sqnr_db(*outputs):.1f}",
            "Peak MB, 125 samples": f"{few.peak_mb:.0f}",
            "Peak MB, 1,250 samples": f"{lots.peak_mb:.0f}",
            "Growth": f"{lots.peak_mb / few.peak_mb - 1:+.1%}",
        }
