"""Fetch each model and make its samples, into the cache."""

import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

import numpy as np

from benchmarks.samples import MAKERS
from benchmarks.subjects import CACHE, CORPUS, ROOT, SUBJECTS, TRANSFORMERS, Subject

_EXPORTERS = {
    **dict.fromkeys((*TRANSFORMERS, "gpt2"), "transformer_exports"),
    **dict.fromkeys(("resnet18", "resnet50"), "resnet"),
    **dict.fromkeys(("mobilenet-v3", "efficientnet"), "efficientnets"),
}
_WHEELS = dict.fromkeys(("ocr-detection", "ocr-recognition"), "rapidocr-onnxruntime==1.4.4") | {
    "silero": "silero-vad==6.2.3"
}


def prepare(name: str) -> Subject:
    """Fetch the model and make the samples, unless that is done already."""
    subject = SUBJECTS[name]
    CACHE.mkdir(exist_ok=True)
    if not CORPUS.is_dir():
        sys.exit(f"The corpus is not at {CORPUS}. Point BITTRUE_CORPUS at it.")
    if name in _EXPORTERS and not subject.model.exists():
        command = [sys.executable, "-m", f"benchmarks.{_EXPORTERS[name]}", name, subject.model]
        subprocess.run(command, check=True, cwd=ROOT)
    if name in _WHEELS and not subject.model.exists():
        _unpack(_WHEELS[name], subject.model)
    if not subject.evaluation.exists():
        for path, arrays in zip((subject.calibration, subject.evaluation), MAKERS[name](), strict=True):
            np.savez(path, **arrays)
    return subject


def _unpack(requirement: str, model: Path) -> None:
    """These models come in their makers' wheels, which are downloaded but not installed."""
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run(
            [sys.executable, "-m", "pip", "download", "-q", "--no-deps", "-d", folder, requirement], check=True
        )
        with zipfile.ZipFile(next(Path(folder).glob("*.whl"))) as wheel:
            model.write_bytes(wheel.read(next(name for name in wheel.namelist() if name.endswith(f"/{model.name}"))))
