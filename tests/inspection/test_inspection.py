"""Statistics, comparisons, their tables and the page."""

import csv
import json
import os
import re
import shutil
import subprocess

import numpy as np
import onnx
import openpyxl
import pytest
from onnxruntime import quantization
from support import (
    CORPUS,
    build,
    exported,
    needs_corpus,
    needs_runtime,
    normal,
    outputs,
    small_cnn,
    sqnr,
    twenty_layers,
    weights,
)

import bittrue
from bittrue._numerics.description import integer_bits

DATA = normal(40, 3, 8, 8)
HOSTILE = "=1+1 <script>document.title='run'</script> |[a](b)\x1b[31m"


@pytest.mark.parametrize(
    ("low", "high", "bits"),
    [(-1.5, 0, 2), (-1, 0.99, 1), (0, 1, 2), (-4, 3.9, 3), (-4.1, 0, 4), (0, 0.2, -1), (0, 0, 1)],
)
def test_integer_bits_by_hand(low, high, bits):
    assert integer_bits(low, high) == bits


def test_statistics_by_hand():
    model = build(
        "(float[N,2] x) => (float[N,2] y) { [dense] a = Gemm(x, w, b) y = Relu(a) }",
        w=[[3.0, 0.5], [-3, 0.25]],
        b=[1.0, 0],
    )
    report = bittrue.stats(model, np.array([[2.0, 2], [1, 0]]), detailed=True)
    weight, (source, result) = report["weights"][0], report["activations"]
    assert (weight["min"], weight["max"], weight["mean"], weight["integer_bits"]) == (-3, 3, 0.1875, 3)
    assert (weight["format_8"], weight["qsnr_8"], weight["bytes"]) == ("Q3.5", 200, 4)
    assert weight["channel_precision"] == pytest.approx((1 + 0.5 / 3) / 2)
    assert source["deviation"] == pytest.approx(np.std([2, 2, 1, 0]))
    # The first sample's sum passes 7 on its way to 1.
    assert (result["max"], result["accumulator_max"], result["accumulator_min"]) == (4, 7, 0.5)
    assert report["totals"]["weights"] == {"values": 6, "bytes": 6}
    assert [row["max"] for row in report["channels"] if row["name"] == "y"] == [4, 1.5]


def test_stats_on_the_command_line(cli, project):
    found = cli("stats", "model.onnx", "--data", "data.npz", "--layer", "stem", "--min-qsnr", 60, "--json").json
    kernel = weights(8, 3, 3, 3).astype(np.float32)
    assert {row["layer"] for row in found["weights"] + found["activations"]} == {"stem"}
    assert found["weights"][0]["qsnr_8"] == pytest.approx(sqnr(kernel, np.floor(kernel * 128 + 0.5) / 128), abs=0.01)
    assert found["weights"][0]["bytes"] == 2 * kernel.size
    assert "Did you mean 'stem'" in cli("stats", "model.onnx", "--layer", "stm").err


@pytest.mark.parametrize("form", ["result", "onnx", "tflite"])
def test_the_sensitive_layer_comes_first(form, tmp_path):
    model, data = twenty_layers(), normal(60, 24)
    result = bittrue.quantize(
        model, data, effort="fast", target="litert" if form == "tflite" else "onnxruntime", activations="int8"
    )
    if form != "result":
        result.export(tmp_path / f"model.{form}")
    report = bittrue.compare(model, result if form == "result" else tmp_path / f"model.{form}", data)
    along = [row["sqnr_db"] for row in sorted(report["layers"], key=lambda row: row["position"])]
    assert (report["layers"][0]["layer"], len(along)) == ("layer13", 20)
    assert along[12] > along[13] + 10
    assert along[-1] == pytest.approx(report["outputs"][0]["sqnr_db"], abs=0.5)
    assert report["findings"][0].startswith("layer13 alone")


def by_another_tool(model, path, **options):
    feeds = iter({"x": sample[None]} for sample in DATA)
    reader = type("Reader", (quantization.CalibrationDataReader,), {"get_next": lambda _: next(feeds, None)})
    quantization.quantize_static(
        model, path, reader(), per_channel=True, activation_type=quantization.QuantType.QUInt8, **options
    )
    return path


@needs_runtime(21)
def test_another_tool_s_saturation_fallback_clipping_and_worst_sample_are_found(tmp_path):
    path = by_another_tool(
        small_cnn(), tmp_path / "other.onnx", nodes_to_exclude=["head"], op_types_to_quantize=["Conv"]
    )
    data = np.concatenate([DATA[:5], 6 * DATA[5:6]])
    report = bittrue.compare(small_cnn(), path, data)
    text = " ".join(report["findings"])
    assert re.search("can saturate on x86.*stem", text)
    assert re.search("fall back to float.*leaves head in float", text)
    assert "clipped after" in text
    assert report["samples"][0]["sample"].startswith("sample 5")
    assert report["outputs"][0]["sqnr_db"] == pytest.approx(
        sqnr(outputs(small_cnn(), data)[0], outputs(str(path), data)[0]), abs=0.01
    )


