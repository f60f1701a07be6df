"""The C kernels equal the executor on the host and on emulated cores, and `--cpu` reports what they cost."""

import numpy as np
import pytest
from devices import SANITIZED, STRICT, call, needs_compiler
from random_operations import operations, program_around, trying_feeds

import bittrue
from bittrue._backends.device_common.compiled.emulator import emulate, missing_tools
from bittrue._writers.c.fast_paths import layer_tables
from bittrue._writers.c.files import write_c

needs_emulator = pytest.mark.skipif(bool(missing_tools()), reason="there is no Arm compiler or no QEMU")
SEEDS = [("cortex-m4", 0), ("cortex-m55", 0), ("cortex-m55", 3), ("cortex-m0", 2)]


@needs_emulator
@pytest.mark.parametrize(("cpu", "seed"), SEEDS)
def test_random_operations_equal_the_executor_on_an_emulated_core(cpu, seed, tmp_path):
    program = program_around(operations(seed), copies=seed < 3)
    wrong, cost = emulate(program, trying_feeds(program, seed), cpu, tmp_path, STRICT)
    assert wrong == 0
    assert cost.instructions > cost.macs / 16  # no instruction does more than 16 products


@needs_compiler
def test_random_operations_stay_within_their_memory_on_the_host(tmp_path):
    program = program_around(operations(4)[::3], copies=False)
    write_c(program, trying_feeds(program, 4), tmp_path / "net.c")
    call(["cc", *STRICT, *SANITIZED, tmp_path / "net.c", tmp_path / "net_test.c", "-o", tmp_path / "test"])
    assert b"passed" in call([tmp_path / "test"])


@needs_emulator
def test_the_emulator_finds_a_wrong_table(monkeypatch, tmp_path):
    monkeypatch.setattr(layer_tables, "_PAIR_OFFSET", 0)
    program = program_around(operations(0)[4:5])
    assert emulate(program, [], "cortex-m55", tmp_path)[0] > 0


@needs_emulator
def test_cpu_reports_instructions_and_bytes_by_layer(cli, project):
    done = cli(
        "quantize",
        "model.onnx",
        "--data",
        "data.npz",
        "-o",
        "net.c",
        "--cpu",
        "cortex-m4",
        "--effort",
        "fast",
        "--save",
        "run.bittrue",
        "--json",
    )
    assert done.status == 0, done.err
    cost, layers = done.json["footprint"], done.json["footprint"]["layers"]
    assert (done.json["verified_by"], cost["cpu"]) == ("file", "cortex-m4")
    assert cost["instructions"] == sum(layer["instructions"] for layer in layers)
    assert cost["macs"] / 2 < cost["instructions"] < 3 * cost["macs"]  # SMLAD does two products
    assert 0.9 * cost["code_bytes"] < sum(layer["code_bytes"] for layer in layers) < cost["code_bytes"]
    assert cost["flash_bytes"] == sum(layer["flash_bytes"] for layer in layers)
    assert max(layer["ram_bytes"] for layer in layers) <= cost["arena_bytes"]
    assert f"{cost['instructions']:,} instructions" in str(bittrue.load(project / "run.bittrue").summary)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"target": "sq8", "cpu": "cortex-m9"}, "no core 'cortex-m9'.*cortex-m55"),
        ({"target": "sq8", "cpu": "cortex-m4"}, "needs arm-none-eabi-gcc.*apt install gcc-arm-none-eabi"),
        ({"cpu": "cortex-m4"}, "onnxruntime does not write"),
    ],
)
def test_cpu_is_refused_with_the_cause(options, message, project, monkeypatch):
    monkeypatch.setenv("PATH", "")
    with pytest.raises(bittrue.InputError, match=message):
        bittrue.quantize(project / "model.onnx", project / "data.npz", **options)


@needs_compiler
@pytest.mark.parametrize(("compiler", "verified_by"), [("cc", "file"), ("", "reference"), ("false", "reference")])
def test_the_host_verifies_where_it_has_a_compiler(compiler, verified_by, project, monkeypatch):
    monkeypatch.setenv("BITTRUE_CC", compiler)
    summary = bittrue.quantize(project / "model.onnx", project / "data.npz", target="sq8", effort="fast").summary
    assert summary.verified_by == verified_by
    assert any("could not be built" in warning for warning in summary.warnings) == (compiler == "false")


@needs_compiler
def test_c_that_differs_is_not_called_verified(project, monkeypatch):
    monkeypatch.setenv("BITTRUE_CC", "cc")
    monkeypatch.setattr(layer_tables, "folded_bias", lambda op, *_: np.full(len(op.bias.values), 9999))
    summary = bittrue.quantize(project / "model.onnx", project / "data.npz", target="sq8", effort="fast").summary
    assert summary.verified_by == "estimate"
    assert any("differ from the executor's" in warning for warning in summary.warnings)
