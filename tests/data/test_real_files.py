"""Files as people have them give what clean ones give."""

import os
import subprocess
import sys
import unicodedata

import numpy as np
import pytest
import soundfile
from PIL import Image
from support import build, needs_runtime, normal, small_cnn

import bittrue

ECHO = build("(float[N,3,4,4] x) => (float[N,3,4,4] y) { y = Identity(x) }")
SCORES = build("(float[N,3,4,4] x) => (float[N,3] y) { y = ReduceMean<axes=[2,3], keepdims=0>(x) }")
NAMES = ["café 1.png", "b, too.png", "c.png"]


@pytest.mark.parametrize(
    ("name", "mode"),
    [("A.PNG", "RGBA"), ("a.png", "P"), ("a.png", "LA"), ("a.tif", "CMYK"), ("a.JPG", "CMYK"), ("a.webp", "RGB")],
)
def test_image_modes_in_an_awkward_folder(name, mode, tmp_path):
    (folder := tmp_path / "été [2024] copy").mkdir()
    for stray in (".DS_Store", "README.txt", "Thumbs.db", f"._{name}"):
        (folder / stray).write_text("stray")
    colour = (102, 102, 102) if mode == "LA" else (204, 51, 102)
    Image.new("RGB", (9, 7), colour).convert(mode).save(folder / name, lossless=True, quality=100)
    for source in (folder, f"{folder}/*{name[1:]}"):
        assert np.abs(bittrue.run(ECHO, source)["y"] - np.reshape(colour, (1, 3, 1, 1))).max() <= (name == "a.JPG")


@pytest.fixture
def images(tmp_path):
    (tmp_path / "images").mkdir()
    for name, colour in zip(NAMES, ("red", "blue", "lime"), strict=True):
        Image.new("RGB", (4, 4), colour).save(tmp_path / "images" / unicodedata.normalize("NFD", name))
    return tmp_path / "images"


@pytest.mark.parametrize(
    "text",
    [
        'café 1.png,0\n"b, too.png",2\nc.png,1\n',
        "\ufeffLabels, May;\r\n\r\nFile;Label\r\nCAFÉ 1.PNG;0\r\n;\r\nB, TOO.PNG;2\r\nC.PNG;1\r\n",
        "label|file|note\nRED|./café 1.png|ok\nblue|b, too.png|\nGreen|c.png|odd\n",
        "café 1.png\t0.0\t\nb, too.png\t2.0\t\nc.png\t1.0\t\n",
        "2.000e+00\n1.000e+00\n0.000e+00\n",
        "My labels\n\nLabel\nblue\ngreen\nred\n",
    ],
)
def test_label_files(text, images):
    (path := images.with_name("labels.csv")).write_bytes(text.encode())
    summary = bittrue.quantize(SCORES, images, labels=path, classes=["red", "green", "blue"]).summary
    assert summary.accuracy.float_top1 == 1


def test_lists_that_would_be_misread(images):
    (path := images.with_name("labels.csv")).write_text("x.png,0\ny.png,1\nz.png,2\n")
    with pytest.raises(bittrue.InputError, match="other files"):
        bittrue.quantize(SCORES, images, labels=path)
    with pytest.raises(bittrue.InputError, match="no title"):
        bittrue.quantize(SCORES, images, classes=["Colours", "red", "green", "blue"])


@needs_runtime(23)
def test_a_recipe_from_windows_in_other_letters(tmp_path):
    text = '\ufeff[Activations]\r\nRange = "MinMax"\r\n\r\n[[RULE]]\r\nOp = "Gemm"\r\nWeights = { Format = "INT4" }\r\n'
    (tmp_path / "recipe.toml").write_bytes(text.encode())
    clean = {"activations": {"range": "minmax"}, "rule": [{"op": "Gemm", "weights": {"format": "int4"}}]}
    first, second = (
        bittrue.quantize(small_cnn(), normal(9, 3, 8, 8), effort="fast", recipe=recipe).formats()
        for recipe in (clean, tmp_path / "recipe.toml")
    )
    assert first == second


def test_a_clip_at_another_rate_than_the_model_is_told(tmp_path):
    model = build("(float[N,8] x, int64 sr) => (float[N,8] y) { y = Identity(x) }")
    soundfile.write(tmp_path / "a.WAV", np.full((20, 2), 0.5), 44100)
    assert (bittrue.run(model, [f"x={tmp_path}", "sr=44100"])["y"] == 0.5).all()
    with pytest.raises(bittrue.InputError, match="44100 Hz"):
        bittrue.run(model, [f"x={tmp_path}", "sr=16000"])


def test_a_name_that_the_terminal_cannot_show(project):
    (project / "model.onnx").rename(project / "café.onnx")
    command = [sys.executable, "-m", "bittrue", "quantize", "café.onnx", "--activations", "float", "-o", "out.onnx"]
    printed = subprocess.run(command, cwd=project, env=os.environ | {"PYTHONIOENCODING": "ascii"}, capture_output=True)
    assert (printed.returncode, printed.stdout[:7]) == (0, rb"caf\xe9")
