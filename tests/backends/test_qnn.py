"""The target qnn, on Qualcomm's HTP simulator with CPU fallback off."""

import json
import subprocess
import sys

import numpy as np
import pytest
from operator_cases import BODIES, model_of
from support import build, exported, formats, normal, op_counts, small_cnn, stored, weights

import bittrue
from bittrue._backends.qnn import simulator

needs_simulator = pytest.mark.skipif(not simulator.is_installed(), reason="needs onnxruntime-qnn")
IMAGES, FRESH = normal(60, 3, 8, 8), normal(3, 3, 8, 8, seed=1)


def for_htp(model, data=IMAGES, fresh=FRESH, effort="fast", **options):
    return bittrue.quantize(model, data, eval=fresh, target="qnn", effort=effort, **options)


def least_db_on_htp(result):
    assert (result.summary.verified_by, result.summary.npu.cpu_operators) == ("file", {})
    return min(output.sqnr_db for output in result.summary.outputs.values())


@needs_simulator
def test_the_summary_names_fixed_shapes_and_has_no_speed():
    result = for_htp(small_cnn())
    assert least_db_on_htp(result) > 28
    assert result.summary.speed is None
    assert "'x' is now 1x3x8x8" in " ".join(result.summary.warnings)


@needs_simulator
@pytest.mark.parametrize(
    ("options", "types", "least_db"),
    [
        ({"activations": "int16"}, {"uint16", "int8"}, 36),
        ({"weights": "int4"}, {"uint8", "int4"}, 12),
        ({"recipe": {"rule": [{"name": "body", "activations": {"format": "int16"}}]}}, {"uint8", "uint16", "int8"}, 28),
    ],
)
def test_widths_and_mixed_precision(options, types, least_db):
    result = for_htp(small_cnn(), **options)
    assert {array.dtype.name for array in stored(exported(result)).values()} - {"float32", "int32", "int64"} == types
    assert least_db_on_htp(result) > least_db


@needs_simulator
@pytest.mark.parametrize("activations", ["int8", "int16"])
@pytest.mark.parametrize(
    "name", ["average pool", "pad", "prelu", "conv capped by channel", "softmax", "gate", "product"]
)
def test_forms_that_the_htp_refuses_or_gets_wrong_are_avoided(name, activations):
    result = for_htp(model_of(BODIES[name]), normal(30, 4, 7, 6), normal(2, 4, 7, 6), activations=activations)
    assert least_db_on_htp(result) > 28


@needs_simulator
@pytest.mark.parametrize("activations", ["int8", "int16"])
def test_a_transformer_block_runs_wholly_on_the_htp(activations):
    model = build(
        """(int32[1,6] x) => (float[1,6,32] y) {
            e = Gather(table, x) n = LayerNormalization(e, gain, shift) p = MatMul(n, w) q = Add(p, shift)
            k = Transpose<perm=[0,2,1]>(n) s = MatMul(q, k) a = Softmax(s) v = MatMul(a, n) y = Gelu(v)
        }""",
        opset=20,
        table=weights(200, 32),
        gain=np.linspace(0.3, 0.8, 32),
        shift=weights(32),
        w=weights(32, 32),
    )
    tokens = np.random.default_rng(0).integers(0, 200, (42, 6), np.int32)
    assert least_db_on_htp(for_htp(model, tokens[2:], tokens[:2], activations=activations)) > 24


@needs_simulator
def test_a_model_that_came_quantized_keeps_its_ranges():
    first = bittrue.quantize(small_cnn(), IMAGES, effort="fast")
    result = for_htp(exported(first))
    assert least_db_on_htp(result) > 28
    for key in ("scale", "zero_point"):
        assert formats(result)["x"][key] == formats(first)["x"][key]


@pytest.mark.parametrize(
    ("function", "activations", "scale", "zero_point"),
    [("Sigmoid", "int8", 2**-8, 0), ("Softmax", "int16", 2**-16, 0), ("Tanh", "int16", 2**-15, 32768)],
)
def test_fixed_ranges(function, activations, scale, zero_point, monkeypatch):
    monkeypatch.setattr(simulator, "is_installed", lambda: False)
    model = build(f"(float[1,8] x) => (float[1,4] y) {{ p = Gemm(x, w) y = {function}(p) }}", w=weights(8, 4))
    result = for_htp(model, normal(30, 8), normal(3, 8), activations=activations)
    assert (formats(result)["y"]["scale"], formats(result)["y"]["zero_point"]) == (scale, zero_point)
    assert result.summary.verified_by == "estimate"
    assert "pip install '.[qnn]'" in " ".join(result.summary.warnings)


def test_an_operator_that_would_leave_the_npu_is_named():
    model = build("(float[1,8] x) => (float[1,4] y) { p = Gemm(x, w) [odd] y = Erf(p) }", w=weights(8, 4))
    with pytest.raises(bittrue.InputError, match=r"no integer kernel for Erf \(at odd\).*--stop-at p.*--no-integer"):
        for_htp(model, normal(30, 8), normal(3, 8))
    result = for_htp(model, normal(30, 8), normal(3, 8), integer_only=False)
    assert op_counts(exported(result))["Erf"] == 1
    if simulator.is_installed():
        assert result.summary.npu.cpu_operators == {"Erf": 1}
        assert "Erf would leave the NPU" in " ".join(result.summary.warnings)


@needs_simulator
def test_the_simulator_keeps_out_of_the_json(project):
    command = [sys.executable, "-m", "bittrue", "quantize", "model.onnx", "--data", "data.npz", "-o", "small.onnx"]
    options = ["--target", "qnn", "--effort", "fast", "--json"]
    printed = subprocess.run([*command, *options], cwd=project, check=True, capture_output=True, text=True).stdout
    assert json.loads(printed)["npu"]["accelerator"] == "HTP"


def test_other_widths_are_refused():
    with pytest.raises(bittrue.InputError, match="Choose int8 or int16"):
        for_htp(small_cnn(), activations="int4")


@needs_simulator
def test_the_estimate_for_int16_attention_is_the_simulators(monkeypatch):
    model = build("(float[1,16,32] x) => (float[1,16,16] y) { t = Transpose<perm=[0,2,1]>(x) y = MatMul(x, t) }")
    data = normal(24, 16, 32)
    simulated = least_db_on_htp(for_htp(model, data, data[:3], activations="int16"))
    monkeypatch.setattr(simulator, "is_installed", lambda: False)
    estimated = for_htp(model, data, data[:3], activations="int16").summary.outputs["y"].sqnr_db
    assert estimated == pytest.approx(simulated, abs=1)
