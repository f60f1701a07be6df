"""Real models, where the corpus is at hand. The floors sit a little under what the benchmark measures."""

import numpy as np
import onnx
import pytest
from support import CORPUS, exported, needs_corpus, session, sqnr

import bittrue

pytestmark = needs_corpus


@pytest.mark.parametrize(
    ("name", "layers", "least_db"), [("mobilenet_v2_1.0_224", 53, 19), ("mobilenet_v1_0.25_224", 28, 18)]
)
def test_mobilenets(cli, name, layers, least_db):
    images = CORPUS / "data/imagenet"
    arguments = ["--data", images / "calib", "--eval", images / "eval/*0_*.jpg", "--divisor", 127.5, "--offset", -1]
    done = cli(
        "quantize", CORPUS / f"models/imagenet/{name}.onnx", *arguments, "--effort", "fast", "-o", "q.onnx", "--json"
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
    done = cli("quantize", CORPUS / "models/imagenet/mobilenet_v1_0.25_224.onnx", *arguments, "-o", "q.onnx", "--json")
    assert done.json["outputs"]["logits"]["sqnr_db"] > 21
    assert (done.json["kernels"]["integer_layers"], done.json["kernels"]["float"]) == (28, {})
