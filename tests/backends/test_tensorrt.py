"""The target tensorrt. A fixture in conftest.py holds every file that it writes, in any test, to TensorRT's rules."""

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from support import build, exported, normal, op_counts, outputs, quantized, small_cnn, sqnr, stored, weights
from tensorrt_rules import broken_rules

import bittrue
from bittrue._backends.tensorrt import rules

IMAGES = normal(60, 3, 8, 8)
TOKENS = np.random.default_rng(0).integers(0, 300, (40, 6))


def for_tensorrt(model, data=None, **options):
    return bittrue.quantize(model, data, target="tensorrt", **options)


def literal_sqnr(model, result, data):
    return sqnr(*(outputs(one, data, optimize=False)[0] for one in (model, exported(result))))


def sources(written, node):
    makers = {name: maker.op_type for maker in written.graph.node for name in maker.output}
    return [makers.get(name) for name in node.input]


def projection_block():
    return build(
        """(float[N,3,8,8] x) => (float[N,8,8,8] y) {
            [shortcut] s = Conv(x, w0) a = Conv<pads=[1,1,1,1]>(x, w1) r = Relu(a) [main] m = Conv(r, w2)
            t = Add(s, m) y = Relu(t)
        }""",
        w0=weights(8, 3, 1, 1),
        w1=weights(8, 3, 3, 3),
        w2=weights(8, 8, 1, 1),
    )


def text_model():
    return build(
        """(int64[1,6] ids) => (float[1,6,16] y) {
            e = Gather(table, ids) p = MatMul(e, w0) q = Add(p, b0) r = Relu(q) y = MatMul(r, w1)
        }""",
        table=weights(300, 64),
        w0=weights(64, 96),
        b0=weights(96),
        w1=weights(96, 16),
    )


def test_quantizers_are_on_the_inputs_of_layers_and_biases_are_float():
    result = for_tensorrt(small_cnn(), IMAGES)
    written = exported(result)
    for node in written.graph.node:
        if node.op_type in ("Conv", "Gemm"):
            assert sources(written, node)[:2] == ["DequantizeLinear"] * 2
            assert stored(written)[node.input[2]].dtype == np.float32
        if node.op_type == "Add":  # it fuses into the convolution only with the residual quantized, and the other not
            assert sorted(sources(written, node)) == ["Conv", "DequantizeLinear"]
    assert literal_sqnr(small_cnn(), result, normal(20, 3, 8, 8)) > 28
    assert result.summary.verified_by == "estimate"
    assert "not run on TensorRT" in str(result.summary)


def test_a_projection_shortcut_is_quantized_and_the_main_path_is_not():
    result = for_tensorrt(projection_block(), IMAGES)
    written = exported(result)
    (adder,) = (node for node in written.graph.node if node.op_type == "Add")
    assert sources(written, adder) == ["DequantizeLinear", "Conv"]
    assert literal_sqnr(projection_block(), result, IMAGES) > 30


@pytest.mark.parametrize(
    ("options", "least_db", "blocks"),
    [
        ({}, 28, 0),
        ({"weights": "int4"}, 14, 0),
        ({"activations": "float"}, 35, 0),
        ({"activations": "float", "weights": "int4"}, 14, 1),  # 96 inputs are no whole number of blocks
    ],
)
def test_embeddings_biases_and_four_bits(options, least_db, blocks):
    result = for_tensorrt(text_model(), TOKENS, **options)
    written = exported(result)
    assert literal_sqnr(text_model(), result, TOKENS) > least_db
    assert sum(one.data_type == one.INT4 for one in written.graph.initializer) == blocks
    assert op_counts(written).keys() <= {"Gather", "MatMul", "Add", "Relu", "QuantizeLinear", "DequantizeLinear"}


def test_a_model_that_came_with_unsigned_quantizers_is_quantized_afresh():
    result = for_tensorrt(quantized(small_cnn(), IMAGES), IMAGES)
    assert result.summary.kernels.integer_layers == 3
    assert literal_sqnr(small_cnn(), result, IMAGES) > 25


def test_an_operator_that_the_parser_lacks_is_named():
    model = build("(float[N,4,4] x) => (float[N] y) { p = MatMul(x, w) y = Det(p) }", w=weights(4, 4))
    assert "TensorRT refuses the operator Det" in str(for_tensorrt(model, normal(20, 4, 4), effort="fast").summary)


@pytest.mark.parametrize(
    ("model", "data", "options", "expected"),
    [
        (small_cnn, IMAGES, {}, ["neither INT8 nor INT4", "has a zero point"]),
        (text_model, TOKENS, {}, ["Gather", "Sum"]),
        (text_model, None, {"activations": "float", "weights": "int4"}, ["own domain"]),
        (small_cnn, None, {"activations": "float"}, ["Cast"]),
    ],
)
def test_the_rules_refuse_the_files_of_another_target(model, data, options, expected, tmp_path):
    onnx.save(quantized(model(), data, **options), tmp_path / "model.onnx")
    faults = "\n".join(broken_rules(tmp_path / "model.onnx"))
    assert [text for text in expected if text not in faults] == []


def test_a_depthwise_transposed_convolution_has_one_scale():
    text = "(float[N,3,8,8] x) => (float[N,3,9,9] y) { y = ConvTranspose<group=3>(x, w) }"
    written = exported(for_tensorrt(build(text, w=weights(3, 1, 2, 2)), IMAGES))
    assert {array.size for name, array in stored(written).items() if "scale" in name} == {1}


@pytest.mark.parametrize(
    ("body", "fault"),
    [
        ("q = QuantizeLinear(x, s, z) d = DequantizeLinear(q, s, z) y = Relu(d)", "several scales for an activation"),
        ("d = DequantizeLinear<axis=0>(w, s, z) y = MatMul(x, d)", "not along the layer's output channels"),
        ("d = DequantizeLinear<axis=0, block_size=2>(w, b) y = MatMul(x, d)", "whole blocks of 64 or 128"),
    ],
)
def test_the_checker_knows_where_scales_may_lie(body, fault):
    constants = {"s": np.ones(4), "z": np.zeros(4, np.int8), "w": np.ones((4, 4), np.int8), "b": np.ones((2, 4))}
    model = build(f"(float[1,4] x) => (float[1,4] y) {{ {body} }}", 21, 10, **constants)
    assert any(fault in found for found in rules.broken_rules(ir.from_proto(model)))
