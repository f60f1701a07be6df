"""Files as people save them give what clean ones give, or a message that names the cause."""

import json

import numpy as np
import onnx
import pytest
import soundfile
from PIL import Image
from support import build, normal, weights

import bittrue
from bittrue import InputError
from bittrue._data.labels.class_names import read_classes
from bittrue._data.labels.classes import given_labels

ROWS = [[1.5, -2, 1250.25], [0.125, 4, 6], [7, 8.5, -9]]


def echo(shape):
    return build(f"(float[{shape}] x) => (float[{shape}] y) {{ y = Identity(x) }}")


def read(shape, source, **options):
    return bittrue.run(echo(shape), source, **options)["y"]


def classifier(shape="N,3", width=3, classes=3):
    text = f"(float[{shape}] x) => (float[N,{classes}] y) {{ f = Flatten(x) y = Gemm(f, w) }}"
    return build(text, w=np.eye(width, classes))


def written(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(content, encoding="utf-8", newline="")
    return path


@pytest.mark.parametrize(
    "content",
    [
        "1.5,-2,1250.25\n0.125,4,6\n7,8.5,-9",
        "x,y,z\r\n1.5,-2,1250.25\r\n\r\n0.125,4,6\r\n,,\r\n7,8.5,-9\r\n",
        ",0,1,2\n0,1.5,-2,1250.25\n1,0.125,4,6\n2,7,8.5,-9\n",
        "0,1,2\n1.5,-2,1250.25\n0.125,4,6\n7,8.5,-9\n",
        "Unnamed: 0,a,b,c,label\n9,1.5,-2,1250.25,1\n4,0.125,4,6,0\n7,7,8.5,-9,2\n",
        "day,a,b,c,note\n2024-05-01,1.5,-2,1250.25,\n2024-05-02,0.125,4,6,odd\n2024-05-03,7,8.5,-9,\n",
        "0,1.5,-2,1250.25\n1,0.125,4,6\n2,7,8.5,-9\n",
        '"a","b","c"\n"5",1.5,-2,1250.25\n"6",0.125,4,6\n"9",7,8.5,-9\n',
        "\ufeffSensor 7, May 2024\n\nid;a;b;c\nk1;1,5;\u22122;1.250,25\nk2;0,125;4;6\nk3;7;8,5;-9\n",
        'Export,,,\n,a,b,c\n,1.5,-2,"1,250.25"\n,0.125,4,6\n,7,8.5,-9\n',
        "2024\n1.5\t-2\t1250.25\t\n0.125\t4\t6\t\n7\t8.5\t-9\t\n",
        "# a b c\n1.5e+00 -2.0e+00 1.25025e+03\n1.25e-01 4 6\n7 8.5 -9\n",
    ],
)
def test_a_table_of_numbers(content, tmp_path):
    assert read("N,3", written(tmp_path / "a.csv", content)).tolist() == ROWS


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("1,2,3,7\n5,6,7,1\n1,1,1,0", "4 columns of features.*takes 3"),
        ("a,b,c\n1,2,3\n4,oops,6\n7,8,9", "Sample 2 .* 'oops' in column b"),
        ("1,2,3\n4,5\n7,8,9", "Sample 2 .* has 2 cells"),
        ("1,250;2;3\n4;5;6", "decimal one or separate thousands"),
        ("text,label\ngood film,1\nbad film,0", "tokenizer"),
        ("\n", "empty"),
    ],
)
def test_a_doubtful_table_is_refused_by_its_cause(content, cause, tmp_path):
    with pytest.raises(InputError, match=cause):
        read("N,3", written(tmp_path / "a.csv", content))


def test_a_table_gives_labels_and_leaves_out_incomplete_rows(tmp_path):
    path = written(tmp_path / "a.csv", ",a,b,c,label\n0,9,0,0,0\n1,0,9,0,1\n2,0,0,9,1\n3,0,,9,2\n4,0,0,8,2\n")
    summary = bittrue.quantize(classifier(), path, effort="fast").summary
    assert summary.accuracy.float_top1 == 0.75
    assert list(summary.samples.left_out.values()) == ["NaN or infinity"]


