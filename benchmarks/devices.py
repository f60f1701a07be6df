"""The tables for microcontrollers and phones."""

import subprocess
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np

import bittrue
from benchmarks import scoring
from benchmarks.interpreters import Compiled, LiteRt, Micro, milliseconds
from benchmarks.pages import Row
from benchmarks.subjects import CACHE, CORPUS, ROOT, SUBJECTS

# The title, the float model, MLPerf Tiny's int8 file, and the float model that this came from.
TINY = {
    "resnet8": ("ResNet-8", "cifar10/resnet8_float", "cifar10/resnet8_int8", "cifar10/resnet8_float"),
    "dscnn": ("DS-CNN", "kws/dscnn_float", "kws/dscnn_int8", "kws/dscnn_dequantized"),
}
SCHEMES = {
    "tflite-micro": {"target": "tflite-micro"},
    "tflite-micro, int16 activations": {"target": "tflite-micro", "activations": "int16"},
    "sq8": {"target": "sq8"},
    "pow2": {"target": "pow2"},
    "pow2, 16 bits": {"target": "pow2", "weights": "int16", "activations": "int16"},
}
_EDGE_QUANTIZER = "ai-edge-quantizer==0.10.0"


def tiny_samples(name: str) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Calibration samples, evaluation samples and their labels."""
    if name == "resnet8":
        test = np.load(CORPUS / "data/cifar10/test_1000.npz")
        return np.load(CORPUS / "data/cifar10/train_500.npz")["x"], test["x"], test["y"]
    clips = np.load(CORPUS / "data/speech_commands/wav_mfcc.npz")
    scored = np.arange(len(clips["y"])) % 4 > 0
    return clips["x"][~scored], clips["x"][scored], clips["y"][scored]


def edge_quantizer(model: Path, calibration: np.ndarray, folder: Path, *options: str) -> Path:
    python = CACHE / "edge/bin/python"
    if not python.exists():
        subprocess.run([sys.executable, "-m", "venv", CACHE / "edge"], check=True)
        subprocess.run([python, "-m", "pip", "install", "-q", _EDGE_QUANTIZER], check=True)
    np.savez(folder / "calibration.npz", x=calibration)
    arguments = [model, folder / "calibration.npz", folder / "edge.tflite", *options]
    subprocess.run([python, ROOT / "benchmarks/edge_quantizer.py", *arguments], check=True, capture_output=True)
    return folder / "edge.tflite"


def _quality(wanted: np.ndarray, actual: np.ndarray, labels: np.ndarray) -> Row:
    top1, change, margin = scoring.accuracy_change(wanted, actual, labels)
    return {
        "SQNR dB": f"{scoring.sqnr_db(wanted, actual):.1f}",
        "Top-1 %": f"{top1:.1f} ({change:+.1f} ± {margin:.1f})",
    }


def microcontrollers(name: str, folder: Path, repeats: int) -> Iterator[Row]:
    title, *stems = TINY[name]
    model, reference, its_source = (CORPUS / f"models/{stem}.tflite" for stem in stems)
    calibration, samples, labels = tiny_samples(name)
    wanted = LiteRt(model).outputs(samples)
    yield {"Model": title, "Tool": "MLPerf Tiny's file"} | _quality(
        LiteRt(its_source).outputs(samples), Micro(reference).outputs(samples), labels
    )
    yield {"Model": "", "Tool": "ai-edge-quantizer"} | _quality(
        wanted, LiteRt(edge_quantizer(model, calibration, folder)).outputs(samples), labels
    )
    for number, (scheme, options) in enumerate(SCHEMES.items()):
        result = bittrue.quantize(model, calibration, **options)
        result.export(source := folder / f"model{number}.c")
        runners = [Compiled(source)]
        if options["target"] == "tflite-micro":
            result.export(source.with_suffix(".tflite"))
            runners.append(Micro(source.with_suffix(".tflite")))
        codes = runners[0].codes(samples)
        (executed,) = bittrue.run(result, codes).values()
        differing = sum(
            np.count_nonzero(np.stack([runner.run(one).ravel().copy() for one in codes]) != executed)
            for runner in runners
        )
        quality = _quality(wanted, runners[0].outputs(samples), labels)
        yield {"Model": "", "Tool": f"Bittrue {scheme}", **quality, "Differing values": str(differing)}


def phones(name: str, folder: Path, repeats: int) -> Iterator[Row]:
    subject = SUBJECTS[name]
    model = subject.model.with_name(f"{subject.model.stem}_float.tflite")
    calibration, samples = (
        np.stack([feed["input"].transpose(0, 2, 3, 1) for feed in subject.feeds(source)])
        for source in (subject.calibration, subject.evaluation)
    )
    wanted, labels, files = LiteRt(model).outputs(samples), subject.labels(), {"float": model}
    files["ai-edge-quantizer"] = edge_quantizer(model, calibration, folder)
    for title, source in (("Bittrue, ONNX to TFLite", subject.model), ("Bittrue, TFLite to TFLite", model)):
        files[title] = folder / f"{len(files)}.tflite"
        bittrue.quantize(source, subject.calibration, target="litert", **subject.preprocessing).export(files[title])
    runners = {title: LiteRt(path) for title, path in files.items()}
    times = milliseconds([partial(runner.run, runner.codes(samples[0])) for runner in runners.values()])
    for (title, runner), latency in zip(runners.items(), times, strict=True):
        quality = _quality(wanted, runner.outputs(samples), labels)
        if title == "float":
            quality = {"SQNR dB": "", "Top-1 %": quality["Top-1 %"].split()[0]}
        yield {"Model": subject.title * (title == "float"), "Tool": title, **quality, "Latency ms": f"{latency:.3g}"}
    bittrue.quantize(model, subject.calibration, **subject.preprocessing).export(folder / "back.onnx")
    session = scoring.open_session(folder / "back.onnx")
    actual = np.concatenate([session.run(None, {"input": sample})[0] for sample in samples])
    (latency,) = milliseconds([partial(session.run, None, {"input": samples[0]})])
    yield {
        "Model": "",
        "Tool": "Bittrue, TFLite to ONNX",
        **_quality(wanted, actual, labels),
        "Latency ms": f"{latency:.3g}",
    }
