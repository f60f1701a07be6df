"""Seeded damage to each format that Bittrue parses. The command works, or exits 2; it never gives a traceback."""

import json
import os
import zipfile
from pathlib import Path

import numpy as np
import pytest
from support import needs_runtime, normal, small_cnn

import bittrue

ROUNDS = int(os.environ.get("BITTRUE_MUTATIONS", "40"))
FAST = ("--effort", "fast", "-q")
ODD_VALUES = [None, -1, 0, 3, 10**12, 1e300, -0.5, "", "x", True, [], [0], {}]


def damaged(content, rng):
    content, at = bytearray(content), int(rng.integers(len(content)))
    kind = rng.integers(6)
    if kind == 0:
        return content[:at]
    if kind == 1:
        return content[:at] + content[at + int(rng.integers(1, 9)) :]
    content[at] = rng.integers(256) if kind < 4 else content[at] ^ 1 << int(rng.integers(8))
    return content


def edited(value, rng):
    """One entry of a JSON tree is dropped, or gets an odd value."""
    key = rng.choice(list(value)) if isinstance(value, dict) else rng.integers(len(value))
    if isinstance(value[key], dict | list) and value[key] and rng.random() < 0.9:
        edited(value[key], rng)
    elif rng.random() < 0.2:
        del value[key]
    else:
        value[key] = ODD_VALUES[rng.integers(len(ODD_VALUES))]
    return value


def survives(cli, *command):
    done = cli(*command)
    assert done.status in (0, 2), done.err[-1500:]
    return done.status


@pytest.mark.parametrize(
    ("name", "command"),
    [
        ("a.tflite", ("quantize", "a.tflite", "--data", "data.npz", "-o", "net.c", *FAST)),
        ("a.tflite", ("run", "a.tflite", "--data", "data.npz", "-o", "y.npz")),
        ("a.npy", ("run", "model.onnx", "--data", "a.npy", "-o", "y.npz")),
        ("a.npz", ("run", "model.onnx", "--data", "a.npz", "-o", "y.npz")),
        pytest.param(
            "a.toml",
            ("quantize", "model.onnx", "--data", "data.npz", "--recipe", "a.toml", "-o", "o.onnx", *FAST),
            marks=needs_runtime(23),
        ),
        ("a.csv", ("quantize", "model.onnx", "--data", "data.npz", "--labels", "a.csv", "-o", "o.onnx", *FAST)),
    ],
)
def test_damaged_bytes(name, command, cli, project, rng):
    np.savez("data.npz", x=normal(3, 3, 8, 8))
    np.save("a.npy", np.ones((1, 3, 8, 8), np.uint8))
    np.savez_compressed("a.npz", x=np.ones((2, 3, 8, 8)), y=[1, 2])
    Path("a.toml").write_bytes((Path(__file__).parents[1] / "samples/recipe-v1.toml").read_bytes().split(b"[steps]")[0])
    Path("a.csv").write_text('id,"label"\n0,1\n1,4\n2,0\n')
    bittrue.quantize(small_cnn(), "data.npz", target="litert", effort="fast").export("a.tflite")
    clean, statuses = Path(name).read_bytes(), {survives(cli, *command)}
    for _ in range(ROUNDS):
        Path(name).write_bytes(damaged(clean, rng))
        statuses.add(survives(cli, *command))
    assert statuses == {0, 2}


@pytest.mark.parametrize(
    ("target", "output"), [("onnxruntime", "o.onnx"), ("tflite-micro", "o.c"), ("litert", "o.tflite")]
)
def test_run_files_edited_behind_valid_checksums(target, output, cli, project, rng):
    np.savez("data.npz", x=normal(2, 3, 8, 8))
    bittrue.quantize(small_cnn(), "data.npz", target=target, effort="fast").save("clean.bittrue")
    with zipfile.ZipFile("clean.bittrue") as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    statuses = set()
    for _ in range(2 * ROUNDS):
        index = json.loads(members["run.json"])
        edited(index["plan"] if rng.random() < 0.6 else index, rng)
        change = (
            {"run.json": json.dumps(index)}
            if rng.random() < 0.8
            else {"graph.onnx": damaged(members["graph.onnx"], rng)}
        )
        with zipfile.ZipFile("a.bittrue", "w") as archive:
            for name, content in (members | change).items():
                archive.writestr(name, content)
        for command in (("show",), ("export", "-o", output), ("run", "--data", "data.npz", "-o", "y.npz")):
            statuses.add(survives(cli, *command, "a.bittrue", "--json"))
    assert statuses == {0, 2}
