"""The written TFLite file stays the user's file, and goes into firmware."""

import copy
import re
import shutil

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema
from devices import (
    STRICT,
    call,
    differing,
    litert,
    needs_compiler,
    on_litert,
    on_micro,
    real_outputs,
    tflite_bytes,
    tflite_kinds,
)
from support import CORPUS, build, needs_corpus, normal, outputs, small_cnn, sqnr, weights
from tflite_nets import DATA, IMAGE, STRIDES, Net

import bittrue

FAST = {"target": "litert", "effort": "fast"}


def custom(net, name):
    net.model.operatorCodes[-1] = schema.OperatorCodeT(32, name, 1, 32)
    net.graph.operators[-1].customOptions = [1, 2, 3]


def test_an_operator_without_a_converter_passes_through_and_later_layers_are_calibrated(tmp_path):
    net = Net()
    net.conv(net.op("CUMSUM", [net.x, np.int32(1)], IMAGE, "Cumsum"), IMAGE, weights(4, 3, 3, 4))
    path = net.save(tmp_path / "model.tflite")
    result = bittrue.quantize(path, DATA, target="litert")
    content = tflite_bytes(result)
    assert tflite_kinds(content) == ["CONV_2D", "DEQUANTIZE", "CUMSUM", "QUANTIZE", "CONV_2D"]
    assert sqnr(on_litert(path.read_bytes(), [DATA])[0], real_outputs(content, [DATA])[0]) > 30
    assert result.summary.left_in_float == {"CUMSUM passes through unchanged": ["t5"]}
    with pytest.raises(bittrue.InputError, match=r"CUMSUM .at t5.. Cut that part off with --start-at t5, or"):
        bittrue.quantize(path, DATA, target="tflite-micro")
    for data in (normal(16, 7, 6, 4), DATA):  # for the cut model, and for the whole
        cut = bittrue.quantize(path, data, start_at="t5", **FAST)
        assert tflite_kinds(tflite_bytes(cut)) == ["CONV_2D"]
        assert cut.summary.outputs["t8"].sqnr_db > 30


def test_an_operator_that_litert_lacks_keeps_its_name_and_options(tmp_path):
    net = Net()
    net.op("ABS", [net.x], IMAGE)
    custom(net, "MyFilter")
    result = bittrue.quantize(net.save(tmp_path / "model.tflite"), DATA, **FAST)
    model = schema.ModelT.InitFromPackedBuf(tflite_bytes(result), 0)
    last = model.subgraphs[0].operators[-1]
    assert (model.operatorCodes[last.opcodeIndex].customCode, list(last.customOptions)) == (b"MyFilter", [1, 2, 3])
    assert (result.summary.verdict, result.summary.size.integer_weight_share) == ("unknown", 1)


def test_a_spectrum_passes_through_with_its_complex_values(tmp_path):
    net = Net()
    spectrum = net.op("RFFT2D", [net.x, [8, 4]], (1, 7, 8, 3))
    rows = net.op("RESHAPE", [spectrum, [1, 168]], (1, 168))
    net.op("FULLY_CONNECTED", [net.op("COMPLEX_ABS", [rows], (1, 168)), weights(5, 168), -1], (1, 5), "FullyConnected")
    net.graph.tensors[spectrum].type = net.graph.tensors[rows].type = schema.TensorType.COMPLEX64
    path = net.save(tmp_path / "model.tflite")
    content = tflite_bytes(bittrue.quantize(path, DATA, **FAST))
    assert sqnr(on_litert(path.read_bytes(), [DATA])[0], real_outputs(content, [DATA])[0]) > 30


@needs_corpus
def test_a_wake_word_keeps_its_variables_names_and_can_be_compared(tmp_path):
    source, frames = CORPUS / "models/devices/okay_nabu.tflite", 13 + 5 * normal(12, 3, 40)
    bittrue.quantize(source, target="litert").export(path := tmp_path / "again.tflite")

    def names(file):
        operators = schema.ModelT.InitFromPackedBuf(file.read_bytes(), 0).subgraphs[0].operators
        return {one.builtinOptions.sharedName for one in operators if hasattr(one.builtinOptions, "sharedName")}

    assert names(path) == names(source)
    assert "StatefulPartitionedCall:0" in str(bittrue.compare(source, path, frames))


