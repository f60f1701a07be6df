import json
import zipfile
from pathlib import Path

import numpy as np
import onnx
import pytest
from branching_model import branching
from hypothesis import given, settings
from hypothesis import strategies as st
from stored_samples import PRODUCTS, TOKENS
from support import build, exported, needs_runtime, normal, outputs, small_cnn, sqnr, weights

import bittrue
from bittrue import InputError
from bittrue._plan.plan import Fallback, Mode
from bittrue._plan.runfile import read_run

SAMPLES = Path(__file__).parents[1] / "samples"
HALF = build("(float16[N,64] x) => (float16[N,64] y) { a = Gemm(x, w) y = Gemm(a, w) }", w=weights(64, 64).astype("f2"))
WIDE_READER = {"rule": [{"name": "residual", "activations": {"format": "int16"}}]}


@pytest.mark.parametrize(
    ("model", "data", "options"),
    [
        (small_cnn(), normal(30, 3, 8, 8), {"divisor": 2, "mean": [0.1, 0.2, 0.3]}),
        pytest.param(
            small_cnn(),
            normal(30, 3, 8, 8),
            {"weights": "int4", "skip": "head", "recipe": WIDE_READER},
            marks=needs_runtime(23),
        ),
        (small_cnn(), None, {"activations": "float"}),
        (branching(1.7), normal(40, 16), {}),
        (HALF, normal(30, 64), {}),
    ],
)
def test_a_run_file_stands_alone_and_exports_the_same_bytes(model, data, options, tmp_path):
    onnx.save(model, tmp_path / "in.onnx", save_as_external_data=True, location="in.bin")
    result = bittrue.quantize(tmp_path / "in.onnx", data, **options)
    result.export(tmp_path / "first.onnx")
    result.save(tmp_path / "run.bittrue")
    (tmp_path / "in.onnx").unlink()
    (tmp_path / "in.bin").unlink(missing_ok=True)
    bittrue.load(tmp_path / "run.bittrue").save(tmp_path / "run.bittrue")
    loaded = bittrue.load(tmp_path / "run.bittrue")
    loaded.export(tmp_path / "second.onnx")
    assert (tmp_path / "first.onnx").read_bytes() == (tmp_path / "second.onnx").read_bytes()
    assert loaded.summary == result.summary
    assert loaded.formats() == result.formats()


@pytest.fixture(scope="module")
def run_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("run") / "run.bittrue"
    bittrue.quantize(small_cnn(), normal(9, 3, 8, 8), eval=normal(2, 3, 8, 8), effort="fast").save(path)
    return path


def test_a_run_file_keeps_the_float_weights_and_the_statistics(run_file):
    state, _ = read_run(run_file)
    data = normal(9, 3, 8, 8)
    assert np.array_equal(state.model.graph.initializers["w2"].const_value.numpy(), weights(128, 5).astype("f4"))
    assert np.array_equal(state.statistics.tensors["x"].high, data.max(axis=(0, 2, 3)))
    assert state.statistics.tensors["x"].histogram.counts.sum() == data.size
    assert state.statistics.patches["stem"].value[0, 12:15] == pytest.approx(data.mean(axis=(0, 2, 3)), abs=1e-6)


@settings(max_examples=60)
@given(st.floats(0, 1, exclude_max=True), st.booleans())
def test_damage_is_refused_or_harmless(run_file, place, truncate):
    content = bytearray(run_file.read_bytes())
    position = int(place * len(content))
    content[position] ^= 0x55
    damaged = run_file.with_name("damaged.bittrue")
    damaged.unlink(missing_ok=True)
    damaged.write_bytes(content[:position] if truncate else content)
    try:
        outcome = exported(bittrue.load(damaged))
    except InputError as error:
        outcome = str(error)
    assert "damaged.bittrue" in outcome if isinstance(outcome, str) else outcome == exported(bittrue.load(run_file))


def test_a_newer_format_asks_for_an_upgrade(tmp_path):
    with zipfile.ZipFile(tmp_path / "new.bittrue", "w") as archive:
        archive.writestr("run.json", json.dumps({"format": "bittrue-run", "version": 99, "written_by": "9.0"}))
    with pytest.raises(InputError, match=r"version 99.*Upgrade Bittrue to 9\.0"):
        bittrue.load(tmp_path / "new.bittrue")


def test_the_version_1_run_file_still_opens():
    result = bittrue.load(SAMPLES / "run-v1.bittrue")
    assert result.summary.preprocessing == {"divisor": 2}
    assert result.summary.kernels.layers == 3


@needs_runtime(23)
def test_the_version_1_run_file_still_gives_the_same_outputs():
    written, data = exported(bittrue.load(SAMPLES / "run-v1.bittrue")), normal(8, 3, 8, 8)
    assert np.array_equal(outputs(written, data)[0], outputs(SAMPLES / "run-v1.onnx", data)[0])


def run_index(path):
    with zipfile.ZipFile(path) as archive:
        return json.loads(archive.read("run.json"))


def test_version_1_told_a_dynamic_fallback_by_its_reason_and_is_saved_with_a_flag(tmp_path):
    old, new = tmp_path / "old.bittrue", tmp_path / "new.bittrue"
    index = run_index(released := SAMPLES / "63dae88" / "dynamic.bittrue")
    assert (index["version"], index["plan"]["unfit"].keys()) == (1, {"x", "r"})
    reason = index["plan"]["unfit"]["x"]
    index["plan"]["unfit"]["h"] = "it is a mask"
    with zipfile.ZipFile(released) as source, zipfile.ZipFile(old, "w") as archive:
        for name in source.namelist():
            archive.writestr(name, json.dumps(index) if name == "run.json" else source.read(name))
    bittrue.load(old).save(new)
    expected = {"x": Fallback(reason, dynamic=True), "r": Fallback(reason, dynamic=True), "h": Fallback("it is a mask")}
    assert read_run(old)[0].plan.fallbacks == read_run(new)[0].plan.fallbacks == expected
    assert run_index(new)["version"] >= 2
    assert "unfit" not in run_index(new)["plan"]


def test_the_version_2_run_file_still_opens():
    """It is the run `dynamic` of `stored_samples`."""
    path = SAMPLES / "run-v2.bittrue"
    plan = read_run(path)[0].plan
    assert run_index(path)["version"] == 2
    assert {name: fallback.dynamic for name, fallback in plan.fallbacks.items()} == {"x": True, "r": True}
    assert plan.mode("up") is plan.mode("down") is Mode.DYNAMIC
    assert sqnr(outputs(PRODUCTS, TOKENS)[0], outputs(exported(bittrue.load(path)), TOKENS)[0]) > 30


def test_the_version_3_run_file_still_opens(tmp_path):
    """It is the run `extras` of `stored_samples`."""
    index = run_index(path := SAMPLES / "run-v3.bittrue")
    assert (index["version"], index["annotations"].keys()) == (3, {"model", "nodes"})
    bittrue.load(path).export(written := tmp_path / "out.tflite")
    assert written.read_bytes() == (SAMPLES / "69469b0/exports/extras.tflite").read_bytes()


@needs_runtime(23)
def test_the_version_1_recipe_still_opens():
    result = bittrue.quantize(small_cnn(), normal(30, 3, 8, 8), recipe=SAMPLES / "recipe-v1.toml")
    assert [row["format"] for row in result.formats() if row["role"] == "weight"] == ["int8", "int4", "float"]
