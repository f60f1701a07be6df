"""Rare loud samples, such as a sensor's events: the written file serves them, or the verdict says that it does not."""

import numpy as np
import pytest
from support import build, exported, integer_share, normal, op_counts, outputs, small_cnn, sqnr, weights

import bittrue

EVENTS = [5, 77]


def sensor_model():
    return build(
        """(float[N,16] x) => (float[N,4] y) {
            a = Gemm(x, w0) r = Relu(a) b = Gemm(r, w1) s = Relu(b) y = Gemm(s, w2)
        }""",
        w0=weights(16, 64),
        w1=weights(64, 64),
        w2=weights(64, 4),
    )


def with_events(rows=EVENTS, count=128, seed=0):
    data = normal(count, 16, seed=seed)
    data[rows] *= 30
    return data


def worst_sample(model, actual, data):
    return min(map(sqnr, outputs(model, data)[0], actual))


def on_onnxruntime(result, data):
    return outputs(exported(result), data)[0]


@pytest.mark.parametrize("effort", ["fast", "standard"])
@pytest.mark.parametrize("rows", [EVENTS, [0], [*range(0, 128, 9)], [*range(0, 128, 4)]])
def test_events_and_ordinary_samples_are_both_served(rows, effort):
    model, data, fresh = sensor_model(), with_events(rows), normal(40, 16, seed=1)
    result = bittrue.quantize(model, data, effort=effort, task="regression")
    assert worst_sample(model, on_onnxruntime(result, data[rows]), data[rows]) > 20
    assert sqnr(outputs(model, fresh)[0], on_onnxruntime(result, fresh)) > 30
    samples = result.summary.samples
    assert (result.summary.verdict, samples.left_out, integer_share(exported(result))) == ("good", {}, 1)
    assert [int(name.split()[1]) for name in samples.loud] == rows
    assert samples.calibration + samples.guard + samples.verification == 128


def test_an_event_is_served_when_the_split_would_hold_it_out():
    model, held_out = sensor_model(), np.random.default_rng(0).permutation(128)[:2]
    data = with_events(held_out)
    result = bittrue.quantize(model, data, task="regression")
    assert worst_sample(model, on_onnxruntime(result, data[held_out]), data[held_out]) > 20
    assert (result.summary.samples.verification, result.summary.samples.held_out) == (16, True)


def test_events_of_all_sizes_leave_no_gap_and_are_served():
    model, data, fresh = sensor_model(), normal(128, 16), normal(40, 16, seed=1)
    data[:8] *= np.geomspace(2, 60, 8, dtype=np.float32)[:, None]
    result = bittrue.quantize(model, data, task="regression", effort="fast")
    assert worst_sample(model, on_onnxruntime(result, data[:8]), data[:8]) > 20
    assert sqnr(outputs(model, fresh)[0], on_onnxruntime(result, fresh)) > 30


def test_an_event_that_shows_only_after_the_first_layer_is_served():
    filters = weights(256, 16)
    filters[:, 0] = 1
    model = build(
        "(float[N,256] x) => (float[N,4] y) { a = Gemm(x, w0) r = Relu(a) y = Gemm(r, w1) }",
        w0=filters,
        w1=weights(16, 4),
    )
    data, held_out = normal(128, 256), np.random.default_rng(0).permutation(128)[:1]
    data[held_out] = 2
    result = bittrue.quantize(model, data, task="regression")
    assert worst_sample(model, on_onnxruntime(result, data[held_out]), data[held_out]) > 20


@pytest.mark.parametrize("target", ["litert", "tflite-micro", "pow2"])
def test_devices_serve_both_kinds(target):
    model, data = sensor_model(), with_events()
    ports = {"input_type": "float32", "output_type": "float32"}
    result = bittrue.quantize(model, data, target=target, task="regression", effort="fast", **ports)
    actual, wanted = bittrue.run(result, data)["y"], outputs(model, data)[0]
    assert worst_sample(model, actual[EVENTS], data[EVENTS]) > 20
    assert sqnr(np.delete(wanted, EVENTS, 0), np.delete(actual, EVENTS, 0)) > 25
    assert result.summary.verdict == "good"


@pytest.mark.parametrize("options", [{"target": "sq8"}, {"target": "tflite-micro", "input_type": "int8"}])
def test_where_eight_bits_cannot_serve_both_the_verdict_says_so(options):
    summary = bittrue.quantize(sensor_model(), with_events(), task="regression", **options).summary
    assert summary.verdict in ("degraded", "broken")
    assert summary.samples.left_out == {}
    assert "loud samples" in summary.verdict_reason


