"""Whether a detector's boxes still need NMS, how the user overrules that, and rows that change places."""

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from support import build, normal, weights
from task_cases import OBJECTS, PLACED_HEADS, batch_of, tasks_of, tiny_detector

from bittrue._data.samples.inputs import model_inputs
from bittrue._data.samples.samples import open_samples
from bittrue._data.sources.reader import SourceReader
from bittrue._guard.noise import NoiseMeter

# The first object is found twice, by neighbouring cells.
OUTPUTS = PLACED_HEADS["YOLOv5 decoded"](np.vstack([OBJECTS, [0, 0.5, 24.5, 12, 24, 16]]))


def graph(body, **constants):
    return build(f"(float[1,84,8] x) => (float[1,84,8] y) {{ {body} }}", w=weights(8, 8), **constants)


def count(task):
    return len(task.decode(OUTPUTS, batch_of())[0])


@pytest.mark.parametrize(
    ("body", "boxes"),
    [
        ("f = Floor(x) y = MatMul(f, w)", 3),
        ("h = MatMul(x, w) s = Shape(h) c = Cast<to=1>(s) f = Floor(c) m = ReduceMax(f) y = Add(h, m)", 3),
        ("t, i = TopK<axis=1>(x, k) y = MatMul(t, w)", 3),
        ("h = MatMul(x, w) t, i = TopK<axis=1>(h, k) y = GatherElements<axis=1>(h, i)", 4),
    ],
    ids=["a Floor in the backbone", "a Floor of sizes", "a TopK before a layer", "a TopK at the end"],
)
def test_only_a_choice_on_the_way_to_the_output_replaces_nms(body, boxes):
    (task,) = tasks_of([OUTPUTS], graph(body, k=[84]))
    assert (count(task), task.decoding.nms_iou) == (boxes, 0.45 * (boxes == 3))


@pytest.mark.parametrize(("options", "boxes"), [({"nms_iou": 0}, 4), ({"nms_iou": 0.9}, 4), ({"min_score": 0.75}, 2)])
def test_options_overrule_the_decoding(options, boxes):
    assert count(*tasks_of([OUTPUTS], **options)) == boxes


def test_the_summary_says_how_the_output_was_read(cli, project):
    onnx.save(tiny_detector(), project / "detector.onnx")
    np.savez(project / "pictures.npz", x=normal(20, 3, 16, 16) + 1)
    command = ["quantize", "detector.onnx", "--data", "pictures.npz", "-o", "q.onnx"]
    assert "read as corners in pixels; a score and a class number, over 0.25; no NMS" in cli(*command).out
    decoding = cli(*command, "--min-score", 0.5, "--nms-iou", 0.6, "--json").json["outputs"]["y"]["decoding"]
    assert (decoding["min_score"], decoding["nms_iou"]) == (0.5, 0.6)
    assert "from 0 to under 1" in cli(*command, "--min-score", 25).err
    assert (
        "is for a detector" in cli("quantize", "model.onnx", "--data", "data.npz", "--nms-iou", 0, "-o", "q.onnx").err
    )


def test_queries_that_change_places_are_no_noise():
    def model(order, gain=1):
        text = """(float[1,10,8] x) => (float[1,10,8] y) {
            s = MatMul(x, order) t, i = TopK<axis=1>(s, k) rows = GatherElements<axis=1>(x, i) y = MatMul(rows, w)
        }"""
        return ir.from_proto(build(text, order=np.tile(order, 8), k=[10], w=gain * weights(8, 8)))

    wanted = model(normal(8, 1))
    samples = open_samples(normal(6, 10, 8), SourceReader(model_inputs(wanted)), "the data")
    meter = NoiseMeter(wanted, ["y"], samples, 0)
    assert meter.measure(model(normal(8, 1, seed=1))).max() < 1e-10
    assert meter.measure(model(normal(8, 1, seed=1), 1.1)).max() == pytest.approx(0.01, rel=0.1)
