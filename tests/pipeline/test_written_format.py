"""What a summary says is true of the format that was written."""

import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest
from PIL import Image
from support import build, normal, outputs, small_cnn, sqnr, weights

import bittrue
from bittrue._backends.tflite_micro.interpreter import has_micro

QUANTIZE = ["quantize", "model.onnx", "--data", "data.npz", "--effort", "fast", "--target", "tflite-micro", "--json"]
needs_tools = pytest.mark.skipif(not (shutil.which("cc") and has_micro()), reason="needs a compiler and TFLite Micro")


def install(monkeypatch, *, compiler, micro):
    monkeypatch.setenv("BITTRUE_CC", "cc" if compiler else "")
    monkeypatch.setattr("bittrue._backends.tflite_micro.backend.has_micro", lambda: micro)


@needs_tools
@pytest.mark.parametrize("output", ["m.c", "m.tflite", "m.cc"])
@pytest.mark.parametrize(("compiler", "micro"), [(True, False), (False, True), (True, True)])
def test_only_the_written_file_counts_as_run(output, compiler, micro, cli, project, monkeypatch):
    install(monkeypatch, compiler=compiler, micro=micro)
    told = cli(*QUANTIZE, "-o", output).json
    assert told["verified_by"] == ("file" if (compiler if output == "m.c" else micro) else "reference")
    assert ("as C" in told["runtime"]) == (output == "m.c" and compiler)
    if output == "m.c":
        assert told["size"]["quantized_bytes"] == told["footprint"]["flash_bytes"]
    if output == "m.tflite":
        assert told["size"]["quantized_bytes"] == Path(output).stat().st_size


@needs_tools
@pytest.mark.parametrize(("compiler", "ran", "other"), [(True, "m.c", "m.tflite"), (False, "m.tflite", "m.c")])
def test_exporting_a_format_that_did_not_run_takes_the_claim_back(compiler, ran, other, tmp_path, monkeypatch):
    install(monkeypatch, compiler=compiler, micro=not compiler)
    result = bittrue.quantize(small_cnn(), normal(20, 3, 8, 8), target="tflite-micro", effort="fast")
    result.export(tmp_path / ran)
    assert result.summary.verified_by == "file"
    result.export(tmp_path / other)
    assert result.summary.verified_by == "reference"


@needs_tools
def test_figures_of_the_tflite_file_say_so_beside_c(cli, project):
    printed = cli(*QUANTIZE[:-1], "-o", "m.c").out
    assert "Speed     as TFLite: " in printed
    assert "Needs     as TFLite: " in printed


def test_a_recipes_budget_counts_the_written_file(cli, project):
    onnx.save(build("(float[N,64] x) => (float[N,64] y) { y = MatMul(x, w) }", w=weights(64, 64)), "model.onnx")
    np.savez("data.npz", x=normal(20, 64))
    as_c = cli(*QUANTIZE, "-o", "m.c").json["footprint"]["flash_bytes"]
    Path("recipe.toml").write_text(f"[device]\nmax_flash = {as_c}\n")
    told = cli(*QUANTIZE, "--recipe", "recipe.toml", "-o", "m.tflite").json["budget"]
    assert told["flash_bytes"] == Path("m.tflite").stat().st_size <= as_c
    assert told["narrowed_weights"]

    assert cli(*QUANTIZE, "--recipe", "recipe.toml", "-o", "m.c", "--save", "c.bittrue").json["budget"]["met"]
    assert cli("export", "c.bittrue", "-o", "m.c").status == 0
    done = cli("export", "c.bittrue", "-o", "m.tflite")
    assert (done.status, f"{Path('m.tflite').stat().st_size:,} bytes" in done.err) == (3, True)


@pytest.mark.parametrize("options", [{}, {"target": "litert", "input_type": "uint8", "output_type": "float32"}])
def test_run_prepares_pictures_as_the_result_was_calibrated(options, tmp_path, rng):
    pixels = rng.integers(0, 256, (20, 8, 8, 3), np.uint8)
    for at, picture in enumerate(pixels):
        Image.fromarray(picture).save(tmp_path / f"{at}.png")
    mean = np.float32([0.2, 0.4, 0.6])
    result = bittrue.quantize(small_cnn(), tmp_path, divisor=255, mean=mean, effort="fast", **options)
    (wanted,) = outputs(small_cnn(), np.float32(pixels / 255 - mean).transpose(0, 3, 1, 2))
    assert sqnr(wanted, bittrue.run(result, tmp_path)["y"]) > 25
