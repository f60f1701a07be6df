"""A runtime's first call must not overlap another: that can deadlock the process."""

import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import normal, small_cnn

import bittrue
from bittrue._support.process.threads import first_call_alone

# In a process of its own, as only the very first call counts. The runtime's entry is slowed down and watched.
FIRST_CALLS = """
import sys, time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
import numpy as np
from bittrue._backends.litert import interpreter as litert
from bittrue._backends.openvino import runtime as openvino
from bittrue._execution import session

target, path = sys.argv[1], Path(sys.argv[2])
if target == "onnxruntime":
    model, owner, entry = session.Session(path), session.runtime().InferenceSession, "run"
elif target == "openvino":
    model, owner, entry = openvino.OpenVinoModel(path, ["y"]), openvino.openvino().InferRequest, "infer"
else:
    model = litert.Interpreter(path.read_bytes(), ["x"])
    owner, entry = sys.modules["ai_edge_litert.interpreter"].Interpreter, "invoke"
original = getattr(owner, entry)

def watched(*arguments):
    sys.stdout.write("(")
    time.sleep(0.2)
    found = original(*arguments)
    sys.stdout.write(")")
    return found

setattr(owner, entry, watched)
run = getattr(model, "run_real", model.run)
shape = model.inputs["x"]["shape"] if target == "litert" else (1, 3, 8, 8)
list(ThreadPoolExecutor(3).map(run, [{"x": np.ones(shape, np.float32)}] * 3))
"""


@pytest.mark.parametrize(("target", "suffix"), [("onnxruntime", "onnx"), ("openvino", "onnx"), ("litert", "tflite")])
def test_a_runtime_is_first_entered_by_one_thread(target, suffix, tmp_path):
    path = tmp_path / f"model.{suffix}"
    bittrue.quantize(small_cnn(), normal(20, 3, 8, 8), target=target, effort="fast").export(path)
    command = [sys.executable, "-c", FIRST_CALLS, target, path]
    assert subprocess.run(command, check=True, capture_output=True, text=True, timeout=120).stdout.startswith("()(")


def test_calls_go_alone_until_one_succeeds_and_together_after():
    events, together = [], threading.Barrier(2, timeout=60)

    @first_call_alone
    def call():
        events.append("enter")
        if len(events) > 4:
            together.wait()
            return
        time.sleep(0.05)
        events.append("leave")
        if len(events) == 2:
            raise ValueError

    with ThreadPoolExecutor(4) as pool:
        errors = [future.exception() for future in [pool.submit(call) for _ in range(4)]]
    assert events == ["enter", "leave", "enter", "leave", "enter", "enter"]
    assert [type(error) for error in errors if error] == [ValueError]
