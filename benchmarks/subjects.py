"""The models under test, and their samples. Every tool gets the same ones."""

import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from PIL import Image

ROOT = Path(__file__).parents[1]
CORPUS = Path(os.environ.get("BITTRUE_CORPUS", ROOT.parent / "shared/corpus"))
CACHE = ROOT / "benchmarks/.cache"
IMAGES = CORPUS / "data/imagenet"

MINUS_ONE_TO_ONE = {"divisor": 127.5, "offset": -1.0}
STANDARDIZED = {"divisor": 255.0, "mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}


@dataclass(frozen=True)
class Subject:
    title: str
    model: Path
    calibration: Path  # a folder of JPEG files, or a .npz keyed by input name
    evaluation: Path
    preprocessing: dict[str, float | tuple[float, ...]] = field(default_factory=dict)
    first_class: int = 0  # the MobileNets put a background class first
    state: dict[str, str] = field(default_factory=dict)  # inputs by the output that feeds them

    def options(self) -> list[str]:
        options = [f"--{key}={','.join(map(str, np.ravel(value)))}" for key, value in self.preprocessing.items()]
        return options + [f"--state={output}={name}" for output, name in self.state.items()]

    def feeds(self, source: Path) -> Iterator[dict[str, np.ndarray]]:
        """Read without Bittrue, so that the peers do not pay for its import and it does not mark its own work."""
        if source.is_file():
            arrays = {key: array for key, array in np.load(source).items() if key != "y"}
            count = max(len(array) for array in arrays.values() if array.ndim)
            for row in range(count):
                yield {key: array[row] if array.ndim else array for key, array in arrays.items()}
            return
        steps = {"divisor": 1, "offset": 0, "mean": 0, "std": 1} | self.preprocessing
        divisor, offset, mean, std = (np.float32(steps[key]) for key in ("divisor", "offset", "mean", "std"))
        for file in sorted(source.glob("*.jpg")):
            pixels = (np.asarray(Image.open(file).convert("RGB"), np.float32) / divisor + offset - mean) / std
            yield {"input": np.ascontiguousarray(pixels.transpose(2, 0, 1))[None]}

    def labels(self) -> np.ndarray | None:
        if self.evaluation.is_file():
            return np.load(self.evaluation).get("y")
        return np.array([int(file.name[:3]) + self.first_class for file in sorted(self.evaluation.glob("*.jpg"))])


def _classifier(title: str, model: Path, preprocessing: dict, first_class: int = 0) -> Subject:
    return Subject(title, model, IMAGES / "calib", IMAGES / "eval", preprocessing, first_class)


def _prepared(name: str, title: str, model: Path, **state: str) -> Subject:
    return Subject(title, model, CACHE / f"{name}.calibration.npz", CACHE / f"{name}.evaluation.npz", state=state)


_MOBILENETS = CORPUS / "models/imagenet"
CLASSIFIERS = {
    "resnet18": _classifier("ResNet-18", CACHE / "resnet18.onnx", STANDARDIZED),
    "resnet50": _classifier("ResNet-50", CACHE / "resnet50.onnx", STANDARDIZED),
    "mobilenet-v2": _classifier("MobileNetV2", _MOBILENETS / "mobilenet_v2_1.0_224.onnx", MINUS_ONE_TO_ONE, 1),
    "mobilenet-v1": _classifier("MobileNetV1-0.25", _MOBILENETS / "mobilenet_v1_0.25_224.onnx", MINUS_ONE_TO_ONE, 1),
    "mobilenet-v3": _classifier("MobileNetV3", CACHE / "mobilenet-v3.onnx", STANDARDIZED),
    "efficientnet": _classifier("EfficientNet-B0", CACHE / "efficientnet.onnx", STANDARDIZED),
}
OTHERS = {
    "mnist": _prepared("mnist", "MNIST CNN", CORPUS / "models/mnist/mnist_cnn.onnx"),
    "fastestdet": _prepared("fastestdet", "FastestDet", CORPUS / "models/onnx/fastestdet.onnx"),
    "yolox": _prepared("yolox", "YOLOX-nano", CORPUS / "models/onnx/yolox_nano.onnx"),
    "sinet": _prepared("sinet", "SINet", CORPUS / "models/onnx/sinet.onnx"),
    "simplepose": _prepared("simplepose", "SimplePose", CORPUS / "models/onnx/simplepose.onnx"),
    "super-resolution": _prepared("super-resolution", "Super-resolution", CORPUS / "models/onnx/super_resolution.onnx"),
    "gtcrn": _prepared(
        "gtcrn",
        "GTCRN",
        CORPUS / "models/onnx/gtcrn_stream.onnx",
        **{f"{name}_cache_out": f"{name}_cache" for name in ("conv", "tra", "inter")},
    ),
    "ocr-detection": _prepared("ocr-detection", "PP-OCRv4 detection", CACHE / "ch_PP-OCRv4_det_infer.onnx"),
    "ocr-recognition": _prepared("ocr-recognition", "PP-OCRv4 recognition", CACHE / "ch_PP-OCRv4_rec_infer.onnx"),
    "silero": _prepared("silero", "Silero VAD", CACHE / "silero_vad.onnx", stateN="state"),
}
TRANSFORMERS = {
    "distilbert": _prepared("distilbert", "DistilBERT SST-2", CACHE / "distilbert.onnx"),
    "vit": _prepared("vit", "ViT-B/16", CACHE / "vit.onnx"),
}
SUBJECTS = CLASSIFIERS | OTHERS | TRANSFORMERS | {"gpt2": _prepared("gpt2", "GPT-2", CACHE / "gpt2.onnx")}
