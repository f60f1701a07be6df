"""Interruptions, full disks, limits, and paths that try to leave their folder."""

import io
import os
import resource
import signal
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import helper
from support import build, normal, small_cnn

import bittrue
from bittrue._support.files.output import replacing

QUANTIZE = ["quantize", "model.onnx", "--data", "data.npz", "-o", "out.onnx", "--save", "run.bittrue"]
# The process signals itself when it first reaches the named function.
INTERRUPTED = """
import os, sys
number, where = int(sys.argv.pop(1)), sys.argv.pop(1)
def watch(frame, event, _):
    if event == "call" and frame.f_code.co_name == where:
        sys.setprofile(None)
        os.kill(os.getpid(), number)
import bittrue._api, bittrue._execution.session as session
session._IN_MEMORY_BYTES = 0
sys.setprofile(watch)
from bittrue._cli.main import main
main()
"""


@pytest.fixture
def earlier(project):
    (project / "temporary").mkdir()
    for name in ("out.onnx", "run.bittrue"):
        (project / name).write_text("earlier")
    return contents(project)


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def start(project, *arguments, **options):
    environment = os.environ | {"TMPDIR": str(project / "temporary")}
    command = [sys.executable, *map(str, arguments), *QUANTIZE]
    return subprocess.run(command, cwd=project, env=environment, capture_output=True, text=True, **options)


@pytest.mark.parametrize(
    ("number", "where"),
    [
        (signal.SIGINT, "compensate_rounding"),
        (signal.SIGINT, "audit"),
        (signal.SIGTERM, "fit_weights"),
        (signal.SIGTERM, "uninterrupted"),
    ],
)
def test_an_interruption_leaves_everything_as_it_was(number, where, project, earlier):
    done = start(project, "-c", INTERRUPTED, int(number), where)
    assert (done.returncode, "Traceback" in done.stderr) == (128 + number, False)
    assert contents(project) == earlier


def test_a_kill_while_writing_leaves_the_earlier_output(project, earlier):
    assert start(project, "-c", INTERRUPTED, int(signal.SIGKILL), "uninterrupted").returncode == -signal.SIGKILL
    assert contents(project).items() >= earlier.items()


def test_files_that_belong_together_are_replaced_together(tmp_path, monkeypatch):
    def replace_and_interrupt(path, target):
        os.replace(path, target)  # noqa: PTH105
        signal.raise_signal(signal.SIGINT)

    def write():
        with replacing(tmp_path / "net.c") as draft:
            draft.touch()
            draft.with_suffix(".h").touch()

    monkeypatch.setattr(Path, "replace", replace_and_interrupt)
    with pytest.raises(KeyboardInterrupt):
        write()
    assert sorted(path.name for path in tmp_path.iterdir()) == ["net.c", "net.h"]


@pytest.mark.parametrize(("room", "effort"), [(100, "fast"), (4000, "fast"), (10_000, "standard")])
def test_a_full_disk_exits_2(room, effort, project, earlier):
    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (room, room))

    done = start(
        project,
        "-B",
        "-c",
        f"import sys, runpy; sys.argv += ['--effort', '{effort}']; runpy.run_module('bittrue')",
        preexec_fn=limit,
    )
    assert (done.returncode, "Traceback" in done.stderr) == (2, False), done.stderr
    assert contents(project) == earlier


def test_outputs_that_are_inputs_under_another_name_or_cannot_be_made(cli, project):
    os.link("model.onnx", "linked.onnx")
    Path("net.h").mkdir()
    onnx.save(small_cnn(), "split.onnx", save_as_external_data=True, location="small.onnx.data")
    for model, output in [
        ("model.onnx", "linked.onnx"),
        ("model.onnx", "net.c"),
        ("model.onnx", "x" * 300 + ".onnx"),
        ("split.onnx", "small.onnx"),
    ]:
        before, done = contents(project), cli("quantize", model, "--data", "data.npz", "-o", output)
        assert (done.status, done.err.startswith("error: Cannot write"), contents(project)) == (2, True, before)
    Path("texts.csv").write_text("text")
    assert "also uses" in cli("stats", "model.onnx", "--data", "texts.csv", "-o", "texts.csv").err


