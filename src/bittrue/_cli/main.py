"""The entry point. Exit status: 0 done, 2 the input is at fault, 3 a goal was missed, 1 a bug in Bittrue."""

import atexit
import errno
import gc
import io
import json
import os
import platform
import sys
import tempfile
import traceback
import warnings
from typing import Any, NoReturn, TextIO

from bittrue._cli.app import app
from bittrue._cli.printing import GOAL_MISSED, complain
from bittrue._support.errors import BrokenResultError, InputError, one_line
from bittrue._support.process.stopping import exit_on_signals, lasting_temporary_directory, supervise
from bittrue._support.process.threads import cpu_quota
from bittrue._support.version import __version__

# Importing ONNX makes some hundred thousand objects, and the default of 700 has them swept again and again.
_COLLECTION_THRESHOLD = 50_000
_DISK_FAULTS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def command() -> None:
    """The console script: run `main` in a supervised child process."""
    supervise()
    main()


def main() -> None:
    exit_on_signals()
    sys.stdout, sys.stderr = _ignoring_broken_pipe(sys.stdout), _ignoring_broken_pipe(sys.stderr)
    if isinstance(sys.stdout, io.TextIOWrapper):  # a name need not fit the terminal's encoding
        sys.stdout.reconfigure(errors="backslashreplace")
    if quota := cpu_quota():  # NumPy's BLAS and PyTorch size their pools by this when they load
        os.environ.setdefault("OMP_NUM_THREADS", str(quota))
    gc.set_threshold(_COLLECTION_THRESHOLD)
    atexit.register(gc.freeze)  # spares the interpreter a last sweep
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: complain("warning", str(message))
            app(prog_name="bittrue")
    except BrokenResultError as error:
        _fail(str(error), GOAL_MISSED)
    except InputError as error:
        _fail(str(error), 2)
    except Exception as error:
        if isinstance(error, OSError) and error.errno in _DISK_FAULTS:
            _fail(f"Cannot write working files: {one_line(error)}. Free some space, or point TMPDIR elsewhere.", 2)
        _fail(
            f"Internal error ({type(error).__name__}: {one_line(error, 200)}). This is a bug in Bittrue, and no fault "
            f"of your files. Please report it in the project's issue tracker, with {_save_traceback()}.",
            1,
        )


class _Pipe(io.FileIO):
    def write(self, content: Any, /) -> int:
        try:
            return super().write(content)
        except BrokenPipeError:
            return len(content)


def _ignoring_broken_pipe(stream: TextIO) -> TextIO:
    """Ignore a broken pipe, as after `head`, so that the command still writes its files and keeps its status."""
    if stream is None or stream not in (sys.__stdout__, sys.__stderr__) or stream.isatty():
        return stream
    pipe = io.BufferedWriter(_Pipe(stream.fileno(), "w", closefd=False))
    return io.TextIOWrapper(pipe, stream.encoding, stream.errors, line_buffering=True)


def _save_traceback() -> str:
    """Save the traceback of the current exception, and return a phrase that says where it is."""
    versions = [f"{name} {getattr(sys.modules.get(name), '__version__', '-')}" for name in ("onnx", "onnxruntime")]
    setup = ", ".join([f"bittrue {__version__}", *versions, f"Python {platform.python_version()}", sys.platform])
    try:
        with tempfile.NamedTemporaryFile(
            prefix="bittrue-bug-", suffix=".txt", dir=lasting_temporary_directory(), delete=False
        ) as file:
            file.write(f"{setup}\n{sys.argv}\n{traceback.format_exc()}".encode(errors="backslashreplace"))
    except OSError:
        traceback.print_exc()
        return "the trace above"
    return f"the trace in {file.name}"


def _fail(message: str, status: int) -> NoReturn:
    complain("error", message)
    if "--json" in sys.argv[1:]:
        print(json.dumps({"error": message}))
    sys.exit(status)
