"""The guard judges what will run: the target's own arithmetic, not a stand-in on ONNX Runtime's float kernels."""

import pytest
from support import build, normal, weights

import bittrue
from bittrue._backends.device_common.runner import Device
from bittrue._backends.openvino.runtime import OpenVinoModel

MODEL = build(
    "(float[1,6] x) => (float[1,4] y) { a = Gemm(x, w) r = Relu(a) logits = Gemm(r, v) y = Softmax(logits) }",
    w=weights(6, 8),
    v=weights(8, 4),
)


@pytest.mark.parametrize(
    ("target", "runtime", "module"),
    [("tflite-micro", Device, "numpy"), ("litert", Device, "ai_edge_litert"), ("openvino", OpenVinoModel, "openvino")],
)
def test_a_fault_in_the_runtime_shows_in_the_guards_error(target, runtime, module, monkeypatch):
    pytest.importorskip(module)

    def error():
        options = {"effort": "fast", "recipe": {"steps": {"rounding": True}}}
        return bittrue.quantize(MODEL, normal(64, 6), target=target, **options).summary.stages[0].error_before

    assert error() < 0.01
    run = runtime.run
    monkeypatch.setattr(runtime, "run", lambda *given: {name: one / 2 for name, one in run(*given).items()})
    assert 0.2 < error() < 0.3  # half of the signal is a quarter of its energy