def any_size_net():
    """It halves an image, and resizes it to the size that it had."""
    net = Net()
    small = net.conv(net.x, (1, 4, 3, 4), weights(4, 3, 3, 4), **STRIDES)
    shape = net.op("SHAPE", [net.x], (4,), "Shape", outType=schema.TensorType.INT32)
    area = net.op("STRIDED_SLICE", [shape, [1], [3], [1]], (2,), "StridedSlice")
    large = net.op("RESIZE_BILINEAR", [small, area], IMAGE, "ResizeBilinear", halfPixelCenters=True)
    net.op("ADD", [large, net.x], IMAGE, "Add")
    for index, tensor in enumerate(net.graph.tensors):
        if index in (shape, area):
            tensor.type = schema.TensorType.INT32
        elif net.model.buffers[tensor.buffer].data is None:
            tensor.shape, tensor.shapeSignature = [1, 1, 1, tensor.shape[3]], [-1, -1, -1, tensor.shape[3]]
    return net


def test_dynamic_sizes_survive(tmp_path):
    path = any_size_net().save(tmp_path / "model.tflite")
    content = tflite_bytes(bittrue.quantize(path, normal(24, 8, 6, 3), **FAST))
    assert litert(content).get_input_details()[0]["shape_signature"].tolist() == [-1, -1, -1, 3]
    for shape in ((1, 8, 6, 3), (2, 11, 5, 3)):
        wanted, actual = (real_outputs(one, [normal(*shape)[None]], shape)[0] for one in (path.read_bytes(), content))
        assert sqnr(wanted, actual) > 28


def test_an_onnx_model_keeps_its_batch_and_says_when_a_size_is_fixed():
    data, model = normal(16, 3, 8, 8), small_cnn()
    content = tflite_bytes(bittrue.quantize(model, data, **FAST))
    (actual,) = real_outputs(content, [data.transpose(0, 2, 3, 1)[None]], (16, 8, 8, 3))
    assert sqnr(outputs(model, data)[0], actual) > 28
    cropping = build(
        "(float[1,3,H,W] x) => (y) { a = Conv(x, w) y = Slice(a, first, last, axes, steps) }",
        w=weights(4, 3, 1, 1),
        first=[0],
        last=[999],
        axes=[2],
        steps=[2],
    )
    assert any("now fixed at 1x3x8x8" in one for one in bittrue.quantize(cropping, data, **FAST).summary.warnings)


def test_signatures_keep_their_subgraphs_and_share_their_weights(tmp_path):
    net = Net()
    net.conv(net.x, (1, 7, 6, 32), weights(32, 5, 5, 4))
    second = copy.deepcopy(net.graph)
    second.tensors[0].name, second.tensors[-1].name = "other", "features"
    net.op("MEAN", [net.graph.outputs[0], [1, 2]], (1, 32), "Reducer")
    net.model.subgraphs.append(second)
    net.model.signatureDefs = [
        schema.SignatureDefT([schema.TensorMapT(name, 0)], [schema.TensorMapT("y", graph.outputs[0])], name, number)
        for number, (name, graph) in enumerate(zip(("pooled", "dense"), net.model.subgraphs, strict=True))
    ]
    path = net.save(tmp_path / "model.tflite")
    content = tflite_bytes(bittrue.quantize(path, DATA, input_type="float32", output_type="float32", **FAST))
    original, written = litert(path.read_bytes()), litert(content)
    assert written.get_signature_list() == original.get_signature_list()
    assert written.get_signature_runner("dense").get_input_details()["dense"]["name"] == "other"
    for key in ("pooled", "dense"):
        assert sqnr(*(one.get_signature_runner(key)(**{key: DATA[:1]})["y"] for one in (original, written))) > 25
    sizes = [len(one.data) for one in schema.ModelT.InitFromPackedBuf(content, 0).buffers if one.data is not None]
    assert sizes.count(32 * 5 * 5 * 4) == 1


