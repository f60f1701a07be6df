"""The table of targets."""

from importlib import import_module
from pathlib import Path

from bittrue._backends.backend import Backend
from bittrue._readers.source import SourceModel
from bittrue._support.errors import InputError, suggest

# Each names a folder, whose backend.py has a `BACKEND`. The first that writes a suffix is the default for it.
_FOLDERS = (
    "onnxruntime",
    "openvino",
    "tensorrt",
    "litert",
    "tflite_micro",
    "pow2",
    "sq8",
    "qnn",
    "ethos_u",
    "llama_cpp",
)

BACKENDS: dict[str, Backend] = {
    backend.target.name: backend
    for backend in (import_module(f"{__package__}.{folder}.backend").BACKEND for folder in _FOLDERS)
}


def find_backend(name: str) -> Backend:
    if name not in BACKENDS:
        raise InputError(f"There is no target {name!r}. {suggest(name, BACKENDS)}")
    return BACKENDS[name]


def backend_for(suffix: str) -> Backend:
    backends = list(BACKENDS.values())
    return next((backend for backend in backends if suffix.lower() in backend.target.suffixes), backends[0])


def backend_of_file(path: Path) -> Backend:
    claiming = (backend for backend in BACKENDS.values() if path.is_file() and backend.claims(path))
    return next(claiming, backend_for(path.suffix))


def native_backend(source: SourceModel) -> Backend:
    """The back end whose runtime runs the user's file unchanged."""
    return backend_of_file(source.tflite) if source.tflite else backend_for(".onnx")
