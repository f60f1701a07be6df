"""The command ends on a signal even inside a native call, and leaves nothing behind."""

import os
import signal
import subprocess
import sys
from contextlib import contextmanager

import psutil
import pytest

pytestmark = pytest.mark.skipif(os.name != "posix", reason="needs signals")

COMMAND = """
import ctypes, os, pathlib, signal, subprocess, sys, tempfile, threading
from bittrue._cli import main
from bittrue._support.files.output import replacing
from bittrue._support.process.workers import open_executor

def stuck():
    "Holds the interpreter lock for ever, as a runtime does while it loads a model."
    lock = ctypes.pythonapi.PyThread_allocate_lock
    lock.restype = ctypes.c_void_p
    taken = ctypes.c_void_p(lock())
    for _ in range(2):
        ctypes.pythonapi.PyThread_acquire_lock(taken, 1)

def in_worker():
    with tempfile.TemporaryDirectory():
        print("ready", flush=True)
        stuck()

def work(**_):
    how = sys.argv[1]
    with tempfile.TemporaryDirectory(), replacing(pathlib.Path("out.onnx")) as draft:
        draft.write_text("new")
        if how == "worker":
            with open_executor(2, None) as (pool, _):
                pool.submit(in_worker).result()
        print("ready", flush=True)
        if how == "crash":
            os.kill(os.getpid(), signal.SIGKILL)
        sys.stdin.read() if how == "python" else stuck()

if __name__ == "__main__":
    main.app = work
    main.command()
"""


@contextmanager
def running(folder, how, *prefix):
    (folder / "temporary").mkdir()
    (folder / "command.py").write_text(COMMAND)
    (folder / "out.onnx").write_text("earlier")
    environment = os.environ | {"TMPDIR": str(folder / "temporary")}
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    command = [*prefix, sys.executable, "command.py", how]
    with subprocess.Popen(command, cwd=folder, env=environment, text=True, start_new_session=True, **pipes) as process:
        try:
            assert process.stdout.readline() == "ready\n"
            yield process
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)


def left_in(folder):
    return sorted(path.name for path in folder.rglob("*")), (folder / "out.onnx").read_text()


CLEAN = ["command.py", "out.onnx", "temporary"]


@pytest.mark.parametrize(
    ("how", "name", "send"),
    [
        ("python", "SIGHUP", "kill"),
        ("python", "SIGINT", "killpg"),
        ("native", "SIGTERM", "kill"),
        ("native", "SIGINT", "killpg"),
        ("worker", "SIGTERM", "kill"),
        ("worker", "SIGHUP", "killpg"),
        ("worker", "SIGINT", "killpg"),
    ],
)
def test_a_signal_ends_the_command_and_all_its_processes(how, name, send, tmp_path):
    with running(tmp_path, how) as process:
        getattr(os, send)(process.pid, number := getattr(signal, name))
        assert process.wait(60) == 128 + number
        assert left_in(tmp_path) == (CLEAN, "earlier")
        assert process.communicate(timeout=60)[1] == ""  # the pipes close only when every process has ended


def test_nohup_is_respected(tmp_path):
    with running(tmp_path, "python", "nohup") as process:
        os.killpg(process.pid, signal.SIGHUP)
        process.communicate(timeout=60)
    assert (process.returncode, left_in(tmp_path)) == (0, (CLEAN, "new"))


def test_a_kill_for_memory_is_told_as_such_and_cleaned_up(tmp_path):
    with running(tmp_path, "crash") as process:
        assert process.wait(60) == -signal.SIGKILL
    assert left_in(tmp_path) == (CLEAN, "earlier")


def test_the_work_ends_when_the_command_is_killed(tmp_path):
    with running(tmp_path, "native" if sys.platform == "linux" else "python") as process:
        (child,) = psutil.Process(process.pid).children()
        process.kill()
        try:
            assert process.communicate(timeout=60) == ("", "")
        except subprocess.TimeoutExpired:
            child.kill()
            raise
