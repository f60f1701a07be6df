"""Oracles for ONNX files: OpenVINO and Qualcomm's simulator, each in a process of its own and without Bittrue."""

import os
import subprocess
import sys

import numpy as np

_OPENVINO = """
import sys; sys.modules["openvino_telemetry"] = None
import numpy as np, openvino
model = openvino.Core().compile_model(sys.argv[1], "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
np.save(sys.argv[2], np.concatenate([model(sample[None]).to_tuple() for sample in np.load(sys.argv[2])], axis=1))
"""
_HTP = """
import sys, numpy as np, onnxruntime as ort, onnxruntime_qnn as qnn
ort.register_execution_provider_library(qnn.get_ep_name(), qnn.get_library_path())
options, devices = ort.SessionOptions(), [one for one in ort.get_ep_devices() if one.ep_name == qnn.get_ep_name()]
options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
options.add_provider_for_devices(devices, {"backend_path": qnn.get_qnn_htp_path()})
session = ort.InferenceSession(sys.argv[1], options)
np.save(sys.argv[2], np.concatenate([session.run(None, {"x": one[None]})[0] for one in np.load(sys.argv[2])]))
"""


def on_openvino(path, data, **environment):
    """All outputs, stacked."""
    return _run(_OPENVINO, path, data, environment)


def on_htp(path, data):
    """The first output."""
    return _run(_HTP, path, data, {})


def _run(script, path, data, environment):
    np.save(arrays := path.with_name("data.npy"), data)
    subprocess.run([sys.executable, "-c", script, path, arrays], check=True, env=os.environ | environment)
    return np.load(arrays)
