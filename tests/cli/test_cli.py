import errno
import subprocess
import sys
from importlib import resources
from pathlib import Path

import numpy as np
import onnx
import pytest
import typer
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from support import build, normal, outputs, small_cnn

import bittrue
from bittrue._cli.app import app

QUANTIZE = ("quantize", "model.onnx", "--data", "data.npz")


def test_quantize_show_export_and_run(cli, project):
    done = cli(*QUANTIZE, "--divisor", 2, "-o", "out.onnx", "--save", "run.bittrue")
    assert done.status == 0
    assert "3 of 3 layers ran in integer" in done.out
    assert "Calibrating" in done.err

    assert "8 scales on axis 0, pair-bounded" in cli("show", "run.bittrue").out
    assert cli("export", "run.bittrue", "-o", "again.onnx").status == 0
    assert Path("again.onnx").read_bytes() == Path("out.onnx").read_bytes()

    (wanted,) = outputs("out.onnx", np.load("data.npz")["x"] / 2)
    for model in ("out.onnx", "run.bittrue"):
        assert cli("run", model, "--data", "data.npz", "--divisor", 2, "-o", "y.npz", "-q").err == ""
        assert np.array_equal(np.load("y.npz")["y"], wanted)
    assert "calibrated with --divisor 2" in cli("run", "run.bittrue", "--data", "data.npz", "-o", "y.npz").err


def test_every_command_prints_one_json_object_or_keeps_quiet(cli, project):
    commands = {
        (*QUANTIZE, "-o", "out.onnx", "--save", "run.bittrue"): "outputs",
        ("export", "run.bittrue", "-o", "again.onnx"): "bytes",
        ("run", "out.onnx", "--data", "data.npz", "-o", "y.npz"): "arrays",
        ("demo",): "accuracy",
        ("show", "run.bittrue"): "tensors",
        ("targets",): "targets",
    }
    for command, key in commands.items():
        assert cli(*command, "--json").json[key]
        quiet = cli(*command, "--quiet")
        assert all(line.startswith("warning: ") for line in quiet.err.splitlines())
        assert bool(quiet.out) == (command[0] in ("show", "targets"))


def test_the_demo_is_small_and_real(cli):
    summary = cli("demo", "--json", "-o", "digits.onnx").json
    folder = resources.files("bittrue._demo")
    test = np.load(folder / "test.npz")
    (logits,) = outputs("digits.onnx", test["x"] / np.float32(16))
    assert summary["accuracy"]["quantized_top1"] == np.mean(logits.argmax(axis=1) == test["y"]) > 0.98
    assert sum(file.stat().st_size for file in folder.iterdir() if file.is_file()) < 1_000_000


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (("missing.onnx", "--data", "data.npz"), ["missing.onnx", "no such file"]),
        (("junk.onnx", "--data", "data.npz"), ["junk.onnx", "Expected an ONNX model"]),
        (("empty.onnx", "--data", "data.npz"), ["empty.onnx", "no graph"]),
        (("cut.onnx", "--data", "data.npz"), ["cut.onnx", "damaged"]),
        (("orphan.onnx", "--data", "data.npz"), ["orphan.onnx", "gone.bin"]),
        (("mistyped.onnx", "--data", "data.npz"), ["cannot load mistyped.onnx"]),
        (("model.onnx",), ["needs samples"]),
        (("model.onnx", "--data", "nothing"), ["nothing", "found none"]),
        (("model.onnx", "--data", "none.npz"), ["none.npz", "there are none"]),
        (("model.onnx", "--data", "wrong.npz"), ["wrong.npz", "Nx3x8x8", "3x9x9"]),
        (("model.onnx", "--data", "data.npz", "--eval", "wrong.npz"), ["wrong.npz", "Nx3x8x8", "3x9x9"]),
        (("loose.onnx", "--data", "wrong.npz"), ["of 'x' in wrong.npz", "1x3x9x9"]),
        (("model.onnx", "--data", "nan.npy"), ["nan.npy", "NaN"]),
        ((*QUANTIZE[1:], "--target", "onxruntime"), ["Did you mean 'onnxruntime'"]),
        ((*QUANTIZE[1:], "--effort", "fats"), ["Did you mean 'fast'"]),
        ((*QUANTIZE[1:], "--weights", "fp8"), ["'fp8' is not a format"]),
        ((*QUANTIZE[1:], "--skip", "haed"), ["Did you mean 'head'"]),
        ((*QUANTIZE[1:], "--recipe", "missing.toml"), ["missing.toml"]),
        ((*QUANTIZE[1:], "--save", "missing/run.bittrue"), ["does not exist"]),
    ],
)
def test_bad_input_exits_2_and_changes_no_file(cli, project, arguments, expected):
    Path("junk.onnx").write_text("not a model")
    Path("empty.onnx").touch()
    Path("cut.onnx").write_bytes(Path("model.onnx").read_bytes()[:900])
    onnx.save(small_cnn(), "orphan.onnx", save_as_external_data=True, location="gone.bin")
    Path("gone.bin").unlink()
    onnx.save(build("(float[N,3,8,8] x) => (float[N,3,8,8] y) { y = Add(x, one) }", one=1), "mistyped.onnx")
    loose = build("(float[N,3,H,W] x) => (float[N,192] y) { y = Reshape(x, shape) }", shape=[1, 192])
    onnx.save(loose, "loose.onnx")
    Path("nothing").mkdir()
    np.savez("none.npz", x=normal(0, 3, 8, 8))
    np.savez("wrong.npz", x=normal(4, 3, 9, 9))
    np.save("nan.npy", normal(4, 3, 8, 8) * np.nan)
    Path("out.onnx").write_text("earlier")
    before = sorted(project.iterdir())

    done = cli("quantize", *arguments, "-o", "out.onnx", "-q")
    assert (done.status, done.out, len(done.err.splitlines())) == (2, "", 1)
    assert all(text in done.err for text in expected), done.err
    assert (sorted(project.iterdir()), Path("out.onnx").read_text()) == (before, "earlier")


