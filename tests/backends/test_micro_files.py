"""Converters' forms, indices, and what a file for TFLite Micro must avoid."""

from dataclasses import replace

import numpy as np
import onnx_ir as ir
import pytest
from ai_edge_litert import schema_py_generated as schema
from devices import as_c, differing, needs_compiler, on_litert, on_micro, program_of
from operator_cases import executed, model_of, trying_codes
from support import build, normal, outputs, small_cnn, sqnr, weights
from tflite_nets import VALID, Net

import bittrue
from bittrue._backends.tflite_micro import backend as micro_backend
from bittrue._device.ops.linear import LinearOp, product_scaling
from bittrue._device.ops.lstm import fixed_qparams
from bittrue._device.program.arithmetic import Tflite
from bittrue._device.program.operation import Tensor
from bittrue._device.program.program import Port, Program
from bittrue._graph.patterns.windows import Window
from bittrue._readers.models import read_model
from bittrue._writers.tflite import tflite_bytes

NAMES = {number: name for name, number in vars(schema.BuiltinOperator).items() if name.isupper()}
IMAGES = normal(24, 7, 6, 3)


def operators(content):
    """The kind, the version and the input tensors of each."""
    model = schema.ModelT.InitFromPackedBuf(content, 0)
    graph, codes = model.subgraphs[0], model.operatorCodes
    return [
        (NAMES[codes[op.opcodeIndex].builtinCode], codes[op.opcodeIndex].version, [graph.tensors[i] for i in op.inputs])
        for op in graph.operators
    ]


def for_micro(model, data, folder, **options):
    result = bittrue.quantize(model, data, target="tflite-micro", budget_for="tflite", effort="fast", **options)
    result.export(folder / "model.tflite")
    return result, (folder / "model.tflite").read_bytes()


def dilated(net):
    blocks = net.op("SPACE_TO_BATCH_ND", [net.x, [2, 3], [[2, 3], [3, 3]]], (6, 6, 4, 4))
    sums = net.conv(blocks, (6, 4, 2, 5), weights(5, 3, 3, 4), padding=VALID)
    net.op("BATCH_TO_SPACE_ND", [sums, [2, 3], [[0, 1], [0, 0]]], (1, 7, 6, 5))


def dilated_line(net):
    line = net.op("RESHAPE", [net.x, [1, 42, 4]], (1, 42, 4))
    blocks = net.op("SPACE_TO_BATCH_ND", [line, [4], [[2, 0]]], (4, 11, 4))
    image = net.op("RESHAPE", [blocks, [4, 1, 11, 4]], (4, 1, 11, 4))
    sums = net.conv(image, (4, 1, 9, 5), weights(5, 1, 3, 4), padding=VALID)
    net.op("BATCH_TO_SPACE_ND", [net.op("RESHAPE", [sums, [4, 9, 5]], (4, 9, 5)), [4], [[1, 0]]], (1, 35, 5))


def blocks_alone(net):
    blocks = net.op("SPACE_TO_BATCH_ND", [net.x, [2, 3], [[1, 0], [0, 0]]], (6, 4, 2, 4))
    pooled = net.op("MAX_POOL_2D", [blocks], (6, 3, 2, 4), "Pool2D", padding=VALID, **POOL)
    net.op("BATCH_TO_SPACE_ND", [pooled, [2, 3], [[0, 1], [1, 0]]], (1, 5, 5, 4))


def sparse(net):
    """Blocks of 1x4, of which each row keeps two."""
    columns, values = np.array([3, 40, 0, 7, 12, 41]), weights(6, 4).astype(np.float32)
    levels = [schema.DimensionMetadataT(denseSize=size) for size in (3, 0, 1, 4)]
    levels[1] = schema.DimensionMetadataT(1, 0, 1, schema.Int32VectorT([0, 2, 4, 6]), 1, schema.Int32VectorT(columns))
    stored = net.tensor((3, 168), values)
    net.graph.tensors[stored].sparsity = schema.SparsityParametersT([0, 1, 2, 3], [0, 1], levels)
    net.op("FULLY_CONNECTED", [net.x, net.op("DENSIFY", [stored], (3, 168)), weights(3)], (1, 3), "FullyConnected")


def unit_length(net):
    net.op("L2_NORMALIZATION", [net.x], (1, 7, 6, 4), "L2Norm")


POOL = {"strideH": 1, "strideW": 1, "filterHeight": 2, "filterWidth": 1}


