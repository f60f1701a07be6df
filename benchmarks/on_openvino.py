"""Bittrue beside NNCF on NNCF's home runtime."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import openvino

from benchmarks import scoring
from benchmarks.interpreters import milliseconds
from benchmarks.pages import Row
from benchmarks.peers import OPENVINO_PEERS
from benchmarks.preparation import prepare
from benchmarks.processes import bittrue_command, measure, peer_command

_SETTINGS = {"INFERENCE_NUM_THREADS": 1, "INFERENCE_PRECISION_HINT": "f32"}


def beside_nncf(name: str, folder: Path, repeats: int) -> Iterator[Row]:
    subject = prepare(name)
    files = {"float": subject.model, "Bittrue": folder / "ours.onnx"}
    costs = {"Bittrue": measure(bittrue_command(subject, files["Bittrue"], "--target", "openvino"))}
    for index, peer in enumerate(OPENVINO_PEERS):
        files[peer] = folder / f"{index}.xml"
        costs[peer] = measure(peer_command(peer, name, files[peer]))
    models = [openvino.Core().compile_model(path, "CPU", _SETTINGS) for path in files.values()]
    feeds = list(subject.feeds(subject.evaluation))
    outputs = [np.concatenate([model(feed)[0] for feed in feeds]) for model in models]
    latencies = milliseconds([partial(model, feeds[0]) for model in models], 300)
    for tool, found, latency in zip(files, outputs, latencies, strict=True):
        top1, change, margin = scoring.accuracy_change(outputs[0], found, subject.labels())
        is_float = tool == "float"
        yield {
            "Model": subject.title * is_float,
            "Tool": tool,
            "SQNR dB": "" if is_float else f"{scoring.sqnr_db(outputs[0], found):.1f}",
            "Top-1 %": f"{top1:.1f}" + ("" if is_float else f" ({change:+.1f} ± {margin:.1f})"),
            "Latency ms": f"{latency:.3g}",
            "Tool s": "" if is_float else f"{costs[tool].seconds:.1f}",
        }
