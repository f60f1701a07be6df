"""One template for every target and each of its file formats, with the real runtime as the oracle."""

import re
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import onnx
import pytest
from devices import as_c, header_values, litert, needs_compiler, on_micro, real_outputs
from onnx_runtimes import on_htp, on_openvino
from support import normal, outputs, small_cnn, sqnr

import bittrue
from bittrue._backends.qnn import simulator
from bittrue._backends.tflite_micro.interpreter import has_micro

CALIBRATION, FRESH = normal(100, 3, 8, 8), normal(8, 3, 8, 8, seed=1)
needs_micro = pytest.mark.skipif(not has_micro(), reason="needs tflite-micro")
needs_simulator = pytest.mark.skipif(not simulator.is_installed(), reason="needs onnxruntime-qnn")


def channels_last(data):
    return data.transpose(0, 2, 3, 1)


def to_int8(data, scale, zero_point):
    return np.clip(np.rint(channels_last(data) / scale) + zero_point, -128, 127).astype(np.int8)


def on_onnxruntime(path, data):
    return outputs(onnx.load(path), data)[0]


def on_float_kernels(path, data):
    return outputs(onnx.load(path), data, optimize=False)[0]


def on_litert(path, data):
    return real_outputs(path.read_bytes(), [channels_last(data)])[0]


def tflite_on_micro(content, data):
    ports = litert(content)
    (codes,) = on_micro(content, [to_int8(data, *ports.get_input_details()[0]["quantization"])])
    scale, zero_point = ports.get_output_details()[0]["quantization"]
    return (codes.astype(float) - zero_point) * scale


def file_on_micro(path, data):
    return tflite_on_micro(path.read_bytes(), data)


def array_on_micro(path, data):
    numbers = re.findall(r"0x(\w\w),", path.read_text())
    return tflite_on_micro(bytes.fromhex("".join(numbers)), data)


def compiled(path, data):
    values = header_values(path)
    (codes,) = as_c(path, [to_int8(data, values["INPUT_SCALE"], values["INPUT_ZERO_POINT"])])
    return (codes.astype(float) - values["OUTPUT_ZERO_POINT"]) * values["OUTPUT_SCALE"]


class Expected(NamedTuple):
    run: Callable  # takes the written file and real inputs, and returns real outputs
    runtime: str  # part of its name in the summary
    verified_by: str = "file"
    least_db: float = 30
    marks: tuple = ()


EXPECTED = {
    ("onnxruntime", ".onnx"): Expected(on_onnxruntime, "ONNX Runtime"),
    ("openvino", ".onnx"): Expected(lambda path, data: on_openvino(path, data)[0], "OpenVINO"),
    ("tensorrt", ".onnx"): Expected(on_float_kernels, "ONNX Runtime", "estimate"),
    ("qnn", ".onnx"): Expected(on_htp, "HTP", least_db=28, marks=(needs_simulator,)),
    ("litert", ".tflite"): Expected(on_litert, "LiteRT"),
    ("tflite-micro", ".tflite"): Expected(file_on_micro, "TFLite Micro", marks=(needs_micro,)),
    ("tflite-micro", ".cc"): Expected(array_on_micro, "TFLite Micro", marks=(needs_micro,)),
    ("tflite-micro", ".c"): Expected(compiled, "as C", marks=(needs_compiler,)),
    ("ethos-u", ".tflite"): Expected(file_on_micro, "executor", "reference", marks=(needs_micro,)),
    ("sq8", ".c"): Expected(compiled, "as C", least_db=27, marks=(needs_compiler,)),
    ("pow2", ".c"): Expected(compiled, "as C", least_db=27, marks=(needs_compiler,)),
}
SUFFIXES = {target["name"]: target["suffixes"] for target in bittrue.targets()}
del SUFFIXES["llama.cpp"]  # it takes only language models, and test_llama_cpp.py has the same checks


def test_the_template_covers_every_target_and_format():
    assert EXPECTED.keys() == {(name, suffix) for name, suffixes in SUFFIXES.items() for suffix in suffixes}


def exported_files(result, path):
    path.parent.mkdir()
    result.export(path)
    return {file.name: file.read_bytes() for file in path.parent.iterdir()}


@pytest.mark.parametrize(("target", "suffix"), [pytest.param(*key, marks=one.marks) for key, one in EXPECTED.items()])
def test_the_written_file_is_what_the_summary_measured(target, suffix, tmp_path):
    expected, path = EXPECTED[target, suffix], tmp_path / "first" / f"net{suffix}"
    recipe = {"device": {"file_format": suffix[1:]}} if len(SUFFIXES[target]) > 1 else None
    result = bittrue.quantize(small_cnn(), CALIBRATION, eval=FRESH, target=target, recipe=recipe)
    files, summary = exported_files(result, path), result.summary

    result.save(tmp_path / "run.bittrue")
    loaded = bittrue.load(tmp_path / "run.bittrue")
    assert exported_files(loaded, tmp_path / "second" / path.name) == files
    assert loaded.summary == summary

    measured = sqnr(outputs(small_cnn(), FRESH)[0], expected.run(path, FRESH))
    assert measured > expected.least_db
    assert summary.outputs["y"].sqnr_db == pytest.approx(measured, abs=0.01)
    assert summary.verified_by == expected.verified_by
    assert expected.runtime in summary.runtime
    assert summary.kernels.integer_layers == summary.kernels.layers == 3