def test_equalized_channels_are_no_error():
    uneven = np.geomspace(1, 0.01, 8)
    model = build(
        "(float[N,8] x) => (float[N,8] y) { a = Gemm(x, w) r = Relu(a) y = Gemm(r, v) }",
        w=weights(8, 8) * uneven,
        v=weights(8, 8, seed=1) / uneven[:, None],
    )
    result = bittrue.quantize(model, normal(100, 8))
    assert result.summary.stages[1].kept
    for row in bittrue.compare(model, exported(result), normal(100, 8))["layers"]:
        assert min(row["sqnr_db"], row["own_sqnr_db"]) > 30
        assert not row["saturates"]


@needs_corpus
def test_a_reference_tflite_file():
    models, clips = CORPUS / "models/kws", np.load(CORPUS / "data/speech_commands/wav_mfcc.npz")["x"][::10]
    report = bittrue.compare(models / "dscnn_dequantized.tflite", models / "dscnn_int8.tflite", clips)
    assert len(report["layers"]) == report["kernels"]["integer_layers"] == 10
    assert all(15 < row["sqnr_db"] < 45 for row in report["layers"])


def test_tensors_are_recorded_batch_by_batch_within_a_limit():
    result = bittrue.quantize(small_cnn(), DATA, effort="fast")
    exact, rounded = (bittrue.record(model, DATA[:5], ["x", "stem", "y"]) for model in (small_cnn(), result))
    assert np.array_equal(np.concatenate(exact["x"]), DATA[:5])
    assert np.array_equal(np.concatenate(rounded["y"]).round(3), outputs(exported(result), DATA[:5])[0].round(3))
    assert 30 < sqnr(np.stack(exact["r"]), np.stack(rounded["r"])) < 60
    with pytest.warns(UserWarning, match="stopped after 2 batches"):
        assert len(bittrue.record(small_cnn(), DATA, "stem", max_bytes=2 * 8 * 64 * 4)["r"]) == 2


def hostile_model():
    model = small_cnn()
    model.graph.node[0].name, model.graph.node[2].name = HOSTILE, "{=SUM(A1)}"
    return model


def test_names_stay_text_in_every_table(tmp_path):
    report = bittrue.stats(hostile_model(), DATA)
    for suffix in ("json", "csv", "md", "xlsx"):
        report.save(tmp_path / f"table.{suffix}")
    assert "\x1b" not in str(report)
    assert json.loads((tmp_path / "table.json").read_text())["weights"][0]["layer"] == HOSTILE
    first = next(csv.DictReader((tmp_path / "table.csv").read_text().splitlines()))
    assert (first["layer"][:5], float(first["min"]) < 0) == ("'=1+1", True)
    assert not re.search(r"<script|\]\(|\|\[", (tmp_path / "table.md").read_text())
    cells = [cell for sheet in openpyxl.load_workbook(tmp_path / "table.xlsx") for row in sheet.rows for cell in row]
    assert {cell.data_type for cell in cells} == {"s", "n"}
    assert "{=SUM(A1)}" in [cell.value for cell in cells]


def test_the_page_sorts_its_table_in_a_browser_and_runs_no_name(cli, project):
    if (browser := shutil.which("chromium") or shutil.which("google-chrome")) is None:
        pytest.skip("needs Chromium")
    onnx.save(hostile_model(), "model.onnx")
    arguments = ["model.onnx", "--data", "data.npz", "--eval", "data.npz", "--max-drop", "45dB", "--max-trials", 2]
    assert cli("tune", *arguments, "--report", "page.html", "-o", "q.onnx").status in (0, 3)
    page = (project / "page.html").read_text()
    assert not re.search("https?:|src=(?!.data:)", page)
    clicks = """<script>document.querySelectorAll("#layers th button")[5].click();
        document.body.dataset.seen = ["verdict", "advice", "along", "histograms", "stages", "trials"]
            .every(id => document.getElementById(id).getBoundingClientRect().height > 10);</script>"""
    (project / "clicked.html").write_text(page + clicks)
    flags = "--headless --disable-gpu --no-first-run --disable-background-networking --disable-component-update"
    flags += " --disable-sync --dump-dom"
    command = [browser, *flags.split(), *["--no-sandbox"] * (os.geteuid() == 0), f"--user-data-dir={project}/profile"]
    shown = subprocess.run(
        [*command, (project / "clicked.html").as_uri()], capture_output=True, text=True, timeout=120
    ).stdout
    rows = re.findall("<tr>.*?</tr>", shown[shown.index('id="layers"') :].split("</table>")[0].split("<tbody>")[1])
    column = [float(re.findall('data-value="(.*?)"', row)[2]) for row in rows]
    assert column == sorted(column)
    assert 'aria-sort="ascending"' in shown
    assert 'data-seen="true"' in shown
    assert "<title>model.onnx" in shown
