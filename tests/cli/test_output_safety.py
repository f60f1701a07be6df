"""Bittrue replaces only what it wrote or was told to, never an input, and its files hold no samples or paths."""

import json
import os
import re
import shutil
import signal
import stat
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import onnx
import pytest
from support import build, normal, small_cnn, weights

import bittrue
from bittrue._support.files import output as files

posix = pytest.mark.skipif(os.name != "posix", reason="needs modes and symbolic links")
QUANTIZE = ["quantize", "model.onnx", "--data", "data.npz", "--effort", "fast"]
SAMPLES = Path(__file__).parents[1] / "samples"


def contents(folder="."):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def refused(cli, *command, reason):
    before, done = contents(), cli(*command)
    assert (done.status, contents()) == (2, before), done.err
    assert reason in done.err


@pytest.mark.parametrize(("output", "side"), [("net.c", "net.h"), ("net.c", "net_test.c"), ("m.cc", "m.h")])
def test_a_side_file_is_replaced_only_if_it_is_generated_and_unedited(output, side, cli, project, monkeypatch):
    Path(side).write_text("/* mine */\n")
    with monkeypatch.context() as patch:
        patch.setattr("bittrue.quantize", None, raising=False)  # it is refused before the work
        refused(cli, *QUANTIZE, "-o", output, reason="--force")
    assert cli(*QUANTIZE, "-o", output, "--force", "--save", "run.bittrue").status == 0
    generated = Path(side).read_bytes()
    assert b"mine" not in generated
    Path(side).write_bytes(generated.replace(b"\n", b"\r\n"))
    assert cli("export", "run.bittrue", "-o", output).status == 0
    for edited in (generated + b"#define MINE 1\n", b"/* Copyright */\n" + generated):
        Path(side).write_bytes(edited)
        refused(cli, "export", "run.bittrue", "-o", output, reason=side)
    assert cli("export", "run.bittrue", "-o", output, "--force").status == 0
    assert Path(side).read_bytes() == generated


def test_the_header_of_an_earlier_release_is_replaced(tmp_path):
    (tmp_path / "net.h").write_text("/* Written by Bittrue. Change the model or the recipe rather than this file. */\n")
    bittrue.load(SAMPLES / "63dae88/pow2.bittrue").export(tmp_path / "net.c")
    assert "net_run" in (tmp_path / "net.h").read_text()


def test_the_weights_file_of_another_model_is_kept(cli, project, monkeypatch):
    onnx.save(small_cnn(), "other.onnx", save_as_external_data=True, location="out.onnx.data")
    theirs = Path("out.onnx.data").read_bytes()
    assert cli(*QUANTIZE, "-o", "out.onnx").status == 0  # a small model has no side file
    assert Path("out.onnx.data").read_bytes() == theirs
    monkeypatch.setattr("bittrue._backends.onnx_common.file_format.is_huge", lambda _: True)
    monkeypatch.setattr("bittrue._graph.core.serial.SMALL_CONSTANT_BYTES", 256)
    refused(cli, *QUANTIZE, "-o", "out.onnx", reason="out.onnx.data")
    assert cli(*QUANTIZE, "-o", "out.onnx", "--force").status == 0
    assert Path("out.onnx.data").read_bytes() != theirs
    assert "out.onnx, out.onnx.data" in cli(*QUANTIZE, "-o", "out.onnx").out


def test_a_file_that_the_user_compiled_with_vela_is_kept(tmp_path):
    result = bittrue.quantize(
        small_cnn(), normal(20, 3, 8, 8), target="ethos-u", accelerator="ethos-u55-128", effort="fast"
    )
    (compiled := tmp_path / "net_vela.tflite").write_bytes(b"mine")
    with pytest.raises(bittrue.InputError, match="net_vela"):
        result.export(tmp_path / "net.tflite")
    result.export(tmp_path / "net.tflite", force=True)
    result.export(tmp_path / "net.tflite")
    assert compiled.read_bytes()[4:8] == b"TFL3"


