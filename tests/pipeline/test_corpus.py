"""Real models, where the corpus is at hand. The floors sit a little under what the benchmark measures."""

from itertools import islice
from pathlib import Path

import numpy as np
import onnx
import pytest
from support import CORPUS, exported, needs_corpus, op_counts, outputs, session, sqnr

import bittrue
from benchmarks.preparation import prepare
from bittrue._plan.plan import Mode

pytestmark = needs_corpus


@pytest.mark.parametrize(
    ("name", "layers", "least_db"), [("mobilenet_v2_1.0_224", 53, 19), ("mobilenet_v1_0.25_224", 28, 18)]
)
def test_mobilenets(cli, name, layers, least_db):
    images = CORPUS / "data/imagenet"
    arguments = ["--data", images / "calib", "--eval", images / "eval/*0_*.jpg", "--divisor", 127.5, "--offset", -1]
    done = cli(
        "quantize",
        CORPUS / f"models/imagenet/{name}.onnx",
        *arguments,
        "--effort",
        "fast",
        "--weights",
        "int8",
        "-o",
        "q.onnx",
        "--json",
    )
    assert done.json["outputs"]["logits"]["sqnr_db"] > least_db
    assert (done.json["kernels"]["integer_layers"], done.json["kernels"]["float"]) == (layers, {})


def test_mnist_from_class_folders(cli):
    digits = CORPUS / "data/mnist"
    arguments = ["--data", digits / "pgm", "--eval", digits / "test_2000.npz", "--divisor", 255]
    accuracy = cli("quantize", CORPUS / "models/mnist/mnist_cnn.onnx", *arguments, "-o", "q.onnx", "--json").json[
        "accuracy"
    ]
    assert accuracy["float_top1"] == pytest.approx(0.983, abs=0.001)
    assert accuracy["quantized_top1"] > 0.98


@pytest.mark.parametrize(
    "case", sorted((CORPUS.parent / "cases").glob("*/model.onnx")), ids=lambda path: path.parent.name
)
def test_the_cases_that_break_quantizers(case):
    result = bittrue.quantize(case, case.with_name("calib.npz"))
    model, written, data = onnx.load(case), exported(result), dict(np.load(case.with_name("eval.npz")))
    rows = [
        {name: array[row : row + 1] for name, array in data.items()} for row in range(len(next(iter(data.values()))))
    ]
    wanted, actual = ([runner.run(None, row) for row in rows] for runner in (session(model, False), session(written)))
    for before, after in zip(zip(*wanted, strict=True), zip(*actual, strict=True), strict=True):
        assert sqnr(*(np.concatenate([part.ravel() for part in parts]) for parts in (before, after))) > 25
    assert result.summary.size.integer_weight_share > 0.99


def test_the_standard_effort_on_a_real_network(cli):
    images = CORPUS / "data/imagenet"
    arguments = ["--data", images / "calib", "--eval", images / "eval/*0_*.jpg", "--divisor", 127.5, "--offset", -1]
    arguments += ["--activations", "int8"]  # without VNNI it is no faster than float
    done = cli("quantize", CORPUS / "models/imagenet/mobilenet_v1_0.25_224.onnx", *arguments, "-o", "q.onnx", "--json")
    assert done.json["outputs"]["logits"]["sqnr_db"] > 21
    assert (done.json["kernels"]["integer_layers"], done.json["kernels"]["float"]) == (28, {})


def only(*steps):
    """The options that run just these steps, which keeps the larger models quick."""
    return {"effort": "fast", "weights": "int8", "recipe": {"steps": dict.fromkeys(steps, True)}}


def test_yolox_is_equalized_through_only_the_few_gates_that_gain_most():
    model, images = CORPUS / "models/onnx/yolox_nano.onnx", sorted((CORPUS / "data/coco/images").glob("*.jpg"))
    options = {"channels": "bgr", "letterbox": 114, **only("equalization")}
    result = bittrue.quantize(model, images[:6], eval=images[6:7], **options)
    (stage,) = result.summary.stages
    added = sum(node.op_type == "Mul" for node in result._state.model.graph) - op_counts(onnx.load(model))["Mul"]
    assert stage.error_after < stage.error_before / 2
    assert 0 < added < 25  # of 104 gates


def test_the_pp_ocr_recognizer_adds_its_offsets_exactly():
    subject = prepare("ocr-recognition")
    lines, model = np.load(subject.calibration)["x"][:, 0], onnx.load(subject.model)
    result = bittrue.quantize(subject.model, lines[:16], eval=lines[16:32], **only())
    assert result.summary.kernels.integer_layers == 47
    found = sqnr(outputs(model, lines[16:32])[0], outputs(exported(result, check=False), lines[16:32])[0])
    assert found > 12  # 13.3 dB; with inexact offsets, 10.4


def streamed(model, subject, frames):
    """The first output for each frame, with the model carrying its own state."""
    runner, found, state = session(model), [], {}
    for feeds in islice(subject.feeds(subject.evaluation), frames):
        first, *following = runner.run([runner.get_outputs()[0].name, *subject.state], feeds | state)
        state = dict(zip(subject.state.values(), following, strict=True))
        found.append(first)
    return np.stack(found)


@pytest.mark.parametrize(
    ("name", "frames", "steps", "integer_layers", "least_db"),
    [("silero", 398, ["care"], 2, 32), ("gtcrn", 64, ["equalization", "care"], 16, 26)],
    ids=["silero", "gtcrn"],
)
def test_mixed_precision_aims_high_enough_for_streams(name, frames, steps, integer_layers, least_db):
    subject = prepare(name)
    arrays = {key: array for key, array in np.load(subject.calibration).items() if key not in subject.state.values()}
    data = {key: array[:frames, 0] if array.ndim else array for key, array in arrays.items()}
    result = bittrue.quantize(subject.model, data, state=subject.state, **only(*steps))
    models = onnx.load(subject.model), exported(result, check=False)
    wanted, found = (streamed(model, subject, frames) for model in models)
    assert sqnr(wanted, found) > least_db
    assert result.summary.kernels.integer_layers >= integer_layers


def test_minilm_gets_per_token_ranges_in_only_some_layers(tmp_path):
    hub, tokenizers = pytest.importorskip("huggingface_hub"), pytest.importorskip("tokenizers")
    folder = Path(hub.snapshot_download("Xenova/all-MiniLM-L6-v2", allow_patterns=["*.json", "onnx/model.onnx"]))
    rows = (CORPUS / "data/sst2/calib.tsv").read_text(encoding="utf-8").splitlines()[1:33]
    sentences, model = [max(row.split("\t"), key=len) for row in rows], folder / "onnx/model.onnx"
    (data := tmp_path / "sentences.txt").write_text("\n".join(sentences[:24]), encoding="utf-8")
    result = bittrue.quantize(model, data, tokenizer=folder, **only("dynamic", "smoothing", "per_token"))
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.no_padding()
    runners = session(onnx.load(model)), session(exported(result, check=False))
    cosines = []
    for sentence in sentences[24:]:
        ids = np.array([tokenizer.encode(sentence).ids])
        feeds = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
        wanted, found = (runner.run(None, feeds)[0][0].mean(axis=0) for runner in runners)
        cosines.append(wanted @ found / np.linalg.norm(wanted) / np.linalg.norm(found))
    assert np.mean(cosines) > 0.997
    assert 0 < sum(one.mode is Mode.DYNAMIC for one in result._state.plan.nodes.values()) <= 12  # of 36 layers
