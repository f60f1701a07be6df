"""How long Bittrue itself takes."""

import importlib
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from unittest import mock

import numpy as np
import onnx
from onnx import helper, numpy_helper

import bittrue
from benchmarks.pages import Row
from benchmarks.preparation import prepare
from benchmarks.processes import measure
from benchmarks.tuning import float_pass_seconds


def fast_effort(name: str, folder: Path, repeats: int) -> Iterator[Row]:
    quantizing = importlib.import_module("bittrue._pipeline.quantization")
    subject, conclude, ends = prepare(name), quantizing.write_and_verify, []

    def note_and_conclude(*arguments: object) -> object:
        ends.append(time.perf_counter())
        return conclude(*arguments)

    one_pass, started = float_pass_seconds(subject), time.perf_counter()
    with mock.patch.object(quantizing, "write_and_verify", note_and_conclude):
        bittrue.quantize(subject.model, subject.calibration, effort="fast", **subject.preprocessing)
    yield {
        "Model": subject.title,
        "Float pass s": f"{one_pass:.1f}",
        "Fast effort s": f"{ends[0] - started:.1f}",
        "1.5 passes and a second": f"{1.5 * one_pass + 1:.1f}",
    }


def chain(blocks: int) -> onnx.ModelProto:
    """Residual blocks of three nodes."""
    rng, nodes, weights = np.random.default_rng(0), [], []
    for at in range(blocks):
        weights.append(
            numpy_helper.from_array(np.float32(rng.normal(size=(16, 16, 3, 3)) / 12 / blocks**0.5), f"w{at}")
        )
        nodes += [
            helper.make_node("Conv", [f"x{at}", f"w{at}"], [f"c{at}"], pads=[1] * 4),
            helper.make_node("Add", [f"x{at}", f"c{at}"], [f"s{at}"]),
            helper.make_node("Relu", [f"s{at}"], [f"x{at + 1}"]),
        ]
    ports = ([helper.make_tensor_value_info(f"x{at}", 1, ["N", 16, 16, 16])] for at in (0, blocks))
    return helper.make_model(
        helper.make_graph(nodes, "chain", *ports, weights), opset_imports=[helper.make_opsetid("", 21)], ir_version=10
    )


def growth(effort: str, folder: Path, repeats: int) -> Iterator[Row]:
    def seconds(blocks: int, samples: int) -> float:
        data = np.random.default_rng(0).standard_normal((samples, 16, 16, 16), np.float32)
        return bittrue.quantize(chain(blocks), data, effort=effort).summary.seconds

    seconds(2, 40)  # pays for the imports
    base = seconds(50, 64)
    yield {
        "Effort": effort,
        "150 nodes, 64 samples": f"{base:.1f} s",
        "Ten times the samples": f"{seconds(50, 640) / base:.1f} times as long",
        "Ten times the nodes": f"{seconds(500, 64) / base:.1f} times as long",
    }


def help_time(name: str, folder: Path, repeats: int) -> Iterator[Row]:
    for arguments in (["--help"], ["quantize", "--help"]):
        seconds = np.median([measure([sys.executable, "-m", "bittrue", *arguments]).seconds for _ in range(9)])
        yield {"Command": f"`bittrue {' '.join(arguments)}`", "Seconds": f"{seconds:.2f}"}
