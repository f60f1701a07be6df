"""Which files of a folder or a Hub repository are float models, and which hold their weights."""

import re
from collections.abc import Collection, Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath

from bittrue._graph.core import serial
from bittrue._readers.onnx.checks import external_tensors, leaves_folder
from bittrue._support.errors import InputError, listing

# As transformers.js, Optimum and sentence-transformers name the copies that they derive from a model.
_VARIANT = re.compile(r"[_.-](quantized|optimized|(u?int[248]|q[1248])(f16)?|qu?int8(_\w+)?|b?fp?16|bnb4|O[1-4])$")
_SAFETENSORS = re.compile(r"model(-\d+-of-\d+)?\.safetensors(\.index\.json)?")
_OTHER_WEIGHTS = (".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".h5", ".msgpack", ".ot", ".gguf", ".tflite")
_UNMERGED = re.compile(r"decoder_(with_past_)?model\.onnx")
_MODEL_FOLDERS = (".", "onnx")


def float_models(names: Collection[str], where: str, only: Sequence[str] = ()) -> list[str]:
    """The float ONNX files to quantize. `names` are relative paths with forward slashes. None if it needs an export."""
    found = sorted(PurePosixPath(name) for name in names if name.lower().endswith(".onnx"))
    found = [path for path in found if not path.name.startswith("._")]  # macOS leaves these beside each file
    if not found:
        if "config.json" in names and safetensors(names):
            return []
        if any(name.endswith(_OTHER_WEIGHTS) for name in names):
            raise InputError(
                f"{where} has weights, but neither an ONNX file nor model.safetensors beside a config.json. Load it "
                "with transformers and save it again with save_pretrained, or export it to ONNX."
            )
        raise InputError(f"Expected a model, but the folder {where} has no .onnx file. Name a model or its folder.")
    plain = [path for path in found if not _VARIANT.search(path.stem)] or found
    if only:
        for pattern in only:
            if not _matching(found, pattern):
                choices = listing([*map(str, plain)], 6)
                raise InputError(f"No model of {where} matches --only {pattern}. Choose from {choices}.")
        return sorted({str(path) for one in only for path in _matching(plain, one) or _matching(found, one)})
    usual = [path for path in plain if str(path.parent) in _MODEL_FOLDERS]
    if not usual and "model_index.json" not in names:  # a pipeline of Diffusers has a folder for each model
        folders = sorted({str(path.parent) for path in plain})
        raise InputError(
            f"The ONNX files of {where} lie in {listing(folders)}. Choose some, as with --only {plain[0].name}."
        )
    merged = {path.parent for path in plain if path.name == "decoder_model_merged.onnx"}
    return [str(path) for path in usual or plain if not (path.parent in merged and _UNMERGED.fullmatch(path.name))]


def safetensors(names: Collection[str]) -> list[str]:
    return sorted(filter(_SAFETENSORS.fullmatch, names))


def side_files(model: str, path: Path) -> list[str]:
    """The files that the model at `path` names as the `location` of its weights."""
    with suppress(Exception):  # reading it again gives the error
        locations = {str(tensor.location) for tensor in external_tensors(serial.load(path))}
        return sorted(str(PurePosixPath(model).parent / one) for one in locations if not leaves_folder(one))
    return []


def _matching(paths: Sequence[PurePosixPath], pattern: str) -> list[PurePosixPath]:
    return [path for path in paths if any(fnmatchcase(name, pattern) for name in (str(path), path.name, path.stem))]