@settings(max_examples=80, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.integers(0, 520), st.integers(1, 255))
def test_a_model_with_a_damaged_byte_never_gives_a_traceback(cli, project, position, flip):
    content = bytearray(small_cnn().SerializeToString())
    content[position if position < 460 else 460 - position - 1] ^= flip  # the nodes, and the interface at the end
    Path("damaged.onnx").write_bytes(content)
    done = cli("quantize", "damaged.onnx", "--data", "data.npz", "--effort", "fast", "-o", "out.onnx", "-q")
    assert done.status in (0, 2), done.err


@pytest.mark.parametrize("output", ["model.onnx", "./model.onnx", "out.engine", "missing/out.onnx"])
def test_a_bad_output_path_is_refused_before_the_work(cli, project, output):
    done = cli(*QUANTIZE, "-o", output)
    assert done.status == 2
    assert done.err.startswith("error: Cannot write")


def test_a_sample_with_nan_or_infinity_is_left_out_and_named(cli, project):
    data = np.load("data.npz")["x"]
    data[7, 0, 0, 0], data[21, 1, 2, 3] = np.nan, np.inf
    np.savez("data.npz", x=data)
    done = cli(*QUANTIZE, "-o", "out.onnx", "--json")
    assert list(done.json["samples"]["left_out"]) == [f"sample {row} of 'x' in data.npz" for row in (7, 21)]
    assert "sample 7 of" in done.err
    assert done.json["outputs"]["y"]["sqnr_db"] > 25


def test_a_full_disk_leaves_the_earlier_output_and_no_draft(cli, project, monkeypatch):
    cli(*QUANTIZE, "-o", "out.onnx", "--save", "run.bittrue")
    before = {file: file.read_bytes() for file in project.iterdir()}

    def write_half(path, content):
        path.write_text("half")
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(Path, "write_bytes", write_half)
    done = cli("export", "run.bittrue", "-o", "out.onnx")
    assert (done.status, "No space left" in done.err) == (2, True)
    assert {file: file.read_bytes() for file in project.iterdir()} == before


def test_our_own_bug_exits_1(cli, project, monkeypatch):
    monkeypatch.setattr("bittrue._pipeline.run.canonicalize", lambda model: 1 / 0)
    done = cli(*QUANTIZE, "-o", "out.onnx", "--json")
    assert (done.status, "Traceback" in done.err) == (1, False)
    assert "bug" in done.json["error"]


def python(code, *arguments):
    return subprocess.run([sys.executable, "-c", code, *arguments], capture_output=True, text=True, check=True).stdout


def test_help_imports_nothing_heavy_and_quantizing_never_imports_torch():
    listing = "import atexit, runpy, sys; atexit.register(lambda: print(*sys.modules)); runpy.run_module('bittrue')"
    assert not {"numpy", "onnx", "pydantic"} & set(python(listing, "--help").split())
    modules = set(python(listing, "demo", "-q").split())
    assert "onnxruntime" in modules
    assert not {"torch", "onnxruntime.quantization"} & modules


@pytest.mark.parametrize("command", ["", *typer.main.get_command(app).commands])
def test_help_shows_switches_without_a_type(cli, command):
    done = cli(*command.split(), "--help")
    assert (done.status, "--help" in done.out, "bool" in done.out.lower()) == (0, True, False)


def test_version(cli):
    assert cli("--version").out == f"bittrue {bittrue.__version__}\n"


def test_the_public_surface():
    assert dir(bittrue) == [
        "Draft",
        "InputError",
        "Report",
        "Result",
        "__version__",
        "capture",
        "compare",
        "load",
        "quantize",
        "record",
        "run",
        "stats",
        "targets",
        "tune",
    ]
    assert [name for name in dir(bittrue.Result) if name[0] != "_"] == ["export", "formats", "save", "summary"]
    assert [
        file.name for file in resources.files("bittrue").iterdir() if file.name[0] != "_" and file.name != "torch"
    ] == ["py.typed"]
