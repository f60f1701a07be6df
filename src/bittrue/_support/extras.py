"""Optional libraries are imported where they are first needed."""

import importlib
import importlib.util
from typing import Any

from bittrue._support.errors import InputError


def has_module(package: str) -> bool:
    return importlib.util.find_spec(package) is not None


def require(module: str, extra: str, purpose: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise InputError(
            f"{purpose} needs the extra {extra!r} ({error}). In Bittrue's folder, run: pip install '.[{extra}]'"
        ) from error


def require_torch(purpose: str) -> None:
    require("torch", "torch", purpose)


def tflite_schema() -> Any:
    return require("ai_edge_litert.schema_py_generated", "tflite", "Working with TFLite files")


def gguf_package() -> Any:
    return require("gguf", "gguf", "Working with GGUF files")
