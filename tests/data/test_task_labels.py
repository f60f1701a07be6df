"""Labels and texts for rankings, entities, keypoints, pictures and generation, from files as users have them."""

import json

import numpy as np
import pytest
from PIL import Image
from support import build, weights
from tiny_folders import WORDS, speech_folder, write_clips, write_folder

import bittrue
from bittrue import InputError

FAST = {"effort": "fast", "activations": "float"}


def test_a_reranker_reads_queries_and_passages(tmp_path):
    """Its score is the sum of its tokens' numbers, so the last passage of each query comes first."""
    text = """(int64[1,L] input_ids) => (float[1,1] logits) {
        e = Gather(table, input_ids) s = ReduceSum<keepdims=0>(e, axis) logits = MatMul(s, w)
    }"""
    model = build(text, table=np.tile(np.arange(300.0)[:, None], 4), axis=[1], w=np.full((4, 1), 0.01))
    folder = write_folder(tmp_path / "model", {"model.onnx": model}, config={})
    rows = [f"w{query};w{40 * at};{int(at == 2 - query % 2)}" for query in range(8) for at in range(3)]
    (tmp_path / "pairs.csv").write_text("\n".join(["Query;Passage;Relevance", *rows]))
    output = bittrue.quantize(folder, tmp_path / "pairs.csv", **FAST).summary.outputs["logits"]
    assert (output.task, output.score.name, output.score.float_value) == ("ranking", "mrr", 0.75)


def test_tags_land_on_the_first_token_of_each_word(tmp_path):
    """The model tags w1 as the start of a person, and w2 as the rest. The word w2-w1 has three tokens."""
    table = np.tile([9.0, 0, 0], (len(WORDS), 1))
    table[WORDS.index("w1")], table[WORDS.index("w2")] = [0, 0, 9], [0, 9, 0]
    text = "(int64[1,L] input_ids) => (float[1,L,3] logits) { e = Gather(table, input_ids) logits = MatMul(e, w) }"
    config = {"architectures": ["BertForTokenClassification"], "id2label": {0: "O", 1: "I-PER", 2: "B-PER"}}
    folder = write_folder(
        tmp_path / "model", {"model.onnx": build(text, table=table, w=1.01 * np.eye(3))}, config=config
    )
    record = {"tokens": ["w1", "w2-w1", "w7", "w8"], "ner_tags": ["B-PER", "I-PER", "O", "B-PER"]}
    (data := tmp_path / "tagged.jsonl").write_text(f"{json.dumps(record)}\n" * 4)
    output = bittrue.quantize(folder, data, **FAST).summary.outputs["logits"]
    assert (output.task, output.score.float_value) == ("entities", pytest.approx(2 / 3))
    data.write_text(json.dumps(record | {"ner_tags": ["O"]}))
    with pytest.raises(InputError, match="4 words but 1 tags"):
        bittrue.quantize(folder, data, **FAST)


@pytest.fixture
def photos(tmp_path, rng):
    (folder := tmp_path / "photos").mkdir()
    for at in range(4):
        Image.fromarray(rng.integers(20, 200, (32, 64, 3), np.uint8)).save(folder / f"{at}.png")
    return folder


def test_keypoints_from_coco_and_yolo_files(photos, tmp_path):
    """In the input of 16 pixels, three points are where the model has them, one is far off, and one is not labelled."""
    points = np.array([[2, 2], [12, 3], [11, 14], [3, 12], [8, 8.0]])
    text = "(float[1,3,16,16] x) => (float[1,5,2] kpts) { f = Flatten(x) g = Gemm(f, w, b) kpts = Reshape(g, shape) }"
    model = build(text, w=weights(768, 10) / 1e6, b=points.ravel(), shape=[1, 5, 2])
    truth = np.column_stack([points * [4, 2], [2, 2, 1, 2, 0]])
    truth[3, :2], truth[4] = [60, 3], 0
    annotation = {"category_id": 1, "bbox": [0, 0, 64, 32], "keypoints": truth.ravel().tolist()}
    coco = {
        "images": [{"id": at, "file_name": f"{at}.png"} for at in range(4)],
        "categories": [{"id": 1}],
        "annotations": [annotation | {"image_id": at} for at in range(4)],
    }
    (tmp_path / "coco.json").write_text(json.dumps(coco))
    (yolo := tmp_path / "labels").mkdir()
    for at in range(4):
        (yolo / f"{at}.txt").write_text(" ".join(map(str, [0, 0.5, 0.5, 1, 1, *(truth / [64, 32, 1]).ravel()])))
    for labels in (tmp_path / "coco.json", yolo):
        score = bittrue.quantize(model, photos, labels=labels, **FAST).summary.outputs["kpts"].score
        assert (score.name, score.float_value) == ("oks", pytest.approx(0.75, abs=1e-3))


def test_true_pictures_from_a_folder(photos, tmp_path):
    model = build("(float[1,3,H,W] x) => (float[1,3,H,W] y) { y = Conv(x, w) }", w=np.eye(3)[..., None, None])
    (clean := tmp_path / "clean").mkdir()
    for file in photos.iterdir():
        Image.fromarray(np.asarray(Image.open(file)) + np.uint8(8)).save(clean / file.name)
    options = {"divisor": 255, "crop": 24, "channels": "bgr", "labels": clean}
    output = bittrue.quantize(model, photos, **options, **FAST).summary.outputs["y"]
    assert (output.score.name, output.score.float_value) == ("psnr", pytest.approx(20 * np.log10(255 / 8), abs=0.01))
    assert output.loss.unit == "db"


def test_reference_texts_score_a_folders_generation(tmp_path):
    folder, clips = speech_folder(tmp_path / "float"), write_clips(tmp_path / "clips", 6)
    for name in ("decoder_model", "decoder_with_past_model"):
        (folder / f"onnx/{name}.onnx").unlink()
    (labels := tmp_path / "texts.txt").write_text("w1 w2 w3\n" * 6)
    result = bittrue.quantize(folder, eval=clips, labels=labels, weights="int8", **FAST)
    output = result.summary.outputs["generated text"]
    assert (output.task, output.score.name, 0 < output.score.float_value < 1) == ("generation", "chrf", True)
    assert not any("labels" in warning for part in result.files.values() for warning in part.summary.warnings)