@pytest.mark.parametrize("source", ["dir", "dir/*", "x=dir", "./dir/../dir"])
def test_no_sample_of_a_folder_or_glob_is_replaced(source, cli, project):
    onnx.save(build("(float[N,3] x) => (float[N,2] y) { y = MatMul(x, w) }", w=weights(3, 2)), "mlp.onnx")
    Path("dir").mkdir()
    for name in "ab":
        np.savez(f"dir/{name}.npz", x=normal(1, 3))
    refused(cli, "run", "mlp.onnx", "--data", source, "-o", "dir/a.npz", reason="also uses")
    for _ in range(2):  # a table beside arrays is no sample
        assert cli("stats", "mlp.onnx", "--data", source, "-o", "dir/t.csv").status == 0
    shutil.rmtree("dir")
    Path("dir").mkdir()
    Path("dir/t.csv").write_text("1,2,3\n4,5,7\n")
    refused(cli, "stats", "mlp.onnx", "--data", source, "-o", "dir/t.csv", reason="also uses")
    refused(cli, "compare", "mlp.onnx", "mlp.onnx", "--data", source, "-o", "dir/t.csv", reason="also uses")
    with pytest.raises(bittrue.InputError, match="also uses"):
        bittrue.stats("mlp.onnx", source).save("dir/t.csv")


@posix
def test_an_input_is_not_replaced_through_a_link_even_by_force(cli, project):
    Path("recipe.toml").write_text("version = 1\n")
    for link, target in (("net.h", "recipe.toml"), ("net.c", "data.npz"), ("net_test.c", "model.onnx")):
        Path(link).symlink_to(target)
        refused(cli, *QUANTIZE, "--recipe", "recipe.toml", "-o", "net.c", "--force", reason="also uses")
        Path(link).unlink()
    Path("null.onnx").symlink_to("pipe")
    os.mkfifo("pipe")
    refused(cli, *QUANTIZE, "-o", "null.onnx", reason="device or a pipe")


def test_export_knows_the_float_model_by_its_content(cli, project):
    assert cli(*QUANTIZE, "-o", "out.onnx", "--save", "run.bittrue").status == 0
    bittrue.load("run.bittrue").save("again.bittrue")
    Path("model.onnx").rename("moved.onnx")
    for run in ("run.bittrue", "again.bittrue"):
        refused(cli, "export", run, "-o", "moved.onnx", "--force", reason="float model")
    Path("model.onnx").write_bytes(b"x" * Path("moved.onnx").stat().st_size)
    assert cli("export", "run.bittrue", "-o", "model.onnx").status == 0


def test_an_older_run_file_knows_the_float_model_by_its_size(cli, project):
    run = SAMPLES / "run-v2.bittrue"
    Path("float.onnx").write_bytes(b"x" * bittrue.load(run).summary.size.float_bytes)
    refused(cli, "export", run, "-o", "float.onnx", reason="float model")


@posix
def test_a_replaced_file_keeps_its_mode_and_its_link(cli, project):
    Path("store").mkdir()
    names = ("net.c", "net.h", "run.bittrue", "r.html")
    for name in names:
        Path("store", name).touch(0o600)
        Path(name).symlink_to(f"store/{name}")
    assert cli(*QUANTIZE, "-o", "net.c", "--save", "run.bittrue", "--report", "r.html").status == 0
    for name in names:
        assert Path(name).is_symlink()
        assert (stat.S_IMODE(Path(name).stat().st_mode), Path("store", name).stat().st_size > 100) == (0o600, True)
    assert Path("net_test.c").stat().st_mode == Path("model.onnx").stat().st_mode
    assert sorted(path.name for path in Path("store").iterdir()) == sorted(names)


@posix
@pytest.mark.parametrize(("system", "is_private"), [("posix", True), ("nt", False)])
def test_a_draft_folder_is_private_except_where_its_files_would_inherit_that(system, is_private, tmp_path):
    script = f"""
import os, pathlib, secrets, shutil, sys, tempfile
import ctypes
os.umask(0o022)
os.name = {system!r}
from bittrue._support.files.output import replacing
os.name = "posix"
with replacing(pathlib.Path("out")) as draft:
    draft.touch()
    print(oct(draft.parent.stat().st_mode & 0o777))
"""
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True, check=True)
    assert done.stdout.strip() == ("0o700" if is_private else "0o755")


@posix
def test_a_hangup_waits_until_the_files_are_in_place():
    seen = []
    earlier = signal.signal(signal.SIGHUP, lambda *_: seen.append("hangup"))
    try:
        with files.uninterrupted():
            signal.raise_signal(signal.SIGHUP)
            seen.append("moved")
    finally:
        signal.signal(signal.SIGHUP, earlier)
    assert seen == ["moved", "hangup"]


