"""The verdict of whole runs: what it says is true, and it says so where it cannot tell."""

import base64
import io
import json
import re

import numpy as np
import onnx
import pytest
from PIL import Image
from support import build, exported, integer_share, needs_runtime, normal, outputs, small_cnn, sqnr, weights
from task_cases import OBJECTS, PLACED_HEADS, batch_of, tasks_of, tiny_detector

import bittrue
from bittrue import InputError
from bittrue._backends.tflite_micro.interpreter import has_micro
from bittrue._reports.page.pictures import worst_pictures
from bittrue._verification.judging import Run

DATA, UNSEEN = normal(40, 8), normal(60, 8, seed=1)
PICTURES = normal(12, 3, 16, 16)


def dense(tail="y = Identity(h)", width=4, kind="float", **constants):
    text = f"(float[N,8] x) => ({kind}[N,{width}] y) {{ g = Gemm(x, w0) r = Relu(g) h = Gemm(r, w1) {tail} }}"
    return build(text, w0=weights(8, 32), w1=weights(32, width), **constants)


def segmenter(offset=0.0):
    text = "(float[N,3,16,16] x) => (float[N,4,16,16] y) { y = Conv<pads=[1,1,1,1]>(x, w, b) }"
    return build(text, w=weights(4, 3, 3, 3), b=np.full(4, float(offset)))


def fast(model, data=DATA, unseen=UNSEEN, **options):
    return bittrue.quantize(model, data, eval=unseen, effort="fast", **options)


@needs_runtime(23)
def test_the_verdict_comes_first_and_strict_exits_3_but_writes(cli, project):
    quantize = "quantize model.onnx --data data.npz --eval data.npz --effort fast --task regression --strict -o q.onnx"
    good = cli(*quantize.split(), "--json")
    assert (good.status, list(good.json)[:3]) == (0, ["verdict", "verdict_reason", "verified_by"])
    assert (good.json["verdict"], good.json["verified_by"], good.json["outputs"]["y"]["task"]) == (
        "good",
        "file",
        "regression",
    )
    (project / "q.onnx").unlink()
    bad = cli(*quantize.split(), "--weights", "int2")
    assert (bad.status, (project / "q.onnx").exists()) == (3, True)
    assert re.match(r"  Verdict +(broken|degraded)", bad.out.splitlines()[2])
    compared = cli(
        "compare", "model.onnx", "q.onnx", "--data", "data.npz", "--task", "y=regression", "--strict", "--json"
    )
    assert (compared.status, next(iter(compared.json))) == (3, "verdict")
    assert "Did you mean 'detection'" in cli(*quantize.split(), "--task", "y=detecton").err


def test_an_offset_hides_no_error_and_the_advice_holds():
    result = fast(segmenter(-90), PICTURES, PICTURES, activations="int8")
    wanted, actual = (outputs(model, PICTURES)[0].argmax(axis=1) for model in (segmenter(-90), exported(result)))
    ious = [((wanted == at) & (actual == at)).sum() / ((wanted == at) | (actual == at)).sum() for at in range(4)]
    summary = result.summary
    assert summary.outputs["y"].sqnr_db > 40
    assert (summary.verdict, summary.outputs["y"].metric.value) == ("degraded", pytest.approx(np.mean(ious)))
    assert "try --activations float" in summary.verdict_reason
    assert fast(segmenter(-90), PICTURES, PICTURES, activations="float").summary.verdict == "good"


def test_a_remedy_that_does_not_help_is_not_advised():
    summary = fast(dense(), DATA / 30, target="tflite-micro", budget_for="tflite", task="regression").summary
    assert (summary.verdict, summary.verified_by) == ("broken", "file" if has_micro() else "reference")
    assert "int16" not in summary.verdict_reason
    assert "more precision was tried, and is not enough" in summary.verdict_reason


