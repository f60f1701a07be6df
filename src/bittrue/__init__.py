"""Quantize a neural network with one call, and prove the result on the real runtime.

The names in `__all__` are the public interface; every module that starts with an underscore is private.
"""

import typing as _typing

from bittrue._support.errors import InputError
from bittrue._support.version import __version__

if _typing.TYPE_CHECKING:
    from bittrue._api import Draft, Report, Result, compare, load, quantize, record, run, stats, targets, tune
    from bittrue._hub import capture
else:

    def __getattr__(name):
        # Importing ONNX takes over a second, which `bittrue --help` should not pay.
        if name == "torch":
            import importlib

            return importlib.import_module("bittrue.torch")
        if name not in __all__:
            raise AttributeError(f"module 'bittrue' has no attribute {name!r}")
        from bittrue import _api

        return getattr(_api, name)

    def __dir__():
        return list(__all__)


__all__ = [
    "Draft",
    "InputError",
    "Report",
    "Result",
    "__version__",
    "capture",
    "compare",
    "load",
    "quantize",
    "record",
    "run",
    "stats",
    "targets",
    "tune",
]
