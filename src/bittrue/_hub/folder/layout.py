"""Which files of a folder or a Hub repository are float ONNX models, and which hold their weights."""

import re
import shlex
from collections.abc import Collection
from pathlib import PurePosixPath

from bittrue._support.errors import InputError, listing

# As transformers.js, Optimum and sentence-transformers name the copies that they derive from a model.
_VARIANT = re.compile(r"[_.-](quantized|optimized|u?int[248]|qu?int8(_\w+)?|q[1248](f16)?|b?fp?16|bnb4|O[1-4])$")
_TRAINING_WEIGHTS = (".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".h5", ".msgpack", ".ot", ".gguf", ".tflite")
_SIDE_FILE = re.compile(r"\.onnx[._]data")
_MODEL_FOLDERS = (".", "onnx")


def float_models(names: Collection[str], where: str) -> list[str]:
    """The float ONNX files to quantize. `names` are relative paths with forward slashes."""
    found = sorted(PurePosixPath(name) for name in names if name.lower().endswith(".onnx"))
    if not found:
        if any(name.endswith(_TRAINING_WEIGHTS) for name in names):
            raise InputError(
                f"{where} has weights for training, but no ONNX file. Export it, and quantize that folder: "
                "pip install 'optimum-onnx[onnxruntime]' && "
                f"optimum-cli export onnx --model {shlex.quote(where)} exported"
            )
        raise InputError(f"Expected a model, but the folder {where} has no .onnx file. Name a model or its folder.")
    plain = [path for path in found if not _VARIANT.search(path.stem)] or found
    usual = [path for path in plain if str(path.parent) in _MODEL_FOLDERS]
    if not usual and "model_index.json" not in names:  # a pipeline of Diffusers has a folder for each model
        folders = sorted({f"{where}/{path.parent}" for path in plain})
        raise InputError(f"The ONNX files of {where} lie in {listing(folders)}. Give one such folder, on this machine.")
    return [str(path) for path in usual or plain]


def side_files(model: str, names: Collection[str]) -> list[str]:
    return sorted(name for name in names if name.startswith(model) and _SIDE_FILE.search(name))
