"""Speed over float: the default run beside ONNX Runtime's best settings, and the cost model beside the clock."""

import itertools
from collections.abc import Iterator
from pathlib import Path

import numpy as np

import bittrue
from benchmarks import scoring
from benchmarks.pages import Row
from benchmarks.preparation import prepare
from benchmarks.processes import bittrue_command, measure, peer_command

MODELS = ["sinet", "simplepose", "yolox", "mobilenet-v3", "efficientnet"]
CHECKED = [*MODELS, "fastestdet", "mobilenet-v2", "resnet18", "super-resolution"]


def beside_the_best_peer(name: str, folder: Path, repeats: int) -> Iterator[Row]:
    subject, files = prepare(name), {"Bittrue": folder / "ours.onnx", "ORT best": folder / "peer.onnx"}
    costs = {
        "Bittrue": measure(bittrue_command(subject, files["Bittrue"], "--save", str(folder / "run.bittrue"))),
        "ORT best": measure(peer_command("ORT best", name, files["ORT best"])),
    }
    files = {tool: path for tool, path in files.items() if costs[tool].succeeded}
    before, *after = scoring.latencies_ms(subject, [subject.model, *files.values()], 3)
    summary, wanted = bittrue.load(folder / "run.bittrue").summary, scoring.first_outputs(subject, subject.model)
    for (tool, path), latency in zip(files.items(), after, strict=True):
        yield {
            "Model": subject.title * (tool == "Bittrue"),
            "Tool": tool,
            "Verdict": summary.verdict * (tool == "Bittrue"),
            "SQNR dB": f"{scoring.sqnr_db(wanted, scoring.first_outputs(subject, path)):.1f}",
            "Speed over float": f"{before / latency:.2f}x",
            "Integer layers": scoring.integer_layers(path),
            "Tool CPU s": f"{costs[tool].cpu_seconds:.0f}",
        }
    yield from ({"Tool": tool, "SQNR dB": "no working file"} for tool in costs if tool not in files)


def estimates(name: str, folder: Path, repeats: int) -> Iterator[Row]:
    """Of int8 throughout. Two samples do, since the ranges do not change the speed."""
    from bittrue._backends.registry import find_backend
    from bittrue._pipeline.inputs.opening import open_inputs
    from bittrue._pipeline.speed import SpeedEstimate

    subject = prepare(name)
    feeds = list(itertools.islice(subject.feeds(subject.calibration), 2))
    data, row = {key: np.concatenate([one[key] for one in feeds]) for key in feeds[0]}, {"Model": subject.title}
    opened = open_inputs(subject.model, data, None, {})
    for target, title in (("onnxruntime", "ONNX Runtime"), ("litert", "LiteRT")):
        result = bittrue.quantize(subject.model, data, target=target, effort="fast", activations="int8", max_drop="99%")
        estimate = SpeedEstimate(opened.source, find_backend(target), opened.data).speedup(result._state)
        row |= {f"{title}, estimated": f"{estimate:.2f}x", f"{title}, measured": f"{result.summary.speed.speedup:.2f}x"}
    yield row
