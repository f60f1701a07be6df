"""Models that break quantizers, judged on the real runtime with samples that calibration never saw."""

import numpy as np
import onnx
import pytest
from branching_model import branching
from support import (
    build,
    exported,
    formats,
    integer_share,
    kernels,
    needs_runtime,
    normal,
    outputs,
    quantized,
    session,
    small_cnn,
    sqnr,
    stored,
    weights,
    worst_sqnr,
)

import bittrue


@pytest.fixture(params=["fast", "standard"])
def effort(request):
    return request.param


def passes(model, make, effort, least_db=25, least_share=0.9):
    """`make(count, seed)` gives samples."""
    result = bittrue.quantize(model, make(100, 0), effort=effort)
    written = exported(result)
    assert worst_sqnr(model, written, make(30, 1)) > least_db
    assert integer_share(written) > least_share
    return result, written


def gaussian(*shape):
    return lambda count, seed: normal(count, *shape, seed=seed)


def test_a_detector_head_keeps_its_scores(effort):
    model = build(
        """(float[N,4,4,4] x) => (float[N,6,4,4] y) {
            b = Conv(x, w0) s = Conv(x, w1) unit = Sigmoid(b) boxes = Mul(unit, side) scores = Sigmoid(s)
            y = Concat<axis=1>(boxes, scores)
        }""",
        w0=weights(4, 4, 1, 1),
        w1=weights(2, 4, 1, 1),
        side=640.0,
    )
    _, written = passes(model, gaussian(4, 4, 4), effort)
    data = normal(20, 4, 4, 4, seed=2)
    assert sqnr(outputs(model, data)[0][:, 4:], outputs(written, data)[0][:, 4:]) > 35


@pytest.mark.parametrize(
    "masking",
    ["padded = Mul(hide, lowest) masked = Add(logits, padded)", "masked = Where(future, minus_infinity, logits)"],
)
def test_an_attention_mask_sets_no_range(masking, effort):
    model = build(
        f"""(float[N,6,16] x, float[N,1,6] hide) => (float[N,6,16] y, float[N,6,6] p) {{
            q = MatMul(x, wq) k = MatMul(x, wk) kt = Transpose<perm=[0,2,1]>(k) logits = MatMul(q, kt)
            {masking} p = Softmax(masked) mixed = MatMul(p, x) y = MatMul(mixed, wo)
        }}""",
        wq=weights(16, 16) / 4,
        wk=weights(16, 16, seed=1),
        wo=weights(16, 16, seed=2),
        lowest=np.finfo(np.float32).min,
        minus_infinity=-np.inf,
        future=np.triu(np.ones((6, 6), bool), 1),
    )

    def make(count, seed):
        return {"x": normal(count, 6, 16, seed=seed), "hide": np.tile(np.float32([0, 0, 0, 0, 0, 1]), (count, 1, 1))}

    _, written = passes(model, make, effort)
    assert not outputs(written, make(4, 2))[1][:, 0, 5].any()


@pytest.mark.parametrize("lowest", [-3e38, -1e9])
def test_a_masked_tensor_between_convolutions_stays_float(lowest, effort):
    model = build(
        """(float[N,4,4,4] x) => (float[N,4,2,2] y) {
            a = Conv(x, w0) m = Add(a, mask) p = MaxPool<kernel_shape=[2,2], strides=[2,2]>(m) y = Conv(p, w1)
        }""",
        w0=weights(4, 4, 1, 1),
        w1=weights(4, 4, 1, 1, seed=1),
        mask=np.array([0, lowest, 0, lowest]),
    )
    passes(model, gaussian(4, 4, 4), effort)


def test_raw_features_are_standardized_before_they_are_quantized(effort):
    centre, spread = np.float32([1e5, 0.01, 20, 0]), np.float32([500, 0.002, 5, 1])
    model = build(
        "(float[N,4] x) => (float[N,8] y) { c = Sub(x, centre) s = Mul(c, inverse) y = Gemm(s, w) }",
        centre=centre,
        inverse=1 / spread,
        w=weights(4, 8),
    )
    passes(model, lambda count, seed: normal(count, 4, seed=seed).clip(-2, 2) * spread + centre, effort, 35)


