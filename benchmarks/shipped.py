"""The table of float TFLite models that ship in apps, beside ai-edge-quantizer."""

import statistics
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from ai_edge_litert.interpreter import Interpreter
from PIL import Image

import bittrue
from benchmarks import scoring
from benchmarks.devices import edge_quantizer
from benchmarks.pages import Row
from benchmarks.subjects import CORPUS, IMAGES

# The title, and the divisor and offset of its pixels.
SHIPPED = {
    "mobilenet_v1_025_float_metadata": ("MobileNetV1-0.25", 127.5, -1),
    "deeplabv3": ("DeepLabV3", 127.5, -1),
    "selfie_segmentation": ("Selfie segmentation", 255, 0),
    "face_detection_short_range": ("BlazeFace", 127.5, -1),
    "trained_lstm": ("MNIST LSTM", 255, 0),
}
_CALIBRATION, _EVALUATION, _ROUNDS = 64, 50, 30


def _pictures(shape: list[int]) -> list[np.ndarray]:
    """To calibrate on, and to score on."""
    if len(shape) == 3:
        return [np.load(CORPUS / f"data/mnist/{name}.npz")["x"][:500] for name in ("train_6000", "test_2000")]
    sets = []
    for folder, count in (("calib", _CALIBRATION), ("eval", _EVALUATION)):
        files = sorted((IMAGES / folder).glob("*.jpg"))
        images = (
            Image.open(file).convert("RGB").resize(shape[2:0:-1]) for file in files[:: len(files) // count][:count]
        )
        sets.append(np.stack(list(images)))
    return sets


class _Model:
    """With float inputs and outputs."""

    def __init__(self, path: Path) -> None:
        self.interpreter = Interpreter(str(path), num_threads=1)
        self.interpreter.allocate_tensors()
        (self.input,) = self.interpreter.get_input_details()

    def outputs(self, samples: np.ndarray) -> list[np.ndarray]:
        rows = []
        for sample in samples:
            self.interpreter.reset_all_variables()
            self.interpreter.set_tensor(self.input["index"], sample.reshape(self.input["shape"]))
            self.interpreter.invoke()
            rows.append([self.interpreter.get_tensor(port["index"]) for port in self.interpreter.get_output_details()])
        return [np.concatenate(parts) for parts in zip(*rows, strict=True)]

    def cpu_seconds(self) -> float:
        start = time.thread_time()
        self.interpreter.invoke()
        return time.thread_time() - start


def beside_edge_quantizer(name: str, folder: Path, repeats: int) -> Iterator[Row]:
    (title, divisor, offset), source = SHIPPED[name], CORPUS / f"models/devices/{name}.tflite"
    files, shape = {"float": source}, _Model(source).input["shape"].tolist()
    calibration, samples = (np.float32(one.reshape(-1, *shape[1:]) / divisor + offset) for one in _pictures(shape))
    files["ai-edge-quantizer"] = edge_quantizer(source, calibration, folder, "float-edges")
    files["Bittrue"] = folder / "ours.tflite"
    edges = {"input_type": "float32", "output_type": "float32"}
    bittrue.quantize(source, calibration, target="litert", **edges).export(files["Bittrue"])
    models = {tool: _Model(path) for tool, path in files.items()}
    outputs = {tool: model.outputs(samples) for tool, model in models.items()}
    times = np.array([[model.cpu_seconds() for model in models.values()] for _ in range(_ROUNDS)])
    for (tool, path), seconds in zip(files.items(), times.T, strict=True):
        quality = [
            f"{scoring.sqnr_db(*pair):.1f}"
            for pair in zip(outputs["float"], outputs[tool], strict=True)
            if tool != "float"
        ]
        yield {
            "Model": title * (tool == "float"),
            "Tool": tool,
            "SQNR dB": " / ".join(quality),
            "kB": f"{path.stat().st_size / 1000:,.0f}",
            "Latency ms": f"{1000 * statistics.median(seconds):.3g}",
        }
