"""Firmware for TFLite Micro names only operators that it has, and its arena has room for CMSIS-NN's buffers."""

import re
from pathlib import Path

import pytest
from ai_edge_litert import schema_py_generated as schema
from devices import micro, on_micro, tflite_bytes
from support import build, normal, outputs, sqnr, weights

import bittrue
from bittrue._backends.tflite_micro import arena_size
from bittrue._backends.tflite_micro.cmsis_buffers import cmsis_bytes
from bittrue._tflite.micro_operators import RESOLVER_METHODS
from bittrue._tflite.objects import unpack

MICRO = {"target": "tflite-micro", "budget_for": "tflite", "effort": "fast"}
FLOAT = {"target": "tflite-micro", "integer_only": False, "weights": "float", "activations": "float"}


def registered_operators():
    """The package's library has a function of this name for each of its kernels."""
    package = pytest.importorskip("tflite_micro.python.tflite_micro._runtime")
    return {name.decode() for name in re.findall(rb"Register_([A-Z0-9_]+?)Ev", Path(package.__file__).read_bytes())}


def test_the_table_has_just_the_builtin_operators_of_the_real_library():
    builtin = {name for name in vars(schema.BuiltinOperator) if name.isupper()}
    assert RESOLVER_METHODS.keys() & builtin == registered_operators() & builtin


@pytest.mark.parametrize(
    "body",
    [
        "y = Gelu(x)",
        'y = Gelu<approximate="tanh">(x)',
        "y = Erf(x)",
        "r = Round(x) y = Sign(r)",
        "y = Asinh(x)",
        "y = Pow(x, three)",
        "a = Relu(x) y = Pow(a, root)",
        "r = Round(x) a = Abs(r) y = Pow(r, a)",  # zero and negative bases, and 0 ** 0
        "a = Abs(x) y = Pow(a, x)",
    ],
)
def test_float_operators_that_it_lacks_take_another_form(body, tmp_path):
    constants = {name: value for name, value in {"three": 3.0, "root": 0.7}.items() if name in body}
    model, data = build(f"(float[1,64] x) => (float[1,64] y) {{ {body} }}", opset=21, **constants), normal(4, 64)
    result = bittrue.quantize(model, **FLOAT)
    assert sqnr(outputs(model, data)[0], on_micro(tflite_bytes(result), [data])[0]) > 90
    result.export(tmp_path / "net.cc")
    assert not re.search("AddGelu|AddPow|AddSign", (tmp_path / "net.h").read_text())


@pytest.mark.parametrize("body", ["y = Gelu(a)", "y = Pow(a, three)"])
def test_in_integer_they_are_tables(body, tmp_path):
    constants = {"w": weights(8, 8)} | ({"three": 3.0} if "three" in body else {})
    model = build(f"(float[1,8] x) => (float[1,8] y) {{ a = Gemm(x, w) {body} }}", opset=21, **constants)
    result = bittrue.quantize(model, normal(32, 8), **MICRO)
    result.export(tmp_path / "net.cc")
    assert "AddGather()" in (tmp_path / "net.h").read_text()
    micro(tflite_bytes(result)).invoke()


def test_an_operator_without_another_form_is_refused(tmp_path):
    text = "(float[1,8] x) => (float[1,8] y) { a = Gemm(x, w) [angle] y = Atan(a) }"
    result = bittrue.quantize(build(text, w=weights(8, 8)), normal(32, 8), integer_only=False, **MICRO)
    firmware = {"device": {"file_format": "cc"}}
    with pytest.raises(bittrue.InputError, match=r"no kernel for ATAN2 .at angle.*--stop-at a"):
        bittrue.quantize(build(text, w=weights(8, 8)), normal(32, 8), integer_only=False, recipe=firmware, **MICRO)
    with pytest.raises(bittrue.InputError, match="no kernel for ATAN2"):
        result.export(tmp_path / "net.cc")
    assert not list(tmp_path.iterdir())


def test_firmware_that_the_interpreter_will_not_run_is_refused(tmp_path):
    registered_operators()
    text = "(int32[1,8] x) => (int32[1,8] y) { y = Abs(x) }"
    with pytest.raises(bittrue.InputError, match=r"does not run this model.*not supported"):
        bittrue.quantize(build(text), **FLOAT).export(tmp_path / "net.cc")


# By hand, from CMSIS-NN's functions arm_*_get_buffer_size.
@pytest.mark.parametrize(
    ("node", "channels", "shape", "activations", "needed"),
    [
        ("Conv<group=4>", 4, (4, 1, 5, 5), "int8", 4 * 124 * 25),
        ("Conv<group=400>", 400, (400, 1, 5, 5), "int8", 2 * 400 * 25),
        ("Conv<group=16>", 16, (16, 1, 3, 3), "int16", 4 * 16 * 9 * 2 + 8),
        ("Conv", 3, (8, 3, 3, 3), "int8", 4 * 32),
        ("Conv", 3, (8, 3, 3, 3), "int16", 4 * 32 * 2),
        ("ConvTranspose<strides=[2,2]>", 32, (32, 8, 2, 2), "int8", 4 * 128 + 32 * 8 * 4),
        ("ConvTranspose<strides=[3,3]>", 4, (4, 8, 3, 3), "int8", (5 * 3 + 3) * 8 * 3 * 4),
        ("AveragePool<kernel_shape=[2,2]>", 40, None, "int8", 4 * 40),
    ],
)
def test_the_arena_has_room_for_cmsis_nn(node, channels, shape, activations, needed, tmp_path):
    operands, constants = ("x, w", {"w": weights(*shape)}) if shape else ("x", {})
    model = build(f"(float[1,{channels},6,6] x) => (y) {{ y = {node}({operands}) }}", **constants)
    result = bittrue.quantize(model, normal(8, channels, 6, 6), activations=activations, **MICRO)
    content = tflite_bytes(result)
    assert needed <= cmsis_bytes(unpack(content)) < needed + 16
    result.export(tmp_path / "net.cc")
    arena = int(re.search(r"NET_ARENA_BYTES (\d+)", (tmp_path / "net.h").read_text())[1])
    runtime = pytest.importorskip("tflite_micro.python.tflite_micro.runtime")
    runtime.Interpreter.from_bytes(content, arena_size=arena - needed).invoke()


def test_without_the_package_the_estimate_covers_a_product_of_two_tensors(monkeypatch):
    text = "(float[1,2,96] x, float[1,96,96] z) => (float[1,2,96] y) { y = MatMul(x, z) }"
    content = tflite_bytes(bittrue.quantize(build(text), {"x": normal(4, 2, 96), "z": normal(4, 96, 96)}, **MICRO))
    runtime = pytest.importorskip("tflite_micro.python.tflite_micro.runtime")
    monkeypatch.setattr(arena_size, "has_module", lambda _: False)
    estimate = arena_size.arena_size.__wrapped__(content)
    assert not estimate.measured
    runtime.Interpreter.from_bytes(content, arena_size=estimate.bytes).invoke()