@pytest.fixture
def folder_command(project):
    (project / "float").mkdir()
    (project / "model.onnx").rename(project / "float/model.onnx")
    for name in ("config.json", "generation_config.json"):
        (project / "float" / name).write_text("{}")
    return ["quantize", "float", "--data", "data.npz", "--effort", "fast", "-o", "out"]


@pytest.mark.parametrize("name", ["config.json", "model.onnx", "bittrue.json"])
def test_an_edit_in_a_result_folder_is_not_reverted(name, cli, folder_command):
    assert cli(*folder_command).status == 0
    edited = Path("out", name)
    edited.write_bytes(edited.read_bytes().replace(b"{", b'{"mine": 1,', 1) + b" ")
    refused(cli, *folder_command, reason=name)
    Path("out/notes.txt").write_text("mine")
    assert cli(*folder_command, "--force").status == 0
    assert b"mine" not in edited.read_bytes()
    assert Path("out/notes.txt").read_text() == "mine"


@posix
def test_a_second_result_keeps_modes_and_drops_its_own_stale_files(cli, folder_command):
    assert cli(*folder_command).status == 0
    assert Path("out").stat().st_mode == Path("float").stat().st_mode
    Path("out").chmod(0o700)
    Path("out/model.onnx").chmod(0o600)
    Path("float/generation_config.json").unlink()
    assert cli(*folder_command).status == 0
    assert sorted(path.name for path in Path("out").iterdir()) == ["bittrue.json", "config.json", "model.onnx"]
    assert [stat.S_IMODE(Path(name).stat().st_mode) for name in ("out", "out/model.onnx")] == [0o700, 0o600]


def test_a_result_folder_without_checksums_is_compared_with_the_float_one(cli, folder_command):
    figures = cli(*folder_command, "--json").json
    released = json.dumps({key: figures[key] for key in ("verdict", "verdict_reason", "generation", "files")})
    Path("out/bittrue.json").write_text(released)
    Path("out/config.json").write_text('{"mine": 1}')
    refused(cli, *folder_command, reason="config.json")
    Path("out/config.json").write_text("{}")
    assert cli(*folder_command).status == 0


def test_the_self_test_and_the_run_file_hold_no_sample(cli, project):
    assert cli(*QUANTIZE, "-o", "net.c", "--save", "run.bittrue").status == 0
    header, test = Path("net.h").read_text(), Path("net_test.c").read_text()
    scale = float(re.search(r"NET_INPUT_SCALE \(?([\d.e+-]+)", header)[1])
    vectors = np.array(re.findall(r"-?\d+", re.search(r"input_vectors[^{]*\{([^}]*)", test)[1]), int).reshape(-1, 192)
    samples = np.load("data.npz")["x"].transpose(0, 2, 3, 1).reshape(-1, 192) / scale
    assert len(vectors) == 4
    assert np.abs(np.corrcoef(vectors, samples)[:4, 4:]).max() < 0.4
    with zipfile.ZipFile("run.bittrue") as archive:
        assert "examples" not in json.loads(archive.read("run.json"))
    outputs = re.findall(r"-?\d+", re.search(r"output_vectors[^{]*\{([^}]*)", test)[1])
    assert len(set(outputs)) > 10  # so the vectors can tell a wrong build


def test_the_stack_traces_of_an_exporter_are_dropped(tmp_path):
    model = small_cnn()
    for node in model.graph.node:
        node.doc_string = "/home/someone/net.py(12): forward"
        node.metadata_props.add(key="pkg.torch.onnx.stack_trace", value='File "/home/someone/net.py", line 12')
    result = bittrue.quantize(model, normal(20, 3, 8, 8), effort="fast")
    result.export(tmp_path / "out.onnx")
    result.save(tmp_path / "run.bittrue")
    with zipfile.ZipFile(tmp_path / "run.bittrue") as archive:
        assert b"someone" not in archive.read("graph.onnx") + (tmp_path / "out.onnx").read_bytes()


def test_the_files_that_a_result_folder_leaves_behind_are_listed(cli, folder_command):
    Path("float/notes.txt").write_text("private")
    assert re.search(r"Left out +notes\.txt", cli(*folder_command).out)
    assert cli(*folder_command, "--json").json["not_copied"] == ["notes.txt"]
    assert b"notes" not in b"".join(contents("out").values())
