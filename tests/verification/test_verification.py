"""The summary's figures equal an independent measurement, and each warning can fire."""

from dataclasses import replace

import numpy as np
import pytest
from support import build, exported, kernels, needs_runtime, normal, outputs, small_cnn, sqnr, weights

import bittrue
from bittrue._backends.onnxruntime.backend import OnnxRuntime

DATA, UNSEEN = normal(50, 3, 8, 8), normal(200, 3, 8, 8, seed=1)


def warned(result, text):
    return [warning for warning in result.summary.warnings if text in warning]


@needs_runtime(23)
def test_the_figures_are_those_of_the_exported_file():
    (wanted,) = outputs(small_cnn(), UNSEEN)
    labels = np.where(np.arange(200) % 4, wanted.argmax(axis=1), 0)
    result = bittrue.quantize(small_cnn(), DATA, eval=UNSEEN, labels=labels, weights="int4")
    written, summary = exported(result), result.summary
    (actual,) = outputs(written, UNSEEN)
    assert summary.outputs["y"].sqnr_db == pytest.approx(sqnr(wanted, actual), abs=0.01)
    assert summary.outputs["y"].top1_agreement == np.mean(wanted.argmax(axis=1) == actual.argmax(axis=1)) < 1
    assert summary.accuracy.float_top1 == np.mean(wanted.argmax(axis=1) == labels)
    assert summary.accuracy.quantized_top1 == np.mean(actual.argmax(axis=1) == labels)
    assert summary.size.quantized_bytes == written.ByteSize()
    assert all(kernels(written)[name] == count for name, count in summary.kernels.integer.items())
    assert (summary.kernels.integer_layers, summary.kernels.layers, summary.kernels.float) == (3, 3, {})
    assert len(str(summary).splitlines()) <= 24


def test_verification_samples_influence_no_decision():
    first = bittrue.quantize(small_cnn(), DATA[:16])
    without_influence = 0
    for row in range(16):
        changed = DATA[:16].copy()
        changed[row] *= 1.5
        without_influence += exported(bittrue.quantize(small_cnn(), changed)) == exported(first)
    assert without_influence == 2 == first.summary.samples.verification


def test_the_same_seed_gives_the_same_bytes_with_any_number_of_threads(monkeypatch):
    first = exported(bittrue.quantize(small_cnn(), DATA, seed=3))
    monkeypatch.setattr("bittrue._support.process.threads.worker_count", lambda: 5)
    assert exported(bittrue.quantize(small_cnn(), DATA, seed=3)) == first
    assert exported(bittrue.quantize(small_cnn(), DATA, seed=4)) != first


def test_a_good_result_draws_no_warning_about_accuracy():
    assert not [text for text in bittrue.quantize(small_cnn(), DATA).summary.warnings if "slower" not in text]


def test_too_few_samples_to_hold_out():
    result = bittrue.quantize(small_cnn(), DATA[:3])
    assert not result.summary.samples.held_out
    assert warned(result, "Too few samples")


@needs_runtime(23)
def test_an_inaccurate_result():
    assert warned(bittrue.quantize(small_cnn(), DATA, weights="int2", activations="int2"), "inaccurate: output 'y'")


@pytest.mark.parametrize(("seconds", "slower"), [([0.001, 0.002], True), ([0.002, 0.001], False)])
def test_a_result_slower_than_float(seconds, slower, monkeypatch):
    monkeypatch.setattr("bittrue._verification.verification.median_seconds", lambda *_: seconds)
    result = bittrue.quantize(small_cnn(), DATA)
    assert result.summary.speed.speedup == seconds[0] / seconds[1]
    assert bool(warned(result, "slower than float")) == slower


def test_layers_that_fall_back_to_float_kernels():
    result = bittrue.quantize(small_cnn(), DATA, activations="int16")
    assert result.summary.kernels.float["Conv"] == 2
    assert warned(result, "quantized layers ran on float kernels")


def test_saturation_shows_as_a_difference_from_the_unfused_graph(monkeypatch, rng):
    model = build("(float[N,32] x) => (float[N,4] y) { y = Gemm(x, w) }", w=np.ones((32, 4)))
    data = rng.uniform(0.8, 1, (20, 32)).astype(np.float32)
    assert not warned(bittrue.quantize(model, data, effort="fast"), "unfused")
    monkeypatch.setattr(OnnxRuntime, "target", replace(OnnxRuntime.target, pair_limit=None))
    result = bittrue.quantize(model, data, effort="fast")
    if sqnr(outputs(exported(result), data, optimize=False)[0], outputs(exported(result), data)[0]) > 40:
        pytest.skip("this CPU does not saturate")
    assert warned(result, "differs from its own unfused graph")


def test_float_accuracy_near_chance(rng):
    assert warned(bittrue.quantize(small_cnn(), DATA, eval=UNSEEN, labels=rng.integers(0, 5, 200)), "near chance")


def test_calibration_and_evaluation_preprocessed_differently():
    assert warned(bittrue.quantize(small_cnn(), DATA * 255, eval=UNSEEN), "Preprocess both in the same way")


def test_a_canonical_form_that_changes_the_function_is_reported(monkeypatch):
    monkeypatch.setattr("bittrue._graph.patterns.layers.Layer.scale_outputs", lambda layer, factors: layer.weights)
    assert warned(bittrue.quantize(small_cnn(), DATA), "before any quantization")


def test_a_model_without_weights():
    assert warned(bittrue.quantize(build("(float[N,2] x) => (float[N,2] y) { y = Relu(x) }"), normal(9, 2)), "Nothing")


def test_without_samples_nothing_is_claimed():
    result = bittrue.quantize(small_cnn(), activations="float")
    assert (result.summary.outputs, result.summary.speed) == ({}, None)
    assert warned(result, "not measured")


def test_many_outputs_still_fit_one_screen():
    names = [f"y{index}" for index in range(30)]
    body = " ".join(f"{name} = Gemm(x, w)" for name in names)
    model = build(
        f"(float[N,4] x) => ({', '.join(f'float[N,4] {name}' for name in names)}) {{ {body} }}", w=weights(4, 4)
    )
    summary = bittrue.quantize(model, normal(30, 4)).summary
    assert list(summary.outputs) == names
    assert len(str(summary).splitlines()) <= 24