@pytest.mark.parametrize("granularity", ["channel", "tensor"])
def test_nearly_dead_filters_keep_their_biases(granularity, effort):
    kernel = weights(6, 4, 1, 1) * 1e-9
    kernel[1] = 0
    kernel[2:] *= 1e9 if granularity == "channel" else 1
    model = build("(float[N,4,4,4] x) => (float[N,6,4,4] y) { y = Conv(x, w, b) }", w=kernel, b=np.linspace(1, 2, 6))
    written = quantized(model, normal(30, 4, 4, 4), effort, recipe={"weights": {"granularity": granularity}})
    assert outputs(written, normal(3, 4, 4, 4))[0][:, :2].mean(axis=(0, 2, 3)) == pytest.approx([1, 1.2], abs=0.03)
    assert np.abs(stored(written)["b_q"].astype(float)).max() < 0.8 * 2**31


def test_a_very_long_product_does_not_overflow_its_accumulator(effort):
    model = build("(float[N,200000] x) => (float[N,2] y) { y = Gemm(x, w) }", w=np.ones((200000, 2)))
    data = np.ones((2, 200000), np.float32)
    assert worst_sqnr(model, quantized(model, data, effort), data) > 30


def test_a_dead_branch_gets_a_small_positive_scale(effort):
    model = build(
        """(float[N,4,4,4] x) => (float[N,4,4,4] y) {
            a = Conv(x, w0, far_below) dead = Relu(a) y = Conv(dead, w1, b)
        }""",
        w0=weights(4, 4, 1, 1),
        far_below=np.full(4, -100.0),
        w1=weights(4, 4, 1, 1, seed=1) * 50,
        b=[0.01, -0.02, 0.03, 0.005],
    )
    result, _ = passes(model, gaussian(4, 4, 4), effort, 35)
    scales = np.concatenate([np.ravel(row["scale"]) for row in result.formats() if row["scale"] is not None])
    assert ((scales > 0) & np.isfinite(scales)).all()


def test_a_shared_head_gets_a_bias_for_each_use(effort):
    model = build(
        "(float[N,8] x) => (float[N,4] y, float[N,4] z) { b_1 = Mul(x, gain) y = Gemm(x, w, b) z = Gemm(b_1, w, b) }",
        gain=100.0,
        w=weights(8, 4),
        b=weights(4),
    )
    _, written = passes(model, gaussian(8), effort, 30)
    assert sum(array.dtype == np.int32 for array in stored(written).values()) == 2


def test_tied_weights_get_scales_along_each_uses_own_axis(effort):
    model = build(
        "(float[N,16] x) => (float[N,16] y, float[N,16] z) { y = Gemm(x, w) z = Gemm<transB=1>(x, w) }",
        w=weights(16, 16) * np.geomspace(1, 5, 16),
    )
    result, _ = passes(model, gaussian(16), effort, 30)
    assert [row["axis"] for row in result.formats() if row["role"] == "weight"] == [1, 0]


def test_tied_weights_of_one_format_are_stored_once():
    model = build("(float[N,64] x) => (float[N,64] y) { a = Gemm(x, w) y = Gemm(a, w) }", w=weights(64, 64))
    assert sum(array.size == 4096 for array in stored(quantized(model, normal(20, 64))).values()) == 1


@pytest.mark.parametrize(("groups", "shape"), [(2, (4, 3, 3, 3)), (4, (4, 1, 3, 3)), (1, (4, 5, 2, 2))])
def test_transposed_convolutions(groups, shape, effort):
    model = build(
        f"(float[N,4,5,5] x) => (float[N,?,?,?] y) {{ y = ConvTranspose<group={groups}, strides=[2,2]>(x, w, b) }}",
        w=weights(*shape),
        b=weights(shape[1] * groups),
    )
    passes(model, gaussian(4, 5, 5), effort, 35)


