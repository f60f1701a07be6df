"""A run with no format goes on until it is good, and what stays broken is not written."""

import json

import numpy as np
import onnx
import pytest
from support import CORPUS, build, exported, needs_corpus, normal, outputs, sqnr, twenty_layers, weights

import bittrue
from benchmarks.verdicts.signal_cases import picture_pairs
from bittrue import InputError

DATA, UNSEEN = (normal(100, 24, seed=seed) * (np.arange(24) < 23) for seed in (0, 1))
REGRESSION = {"task": "regression", "recipe": {"steps": {"rounding": False, "equalization": False}}}


def noise_share(model, found, data):
    wanted = outputs(model, data)[0]
    return np.square(found - wanted).mean() / wanted.var(axis=0).mean()


def with_a_loud_channel():
    """Between two layers, one channel is so large that the others get no steps. The second layer ignores it."""
    first, second = weights(24, 24), weights(24, 24, seed=1)
    first[:, 0] *= 150
    second[0] = 0
    text = """(float[N,24] x) => (float[N,24] y) {
        [a] a = Gemm(x, w0) [b] b = Gemm(a, first) [c] c = Gemm(b, second) [d] d = Gemm(c, w1) [e] y = Gemm(d, w2)
    }"""
    turns = [np.linalg.qr(normal(24, 24, seed=seed))[0] for seed in range(3)]
    return build(text, first=first, second=second, w0=turns[0], w1=turns[1], w2=turns[2])


@pytest.mark.parametrize("target", ["onnxruntime", "tflite-micro", "litert"])
def test_a_default_run_goes_on_until_it_is_good(target):
    model = with_a_loud_channel()
    options = {"target": target, "effort": "fast", "output_type": "float32" if target != "onnxruntime" else None}
    result = bittrue.quantize(model, DATA, **options, **REGRESSION)
    summary = result.summary
    assert (summary.search[0].verdict, summary.verdict) == ("broken", "good")
    assert [one.verdict for one in summary.search if one.kept] == ["good"]
    assert noise_share(model, bittrue.run(result, UNSEEN)["y"], UNSEEN) < 0.01
    assert summary.kernels.integer_layers >= 2
    assert "as asked" not in "".join(summary.left_in_float)
    assert "Search" in str(summary)


def test_only_the_sensitive_layer_gets_wider_weights():
    model = twenty_layers()
    first, again = (bittrue.quantize(model, DATA, target="pow2", **REGRESSION) for _ in range(2))
    wide = [row["name"] for row in first.formats() if row["role"] == "weight" and row["format"] != "int8"]
    assert (first.summary.verdict, "w13" in wide, len(wide) < 10) == ("good", True, True)
    assert first.formats() == again.formats()


def test_max_drop_sets_the_line_and_a_format_ends_the_search():
    model, options = with_a_loud_channel(), {"effort": "fast", **REGRESSION}
    stated = bittrue.quantize(model, DATA, activations="int8", **options)
    loss = stated.summary.outputs["y"].loss
    assert (stated.summary.verdict, stated.summary.search, stated.summary.withheld) == ("broken", [], False)
    assert loss.value == pytest.approx(noise_share(model, outputs(exported(stated), UNSEEN)[0], UNSEEN), rel=0.2)
    assert (stated.summary.samples.verification, stated.summary.samples.scored) == (12, 100)
    assert "try --activations float, which was good" in stated.summary.verdict_reason
    tight = bittrue.quantize(model, DATA, max_drop="0.001%", **options)
    assert tight.summary.verdict == "good"
    assert sqnr(*(outputs(one, UNSEEN)[0] for one in (model, exported(tight)))) > 49
    with pytest.raises(InputError, match="The drop cannot be 'little'"):
        bittrue.quantize(model, DATA, max_drop="little")


def test_the_advised_drop_makes_the_result_good():
    model = build("(float[N,24] x) => (float[N,24] y) { y = Gemm(x, w) }", w=weights(24, 24))
    options = {"weights": "int3", "activations": "float", "effort": "fast", "task": "regression"}
    result = bittrue.quantize(model, DATA, **options)
    assert "try --weights int8, which was good" in result.summary.verdict_reason
    degraded = bittrue.quantize(model, DATA, eval=2 * UNSEEN, target="sq8", task="regression").summary
    drop = degraded.verdict_reason.partition("give --max-drop ")[2].rstrip(".")
    again = bittrue.quantize(model, DATA, eval=2 * UNSEEN, target="sq8", task="regression", max_drop=drop).summary
    assert (degraded.verdict, again.verdict) == ("degraded", "good")