def test_a_weight_of_several_layers_is_stored_once():
    body = " ".join(f"m{at} = MatMul(t{at}, w) t{at + 1} = Relu(m{at})" for at in range(4))
    model = build(f"(float[1,40] t0) => (float[1,40] t4) {{ {body} }}", w=weights(40, 40))
    content = tflite_bytes(bittrue.quantize(model, data := normal(32, 40), target="litert"))
    sizes = [len(one.data) for one in schema.ModelT.InitFromPackedBuf(content, 0).buffers if one.data is not None]
    assert sizes.count(1600) == 1
    assert sqnr(outputs(model, data)[0], real_outputs(content, [data])[0]) > 25


def test_a_file_for_mediapipe_keeps_float_edges(tmp_path):
    net = Net()
    net.model.buffers.append(schema.BufferT([1, 2]))
    net.model.metadata = [schema.MetadataT("TFLITE_METADATA", len(net.model.buffers) - 1)]
    content = tflite_bytes(bittrue.quantize(net.save(tmp_path / "model.tflite"), DATA, **FAST))
    assert tflite_kinds(content) == ["QUANTIZE", "CONV_2D", "DEQUANTIZE"]


@pytest.mark.parametrize("activations", ["int8", "int16"])
@pytest.mark.parametrize("kind", ["int8", "uint8", "int16", "float32"])
def test_inputs_and_outputs_take_the_stated_type(kind, activations):
    data, options = normal(16, 3, 8, 8), {"input_type": kind, "output_type": kind, "activations": activations}
    content = tflite_bytes(bittrue.quantize(small_cnn(), data, **options, **FAST))
    interpreter = litert(content)
    assert {port["dtype"] for port in interpreter.get_input_details() + interpreter.get_output_details()} == {
        np.dtype(kind).type
    }
    assert sqnr(outputs(small_cnn(), data)[0], real_outputs(content, [data.transpose(0, 2, 3, 1)])[0]) > 28