def test_a_general_matrix_multiply(effort):
    text = "(float[N,16] x) => (float[N,4] y) { y = Gemm<alpha=0.3, beta=2.0>(x, w, c) }"
    assert kernels(passes(build(text, w=weights(16, 4), c=weights(1, 4)), gaussian(16), effort)[1])["QGemm"] == 1


def test_weights_on_the_left_or_in_a_stack_are_stored_as_integers(effort):
    model = build(
        "(float[N,3,8,8] x) => (float[N,3,6,5] y) { a = MatMul(left, x) y = MatMul(a, stack) }",
        left=weights(6, 8),
        stack=weights(3, 8, 5),
    )
    passes(model, gaussian(3, 8, 8), effort, 35)


def test_shape_arithmetic_is_never_quantized(effort):
    model = build(
        """(float[N,4,H,W] x) => (float[N,4,?,?] y) {
            a = Conv(x, w) shape = Shape(a) real = Cast<to=1>(shape) grown = Mul(real, factors)
            [sizing] mixed = MatMul(grown, identity) sizes = Cast<to=7>(mixed)
            r = Resize(a, , , sizes) y = Conv(r, w)
        }""",
        w=weights(4, 4, 1, 1),
        factors=[1.0, 1.0, 1.5, 1.5],
        identity=np.eye(4),
    )
    result = bittrue.quantize(model, normal(20, 4, 6, 6), effort=effort)
    assert {formats(result)[name]["format"] for name in ("real", "grown", "mixed", "identity")} == {"float"}
    assert outputs(exported(result), normal(1, 4, 202, 334))[0].shape == (1, 4, 303, 501)


def test_an_old_file_keeps_its_interface_and_metadata(effort):
    model = build(
        """(float[B,4,height,?] image, float[4,4,1,1] w) => (float[B,4,?,wide] second, float[B,4,?,?] first) {
            first = Conv(image, w) u = Upsample<mode="linear">(first, scales) second = Conv(u, w)
        }""",
        9,
        4,
        w=weights(4, 4, 1, 1),
        scales=[1.0, 1.0, 2.0, 2.0],
    )
    onnx.helper.set_model_props(model, {"names": "{0: 'cat'}", "stride": "32"})
    model.doc_string, model.producer_name, model.model_version, model.graph.doc_string = "about", "me", 7, "graph"
    _, written = passes(model, gaussian(4, 5, 5), effort)
    assert list(written.graph.input) == [model.graph.input[0]]
    assert list(written.graph.output) == list(model.graph.output)
    assert sorted(map(str, written.metadata_props)) == sorted(map(str, model.metadata_props))
    assert (written.doc_string, written.producer_name, written.model_version) == ("about", "me", 7)
    assert (written.graph.name, written.graph.doc_string) == ("g", "graph")


def test_half_precision(effort):
    text = "(float16[N,4,4,4] x) => (float16[N,4,4,4] y) { y = Conv(x, w) }"
    model = build(text, w=weights(4, 4, 1, 1).astype(np.float16))
    _, written = passes(model, lambda count, seed: normal(count, 4, 4, 4, seed=seed).astype(np.float16), effort)
    assert (written.graph.input, written.graph.output) == (model.graph.input, model.graph.output)
    assert kernels(written)["QLinearConv"] == 1


def test_an_unfamiliar_operator_runs_in_float_and_is_reported(effort):
    model = build(
        """(float[N,4,4,4] x) => (float[N,4,4,4] y) {
            a = Conv(x, w) m = Mod<fmod=1>(a, far) g = com.microsoft.Gelu(m) y = Conv(g, w)
        }""",
        domains=', "com.microsoft": 1',
        w=weights(4, 4, 1, 1),
        far=100.0,
    )
    result, _ = passes(model, gaussian(4, 4, 4), effort)
    assert result.summary.kernels.float == {"Mod": 1, "Gelu": 1}
    assert result.summary.kernels.integer_layers == 2