@pytest.mark.parametrize(
    ("model", "data", "unseen", "cause"),
    [
        (dense(), 0 * DATA, None, "calibration samples are alike"),
        (dense(), DATA, 0 * UNSEEN, "every sample the same output"),
        (dense("s = Sub(h, c) y = Log(s)", c=50.0), DATA, UNSEEN, "NaN or infinity"),
        (dense(), DATA[:3], None, "3 samples are too few"),
        (dense("s = Add(h, c) y = Softmax(s)", c=[9.0, 0, 0, 0]), DATA, UNSEEN, "the same class"),
        (tiny_detector(), PICTURES - 3, PICTURES - 3, "detects nothing"),
    ],
    ids=["zeros", "zeros to verify on", "NaN", "few", "one class", "no boxes"],
)
def test_samples_that_cannot_tell(model, data, unseen, cause):
    summary = fast(model, data, unseen).summary
    assert (summary.verdict, cause in summary.verdict_reason) == ("unknown", True)


def test_nothing_ran_on_a_runtime_that_is_not_there():
    summary = fast(dense(), target="tensorrt").summary
    assert summary.verified_by == "estimate"
    assert "layers ran" not in str(summary)


def test_the_share_counts_the_weights_of_any_operator():
    model = dense(
        "p = Mul(h, m) s = Sin(p) y = ReduceSum<keepdims=0>(s, first)", m=normal(90, 1, 4), first=np.array([0])
    )
    result = fast(model)
    assert result.summary.size.integer_weight_share == integer_share(exported(result)) < 0.6


@pytest.mark.parametrize(
    "draw",
    [
        "n = RandomNormalLike(h)",
        "n = RandomUniform<shape=[1,4], high=5.0>()",
        "s = Shape(h) p = ConstantOfShape<value=float[1] {0.5}>(s) n = Bernoulli(p)",
        "s = Shape(h) p = ConstantOfShape(s) k = Multinomial(p) n = Cast<to=1>(k)",
    ],
)
def test_a_models_own_noise_is_no_error(draw):
    model = dense(f"{draw} y = Add(h, n)")
    first, second = (fast(model, task="regression") for _ in range(2))
    assert first.summary.outputs == second.summary.outputs
    assert first.summary.outputs["y"].sqnr_db > 25
    assert exported(first) == exported(second)
    drawn = bittrue.run(first, np.zeros((20, 8), np.float32) - 2)["y"]
    assert len(np.unique(drawn, axis=0)) > 1


def test_a_forgotten_divisor():
    pixels = np.random.default_rng(0).integers(0, 256, (30, 3, 8, 8), np.uint8)
    raw, divided = (fast(small_cnn(), pixels, pixels, task="regression", divisor=one).summary for one in (None, 255))
    assert (raw.verdict != "good", "--divisor 255" in raw.verdict_reason) == (True, True)
    assert "--divisor" not in "".join([divided.verdict_reason, *divided.warnings])


def test_a_float_model_that_is_unsure_of_everything():
    assert "unsure of every sample" in "".join(fast(dense("y = Softmax(h)", 200)).summary.warnings)


@pytest.mark.parametrize("width", [1, 4])
@needs_runtime(23)
def test_accuracy_of_one_sigmoid_and_of_several(width, tmp_path):
    model = dense("y = Sigmoid(h)", width)
    labels = (outputs(model, UNSEEN)[0] > 0.6).astype(np.int64)
    np.savez(tmp_path / "eval.npz", x=UNSEEN, y=labels)
    result = fast(model, unseen=tmp_path / "eval.npz", weights="int3")
    right = [np.mean((outputs(one, UNSEEN)[0] > 0.5) == labels) for one in (model, exported(result))]
    assert [result.summary.accuracy.float_top1, result.summary.accuracy.quantized_top1] == pytest.approx(right)


@pytest.fixture
def photos(tmp_path):
    """Twice as wide as high, so that a letterbox of 16 has them in rows 4 to 12."""
    (folder := tmp_path / "photos").mkdir()
    for at, pixels in enumerate(np.random.default_rng(0).integers(0, 256, (6, 32, 64, 3), np.uint8)):
        Image.fromarray(pixels).save(folder / f"{at}.png")
    return folder


