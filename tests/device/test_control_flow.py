"""Branches and loops on the device targets, against ONNX Runtime's results for the same model."""

import numpy as np
import pytest
from devices import as_c, header_values, needs_compiler, on_litert, real_outputs, tflite_bytes, tflite_kinds
from support import build, normal, outputs, sqnr, weights

import bittrue

WEIGHTS = {"w": weights(64, 64), "v": weights(64, 64, seed=1)}
DATA = normal(24, 64)
STEP = "a = MatMul(h, w) next = Tanh(a) row = Neg(next)"
# Each gives y from x, with this many layers once it is flat.
KNOWN_COURSE = {
    "branch on a shape": (
        1,
        """s = Shape(x) n = Gather(s, one) wide = Greater(n, three)
        y = If(wide) <then_branch = t () => (float[1,64] a) { a = MatMul(x, w) },
                      else_branch = e () => (float[1,64] b) { b = MatMul(x, v) }>""",
    ),
    "loop": (
        3,
        f"""last, rows = Loop(three, , x) <body = b (int64 i, bool go, float[1,64] h) =>
            (bool on, float[1,64] next, float[1,64] row) {{ on = Identity(go) {STEP} }}>
        flat = Flatten<axis=0>(rows) y = Concat<axis=1>(last, flat)""",
    ),
    "scan backwards": (
        4,
        f"""parts = Reshape(x, column) y, rows = Scan(x, parts) <num_scan_inputs=1, scan_input_directions=[1],
            body = b (float[1,64] g, float[16,1] part) => (float[1,64] next, float[1,64] row) {{
                m = ReduceMean(part) h = Add(g, m) {STEP} }}>""",
    ),
}
CONSTANTS = WEIGHTS | {"one": 1, "three": 3, "column": [4, 16, 1], "zero": 0.0}


@pytest.mark.parametrize("target", ["litert", "tflite-micro"])
@pytest.mark.parametrize("name", KNOWN_COURSE)
def test_a_known_course_becomes_integer_layers_that_share_their_weights(name, target):
    layers, body = KNOWN_COURSE[name]
    model = build(f"(float[1,64] x) => (y) {{ {body} }}", **CONSTANTS)
    result = bittrue.quantize(model, DATA, target=target, effort="fast")
    content = tflite_bytes(result)
    assert sqnr(outputs(model, DATA)[0], real_outputs(content, [DATA])[0]) > 25
    assert (result.summary.kernels.integer_layers, result.summary.kernels.float) == (layers, {})
    assert len(content) < 2 * 64 * 64 + 2000 * layers


def switched():
    return build(
        """(float[1,64] x, int64 mode) => (float[1,64] y) {
            is_one = Equal(mode, one)
            y = If(is_one) <then_branch = t () => (float[1,64] a) { [first] a = MatMul(x, w) },
                            else_branch = e () => (float[1,64] b) { [second] b = MatMul(x, v) }>
        }""",
        one=1,
        **WEIGHTS,
    )


@pytest.mark.parametrize("target", ["litert", "tflite-micro"])
def test_a_switch_on_which_all_samples_agree_is_fixed_and_named(target, tmp_path):
    samples = [{"x": row[None], "mode": np.array(2)} for row in DATA]
    result = bittrue.quantize(switched(), samples, target=target, effort="fast")
    assert any("ignores input 'mode'" in one and "does for 2" in one for one in result.summary.warnings)
    content = tflite_bytes(result)
    assert sqnr(DATA @ WEIGHTS["v"], real_outputs(content, [DATA, np.full(24, 2)])[0]) > 30
    assert "IF" not in tflite_kinds(content)
    result.save(tmp_path / "run.bittrue")
    assert tflite_bytes(bittrue.load(tmp_path / "run.bittrue")) == content


def test_a_switch_that_the_samples_set_both_ways_stays_and_its_layers_count_as_float(tmp_path):
    modes = np.arange(24) % 2
    samples = [{"x": row[None], "mode": np.array(mode)} for row, mode in zip(DATA, modes, strict=True)]
    result = bittrue.quantize(switched(), samples, target="litert", effort="fast")
    content, wanted = tflite_bytes(result), np.where(modes[:, None], DATA @ WEIGHTS["w"], DATA @ WEIGHTS["v"])
    assert sqnr(wanted, real_outputs(content, [DATA, modes])[0]) > 30
    assert (result.summary.kernels.integer_layers, result.summary.kernels.layers) == (0, 2)
    assert len(content) < 3 * 64 * 64
    assert result.summary.left_in_float["in a branch that the data chooses (weights stored as integers)"] == [
        "first",
        "second",
    ]
    assert not any("ignores" in one for one in result.summary.warnings)
    result.save(tmp_path / "run.bittrue")
    assert tflite_bytes(bittrue.load(tmp_path / "run.bittrue")) == content


def test_a_branch_on_the_data_is_taken_as_onnx_runtime_takes_it():
    model = build(
        """(float[1,64] x) => (float[1,64] y, float[1,64] z) {
            p = MatMul(x, w) m = ReduceMean<keepdims=0>(p) up = Greater(m, zero)
            y, z = If(up) <then_branch = t () => (float[1,64] a, float[1,64] b) { a = MatMul(p, v) b = Identity(x) },
                           else_branch = e () => (float[1,64] c, float[1,64] d) { c = Abs(p) d = Identity(c) }>
        }""",
        **CONSTANTS,
    )
    assert 4 < np.count_nonzero((DATA @ WEIGHTS["w"]).mean(axis=1) > 0) < 20
    content = tflite_bytes(bittrue.quantize(model, target="litert", weights="float", activations="float"))
    for wanted, actual in zip(outputs(model, DATA), on_litert(content, [DATA]), strict=True):
        assert sqnr(wanted, actual) > 80


def test_a_loop_that_ends_by_the_data_is_refused_by_name():
    model = build(
        """(float[1,64] x) => (y) { p = MatMul(x, w)
            [halving] y = Loop(three, yes, p) <body = b (int64 i, bool go, float[1,64] h) =>
                (bool on, float[1,64] next) {
                next = Tanh(h) m = ReduceMean<keepdims=0>(next) on = Greater(m, zero) }> }""",
        yes=True,
        **CONSTANTS,
    )
    with pytest.raises(bittrue.InputError, match=r"Loop .at halving.* --stop-at p"):
        bittrue.quantize(model, DATA, target="litert")


@needs_compiler
def test_the_c_keeps_the_input_of_a_fixed_switch(tmp_path):
    samples = [{"x": row[None], "mode": np.array(1)} for row in DATA]
    bittrue.quantize(switched(), samples, target="tflite-micro", effort="fast").export(source := tmp_path / "model.c")
    edges = header_values(source)
    codes = np.clip(np.rint(DATA / edges["INPUT0_SCALE"]) + edges["INPUT0_ZERO_POINT"], -128, 127).astype(np.int8)
    (found,) = as_c(source, [codes, np.ones(24, np.int32)])
    assert sqnr(DATA @ WEIGHTS["w"], (found - edges["OUTPUT_ZERO_POINT"]) * edges["OUTPUT_SCALE"]) > 30