def test_a_row_is_a_flat_image_or_a_file_is_one_series(tmp_path):
    for name in ("1.csv", "2.csv"):
        np.savetxt(tmp_path / name, np.arange(8).reshape(2, 4) / 2, delimiter=",")
    assert read("N,1,2,2", tmp_path / "1.csv").tolist() == (np.arange(8).reshape(2, 1, 2, 2) / 2).tolist()
    assert read("N,2,4", tmp_path).tolist() == [(np.arange(8).reshape(2, 4) / 2).tolist()] * 2


def test_columns_feed_the_inputs_that_they_are_named_after(tmp_path):
    model = build(
        "(string[N,1] town, float[N,2] x) => (string[N,1] a, float[N,2] b) { a = Identity(town) b = Identity(x) }"
    )
    found = bittrue.run(model, written(tmp_path / "a.csv", "rooms,town,age\n1,Köln,2\n3,Oslo,4\n"))
    assert (found["a"].tolist(), found["b"].tolist()) == ([["Köln"], ["Oslo"]], [[1, 2], [3, 4]])


@pytest.mark.parametrize(
    "content",
    [
        ",label\n0,2\n1,0\n2,1\n",
        ",0\n0,2\n1,0\n2,1\n",
        "Labels, May\n2\n0\n1\n",
        "Labels, May\nid,label\n7,2\n8,0\n9,1\n",
    ],
)
def test_an_index_or_a_title_is_not_taken_for_the_labels(content, tmp_path):
    assert given_labels(written(tmp_path / "l.csv", content), (), 3, None).tolist() == [2, 0, 1]


@pytest.mark.parametrize("dtype", [np.float32, np.int32])
def test_a_tiff_without_a_nominal_range_arrives_as_stored(dtype, tmp_path):
    values = (normal(4, 4) * 70_000).astype(dtype)
    Image.fromarray(values).save(tmp_path / "a.tif")
    assert (read("N,3,4,4", tmp_path) == values).all()


def test_of_a_thin_image_only_the_crop_is_resized(tmp_path):
    Image.fromarray(np.repeat(np.array([[0, 200, 0]], np.uint8), 20_000, axis=1)).save(tmp_path / "a.png")
    assert (read("N,1,4,4", tmp_path, size=8192, crop=4) == 200).all()
    with pytest.raises(InputError, match="longest side"):
        read("N,1,32,W", tmp_path)


def test_every_file_that_is_passed_over_is_counted(cli, tmp_path):
    for name in ("README.md", "LICENSE", ".DS_Store", ".cache/a.png", "labels.csv", "a.xml"):
        written(tmp_path / "data" / name, "1")
    for name in ("license_plate.png", "readme_photo.png", "car.png"):
        Image.new("L", (3, 1), len(name)).save(tmp_path / "data" / name)
    onnx.save(classifier("N,1,1,3"), "m.onnx")
    done = cli("quantize", "m.onnx", "--data", "data", "-o", "q.onnx", "--effort", "fast", "--json")
    assert done.json["samples"]["calibration"] == 3
    assert done.json["samples"]["passed_over"] == {"hidden": 2, "a README or licence": 2, "not images": 2}
    for told in (done, cli("run", "m.onnx", "--data", "data", "-o", "y.npz")):
        assert "warning: Passed over 2 files (not images)" in told.err


def tone(rate, seconds=1.0):
    return 0.5 * np.sin(2 * np.pi * 440 * np.arange(int(rate * seconds)) / rate)


@pytest.mark.parametrize(("suffix", "tolerance"), [("wav", 1e-3), ("flac", 1e-3), ("ogg", 0.05), ("mp3", 0.08)])
def test_sound_is_decoded_and_resampled(suffix, tolerance, tmp_path):
    for rate in (44100, 8000):
        soundfile.write(tmp_path / f"{rate}.{suffix}", tone(rate), rate)
    assert np.abs(read("N,12000", tmp_path, sample_rate=16000) - tone(16000, 0.75))[:, 2000:].max() < tolerance