@pytest.mark.parametrize(
    "scaling",
    [{"divisor": 127.5, "offset": -1}, {"divisor": 255, "mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.3)}],
)
def test_uint8_pictures_go_in_as_raw_pixels(scaling):
    pixels = np.random.default_rng(0).integers(0, 256, (24, 3, 8, 8), np.uint8)
    mean, std = (np.reshape(scaling.get(key, default), (-1, 1, 1)) for key, default in (("mean", 0), ("std", 1)))
    normalized = np.float32((pixels / scaling["divisor"] + scaling.get("offset", 0) - mean) / std)
    result = bittrue.quantize(
        small_cnn(), pixels, target="litert", input_type="uint8", output_type="float32", **scaling
    )
    content = tflite_bytes(result)
    (actual,) = on_litert(content, [pixels.transpose(0, 2, 3, 1)])
    assert sqnr(outputs(small_cnn(), normalized)[0], actual) > 33
    assert not {"MUL", "ADD"}.intersection(tflite_kinds(content)[: tflite_kinds(content).index("CONV_2D")])
    assert np.array_equal(bittrue.run(result, pixels, **scaling)["y"], actual)


@needs_compiler
@pytest.mark.parametrize(("given", "returned"), [("float32", "uint8"), ("uint8", "float32")])
def test_c_takes_the_stated_types(given, returned, tmp_path):
    options = {"target": "tflite-micro", "effort": "fast", "input_type": given, "output_type": returned}
    result = bittrue.quantize(small_cnn(), normal(16, 3, 8, 8), **options)
    result.export(tmp_path / "net.c")
    names = {"float32": "float", "uint8": "uint8_t"}
    assert f"net_run(const {names[given]} *input, {names[returned]} *output" in (tmp_path / "net.h").read_text()
    call(["cc", *STRICT, tmp_path / "net.c", tmp_path / "net_test.c", "-o", tmp_path / "test"])
    assert b"passed" in call([tmp_path / "test"])
    assert result.summary.outputs["y"].sqnr_db > 28


RESOLVER = """enum TfLiteStatus { kTfLiteOk, kTfLiteError };
namespace tflite { template <unsigned N> struct MicroMutableOpResolver { unsigned added = 0;
#define ADD(name) TfLiteStatus name() { return ++added <= N ? kTfLiteOk : kTfLiteError; }
ADD(AddAdd) ADD(AddConv2D) ADD(AddFullyConnected) ADD(AddMaxPool2D) ADD(AddReshape) }; }
"""
FIRMWARE = """#include <cstdio>
#include <cstdint>
#include "net.h"
int main() { net_resolver resolver; fwrite(net_tflite, 1, sizeof net_tflite, stdout);
return net_add_operators(resolver) != kTfLiteOk || resolver.added != KINDS || (uintptr_t)net_tflite % 16; }
"""


@pytest.mark.skipif(not shutil.which("c++"), reason="there is no C++ compiler")
def test_firmware_holds_the_file_and_an_arena_that_is_enough(tmp_path):
    result = bittrue.quantize(small_cnn(), normal(16, 3, 8, 8), target="tflite-micro", effort="fast")
    result.export(tmp_path / "net.cc")
    (folder := tmp_path / "tensorflow/lite/micro").mkdir(parents=True)
    (folder / "micro_mutable_op_resolver.h").write_text(RESOLVER)
    (tmp_path / "main.cc").write_text(FIRMWARE.replace("KINDS", str(len(set(tflite_kinds(tflite_bytes(result)))))))
    sources = [tmp_path / "main.cc", tmp_path / "net.cc"]
    call(["c++", "-std=c++11", "-Wall", "-Werror", "-I", tmp_path, *sources, "-o", tmp_path / "main"])
    content = tflite_bytes(result)
    assert call([tmp_path / "main"]) == content
    arena = int(re.search(r"NET_ARENA_BYTES (\d+)", (tmp_path / "net.h").read_text())[1])
    runtime = pytest.importorskip("tflite_micro.python.tflite_micro.runtime")
    runtime.Interpreter.from_bytes(content, arena_size=arena).invoke()
    assert arena < 10_000


def wide_cnn():
    return build(
        """(float[1,3,16,16] x) => (float[1,10] y) {
            [first] a = Conv(x, w0) r = Relu(a) [second] b = Conv<strides=[4,4]>(r, w1) s = Relu(b)
            f = Flatten(s) [head] y = Gemm(f, w2)
        }""",
        w0=weights(32, 3, 1, 1),
        w1=weights(32, 32, 3, 3),
        w2=weights(512, 10),
    )


def test_a_flash_budget_packs_as_few_layers_as_it_needs():
    data, options = normal(16, 3, 16, 16), {"target": "tflite-micro", "effort": "fast"}
    budget = len(tflite_bytes(bittrue.quantize(wide_cnn(), data, **options))) - 6000
    result = bittrue.quantize(wide_cnn(), data, max_flash=budget, budget_for="tflite", **options)
    content = tflite_bytes(result)
    assert result.summary.budget.met
    assert result.summary.budget.flash_bytes == len(content) <= budget
    assert result.summary.budget.narrowed_weights == {"second": "int4", "head": "int4"}
    codes = np.random.default_rng(0).integers(-128, 128, (4, 16, 16, 3), np.int8)
    assert differing(on_micro(content, [codes]), bittrue.run(result, codes.transpose(0, 3, 1, 2)).values()) == 0
    assert sqnr(outputs(wide_cnn(), data)[0], real_outputs(content, [data.transpose(0, 2, 3, 1)])[0]) > 12


def test_a_ram_budget_narrows_activations_and_a_missed_one_exits_with_3(cli, project):
    data, options = normal(16, 3, 16, 16), {"target": "tflite-micro", "effort": "fast", "activations": "int16"}
    wide = bittrue.quantize(wide_cnn(), data, **options).summary.footprint.ram_bytes
    summary = bittrue.quantize(wide_cnn(), data, max_ram=wide * 3 // 4, **options).summary
    assert summary.footprint.ram_bytes <= wide * 3 // 4
    assert "head" not in summary.budget.narrowed_activations
    missed = cli(
        "quantize", "model.onnx", "--data", "data.npz", "--effort", "fast", "--max-ram", "9", "-o", "m.c", "--json"
    )
    assert (missed.status, missed.json["budget"]["met"]) == (3, False)
    assert "even at the narrowest widths" in missed.json["warnings"][0]
