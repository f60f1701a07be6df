"""TFLite files whose shapes depend on the data, against ONNX Runtime's results for the same model."""

import re

import numpy as np
import pytest
from devices import litert, tflite_bytes, tflite_kinds
from onnxruntime import InferenceSession
from support import build, normal, weights

import bittrue

# Each reads x, which is 1x12x4, and gives y. `rows` are those of its rows that start with more than one.
ROWS = """flat = Squeeze(x, first) lead = Gather<axis=1>(flat, nought) hit = Greater(lead, one)
    rows = Compress<axis=0>(flat, hit)"""
SUPPRESSION = "t = Transpose<perm=[0,2,1]>(x) y = NonMaxSuppression{}({}, t, {})"
BODIES = {
    "places": "a = Greater(x, one) y = NonZero(a)",
    "selection": f"{ROWS} y = Identity(rows)",
    "flat selection": f"{ROWS} y = Compress(x, hit)",
    "arithmetic": f"{ROWS} a = Sigmoid(rows) b = Mul(a, row) c = Max(b, rows) y = Softmax(c)",
    "product": f"{ROWS} y = MatMul(rows, square)",
    "reductions": f"{ROWS} a = ReduceMax(rows, second) b = ReduceSum(rows, first) y = Add(a, b)",
    "columns": f"""{ROWS} a, b = Split<axis=1>(rows, parts) c = Slice(rows, last, end, second)
        y = Concat<axis=1>(b, c, a)""",
    "joined": f"{ROWS} y = Concat<axis=0>(rows, flat, rows)",
    "first few": f"{ROWS} y = Slice(rows, first, two, first)",
    "counted": f"{ROWS} s = Shape(rows) n = Gather(s, nought) y = Range(nought, n, step)",
    "filled": f"{ROWS} s = Shape(rows) a = ConstantOfShape(s) b = Expand(row, s) y = Sub(a, b)",
    "reshaped": f"{ROWS} a = Unsqueeze(rows, second) b = Tile(a, repeats) c = Flatten(b) y = Transpose(c)",
    "gathered": "a = Greater(x, one) p = NonZero(a) t = Transpose(p) y = GatherND(x, t)",
    "sorted": f"{ROWS} v = Gather<axis=1>(rows, nought) k = Shape(v) u, i = TopK(v, k) y = Gather(rows, i)",
    "guarded": f"""{ROWS} n = Size(rows) none = Equal(n, nought)
        y = If(none) <then_branch = t () => (float[A,4] a) {{ a = Identity(rows) }},
            else_branch = e () => (float[B,4] d) {{ b = Gather<axis=1>(rows, third) c = Unsqueeze(b, second)
                m = ReduceMax<keepdims=0>(rows) d = Sum(rows, c, m) }}>""",
    "suppression": SUPPRESSION.format("", "x", "end, overlap, one"),
    "suppression to a few": SUPPRESSION.format("", "x", "two, overlap"),
    "suppression of any overlap": "a = Abs(x) " + SUPPRESSION.format("<center_point_box=1>", "a", "end"),
    "suppression of a selection": f"""{ROWS} b = Unsqueeze(rows, first) t = Transpose<perm=[0,2,1]>(b)
        p = NonMaxSuppression(b, t, end, overlap) i = Gather<axis=1>(p, third) y = Gather(rows, i)""",
}
CONSTANTS = {
    "nought": 0,
    "step": 1,
    "third": 2,
    "one": 1.0,
    "overlap": 0.2,
    "first": [0],
    "second": [1],
    "two": [2],
    "last": [-1],
    "end": [np.iinfo(np.int64).max],
    "parts": [1, 3],
    "repeats": [1, 2, 1],
    "row": np.linspace(0.5, 2, 4),
    "square": weights(4, 4),
}


def in_turn(content, samples):
    """One interpreter takes them all, so that a shape left from the sample before would show."""
    interpreter = litert(content)
    for sample in samples:
        (port,) = interpreter.get_input_details()
        interpreter.set_tensor(port["index"], sample[None])
        interpreter.invoke()
        yield [interpreter.get_tensor(one["index"]) for one in interpreter.get_output_details()]


@pytest.mark.parametrize("name", BODIES)
def test_what_is_selected_by_value_is_what_onnx_runtime_selects(name):
    used = {key: value for key, value in CONSTANTS.items() if re.search(rf"[ (]{key}[,)]", BODIES[name])}
    model = build(f"(float[1,12,4] x) => (y) {{ {BODIES[name]} }}", opset=21, ir_version=10, **used)
    content = tflite_bytes(bittrue.quantize(model, target="litert", weights="float", activations="float"))
    data, session = 2 * normal(9, 12, 4), InferenceSession(model.SerializeToString())
    data[[0, 4]] = -np.abs(data[[0, 4]])  # nothing is selected
    for sample, (actual,) in zip(data, in_turn(content, data), strict=True):
        (wanted,) = session.run(None, {"x": sample[None]})
        np.testing.assert_allclose(actual, wanted, rtol=1e-5, atol=1e-6, strict=True)


def detector():
    return build(
        """(float[1,24,8] x) => (boxes, scores) {
            [hidden] h = MatMul(x, w) r = Relu(h) [box_head] o = MatMul(r, to_box) b = Add(o, anchors)
            [score_head] l = MatMul(r, to_score) s = Sigmoid(l) t = Transpose<perm=[0,2,1]>(s)
            [nms] p = NonMaxSuppression(b, t, most, overlap, least) i = Gather<axis=1>(p, third)
            boxes = Gather<axis=1>(b, i) scores = GatherND(t, p)
        }""",
        w=weights(8, 16),
        to_box=weights(16, 4),
        to_score=3 * weights(16, 2),
        anchors=np.arange(24)[:, None] * 10.0 + [0, 0, 40, 40],
        most=[10],
        overlap=0.3,
        least=0.8,
        third=2,
    )


def test_a_detector_keeps_its_suppression_behind_integer_layers(tmp_path):
    result = bittrue.quantize(model := detector(), data := normal(32, 24, 8), target="litert", effort="fast")
    content, session = tflite_bytes(result), InferenceSession(model.SerializeToString())
    assert (result.summary.kernels.integer_layers, tflite_kinds(content).count("NON_MAX_SUPPRESSION_V4")) == (3, 2)
    assert "nms" in result.summary.left_in_float["no integer kernel for NonMaxSuppression"]
    result.save(tmp_path / "run.bittrue")
    assert tflite_bytes(bittrue.load(tmp_path / "run.bittrue")) == content

    scale, zero_point = litert(content).get_input_details()[0]["quantization"]
    codes, found = np.clip(np.rint(data / scale) + zero_point, -128, 127).astype(np.int8), []
    for sample, (boxes, _) in zip(data, in_turn(content, codes), strict=True):
        wanted = session.run(None, {"x": sample[None]})[0][0]
        found += [np.abs(boxes[0] - box).max(axis=1).min(initial=np.inf) < 2 for box in wanted]
    assert len(found) > 100
    assert np.mean(found) > 0.9


@pytest.mark.parametrize("integer_only", [True, False])
def test_a_microcontroller_is_told_where_to_cut_the_suppression_off(integer_only):
    with pytest.raises(bittrue.InputError, match=r"at nms.* --stop-at b --stop-at t"):
        bittrue.quantize(detector(), normal(8, 24, 8), target="tflite-micro", integer_only=integer_only)