@pytest.mark.parametrize("operator", ["acme.Mystery", "Mystery"])
def test_an_operator_that_the_runtime_lacks_does_not_stop_the_job(operator, effort):
    model = build(
        f"(float[N,4,4,4] x) => (float[N,4,4,4] y) {{ a = Conv(x, w) [odd] m = {operator}(a) y = Conv(m, w) }}",
        domains=', "acme": 1',
        w=weights(4, 4, 1, 1),
    )
    result = bittrue.quantize(model, normal(30, 4, 4, 4), effort=effort)
    assert result.summary.left_in_float["Mystery is an unknown operator"] == ["odd"]
    assert "not verified" in result.summary.warnings[0]
    written = exported(result, check=False)
    for graph in (model.graph, written.graph):
        (node,) = (node for node in graph.node if node.op_type == "Mystery")
        node.op_type, node.domain = "Tanh", ""
    assert worst_sqnr(model, written, normal(9, 4, 4, 4, seed=1)) > 25
    assert (integer_share(written), kernels(written)["QLinearConv"]) == (1, 1)


def test_both_branches_are_calibrated_and_run_in_integer(effort):
    assert kernels(passes(branching(1.7), gaussian(16), effort)[1])["QGemm"] == 4


def test_a_branch_that_no_sample_took_stays_float(effort):
    result, written = passes(branching(50.0), gaussian(16), effort, least_share=0.4)
    ((reason, names),) = result.summary.left_in_float.items()
    assert "no calibration sample reached it" in reason
    assert "loud_layer" in names
    assert kernels(written)["QGemm"] == 2


def test_a_branch_inside_a_loop_with_stacked_outputs(effort):
    model = build(
        """(float[1,16] x) => (float[1,16] y, float[3,1,16] steps) {
            y, steps = Loop(three, , x) <body = b (int64 i, bool go, float[1,16] h) =>
            (bool on, float[1,16] n, float[1,16] s) {
                on = Identity(go) a = Gemm(h, w0) first = Equal(i, zero)
                n = If(first) <
                    then_branch = t () => (float[1,16] p) { p = Tanh(a) },
                    else_branch = e () => (float[1,16] q) { g = Gemm(a, w1) q = Add(g, x) }>
                s = Neg(n)
            }>
        }""",
        three=3,
        zero=0,
        w0=weights(16, 16),
        w1=weights(16, 16, seed=1),
    )
    assert kernels(passes(model, gaussian(16), effort)[1])["QGemm"] == 2


def test_a_scan_body_stores_integer_weights(effort):
    model = build(
        """(float[1,5,16] x) => (float[1,5,8] y) {
            y = Scan(x) <num_scan_inputs=1, body = b (float[5,16] row) => (float[5,8] out) { out = Gemm(row, w) }>
        }""",
        w=weights(16, 8),
    )
    passes(model, gaussian(5, 16), effort)


def test_recurrent_layers_store_integer_gates_and_keep_a_float_state(effort):
    model = build(
        """(float[N,7,8] x, int32[N] lengths) => (float[1,N,12] y) {
            t = Transpose<perm=[1,0,2]>(x) all = LSTM<hidden_size=12>(t, w0, r0, , lengths) s = Squeeze(all, one)
            rest, y = GRU<hidden_size=12>(s, w1, r1, , lengths)
        }""",
        one=[1],
        w0=weights(1, 48, 8, fan_in=8),
        r0=weights(1, 48, 12, fan_in=12),
        w1=weights(1, 36, 12, fan_in=12),
        r1=weights(1, 36, 12, seed=1, fan_in=12),
    )

    def make(count, seed):
        return {"x": normal(count, 7, 8, seed=seed), "lengths": np.arange(count, dtype=np.int32) % 7 + 1}

    result, _ = passes(model, make, effort, 35)
    assert sum(map(len, result.summary.left_in_float.values())) == 2


