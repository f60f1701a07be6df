"""The written file on the runtime's real kernels: which ones run, and that none saturates."""

import numpy as np
import pytest
from support import (
    build,
    integer_share,
    kernels,
    needs_runtime,
    normal,
    op_counts,
    outputs,
    quantized,
    small_cnn,
    sqnr,
    stored,
    weights,
    worst_sqnr,
)

import bittrue

FLOAT_KERNELS = {"Conv", "FusedConv", "Gemm", "FusedGemm", "MatMul", "Add", "Mul", "Relu", "Clip", "Sigmoid"}


def test_a_residual_network_runs_in_integer_from_end_to_end():
    written = quantized(small_cnn(), normal(60, 3, 8, 8))
    ran = kernels(written)
    assert (ran["QLinearConv"], ran["QLinearAdd"], ran["QGemm"], ran["QuantizeLinear"]) == (2, 1, 1, 1)
    assert not set(ran) & (FLOAT_KERNELS | {"DequantizeLinear"})
    assert worst_sqnr(small_cnn(), written, normal(30, 3, 8, 8, seed=1)) > 33


@pytest.mark.parametrize(
    ("operator", "shape", "input_shape"),
    [
        ("Conv", (16, 3, 3, 3), (3, 8, 8)),
        ("Conv", (16, 16, 3, 3), (16, 8, 8)),
        ("Conv<pads=[1,1,1,1], strides=[2,2]>", (10, 6, 3, 3), (6, 8, 8)),
        ("Conv", (16, 5, 2, 3), (5, 8, 8)),
        ("Conv", (32, 64, 1, 1), (64, 4, 4)),
        ("Conv", (8, 1, 3, 3), (1, 8, 8)),
        ("Conv<group=2>", (8, 3, 3, 3), (6, 8, 8)),
        ("Conv<group=4>", (32, 8, 3, 3), (32, 6, 6)),
        ("Conv<group=16>", (16, 1, 3, 3), (16, 8, 8)),
        ("Conv<group=6>", (6, 1, 5, 5), (6, 8, 8)),
        ("Conv<group=4>", (8, 1, 3, 3), (4, 8, 8)),
        ("Conv<dilations=[2]>", (8, 3, 5), (3, 20)),
        ("Conv", (8, 3, 3, 3, 3), (3, 5, 5, 5)),
        ("Gemm<transB=1>", (8, 1001), (1001,)),
        ("Gemm", (33, 8), (33,)),
        ("MatMul", (40, 24), (5, 40)),
    ],
)
@pytest.mark.parametrize("recipe", [{}, {"granularity": "tensor", "rounding": "ceiling"}, {"symmetric": False}])
def test_bright_inputs_and_large_weights_do_not_saturate(operator, shape, input_shape, recipe, rng):
    axes = ",".join("?" * len(input_shape))
    text = f"(float[N,{','.join(map(str, input_shape))}] x) => (float[N,{axes}] y) {{ y = {operator}(x, w) }}"
    # In the order that we take to be the kernel's, one weight of each pair is large; in any other, both often are.
    rows = (
        np.moveaxis(np.zeros(shape), 1, -1)
        if len(shape) > 2
        else np.zeros(shape if "transB" in operator else shape[::-1])
    )
    flat = rows.reshape(len(rows), -1).copy()
    for row in flat:
        row[np.arange(0, len(row) - 1, 2) + rng.integers(0, 2, len(row) // 2)] = rng.uniform(0.9, 1, len(row) // 2)
    flat[0] = 1
    rows = flat.reshape(rows.shape)
    values = np.moveaxis(rows, -1, 1) if len(shape) > 2 else rows if "transB" in operator else rows.T
    data = rng.uniform(0.8, 1, (12, *input_shape)).astype(np.float32)
    written = quantized(build(text, w=values), data, recipe={"weights": recipe}, activations="int8")
    assert not set(kernels(written)) & FLOAT_KERNELS
    (fused,), (unfused,) = outputs(written, data), outputs(written, data, optimize=False)
    assert np.abs(fused - unfused).max() <= 1.01 * unfused.max() / 255


def test_the_pair_bound_costs_less_than_a_bit_and_spares_depthwise_layers():
    model = build(
        "(float[N,32,6,6] x) => (float[N,32,2,2] y) { d = Conv<group=32>(x, depthwise) y = Conv(d, dense) }",
        depthwise=np.ones((32, 1, 3, 3)),
        dense=weights(32, 32, 3, 3),
    )
    codes = stored(quantized(model, normal(12, 32, 6, 6)))
    assert (codes["depthwise_q"] == 127).all()
    assert np.abs(codes["dense_q"]).max(axis=(1, 2, 3)).mean() > 90  # 7 bits would give 63
    pairs = codes["dense_q"].transpose(0, 2, 3, 1).astype(int).reshape(-1, 2).sum(axis=1)
    assert np.abs(pairs).max() == 128


def between_convolutions(body, channels=8, **constants):
    return build(
        f"(float[N,4,8,8] x) => (float[N,4,?,?] y) {{ a = Conv(x, w0) {body} y = Conv(b, w1) }}",
        w0=weights(8, 4, 1, 1),
        w1=weights(4, channels, 1, 1),
        **constants,
    )


@pytest.mark.parametrize(
    ("body", "channels", "constants"),
    [
        ("b = Clip(a, low, high)", 8, {"low": 0.0, "high": 1.5}),
        ("b = Clip(a, low, high)", 8, {"low": 0.5, "high": 1.5}),
        ("r = Relu(a) b = Min(r, cap)", 8, {"cap": np.linspace(0.5, 2, 8).reshape(8, 1, 1)}),
        ("b = LeakyRelu<alpha=0.1>(a)", 8, {}),
        ("s = Sigmoid(a) b = Mul(a, s)", 8, {}),
        ("c = Conv(x, w2) r = Relu(c) b = Concat<axis=1>(a, r)", 12, {"w2": weights(4, 4, 1, 1)}),
        ("p, q = Split<axis=1>(a) b = Add(p, q)", 4, {}),
        ("b = Add(a, ramp)", 8, {"ramp": np.linspace(-1, 1, 8)}),
        ("b = AveragePool<kernel_shape=[3,3], pads=[1,1,1,1]>(a)", 8, {}),
        ("b = AveragePool<kernel_shape=[3,3], strides=[2,2], ceil_mode=1>(a)", 8, {}),
        ('b = Resize<mode="nearest">(a, , scales)', 8, {"scales": [1.0, 1.0, 2.0, 2.0]}),
        pytest.param("b = DepthToSpace<blocksize=2>(a)", 2, {}, marks=needs_runtime(21, "to move codes")),
        ("b = Slice(a, start, end, axis)", 4, {"start": [2], "end": [6], "axis": [1]}),
        ("t = Transpose<perm=[0,2,1,3]>(a) b = Reshape(t, shape)", 16, {"shape": [0, 16, 4, 8]}),
        ("b = Gather<axis=1>(a, picks)", 3, {"picks": [5, 0, 2]}),
    ],
)
def test_operators_between_layers_stay_in_integer(body, channels, constants):
    model = between_convolutions(body, channels, **constants)
    written = quantized(model, normal(60, 4, 8, 8))
    ran = kernels(written)
    assert (ran["QuantizeLinear"], ran["DequantizeLinear"]) == (1, 1)
    assert worst_sqnr(model, written, normal(20, 4, 8, 8, seed=1)) > 29


def test_a_squeeze_and_excite_gate_keeps_the_main_branch_in_integer():
    body = "g = GlobalAveragePool(a) c = Conv(g, w2) h = HardSigmoid(c) b = Mul(a, h)"
    assert kernels(quantized(between_convolutions(body, w2=weights(8, 8, 1, 1)), normal(20, 4, 8, 8)))["QLinearMul"]


@pytest.mark.parametrize(
    "activations", [{"symmetric": True}, {"power_of_two": True}, {"format": "int6", "narrow": True}]
)
def test_a_clamp_survives_wherever_the_grid_does_not_imply_it(activations):
    model = build(
        "(float[N,4,8,8] x) => (float[N,8,8,8] y) { a = Conv(x, w) y = Clip(a, low, high) }",
        w=weights(8, 4, 1, 1),
        low=0.0,
        high=0.75,
    )
    written = quantized(model, normal(20, 4, 8, 8), recipe={"activations": activations})
    (result,) = outputs(written, normal(20, 4, 8, 8, seed=1))
    assert (result.min(), result.max()) == pytest.approx((0, 0.75), abs=1e-6)
    assert kernels(written)["QLinearConv"] == 1


def test_a_rectifier_is_not_fused_past_another_reader():
    model = build(
        """(float[1,4,8,8] x) => (float[1,8,8,8] r, float[1,8,8,8] y) {
            a = Conv(x, w)
            r = Relu(a)
            top = ReduceMax<keepdims=0>(x)
            large = Greater(top, zero)
            y = If(large) <
                then_branch = t () => (float[1,8,8,8] p) { p = Neg(a) },
                else_branch = e () => (float[1,8,8,8] q) { q = Abs(a) }>
        }""",
        w=weights(8, 4, 1, 1),
        zero=0.0,
    )
    assert worst_sqnr(model, quantized(model, normal(30, 4, 8, 8)), normal(9, 4, 8, 8, seed=1)) > 30


@pytest.mark.parametrize("before", ["Identity", "Transpose<perm=[0,1,3,2]>"])
@pytest.mark.parametrize("operator", ["Conv", "ConvTranspose"])
def test_the_runtime_does_not_quantize_a_float_layer_on_its_own(before, operator):
    body = f"t = {before}(a) [middle] b = {operator}(t, w2)"
    model = between_convolutions(body, w2=weights(8, 8, 1, 1))
    data = normal(20, 4, 8, 8)
    written = quantized(model, data, skip="middle" if operator == "Conv" else ())
    ran = kernels(written)
    assert (ran["QLinearConv"], ran["DequantizeLinear"]) == (2, 1)
    assert sqnr(outputs(written, data, optimize=False)[0], outputs(written, data)[0]) > 55


def test_a_biased_product_over_a_sequence_runs_in_integer():
    model = build(
        """(float[N,6,16] x) => (float[N,6,8] y) {
            m = MatMul(x, w0) a = Add(b0, m) r = Relu(a) n = MatMul(r, w1) y = Add(n, b1)
        }""",
        w0=weights(16, 32),
        b0=weights(32),
        w1=weights(32, 8),
        b1=weights(8),
    )
    for batch in ("N", 1):
        model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "N"
        if batch == 1:
            model.graph.input[0].type.tensor_type.shape.dim[0].dim_value = 1
        written = quantized(model, normal(60, 6, 16))
        assert not set(kernels(written)) & {"MatMul", "Gemm", "FusedGemm"}
        assert worst_sqnr(model, written, normal(20, 6, 16, seed=1)) > 33


@pytest.mark.parametrize(
    ("options", "least_db", "integer_kernels"),
    [
        pytest.param({"weights": "int4"}, 14, True, marks=needs_runtime(23)),
        ({"weights": "int6", "activations": "int6"}, 21, True),
        pytest.param({"weights": "int2"}, 3, True, marks=needs_runtime(23)),
        ({"activations": "int4"}, 11, True),
        ({"activations": "int16"}, 38, False),
        ({"weights": "int16", "activations": "int12"}, 45, False),
        ({"activations": "float"}, 38, False),
        pytest.param({"weights": "int4", "activations": "float"}, 14, False, marks=needs_runtime(23)),
    ],
)
def test_other_widths(options, least_db, integer_kernels):
    written = quantized(small_cnn(), normal(200, 3, 8, 8), **options)
    assert worst_sqnr(small_cnn(), written, normal(30, 3, 8, 8, seed=1)) > least_db
    assert integer_share(written) > 0.98  # blocks have a matrix of scales
    assert bool(kernels(written)["QLinearConv"]) == integer_kernels
    bits = int(options.get("weights", "int8")[3:])
    codes = stored(written)["w1_q"]
    values, half = codes.astype(int), 2 ** (bits - 1)
    assert -half + (bits >= 8) <= values.min() <= values.max() < half
    assert np.abs(values).max() >= half // 2
    assert (codes.dtype.name == "int4") == (bits <= 4)


def test_weights_alone_need_no_data_and_keep_floats_kernels():
    written = quantized(small_cnn(), None, activations="float")
    assert "QuantizeLinear" not in op_counts(written)
    assert kernels(written) == kernels(small_cnn())


@pytest.mark.parametrize(
    "options", [{}, pytest.param({"weights": "int4"}, marks=needs_runtime(23)), {"effort": "standard"}]
)
def test_three_channels_are_padded_to_four_within_the_pair_bound(options, rng):
    model = build(
        "(float[N,3,32,32] x) => (float[N,16,16,16] y) { y = Conv<pads=[1,1,1,1], strides=[2,2]>(x, w) }",
        w=rng.uniform(-1, 1, (16, 3, 3, 3)),
    )
    data = np.float32(rng.random((40, 3, 32, 32)) > 0.2)
    written = quantized(model, data, **options)
    codes = stored(written)["w_q"].astype(int)
    assert (codes.shape[1], codes[:, 3].any(), kernels(written)["QLinearConv"]) == (4, False, 1)
    assert np.abs(codes[:, 0] + codes[:, 1]).max() <= 128
    assert worst_sqnr(model, written, data) > (20 if "weights" in options else 38)
    assert bittrue.compare(model, written, data)["layers"][0]["own_sqnr_db"] > 20
