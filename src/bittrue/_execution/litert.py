"""Load a TFLite model on LiteRT's default kernels, for one thread."""

import os
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

from bittrue._execution.session import RuntimeRefusalError
from bittrue._support.errors import one_line
from bittrue._support.extras import require

_REDIRECTION = threading.Lock()
_ANNOUNCED = threading.Event()


def load_interpreter(content: bytes) -> Any:
    module = require("ai_edge_litert.interpreter", "tflite", "Running TFLite files")
    try:
        with nullcontext() if _ANNOUNCED.is_set() else _without_notices():
            interpreter = module.Interpreter(model_content=content, num_threads=1)
            interpreter.allocate_tensors()
    except (ValueError, RuntimeError) as error:
        raise RuntimeRefusalError(one_line(error)) from error
    return interpreter


@contextmanager
def _without_notices() -> Iterator[None]:
    """Filter LiteRT's one-time notice about its delegate out of standard error. It has no switch for that."""
    with _REDIRECTION, tempfile.TemporaryFile() as log:
        original = os.dup(2)
        os.dup2(log.fileno(), 2)
        try:
            yield
        finally:
            os.dup2(original, 2)
            os.close(original)
            log.seek(0)
            for line in log:
                if line.startswith(b"INFO: "):
                    _ANNOUNCED.set()
                else:
                    os.write(2, line)