def test_what_stays_broken_is_not_written(cli, tmp_path):
    """The ranges come from samples a thirtieth of the size, and the target has no float."""
    onnx.save(build("(float[N,24] x) => (float[N,24] y) { y = Gemm(x, w) }", w=weights(24, 24)), tmp_path / "m.onnx")
    np.savez(tmp_path / "data.npz", x=DATA / 30)
    np.savez(tmp_path / "eval.npz", x=UNSEEN)
    (tmp_path / "net.c").write_text("earlier")
    command = ["m.onnx", "--data", "data.npz", "--eval", "eval.npz", "--task", "regression", "-o", "net.c"]
    done = cli("quantize", *command, "--save", "run.bittrue", "--report", "page.html", "--json")
    assert (done.status, done.json["verdict"], done.json["output"], done.json["withheld"]) == (3, "broken", None, True)
    assert "give --force" in done.err
    assert [(tmp_path / name).exists() for name in ("run.bittrue", "page.html", "net.h")] == [True, True, False]
    with pytest.raises(InputError, match="the result is broken"):
        bittrue.load(tmp_path / "run.bittrue").export(tmp_path / "net.c")
    assert cli("export", "run.bittrue", "-o", "net.c").status == cli("tune", *command, "--max-trials", 2).status == 3
    assert (tmp_path / "net.c").read_text() == "earlier"
    for arguments in (["export", "run.bittrue", "-o", "net.c", "--force"], ["quantize", *command, "--weights", "int8"]):
        (tmp_path / "net.c").unlink()
        assert (cli(*arguments).status, (tmp_path / "net.c").exists()) == (0, True)


def autoencoder(*, with_score):
    """Normal samples lie near four directions, which it keeps."""
    basis = np.linalg.qr(normal(24, 4))[0]
    samples = normal(700, 4) @ basis.T + 0.004 * normal(700, 24)
    samples[400:] += 0.004 * normal(300, 24, seed=1)
    tail = "e = Sub(r, x) s = Mul(e, e) y = ReduceMean<axes=[1]>(s)" if with_score else "y = Identity(r)"
    text = f"(float[1,24] x) => (float[1,{1 if with_score else 24}] y) {{ h = Gemm(x, a) r = Gemm(h, b) {tail} }}"
    return build(text, a=basis, b=basis.T.copy()), samples[:100], samples[100:]


@pytest.mark.parametrize("with_score", [False, True])
def test_an_anomaly_detector_keeps_its_false_alarms_and_its_alarms(with_score):
    model, data, unseen = autoencoder(with_score=with_score)
    result = bittrue.quantize(model, data, eval=unseen, target="pow2", output_type="float32")
    pair = outputs(model, unseen)[0], bittrue.run(result, unseen)["y"]
    wanted, found = (one[:, 0] if with_score else np.square(one - unseen).mean(axis=1) for one in pair)
    threshold, output = np.quantile(wanted[:300], 0.99), result.summary.outputs["y"]
    assert (output.task, result.summary.search[0].verdict, result.summary.verdict) == ("anomaly", "broken", "good")
    assert np.mean(found[:300] > threshold) < 0.05
    assert np.mean(found[300:] > threshold) == pytest.approx(np.mean(wanted[300:] > threshold), abs=0.05)
    assert np.mean(found[:300] > output.metric.beside["threshold"]) < 0.03


def test_an_anomaly_score_is_wide_even_beside_int8():
    model, data, _ = autoencoder(with_score=True)
    result = bittrue.quantize(model, data, target="tflite-micro", activations="int8", effort="fast")
    formats = {row["name"]: row["format"] for row in result.formats()}
    assert (formats["h"], formats["y"]) == ("int8", "int16")


def test_tune_goes_by_the_verdicts_loss():
    summary = bittrue.tune(with_a_loud_channel(), DATA, UNSEEN, effort="fast", **REGRESSION).summary
    assert (summary.tuning.metric, summary.tuning.goal, summary.tuning.met) == ("loss", 1, True)
    assert summary.tuning.trials[summary.tuning.chosen - 1].score == pytest.approx(
        100 * summary.outputs["y"].loss.value
    )
    json.dumps(summary.to_dict(), allow_nan=False)


@needs_corpus
@pytest.mark.parametrize(("weights", "verdict"), [("int8", "good"), ("int4", "degraded")])
def test_resnet8_from_a_hundred_unlabelled_pictures(weights, verdict):
    """Four bits lose 6.7% of the labelled accuracy."""
    model, data = CORPUS / "models/cifar10/resnet8_float.tflite", np.load(CORPUS / "data/cifar10/train_500.npz")["x"]
    summary = bittrue.quantize(model, data[:100], weights=weights, activations="float", effort="fast").summary
    (output,) = summary.outputs.values()
    assert (summary.verdict, output.loss.low < 0.067 < output.loss.high) == (verdict, verdict == "degraded")


@needs_corpus
def test_the_constants_of_the_estimates_on_a_detector_and_a_picture():
    """With labels, these runs lose 5.1% of the mAP and 0.45 dB."""
    pictures = sorted((CORPUS / "data/coco/images").glob("*.jpg"))[:32]
    shrunk = picture_pairs("espcn-coco", pictures[0].parent, 96, 100)[0]
    for name, data, options, lost in (
        ("yolox_nano", pictures, {"weights": "int6", "channels": "bgr", "letterbox": 114}, 0.051),
        ("super_resolution", shrunk, {"weights": "int8"}, 0.45),
    ):
        model = CORPUS / f"models/onnx/{name}.onnx"
        result = bittrue.quantize(model, data, activations="float", effort="fast", **options)
        (output,) = result.summary.outputs.values()
        assert output.loss.value == pytest.approx(lost, rel=0.5)