def test_cutting_most_of_a_clip_is_told(tmp_path):
    soundfile.write(tmp_path / "a.wav", tone(4410), 4410)
    summaries = [
        bittrue.quantize(classifier("N,1600", 1600), tmp_path, effort="fast", sample_rate=rate).summary
        for rate in (None, 1600)
    ]
    assert [any("is cut from 1 clip" in text for text in one.warnings) for one in summaries] == [True, False]
    assert summaries[1].preprocessing == {"sample_rate": 1600}


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("synsets.txt", "n01440764 tench, Tinca tinca\nn01443537 goldfish, Carassius auratus\n"),
        ("labels.txt", "0 tench\n1 goldfish\n"),
        ("config.json", json.dumps({"hidden_size": 4, "id2label": {"1": "goldfish, Carassius auratus", "0": "tench"}})),
        ("index.json", json.dumps({"0": ["n01440764", "tench"], "1": ["n01443537", "goldfish"]})),
        ("list.json", json.dumps(["tench", "goldfish"])),
        ("numbers.json", json.dumps({"goldfish": 1, "tench": 0})),
    ],
)
def test_class_names(name, content, tmp_path):
    classes = read_classes(written(tmp_path / name, content))
    assert (classes["tench"], classes["goldfish"], max(classes.values())) == (0, 1, 1)
    assert "n014" not in content or classes["n01443537"] == 1


def test_labels_overrule_folders_and_must_be_among_the_models_classes(tmp_path):
    for folder, hot in (("monday", 2), ("tuesday", 1)):
        (tmp_path / folder).mkdir()
        np.save(tmp_path / folder / "a.npy", np.eye(3)[hot])

    def summary(labels):
        return bittrue.quantize(classifier(), tmp_path, effort="fast", labels=labels, classes=["a", "b", "c"]).summary

    assert summary(["c", "b"]).accuracy.float_top1 == 1
    with pytest.raises(InputError, match="the label 3, but the model's classes are 0 to 2"):
        summary([3, 1])
    with pytest.raises(InputError, match="the label 7"):
        bittrue.quantize(classifier(), (normal(2, 3), np.array([0, 7])))


def test_identities_beside_an_embedding_are_no_error():
    model = build("(float[N,3] x) => (float[N,128] y) { y = Gemm(x, w) }", w=weights(3, 128))
    summary = bittrue.quantize(model, (normal(2, 3), np.array([5, 4000])), effort="fast").summary
    assert any("labels were not used" in text for text in summary.warnings)


def test_the_users_own_function_reads_any_kind_of_file(cli, tmp_path):
    for name, text in (("b/2.dat", "4 5 6"), ("a/1.dat", "1 2 3"), ("notes.txt", "none")):
        written(tmp_path / "data" / name, text)
    written(tmp_path / "own.py", "import numpy\n\ndef load(path):\n    return numpy.loadtxt(path)\n")
    onnx.save(echo("N,3"), "m.onnx")

    def run(option, data="data"):
        return cli("run", "m.onnx", "--data", data, "-o", "y.npz", "--divisor", 2, "--preprocess", option)

    assert run("own.py:load").status == 0
    assert np.load("y.npz")["y"].tolist() == [[0.5, 1, 1.5], [2, 2.5, 3]]
    assert "Did you mean 'load'" in run("own.py:lod").err
    assert "FILE.py:FUNCTION" in run("own.py").err
    failed = run("own.py:load", "data/notes.txt")
    assert (failed.status, "notes.txt: ValueError" in failed.err, "line 4 of own.py" in failed.err) == (2, True, True)
    assert read("N,3", tmp_path / "data/a", preprocess=lambda path: {"x": np.loadtxt(path)}).tolist() == [[1, 2, 3]]