@pytest.mark.parametrize("form", [dilated, dilated_line, blocks_alone, sparse, unit_length])
def test_converters_forms_are_read_and_run_in_integer(form, tmp_path):
    form(net := Net())
    source = net.save(tmp_path / "float.tflite")
    (wanted,) = on_litert(source.read_bytes(), [IMAGES])
    converted = ir.serde.serialize_model(read_model(source).model)
    assert sqnr(wanted, next(iter(bittrue.run(converted, IMAGES).values()))) > 100
    result, content = for_micro(source, IMAGES, tmp_path)
    assert next(iter(result.summary.outputs.values())).sqnr_db > 24
    assert any(kind == "TRANSPOSE" for kind, *_ in operators(content)) == (form is blocks_alone)


@needs_compiler
@pytest.mark.parametrize("activations", ["int8", "int16"])
def test_class_numbers(activations, tmp_path):
    text = """(float[1,4,7,6] x) => (int64[1,7,6] y, int32[1,8,1,4] z) {
        a = Conv<pads=[1,1,1,1]>(x, w) y = ArgMax<axis=1, keepdims=0>(a)
        b = Conv(x, w) m = ArgMin<axis=2>(b) z = Cast<to=6>(m) }"""
    model, data = build(text, w=weights(8, 4, 3, 3)), normal(24, 4, 7, 6)
    result, content = for_micro(model, data, tmp_path, activations=activations)
    result.export(tmp_path / "model.c")
    codes = trying_codes(program_of(result).inputs[0].tensor, np.random.default_rng(0))
    ours = executed(program_of(result), codes)
    assert differing(ours, on_micro(content, [codes], 2)) == differing(ours, as_c(tmp_path / "model.c", [codes])) == 0

    on_phones = bittrue.quantize(model, data, target="litert", effort="fast", activations=activations)
    for one in (result, on_phones):
        found = bittrue.run(one, data)
        for port, wanted in zip(program_of(one).outputs, outputs(model, data), strict=True):
            assert np.mean(port.from_device(found[port.name]) == wanted) > 0.9
    assert [array.dtype for array in found.values()] == [np.int64, np.int32]


@needs_compiler
@pytest.mark.parametrize("activations", ["int8", "int16"])
def test_an_embedding_covers_tokens_that_calibration_never_saw(activations, tmp_path):
    table = normal(50, 32) * np.linspace(0.2, 1, 50, dtype=np.float32)[:, None]
    text = "(int64[1,5] x) => (float[1,5,32] y, float[1,5,3] z) { y = Gather(t, x) z = Gather<axis=2>(y, some) }"
    ids = np.arange(50).reshape(10, 5)
    result, content = for_micro(build(text, t=table, some=[7, -1, 2]), ids[:2], tmp_path, activations=activations)
    found = on_micro(content, [ids.astype(np.int32)], 2)
    rows, picked = (
        port.tensor.qparams.dequantize(one) for port, one in zip(program_of(result).outputs, found, strict=True)
    )
    assert sqnr(table[ids], rows) > 30
    assert sqnr(table[ids][..., [7, -1, 2]], picked) > 30

    result.export(tmp_path / "model.c")
    assert differing(found, as_c(tmp_path / "model.c", [ids.astype(np.int32)])) == 0
    wild, tame = np.array([[-1, -50, 50, 2**31 - 1, -(2**31)], [49, 0, 49, 49, 0]], np.int32)[:, None]
    assert differing(as_c(tmp_path / "model.c", [wild]), executed(program_of(result), tame)) == 0


def test_one_table_spans_a_reciprocal_and_what_leads_to_it(tmp_path):
    """At 8 bits the sigmoid alone would leave the largest depths a few codes."""
    text = "(float[1,64] x) => (float[1,64] y) { s = Sigmoid(x) m = Mul(s, ten) a = Add(m, least) y = Reciprocal(a) }"
    result, _ = for_micro(build(text, ten=10.0, least=0.01), normal(32, 64) - 6, tmp_path)
    assert result.summary.outputs["y"].sqnr_db > 30
    assert len(program_of(result).ops) == 1