@pytest.mark.parametrize("task", ["regression", "classification"])
def test_events_that_only_eval_has_count(task):
    evaluation = with_events([3], 200, seed=1)
    summary = bittrue.quantize(sensor_model(), normal(64, 16), eval=evaluation, task=task, effort="fast").summary
    assert (summary.search[0].verdict in ("degraded", "broken"), summary.verdict) == (True, "good")


def test_loud_samples_do_not_hide_the_error_of_the_others():
    options = {"recipe": {"steps": {"wide_ranges": False}}, "effort": "fast", "task": "regression", "weights": "int8"}
    model, data = sensor_model(), with_events()
    result = bittrue.quantize(model, data, eval=data, **options)
    fresh = normal(40, 16, seed=1)
    assert sqnr(outputs(model, fresh)[0], on_onnxruntime(result, fresh)) < 15
    assert result.summary.verdict in ("degraded", "broken")


def test_an_output_that_is_near_zero_for_the_one_event_does_not_block_its_cure():
    data, fresh, matrix = with_events([5]), normal(40, 16, seed=1), weights(16, 8)
    matrix[:, 0] -= data[5] * (data[5] @ matrix[:, 0] - 0.01) / (data[5] @ data[5])
    model = build("(float[N,16] x) => (float[N,8] y) { y = Gemm(x, w) }", w=matrix)
    result = bittrue.quantize(model, data, task="regression", effort="fast")
    assert sqnr(outputs(model, fresh)[0], on_onnxruntime(result, fresh)) > 30


def test_ranges_do_without_a_glitch_that_the_model_ignores():
    first = weights(16, 32)
    first[0] = 0
    model = build(
        "(float[N,16] x) => (float[N,4] y) { a = Gemm(x, w0) r = Relu(a) y = Gemm(r, w1) }", w0=first, w1=weights(32, 4)
    )
    data = normal(64, 16)
    data[7, 0] = 400
    result = bittrue.quantize(model, data, task="regression")
    assert sqnr(outputs(model, data)[0], on_onnxruntime(result, data)) > 30
    assert (result.summary.stages[0].name, result.summary.stages[0].kept) == ("outliers", True)
    assert not result.summary.left_in_float


def test_a_glitch_in_a_picture_leaves_the_others_accurate_and_is_named():
    data, fresh = normal(64, 3, 8, 8), normal(20, 3, 8, 8, seed=1)
    data[7, 0, 0, 0] = 400
    result = bittrue.quantize(small_cnn(), data)
    for some in (fresh, data[7:8]):
        assert sqnr(outputs(small_cnn(), some)[0], on_onnxruntime(result, some)) > 25
    assert "sample 7 " in "".join(result.summary.warnings)


def test_one_ruined_sample_is_not_averaged_away():
    """Both of its features are clipped to the same value, though it is too little louder to be set apart."""
    place = 5
    model = build("(float[N,2] x) => (float[N,1] y) { y = Gemm(x, w) }", w=[[1.0], [-1.0]])
    level, difference = normal(4000), 0.2 * normal(4000, seed=1)
    data = np.stack([level + difference, level], axis=1).clip(-2, 2)
    evaluation = data[2000:].copy()
    evaluation[place] = 3.5, 3
    result = bittrue.quantize(model, data[:2000], eval=evaluation, effort="fast")
    wanted, actual = outputs(model, evaluation)[0], on_onnxruntime(result, evaluation)
    assert (sqnr(wanted, actual) > 20, sqnr(wanted[place], actual[place]) < 3) == (True, True)
    assert (result.summary.verdict, f"sample {place} " in result.summary.verdict_reason) == ("degraded", True)


def test_leaving_outliers_out_keeps_the_dynamic_start_of_shared_weights():
    model = build(
        """(float[N,4,16] x) => (float[N,4,128] y) {
            n = MatMul(x, narrow) t = Tanh(n) a = MatMul(t, w) r = Relu(a) y = MatMul(r, w)
        }""",
        narrow=weights(16, 128),
        w=weights(128, 128),
    )
    data, recipe = normal(40, 4, 16), {"steps": {"outliers": True, "dynamic": {"sqnr": 1}, "per_token": False}}
    plain = bittrue.quantize(model, data, recipe=recipe)
    data[7] *= 100
    result = bittrue.quantize(model, data, recipe=recipe)
    assert len(result.summary.samples.left_out) == 1
    assert (
        op_counts(exported(result))["DynamicQuantizeLinear"] == op_counts(exported(plain))["DynamicQuantizeLinear"] == 2
    )
