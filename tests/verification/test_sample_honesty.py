"""What a summary tells of its samples: whether they were held out, whether they fit, and not where they are."""

import json

import numpy as np
import pytest
from support import build, normal, small_cnn, weights

import bittrue
from bittrue._support.files.private_paths import distinct_bare_names, without_folders

PIXELS = np.random.default_rng(0).integers(0, 256, (24, 3, 8, 8), np.uint8)


def fast(model, data, **options):
    return bittrue.quantize(model, data, effort="fast", **options).summary


@pytest.mark.parametrize(("rows", "shared"), [(slice(0, 40), 40), (slice(30, 50), 10), (slice(40, 60), 0)])
def test_eval_samples_that_data_has_too_are_not_held_out(rows, shared, tmp_path):
    data = normal(60, 3, 8, 8)
    np.save(tmp_path / "copy.npy", data[rows][::-1].astype(np.float64))
    summary = fast(small_cnn(), data[:40], eval=tmp_path / "copy.npy")
    assert (summary.samples.shared, summary.samples.held_out) == (shared, not shared)
    assert ("also in --data" in "".join(summary.warnings)) == bool(shared)
    assert f"{len(data[rows]) - shared} held out" in " ".join(str(summary).split())


FIRST_LAYERS = {
    "dense": ("[N,192]", "h = Gemm(x, w)", (192, 16)),
    "flattened": ("[N,3,8,8]", "f = Flatten(x) h = Gemm(f, w)", (192, 16)),
    "patches": ("[N,3,8,8]", "t = Transpose<perm=[0,2,3,1]>(x) h = MatMul(t, w)", (3, 16)),
    "rows": ("[N,12,16]", "two = Constant<value_float=2.0>() s = Mul(x, two) h = MatMul(s, w)", (16, 16)),
    "recurrent": ("[N,12,16]", "t = Transpose<perm=[1,0,2]>(x) o, h = LSTM<hidden_size=16>(t, w, r)", (1, 64, 16)),
}


@pytest.mark.parametrize("kind", FIRST_LAYERS)
def test_a_forgotten_divisor_in_front_of_any_first_layer(kind):
    shape, first, size = FIRST_LAYERS[kind]
    fan_in = size[-1] if kind == "recurrent" else size[0]
    constants = {"w": normal(*size) / fan_in**0.5, "head": weights(16, 4)}
    constants |= {"r": normal(1, 64, 16) / 4} if kind == "recurrent" else {}
    model = build(
        f"(float{shape} x) => (y) {{ {first} a = Relu(h) y = MatMul(a, head) }}".replace("(y)", "(float[] y)"),
        **constants,
    )
    pixels = PIXELS.reshape(-1, *json.loads(shape.replace("N,", "")))
    raw, divided = (fast(model, pixels, task="regression", divisor=one) for one in (None, 255))
    assert (raw.verdict != "good", "--divisor 255" in raw.verdict_reason) == (True, True)
    assert "--divisor" not in "".join([divided.verdict_reason, *divided.warnings])


def test_a_forgotten_divisor_behind_small_first_weights_shows_in_the_logits():
    model = build(
        "(float[N,192] x) => (float[N,8] y) { h = Gemm(x, w) a = Relu(h) l = Gemm(a, head) y = Softmax(l) }",
        w=weights(192, 16) / 10,
        head=weights(16, 8) * 40,
    )
    raw, divided = (fast(model, PIXELS.reshape(-1, 192), divisor=one) for one in (None, 255))
    assert ("--divisor" in raw.verdict_reason, "--divisor" in divided.verdict_reason) == (True, False)


@pytest.mark.parametrize(
    ("samples", "scale"),
    [
        (PIXELS.reshape(-1, 192), 1 / 100),
        (normal(24, 192) * 300 + 1000, 1),
        (PIXELS.reshape(-1, 192) * np.int32(16), 1),
    ],
    ids=["trained on bytes", "raw units", "a 12-bit converter"],
)
def test_no_alarm_where_large_values_are_meant(samples, scale):
    model = build("(float[N,192] x) => (float[N,4] y) { y = Gemm(x, w) }", w=weights(192, 4) * scale)
    assert "--divisor" not in str(fast(model, samples, task="regression"))


def test_nothing_that_is_shared_names_a_folder(tmp_path):
    home = tmp_path / "Jo Smith, private"
    (folder := home / "data").mkdir(parents=True)
    data = normal(24, 3, 8, 8)
    data[3], data[4, 0, 0, 0] = 50 * data[3], np.nan
    for at, sample in enumerate(data):
        np.save(folder / f"s{at}.npy", sample)
    (home / "own.py").write_text("import numpy\ndef read(path): return numpy.load(path)\n")
    options = {"preprocess": f"{home / 'own.py'}:read"}
    result = bittrue.quantize(small_cnn(), folder, effort="fast", report=tmp_path / "report.html", **options)
    comparison = bittrue.compare(small_cnn(), result, folder, **options)
    texts = [
        json.dumps(result.summary.to_dict()),
        (tmp_path / "report.html").read_text("utf-8"),
        json.dumps(comparison.to_dict()),
    ]
    assert not [text for text in texts if "Jo Smith" in text or tmp_path.name in text]
    assert result.summary.preprocessing == {"preprocess": "own.py:read"}
    assert [name.split()[-1] for name in (*result.summary.samples.loud, *result.summary.samples.left_out)] == [
        "s3.npy",
        "s4.npy",
    ]


def test_only_paths_lose_their_folders(tmp_path):
    files = [tmp_path / kind / "1.png" for kind in ("my cats", "dogs")]
    for file in files:
        file.parent.mkdir()
        file.touch()
    assert without_folders(f"At /head/Conv, 1/2: {files[0]}, {files[1]}.") == "At /head/Conv, 1/2: 1.png, 1.png."
    assert without_folders(f"In {files[0].parent} (and '{files[1].parent}/')") == "In my cats (and 'dogs/')"
    assert distinct_bare_names([*map(str, files)]) == [str(file.relative_to(tmp_path)) for file in files]
