import gc
import json
import os
import signal
import sys
from dataclasses import dataclass

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import numpy as np
import onnx
import pytest
from hypothesis import settings
from support import small_cnn
from tensorrt_rules import broken_rules

from bittrue._backends.tensorrt.backend import BACKEND as TENSORRT
from bittrue._cli.main import main

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_collection_finish():
    """PyTorch, ONNX and transformers are millions of objects, which every full collection would visit."""
    gc.freeze()
    gc.set_threshold(50_000)


@dataclass
class Finished:
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


@pytest.fixture
def cli(monkeypatch, capsys, tmp_path):
    """Runs the real entry point in this process, inside the test's own folder."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("signal.signal", lambda *_: None)

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["bittrue", *map(str, arguments)])
        with pytest.raises(SystemExit) as stop:
            main()
        return Finished(stop.value.code, *capsys.readouterr())

    return run


@pytest.fixture(autouse=True)
def tensorrt_files_keep_its_rules(monkeypatch):
    file_format = TENSORRT.formats[".onnx"]
    write = file_format.write

    def checked(state, path):
        write(state, path)
        assert broken_rules(path) == []

    monkeypatch.setattr(file_format, "write", checked)


@pytest.fixture(autouse=True, scope="session")
def interruptible():
    """A suite that is started in the background inherits an ignored Ctrl-C, and would pass that on."""
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture
def builds_own_c(monkeypatch):
    """For a test that compiles and checks the exported C itself, so that the run need not compile it as well."""
    monkeypatch.setenv("BITTRUE_CC", "")


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def project(tmp_path, rng):
    """A folder with model.onnx and data.npz."""
    onnx.save(small_cnn(), tmp_path / "model.onnx")
    np.savez(tmp_path / "data.npz", x=rng.normal(size=(40, 3, 8, 8)).astype(np.float32))
    return tmp_path