def outside(tensor, location):
    tensor.ClearField("raw_data")
    tensor.data_location = onnx.TensorProto.EXTERNAL
    tensor.external_data.add(key="location", value=str(location))


@pytest.mark.parametrize("place", ["initializer", "attribute"])
@pytest.mark.parametrize("route", ["parent", "absolute", "link", "memory"])
def test_weights_cannot_come_from_outside_the_folder(route, place, tmp_path):
    (secret := tmp_path / "secret").write_bytes(bytes(64))
    (folder := tmp_path / "inner").mkdir()
    (folder / "link").symlink_to(secret)
    model = build("(float[N,4] x) => (float[N,4] y) { y = MatMul(x, w) }", w=np.eye(4))
    outside(model.graph.initializer[0], {"parent": "../secret", "link": "link"}.get(route, secret))
    if place == "attribute":
        model.graph.node.insert(0, helper.make_node("Constant", [], ["w"], value=model.graph.initializer.pop()))
    (folder / "model.onnx").write_bytes(model.SerializeToString())
    with pytest.raises(bittrue.InputError, match="Cannot read the weights"):
        bittrue.quantize(model if route == "memory" else folder / "model.onnx", normal(4, 4))


def test_a_run_file_cannot_refer_to_other_files(tmp_path):
    bittrue.quantize(small_cnn(), normal(20, 3, 8, 8), effort="fast").save(tmp_path / "run.bittrue")
    with zipfile.ZipFile(tmp_path / "run.bittrue") as old, zipfile.ZipFile(tmp_path / "new.bittrue", "w") as new:
        graph = onnx.load_model_from_string(old.read("graph.onnx"))
        outside(graph.graph.initializer[0], tmp_path / "run.bittrue")
        for name in old.namelist():
            new.writestr(name, graph.SerializeToString() if name == "graph.onnx" else old.read(name))
    with pytest.raises(bittrue.InputError, match="other files"):
        bittrue.load(tmp_path / "new.bittrue")


def doubling_functions(depth, recursive=False):
    model = build("(float[N,4] x) => (float[N,4] y) { y = local.f0(x) }", domains=', "local": 1')
    for at in range(depth):
        last = at == depth - 1
        kind, domain = ("Relu", "") if last and not recursive else (f"f{(at + 1) % depth}", "local")
        body = [helper.make_node(kind, [source], [result], domain=domain) for source, result in ("ab", "bc")]
        model.functions.append(helper.make_function("local", f"f{at}", ["a"], ["c"], body, model.opset_import))
    return model


@pytest.mark.parametrize(
    ("model", "expected"),
    [
        (doubling_functions(23), "operators, and the limit"),
        (doubling_functions(2, recursive=True), "more than 24 deep"),
        (build("(float[1,3,99999,99999] x) => (float[1,3,H,W] y) { y = Relu(x) }"), "more than 1,073,741,824"),
        (
            build(
                "(float[N,4] x) => (float[N,4] y) { c = ConstantOfShape(s) m = ReduceMax(c) y = Add(x, m) }",
                s=[10**6] * 2,
            ),
            "values, and the limit",
        ),
    ],
)
def test_models_beyond_the_limits(model, expected):
    with pytest.raises(bittrue.InputError, match=expected):
        bittrue.quantize(model, normal(4, 4))


def test_archives_and_texts_beyond_the_limits(project, monkeypatch):
    monkeypatch.setattr("bittrue._support.limits.UNPACKED_BYTES", 1 << 20)
    np.savez_compressed(zeros := io.BytesIO(), x=np.zeros((9000, 3, 8, 8), np.float32))
    for name in ("bomb.npz", "bomb.bittrue"):
        (project / name).write_bytes(zeros.getvalue())
    (project / "long.toml").write_text("#" * 5_000_000)
    (project / "deep.toml").write_text("a = " + "[" * 100_000)
    for expected, options in {
        "would unpack": {"data": project / "bomb.npz"},
        "too large": {"recipe": project / "long.toml"},
        "not valid TOML": {"recipe": project / "deep.toml"},
        "longest side": {"size": 99999},
    }.items():
        with pytest.raises(bittrue.InputError, match=expected):
            bittrue.quantize(small_cnn(), **{"data": project / "data.npz"} | options)
    with pytest.raises(bittrue.InputError, match="would unpack"):
        bittrue.load(project / "bomb.bittrue")
