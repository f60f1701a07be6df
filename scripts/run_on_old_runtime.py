"""Run files on whichever release of a runtime is on the path: PACKAGE FILE...

NAME.npz has each file's inputs, in0, in1 and so on, and the outputs that it should give, out0 and so on.
"""

import json
import sys
from importlib import import_module
from pathlib import Path
from unittest import mock

import numpy as np

_LEAST_SQNR_DB = 20  # kernels of different releases may round differently, but garbage is far below this


def on_onnxruntime(module, path, inputs):
    session = module.InferenceSession(str(path), providers=["CPUExecutionProvider"])
    return session.run(None, dict(zip((port.name for port in session.get_inputs()), inputs, strict=True)))


def on_litert(module, path, inputs):
    interpreter = module.Interpreter(str(path))
    interpreter.allocate_tensors()
    for port, array in zip(interpreter.get_input_details(), inputs, strict=True):
        interpreter.set_tensor(port["index"], array)
    interpreter.invoke()
    return [interpreter.get_tensor(port["index"]) for port in interpreter.get_output_details()]


def on_micro(module, path, inputs):
    interpreter = module.Interpreter.from_file(str(path), arena_size=1 << 22)
    for index, array in enumerate(inputs):
        interpreter.set_input(array, index)
    interpreter.invoke()
    with np.load(path.with_suffix(".npz")) as stored:
        return [interpreter.get_output(index) for index in range(len(stored) - len(inputs))]


PACKAGES = {
    "onnxruntime": ("onnxruntime", on_onnxruntime),
    "tflite-runtime": ("tflite_runtime.interpreter", on_litert),
    "ai-edge-litert": ("ai_edge_litert.interpreter", on_litert),
    "tflite-micro": ("tflite_micro.python.tflite_micro.runtime", on_micro),
}


def fault(run, module, path):
    with np.load(path.with_suffix(".npz")) as stored:
        inputs, wanted = ([stored[key] for key in stored if key.startswith(side)] for side in ("in", "out"))
    try:
        found = run(module, path, inputs)
    except Exception as error:
        return " ".join(str(error).split())[:200] or "it was refused"
    for expected, actual in zip(wanted, found, strict=True):
        expected, actual = expected.astype(float).ravel(), np.asarray(actual, float).ravel()
        if (
            expected.shape != actual.shape
            or np.square(expected - actual).sum() * 10 ** (_LEAST_SQNR_DB / 10) > expected @ expected
        ):
            return "its outputs differ"
    return None


if __name__ == "__main__":
    name, run = PACKAGES[sys.argv[1]]
    # Old wheels of TFLite Micro import these, for helpers that running a model does not use.
    helpers = ["tensorflow", "tensorflow.python", "tensorflow.python.util", "tensorflow.python.platform"]
    for unused in (*helpers, "pkg_resources", "tflite_micro.tensorflow.lite.micro.compression"):
        sys.modules[unused] = mock.MagicMock()
    module = import_module(name)
    print("ready", flush=True)
    for file in sys.argv[2:]:
        print("fault", json.dumps(fault(run, module, Path(file))), flush=True)
