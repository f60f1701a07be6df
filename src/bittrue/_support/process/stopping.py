"""End the command soon after a signal, whatever it is doing, and leave no temporary files.

Python runs a signal's handler only between bytecodes of the main thread, and ONNX Runtime holds the interpreter lock
for as long as it loads a model. So the work is done in a child process, which its parent can kill and clean up after.
"""

import ctypes
import os
import shutil
import signal
import sys
import tempfile
import threading
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn

STOP_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, name)]

_GRACE_SECONDS = 2  # for the child to end by itself, and to finish moving its outputs into place
_PR_SET_PDEATHSIG = 1
_SHOW_CURSOR = b"\x1b[?25h"
_PREFIX = "bittrue-command-"
_FOLDER_LIST = "folders-to-remove"

_scratch: Path | None = None  # the temporary folder of a supervised child


def exit_on_signals() -> None:
    """Raise `SystemExit` on the first stop signal, so that temporary files are removed, and ignore later ones."""
    numbers = _heeded_signals()

    def stop(number: int, _: object) -> NoReturn:
        for other in numbers:
            signal.signal(other, lambda *_: None)
        sys.exit(128 + number)

    for number in numbers:
        signal.signal(number, stop)


def remove_if_killed(folder: Path) -> None:
    """Have the parent remove this folder after a kill. Call it before making one outside the temporary directory."""
    if _scratch is not None:
        with suppress(OSError), (_scratch / _FOLDER_LIST).open("ab") as listed:
            listed.write(os.fsencode(folder.absolute()) + b"\0")


def lasting_temporary_directory() -> Path:
    """For a file that must outlive the command."""
    return Path(tempfile.gettempdir()) if _scratch is None else _scratch.parent


def supervise() -> None:
    """Fork, and return only in the child. Call it before any thread starts. On Windows it does nothing."""
    global _scratch
    if sys.platform == "win32":
        return
    numbers, parent = _heeded_signals(), os.getpid()
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # if it is ignored, the child's status is lost
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, numbers)
    with suppress(OSError):  # the first step that needs a temporary file says what is wrong
        _scratch = Path(tempfile.mkdtemp(prefix=_PREFIX))
    reading, writing = os.pipe()
    if child := os.fork():
        _watch(child, numbers, mask)
    os.close(writing)
    _end_with(parent, reading)
    if _scratch is not None:
        os.environ["TMPDIR"] = tempfile.tempdir = str(_scratch)  # also for workers and compilers
    exit_on_signals()
    signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _heeded_signals() -> list[int]:
    """The stop signals that are not ignored. nohup ignores SIGHUP, and a script's background job SIGINT."""
    return [number for number in STOP_SIGNALS if signal.getsignal(number) is not signal.SIG_IGN]


def _end_with(parent: int, pipe: int) -> None:
    """Make the child end when the parent does, since SIGKILL cannot be passed on. The parent holds the pipe."""

    def watch() -> None:
        os.read(pipe, 1)
        os._exit(1)

    if sys.platform == "linux":  # this needs no interpreter lock
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
        if os.getppid() != parent:
            os._exit(1)
    else:
        threading.Thread(target=watch, daemon=True).start()


def _watch(child: int, numbers: list[int], mask: set[Any]) -> NoReturn:
    """In the parent: pass signals on, kill the child after the grace period, clean up, and exit as it did."""
    received: list[int] = []
    helpers: list[Any] = []

    def pass_on(number: int, _: object) -> None:
        received.append(number)
        if len(received) == 1:
            helpers.extend(_descendants(child))
            with suppress(ProcessLookupError):
                os.kill(child, number)
            _terminate(helpers)
            signal.alarm(_GRACE_SECONDS)

    def kill(*_: object) -> None:
        helpers.extend(_descendants(child))
        with suppress(ProcessLookupError):
            os.kill(child, signal.SIGKILL)

    signal.signal(signal.SIGALRM, kill)
    for number in numbers:
        signal.signal(number, pass_on)
    signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    signal.pthread_sigmask(signal.SIG_BLOCK, [*numbers, signal.SIGALRM])
    _terminate(helpers)
    _remove_temporary_folders()
    if status < 0 and os.isatty(2):  # a progress bar hides it
        with suppress(OSError):
            os.write(2, _SHOW_CURSOR)
    if status < 0 and not received:
        _die_of(-status)
    os._exit(128 + received[0] if received else status)


def _descendants(child: int) -> list[Any]:
    import psutil

    with suppress(psutil.Error):
        return list(psutil.Process(child).children(recursive=True))
    return []


def _terminate(processes: list[Any]) -> None:
    """Send SIGTERM. Unlike SIGKILL, multiprocessing's resource tracker survives it and removes the semaphores."""
    for process in processes:
        with suppress(Exception):  # it has ended
            process.terminate()


def _remove_temporary_folders() -> None:
    if _scratch is None:
        return
    with suppress(OSError):
        for folder in (_scratch / _FOLDER_LIST).read_bytes().split(b"\0")[:-1]:  # the last is empty, or cut short
            shutil.rmtree(os.fsdecode(folder), ignore_errors=True)
    shutil.rmtree(_scratch, ignore_errors=True)


def _die_of(number: int) -> NoReturn:
    """End with the child's signal, so that the caller sees a crash or an out-of-memory kill as such."""
    import resource

    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # it would replace the child's core file
    if number != signal.SIGKILL:
        signal.signal(number, signal.SIG_DFL)
    signal.raise_signal(number)
    os._exit(128 + number)