@pytest.mark.parametrize(("align", "rows"), [(None, slice(4, 12)), ("top-left", slice(0, 8))])
def test_a_letterbox(photos, align, rows):
    model = build("(float[1,3,16,16] x) => (float[1,3,16,16] y) { y = Identity(x) }")
    wanted = np.full((16, 16, 3), 114)
    wanted[rows] = Image.open(photos / "0.png").resize((16, 8), Image.Resampling.BILINEAR)
    found = bittrue.run(model, photos, letterbox=114, letterbox_align=align)["y"][0]
    assert np.array_equal(found, wanted.transpose(2, 0, 1))
    for options in ({"letterbox": 300}, {"letterbox_align": "center"}, {"letterbox": 0, "crop": 8}):
        with pytest.raises(InputError, match="letterbox"):
            bittrue.run(model, photos, **options)


def test_map_from_coco_and_yolo_files(photos, tmp_path):
    """The first class is found exactly, and the second at an IoU of 0.72, which passes five of ten thresholds."""
    boxes = [(7, 4, 0, 26, 16), (9, 32, 8, 28 * 0.72, 22)]
    coco = {
        "images": [{"id": at + 50, "file_name": f"val/{at}.png"} for at in range(6)],
        "categories": [{"id": 9}, {"id": 7}],
        "annotations": [
            {"image_id": at + 50, "category_id": box[0], "bbox": box[1:]} for at in range(6) for box in boxes
        ],
    }
    (tmp_path / "coco.json").write_text(json.dumps(coco), encoding="utf-8-sig")
    (yolo := tmp_path / "labels").mkdir()
    lines = [
        f"{at} {(x + w / 2) / 64} {(y + h / 2) / 32} {w / 64} {h / 32}" for at, (_, x, y, w, h) in enumerate(boxes)
    ]
    for at in range(6):
        (yolo / f"{at}.txt").write_bytes("\r\n".join([*lines, ""]).encode())
    for labels in (tmp_path / "coco.json", yolo):
        summary = fast(tiny_detector(), photos, photos, labels=labels, letterbox=114, divisor=255).summary
        score = summary.outputs["y"].score
        assert (score.name, score.float_value, score.quantized_value) == ("map", *[pytest.approx(0.75)] * 2)
    (yolo / "3.txt").write_text("0 12 40 3 3")
    with pytest.raises(InputError, match=r"Line 1 of .*3.txt is no box"):
        fast(tiny_detector(), photos, photos, labels=yolo)


def test_mean_iou_from_masks(photos, tmp_path):
    options = {"divisor": 127.5, "offset": -1}
    found = bittrue.run(segmenter(), photos, **options)["y"].argmax(axis=1)
    truth = np.where(np.arange(16) < 4, 1, found)
    (masks := tmp_path / "masks").mkdir()
    for at, mask in enumerate(truth.astype(np.uint8)):
        Image.fromarray(mask.repeat(2, axis=0).repeat(4, axis=1)).save(masks / f"{at}.png")
    wanted = np.mean([((truth == at) & (found == at)).sum() / ((truth == at) | (found == at)).sum() for at in range(4)])
    for labels in (masks, truth):
        assert fast(segmenter(), photos, photos, labels=labels, **options).summary.outputs[
            "y"
        ].score.float_value == pytest.approx(wanted)


def test_character_errors_from_texts(tmp_path):
    model = build("(float[N,8,9] x) => (float[N,8,9] y) { h = MatMul(x, w) y = Softmax(h) }", w=8 * np.eye(9))
    lines = np.eye(9, dtype=np.float32)[[[3, 0, 1, 1, 0, 2, 0, 0], [2, 0, 8, 0, 5, 5, 0, 4]]]  # "cab" and "b ed"
    (tmp_path / "texts.txt").write_text("cab\nb bed\n")
    score = fast(model, lines, lines, labels=tmp_path / "texts.txt", classes=[*"abcdefg"]).summary.outputs["y"].score
    assert (score.name, score.float_value) == ("cer", 1 / 8)
    with pytest.raises(InputError, match="Give its alphabet with --classes"):
        fast(model, lines, lines, labels=["cab", "bed"])


