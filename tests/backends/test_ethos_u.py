"""The target ethos-u, checked with Vela's own command."""

import csv
import subprocess
import sys

import pytest
from support import build, normal, weights

import bittrue
from bittrue._backends.ethos_u import vela

needs_vela = pytest.mark.skipif(not vela.is_installed(), reason="needs ethos-u-vela")
IMAGES = normal(30, 3, 16, 16)


def classifier():
    return build(
        """(float[1,3,16,16] x) => (float[1,16,1,1] y) {
            c = Conv<pads=[1,1,1,1]>(x, w0) r = Relu(c) p = GlobalAveragePool(r) y = Conv(p, w1)
        }""",
        w0=weights(16, 3, 3, 3),
        w1=weights(16, 16, 1, 1),
    )


def vela_report(path, accelerator):
    folder = path.parent / "vela"
    command = [sys.executable, "-m", "ethosu.vela", path, "--accelerator-config", accelerator, "--output-dir", folder]
    log = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    (row,) = csv.DictReader(next(folder.glob(f"{path.stem}_summary_*.csv")).read_text().splitlines())
    return log, row


@needs_vela
def test_the_summary_has_velas_estimates_and_the_compiled_file_is_written(tmp_path):
    int8 = {"effort": "fast", "activations": "int8"}
    result = bittrue.quantize(classifier(), IMAGES, target="ethos-u", accelerator="ethos-u55-64", **int8)
    result.save(tmp_path / "run.bittrue")
    bittrue.load(tmp_path / "run.bittrue").export(tmp_path / "model.tflite")
    log, row = vela_report(tmp_path / "model.tflite", "ethos-u55-64")
    npu = result.summary.npu
    assert "CPU operators = 0" in log
    assert (npu.accelerator, npu.cpu_operators, npu.cycles) == ("ethos-u55-64", {}, int(row["cycles_total"]))
    assert npu.sram_bytes == 1024 * float(row["sram_memory_used"])
    assert npu.flash_bytes == 1024 * float(row["off_chip_flash_memory_used"])
    assert (tmp_path / "model_vela.tflite").read_bytes() == (tmp_path / "vela/model_vela.tflite").read_bytes()
    assert result.summary.verified_by == "reference"
    assert result.summary.outputs["y"].sqnr_db > 20

    bittrue.quantize(classifier(), IMAGES, target="tflite-micro", **int8).export(tmp_path / "micro.tflite")
    assert npu.cycles < int(vela_report(tmp_path / "micro.tflite", "ethos-u55-64")[1]["cycles_total"])


@needs_vela
def test_an_operator_that_is_left_to_the_cpu_is_named(tmp_path):
    model = build("(float[1,3,16,16] x) => (float[1,4,16,16] y) { c = Conv(x, w) y = Sin(c) }", w=weights(4, 3, 1, 1))
    result = bittrue.quantize(model, IMAGES, target="ethos-u", integer_only=False, effort="fast")
    result.export(tmp_path / "model.tflite")
    assert [file.name for file in tmp_path.iterdir()] == ["model.tflite"]
    log, _ = vela_report(tmp_path / "model.tflite", "ethos-u55-256")
    assert f"CPU operators = {sum(result.summary.npu.cpu_operators.values())} " in log
    assert result.summary.npu.cpu_operators
    assert "to the CPU, which its cycles do not count" in " ".join(result.summary.warnings)


def test_without_vela_there_is_a_file_and_a_warning(monkeypatch):
    monkeypatch.setattr(vela, "is_installed", lambda: False)
    summary = bittrue.quantize(classifier(), IMAGES, target="ethos-u", effort="fast").summary
    assert summary.npu is None
    assert "pip install '.[ethos-u]'" in " ".join(summary.warnings)


@pytest.mark.parametrize(
    ("target", "accelerator", "message"),
    [
        ("ethos-u", "ethos-u55-129", "Did you mean 'ethos-u55-128'"),
        ("ethos-u", "ethos-u55-128", "needs the extra 'ethos-u'"),
        ("litert", "ethos-u55-128", "Drop --accelerator"),
    ],
)
def test_an_accelerator_that_cannot_be_had_is_refused(target, accelerator, message, monkeypatch):
    monkeypatch.setitem(sys.modules, "ethosu.vela", None)
    with pytest.raises(bittrue.InputError, match=message):
        bittrue.quantize(classifier(), IMAGES, target=target, accelerator=accelerator)


@needs_vela
@pytest.mark.parametrize("function", ["Gelu(a)", "Exp(a)", "Log(p)"])
def test_functions_that_vela_has_stay_on_the_npu(function):
    text = f"(float[1,8] x) => (float[1,8] y) {{ a = Gemm(x, w) p = Sigmoid(a) b = {function} y = Gemm(b, w) }}"
    model = build(text, 20, 9, w=weights(8, 8))
    summary = bittrue.quantize(model, normal(24, 8), target="ethos-u", effort="fast", activations="int8").summary
    assert summary.npu.cpu_operators == {}
    assert summary.outputs["y"].sqnr_db > 25
