"""The table for four bits."""

import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np

import bittrue
from benchmarks import scoring
from benchmarks.devices import tiny_samples
from benchmarks.interpreters import LiteRt
from benchmarks.pages import Row
from benchmarks.preparation import prepare
from benchmarks.subjects import CORPUS

FOUR_BIT_MODELS = ["resnet18", "mobilenet-v2", "mobilenet-v1", "resnet8", "resnet8-a4"]
_METHODS = {
    "nearest rounding": ("fast", {"weights": {"range": "minmax"}, "steps": {"bias_correction": False}}),
    "standard": ("standard", {}),
}
MAX_EFFORT = {"max": ("max", {})}  # up to half an hour for each model


def four_bits(name: str, folder: Path, repeats: int, methods: dict = _METHODS) -> Iterator[Row]:
    written, activations = folder / "model.onnx", "int4" if name.endswith("-a4") else "int8"
    if name.startswith("resnet8"):
        title, model, options = (
            f"ResNet-8, {activations} activations",
            CORPUS / "models/cifar10/resnet8_float.tflite",
            {},
        )
        calibration, samples, labels = tiny_samples("resnet8")
        wanted = LiteRt(model).outputs(samples)
    else:
        subject = prepare(name)
        title, model, calibration, options = subject.title, subject.model, subject.calibration, subject.preprocessing
        wanted, labels = scoring.first_outputs(subject, model), subject.labels()
    layers = [
        row["operator"] for row in bittrue.quantize(model, activations="float").formats() if row["role"] == "weight"
    ]
    ends = {"name": [layers[0], layers[-1]], "weights": {"format": "int8"}, "activations": {"format": "int8"}}
    title, rules = (f"{title}, all layers", []) if name == "mobilenet-v1" else (title, [ends])
    for method, (effort, recipe) in methods.items():
        started = time.perf_counter()
        bittrue.quantize(
            model,
            calibration,
            effort=effort,
            weights="int4",
            activations=activations,
            recipe=recipe | {"rule": rules},
            **options,
        ).export(written)
        minutes = (time.perf_counter() - started) / 60
        if name.startswith("resnet8"):
            actual = scoring.open_session(written).run(None, {"input_1": samples.astype(np.float32)})[0]
        else:
            actual = scoring.first_outputs(subject, written)
        top1, change, margin = scoring.accuracy_change(wanted, actual, labels)
        yield {
            "Model": title * (method == next(iter(methods))),
            "Method": method,
            "Top-1 %": f"{top1:.1f} ({change:+.1f} ± {margin:.1f})",
            "Agreement %": f"{scoring.agreement(wanted, actual):.1f}",
            "SQNR dB": f"{scoring.sqnr_db(wanted, actual):.1f}",
            "Minutes": f"{minutes:.1f}",
        }