def test_the_report_opens_with_the_verdict_and_shows_the_worst_masks(tmp_path):
    fast(segmenter(-90), PICTURES, PICTURES, activations="int8", report=tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text()
    assert page.index("<b>Degraded</b>") < page.index('class="card"')
    pictures = [np.asarray(Image.open(io.BytesIO(base64.b64decode(one)))) for one in re.findall('base64,([^"]*)', page)]
    assert len(pictures) == 8
    assert 0 < np.mean(pictures[0] != pictures[1]) < 0.5


def test_the_guard_prefers_the_tasks_metric_to_the_noise():
    """A shift of all logits is much noise and changes no class, and mending the weights changes many."""
    model = build(
        "(float[N,8] x) => (float[N,4] logits) { [head] logits = Gemm(x, w, b) }", w=weights(8, 4), b=np.zeros(4)
    )

    def mend_and_shift(draft):
        draft.set_range("x", -4, 4)
        draft.set_bias("head", draft.bias("head") + 3)

    recipe = {"activations": {"range": "percentile", "percentile": 55}}
    options = {"effort": "fast", "steps": [mend_and_shift], "recipe": recipe}
    (stage,) = bittrue.quantize(model, normal(500, 8), **options).summary.stages
    assert (stage.kept, stage.judged_by, stage.error_after > stage.error_before) == (True, "agreement", True)
    assert not bittrue.quantize(model, normal(500, 8), task="regression", **options).summary.stages[0].kept


def test_the_guard_runs_more_samples_only_where_a_few_cannot_tell():
    def jitter(draft):
        draft.set_range("x", *(1.01 * np.array(draft.range("x"))))

    def ruin(draft):
        draft.set_range("x", -0.01, 0.01)

    stages = bittrue.quantize(dense(), DATA, effort="fast", task="regression", steps=[ruin, jitter]).summary.stages
    assert [stage.samples for stage in stages] == [5, 24]


@needs_runtime(23)
def test_a_third_partys_file_gets_the_same_figures(tmp_path):
    result = fast(dense(), weights="int3")
    onnx.save(exported(result), tmp_path / "q.onnx")
    report = bittrue.compare(dense(), tmp_path / "q.onnx", UNSEEN)
    assert report["outputs"][0]["metric"] == result.summary.to_dict()["outputs"]["y"]["metric"]
    assert report["outputs"][0]["sqnr_db"] == pytest.approx(
        sqnr(*(outputs(m, UNSEEN)[0] for m in (dense(), exported(result)))), abs=0.01
    )


@pytest.mark.parametrize("kind", ["detection", "keypoints", "audio", "image", "transcription"])
def test_every_kind_of_picture_shows_the_difference(kind):
    tone, points = np.sin(0.3 * np.arange(8000))[None] / 2, np.random.default_rng(0).uniform(5, 60, (1, 6, 2))
    frames, picture = (
        np.eye(12)[[[3, 0, 0, 5, 0, 0, 7, 0]]] * 0.88 + 0.01,
        np.random.default_rng(0).random((1, 3, 96, 96)),
    )
    wanted, actual = {
        "detection": [PLACED_HEADS["YOLOX"](objects)["y"] for objects in (OBJECTS, OBJECTS[1:])],
        "keypoints": (points, points[:, ::-1]),
        "audio": (tone, tone**3),
        "image": (picture, picture**2),
        "transcription": (frames, frames[:, ::-1]),
    }[kind]
    (task,) = tasks_of([{"y": wanted}], chosen={"y": kind})
    (gallery,) = worst_pictures([(task, [(1.0, Run(batch_of(), {"y": wanted}, {"y": actual}))])], bgr=False)
    before, after = gallery.pairs[0].sides
    assert before != after
    assert Image.open(io.BytesIO(base64.b64decode(after.png))).width == 320