@pytest.mark.parametrize("batch", [1, 7])
def test_a_batch_size_fixed_inside_the_graph(batch, effort):
    text = f"(float[{batch},4,4] x) => (float[{batch},8] y) {{ f = Reshape(x, shape) y = Gemm(f, w) }}"
    model = build(text, shape=[batch, 16], w=weights(16, 8))
    result = bittrue.quantize(model, normal(90, 4, 4), eval=normal(10, 4, 4, seed=1), effort=effort)
    data = normal(14, 4, 4, seed=1)
    data[:10] = normal(10, 4, 4, seed=1)
    runners = session(model), session(exported(result))
    wanted, actual = (np.concatenate([r.run(None, {"x": x})[0] for x in np.split(data, 14 // batch)]) for r in runners)
    assert result.summary.outputs["y"].sqnr_db == pytest.approx(sqnr(wanted[:10], actual[:10]), abs=0.01)


def test_tensors_that_are_sometimes_empty(effort):
    model = build(
        """(float[1,3,16] x, float[1,3] score) => (float[kept,8] y) {
            rows = Squeeze(x, zero) flat = Squeeze(score, zero) keep = Greater(flat, limit)
            some = Compress<axis=0>(rows, keep) y = MatMul(some, w)
        }""",
        zero=[0],
        limit=0.5,
        w=weights(16, 8),
    )
    passes(
        model, lambda count, seed: {"x": normal(count, 3, 16, seed=seed), "score": normal(count, 3, seed=seed)}, effort
    )


def test_sequences_of_varying_length_from_a_generator(effort):
    model = build("(float[N,4,T] x) => (float[N,8,T] y) { y = Conv<pads=[1,1]>(x, w) }", w=weights(8, 4, 3))
    written = quantized(model, (normal(4, length) for length in range(1, 60)), effort)
    assert worst_sqnr(model, written, normal(3, 4, 100, seed=1)) > 30


def test_a_model_of_nearly_all_weights_shrinks_to_a_quarter(effort):
    model = build("(float[N,512] x) => (float[N,256] y) { y = MatMul(x, w) }", w=weights(512, 256))
    assert quantized(model, normal(20, 512), effort).ByteSize() < 0.26 * model.ByteSize()


def test_weights_in_a_side_file_never_pass_through_one_message(tmp_path, monkeypatch, effort):
    onnx.save(small_cnn(), tmp_path / "in.onnx", save_as_external_data=True, location="in.bin", size_threshold=0)
    monkeypatch.setattr("bittrue._graph.core.serial._SINGLE_FILE_BYTES", 0)
    monkeypatch.setattr("bittrue._execution.session._IN_MEMORY_BYTES", 0)
    monkeypatch.setattr("bittrue._graph.core.serial.SMALL_CONSTANT_BYTES", 200)
    result = bittrue.quantize(tmp_path / "in.onnx", normal(60, 3, 8, 8), effort=effort)
    result.export(tmp_path / "out.onnx")
    sizes = {file.name: file.stat().st_size for file in tmp_path.iterdir()}
    assert result.summary.size.float_bytes == sizes["in.onnx"] + sizes["in.bin"]
    assert sizes["out.onnx.data"] > 1000
    assert worst_sqnr(small_cnn(), tmp_path / "out.onnx", normal(9, 3, 8, 8, seed=1)) > 30


@needs_runtime(23)
def test_bias_correction_removes_the_mean_error(rng):
    model = build(
        "(float[N,16,4,4] x) => (float[N,8,4,4] y) { y = Conv<pads=[1,1,1,1]>(x, w) }", w=weights(8, 16, 3, 3)
    )
    data = normal(200, 16, 4, 4) + 3

    def mean_error(enabled):
        written = quantized(model, data, weights="int4", recipe={"steps": {"bias_correction": enabled}})
        return np.abs((outputs(written, data)[0] - outputs(model, data)[0]).mean(axis=(0, 2, 3))).max()

    assert mean_error(True) < 0.02 < 0.2 < mean_error(False)