@pytest.mark.parametrize("activations", ["int8", "int16"])
@pytest.mark.parametrize(
    "body",
    [
        "y = Conv<group=2>(x, half)",
        "a = Conv(x, point) f = Flatten(a) y = Gemm(f, dense)",
        "r = Reshape(x, shuffle) y = Transpose<perm=[4,2,0,3,1]>(r) a = Conv(x, w) z = DepthToSpace<blocksize=2>(a)",
        'a = Conv(x, w) y = DepthToSpace<blocksize=2, mode="CRD">(a)',
    ],
)
def test_forms_that_vendors_get_wrong_are_rewritten_to_the_bit(body, activations, tmp_path):
    result, content = for_micro(model_of(body), normal(8, 4, 7, 6), tmp_path, activations=activations)
    for kind, _, (source, other, *_) in (one for one in operators(content) if len(one[2]) > 1):
        assert kind != "TRANSPOSE" or len(source.shape) <= 4
        assert kind != "CONV_2D" or source.shape[3] == other.shape[3]
        assert kind != "FULLY_CONNECTED" or len(other.quantization.scale) == 1
    codes = trying_codes(program_of(result).inputs[0].tensor, np.random.default_rng(0))
    ours = executed(program_of(result), codes)
    assert differing(ours, on_micro(content, [codes], len(ours))) == 0


@pytest.mark.parametrize(("activations", "versions"), [("int8", [2, 2, 2, 2, 4]), ("int16", [4, 5, 4, 5, 7])])
def test_operator_versions_are_the_lowest(activations, versions, tmp_path):
    body = "m = Mul(x, x) s = Sub(m, x) a, c = Split<axis=1>(s, parts) y = Transpose<perm=[0,1,3,2]>(c) "
    model = model_of(body + "f = Flatten(x) z = Gemm(f, dense)")
    result = bittrue.quantize(model, normal(8, 4, 7, 6), target="litert", effort="fast", activations=activations)
    result.export(tmp_path / "model.tflite")
    found = {kind: version for kind, version, _ in operators((tmp_path / "model.tflite").read_bytes())}
    assert [found[kind] for kind in ("MUL", "SUB", "SLICE", "TRANSPOSE", "FULLY_CONNECTED")] == versions


def test_a_file_for_micro_is_judged_timed_and_run_there(tmp_path, monkeypatch):
    data = normal(64, 3, 8, 8)
    result, content = for_micro(small_cnn(), data, tmp_path)
    summary, port = result.summary, program_of(result).inputs[0]
    assert (summary.verified_by, summary.runtime[:12]) == ("file", "TFLite Micro")
    assert summary.speed.float_ms > 0
    codes = port.to_device(port.tensor.qparams.quantize(data))
    assert differing(on_micro(content, [codes]), on_litert(content, [codes])) > 0
    assert differing(on_micro(content, [codes]), bittrue.run(tmp_path / "model.tflite", codes).values()) == 0

    monkeypatch.setattr(micro_backend, "has_micro", lambda: False)
    without = for_micro(small_cnn(), data, tmp_path)[0].summary
    assert (without.verified_by, without.speed, without.outputs) == ("reference", None, summary.outputs)


def test_a_dense_layer_multiplies_its_two_scales_in_double_precision(rng):
    """The bias is a sum at which single precision would round the other way."""
    sums, telling = np.arange(1 << 20), []
    while not len(telling):
        first, second, last = (fixed_qparams(scale, 8) for scale in rng.uniform(1, 2, 3) * [0.01, 0.01, 2])
        single = Tflite().scaling(float(first.scale * second.scale) / float(last.scale))
        double = Tflite().scaling(float(first.scale) * float(second.scale) / float(last.scale))
        telling = sums[single.apply(sums) != double.apply(sums)].astype(np.int32)
    x, y, zero = Tensor("x", (1, 1), first), Tensor("y", (1, 1), last), np.zeros((1, 1), np.int8)
    matrix = replace(Tensor("w", (1, 1, 1, 1), second), codes=zero[None, None])
    bias = Tensor("b", (1,), fixed_qparams(first.scale * second.scale, 32), telling[:1])
    fields = Window((1, 1), (1, 1), (1, 1)), matrix, bias, 0, 1 << 21, product_scaling(Tflite(), x, matrix, y)
    program = Program(
        (Port("x", x, (0, 1)),), (Port("y", y, (0, 1)),), (LinearOp("l", (x,), (y,), (-128, 127), "Dense", *fields),)
    )
    content = tflite_bytes(program, ir.Model(ir.Graph([], [], nodes=[]), ir_version=10))
    assert differing(executed(program, zero), on_micro(content, [zero])) == 0
