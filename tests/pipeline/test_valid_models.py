"""Valid ONNX in less usual forms: the file keeps the interface and the function, and its weights become integers."""

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from onnx import helper, numpy_helper
from support import build, exported, integer_share, kernels, needs_runtime, normal, outputs, session, sqnr, weights

import bittrue
from bittrue._graph.canonical.form import canonicalize

ORT, ML = ', "com.microsoft": 1', ', "ai.onnx.ml": 1'
PICTURES, TOKENS = normal(12, 4, 8, 8), normal(12, 6, 16)


def runs(model):
    try:
        return bool(session(model))
    except Exception:
        return False


def checked(model, data, least_db=25, least_share=0.99):
    if not runs(model):
        pytest.skip("this ONNX Runtime does not run the float model")
    result = bittrue.quantize(model, data, effort="fast")
    written = exported(result, check=False)
    assert (written.graph.input, written.graph.output) == (model.graph.input, model.graph.output)
    assert sqnr(outputs(model, data)[0], outputs(written, data)[0]) > least_db
    assert integer_share(written) > least_share
    assert result.summary.size.integer_weight_share == pytest.approx(integer_share(written, row_scales=True), abs=0.02)
    assert not [text for text in result.summary.warnings if "differs" in text or "float kernels" in text]
    return written


def canonical(model):
    return ir.serde.serialize_model(canonicalize(ir.serde.deserialize_model(model)))


@pytest.mark.parametrize(
    ("middle", "opset"),
    [
        ("s = Identity(r)", 28),
        ("s = Celu(r)", 28),
        ("s = AveragePool<kernel_shape=[2,2], dilations=[1,1]>(r)", 19),
        ("s = AveragePool<kernel_shape=[2,2], dilations=[2,2]>(r)", 19),
        ("s = Pad(r, pads, , axes)", 19),
        ("s = Resize<axes=[3,2]>(r, , two)", 19),
        ("s = Resize<axes=[3,2]>(r, , , sizes)", 19),
        ('s = Resize<axes=[2,3], keep_aspect_ratio_policy="not_larger">(r, , , sizes)', 19),
        ('s = Resize<mode="cubic">(r, , half)', 17),
        ("o = Conv(r, offsets) s = DeformConv(r, v, o)", 19),
    ],
)
def test_new_opsets_and_attributes(middle, opset):
    constants = {"pads": [1, 0, 2, 1], "axes": [-1, 2], "two": [2.0, 3.0], "sizes": [16, 24], "half": [1, 1, 0.5, 0.5]}
    constants |= {"offsets": weights(18, 8, 3, 3) / 8, "v": weights(8, 8, 3, 3)}
    text = f"(float[N,4,8,8] x) => (float[N,3,H,W] y) {{ a = Conv(x, w) r = Relu(a) {middle} y = Conv(s, u) }}"
    used = {name: value for name, value in constants.items() if f" {name})" in middle or f" {name}," in middle}
    checked(build(text, opset, 10, w=weights(8, 4, 3, 3), u=weights(3, 8, 1, 1), **used), PICTURES)


@pytest.mark.parametrize(
    ("body", "data", "constants"),
    [
        (
            'y = com.microsoft.FusedConv<activation="Clip", activation_params=[0.0, 1.5]>(x, w)',
            PICTURES,
            [(8, 4, 3, 3)],
        ),
        pytest.param(
            'y = com.microsoft.FusedConv<activation="HardSigmoid", activation_params=[0.3, 0.4]>(x, w, b, x)',
            PICTURES,
            [(4, 4, 1, 1), (4,)],
            marks=needs_runtime(27, "to run a FusedConv with a sum"),
        ),
        (
            'y = com.microsoft.FusedGemm<activation="LeakyRelu", activation_alpha=0.3, transB=1>(x, w, b)',
            TOKENS[:, 0],
            [(8, 16), (8,)],
        ),
        ("y = com.microsoft.FusedMatMul<alpha=0.5, transB=1>(x, w)", TOKENS, [(8, 16)]),
        ("y = com.microsoft.Attention<num_heads=2>(x, w, b)", TOKENS, [(16, 48), (48,)]),
        (
            "y = com.microsoft.Attention<num_heads=2, unidirectional=1, qkv_hidden_sizes=[8,8,16]>(x, w, b)",
            TOKENS,
            [(16, 32), (32,)],
        ),
        ('y = Einsum<equation="btd,dhk->bhtk">(x, w)', TOKENS, [(16, 2, 4)]),
        ('y = Einsum<equation="fdt, ...td -> ...f">(w, x)', TOKENS, [(5, 16, 6)]),
        ('y = Einsum<equation="btd,ta">(x, w)', TOKENS, [(6, 3)]),
    ],
)
def test_layers_inside_other_operators_compute_in_integer(body, data, constants):
    named = dict(zip("wb", (weights(*shape) for shape in constants), strict=False))
    model = build(
        f"(float[N,{','.join(map(str, data.shape[1:]))}] x) => (float[] y) {{ {body} }}", domains=ORT, **named
    )
    assert sqnr(outputs(model, data, optimize=False)[0], outputs(canonical(model), data)[0]) > 100
    result = bittrue.quantize(model, data, effort="fast")
    assert result.summary.kernels.integer_layers == result.summary.kernels.layers > 0
    assert result.summary.size.integer_weight_share == 1
    assert sqnr(outputs(model, data)[0], outputs(exported(result, check=False), data)[0]) > 25


def test_a_fused_bert_keeps_its_mask(rng):
    model = build(
        """(int32[N,6] ids, int32[N,6] mask) => (float[N,6,16] y) {
            e, lengths = com.microsoft.EmbedLayerNormalization(ids, , words, places, , gain, shift, mask)
            a = com.microsoft.Attention<num_heads=2>(e, w, b, lengths)
            y = com.microsoft.Attention<num_heads=4>(a, v, b, mask)
        }""",
        domains=ORT,
        words=weights(50, 16),
        places=weights(6, 16),
        gain=np.ones(16),
        shift=weights(16),
        w=weights(16, 48),
        v=weights(16, 48, seed=1),
        b=weights(48),
    )
    mask = (np.arange(6) < rng.integers(2, 7, (12, 1))).astype(np.int32)
    data = {"ids": rng.integers(50, size=(12, 6), dtype=np.int32), "mask": mask}
    assert sqnr(outputs(model, data)[0], outputs(canonical(model), data)[0]) > 100
    checked(model, data)


def test_an_einsum_for_each_head_stores_integers():
    text = '(float[N,6,16] x) => (float[N,6,8] y) { y = Einsum<equation="bhd,hdk->bhk">(x, w) }'
    checked(build(text, w=weights(6, 16, 8)), TOKENS)


def test_doubles_keep_their_digits_before_the_first_layer():
    text = "(double[N,16] x) => (double[N,4] y) { c = Sub(x, epoch) a = MatMul(c, w) r = Relu(a) y = MatMul(r, v) }"
    model = build(text)
    for name, array in {"epoch": np.array(1.7e9), "w": weights(16, 24), "v": weights(24, 4)}.items():
        model.graph.initializer.append(numpy_helper.from_array(array, name))
    assert kernels(checked(model, TOKENS.reshape(-1, 16).astype(np.float64) + 1.7e9))["QGemm"] == 2


def test_a_narrow_table_is_an_embedding_unless_the_model_picks_its_rows(rng):
    text = "(int64[N,5] ids) => (float[N,5,3] y) { e = Gather(table, ids) y = MatMul(e, w) }"
    checked(build(text, table=weights(300, 8), w=weights(8, 3)), rng.integers(300, size=(12, 5)))
    text = """(float[N,8] x) => (float[N,4] y) {
        s = Gemm(x, w) k = ArgMax<axis=1, keepdims=0>(s) [pick] y = Gather(boxes, k)
    }"""
    summary = bittrue.quantize(
        build(text, boxes=weights(30, 4), w=weights(8, 30)), normal(12, 8), effort="fast"
    ).summary
    assert summary.size.integer_weight_share == pytest.approx(240 / 360)
    assert ["pick"] in summary.left_in_float.values()


def test_a_layer_before_a_float_clamp_runs_in_integer():
    text = "(float[N,16] x) => (float[N,8] y) { a = Gemm(x, w) r = Relu(a) y = Sqrt(r) }"
    assert kernels(checked(build(text, w=weights(16, 8)), TOKENS[:, 0], least_db=20))["QGemm"] == 1


def test_sparse_weights_are_read():
    dense = (weights(16, 8) * (normal(16, 8) > 0)).astype(np.float32)
    model = build("(float[N,16] x) => (float[N,8] y) { y = MatMul(x, w) }")
    parts = numpy_helper.from_array(dense[dense != 0], "w"), numpy_helper.from_array(np.argwhere(dense))
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(*parts, dense.shape))
    checked(model, TOKENS[:, 0])


def test_a_scikit_learn_pipeline_with_strings_and_a_zipmap(rng, tmp_path):
    model = build(
        """(string[N] town, float[N,4] size) => (float[N,2] p, seq(map(string, float[])) y, string[N,1] name) {
            h = ai.onnx.ml.OneHotEncoder<cats_strings=["Oslo", "Köln", "Rome"]>(town)
            c = Concat<axis=1>(h, size) a = MatMul(c, w) r = Relu(a) s = MatMul(r, v) p = Softmax(s)
            y = ai.onnx.ml.ZipMap<classlabels_strings=["no", "yes"]>(p)
            k = ArgMax<axis=1>(p) name = Gather(names, k)
        }""",
        domains=ML,
        w=weights(7, 16),
        v=weights(16, 2),
        names=np.array(["no", "yes"], object),
    )
    data = {"town": rng.choice(["Oslo", "Köln", "Rome"], 40), "size": normal(40, 4)}
    onnx.save(model, tmp_path / "model.onnx")
    np.savez(tmp_path / "data.npz", **data)
    bittrue.quantize(tmp_path / "model.onnx", tmp_path / "data.npz").save(tmp_path / "a.bittrue")
    written = exported(bittrue.load(tmp_path / "a.bittrue"))
    assert written.graph.output == model.graph.output
    assert integer_share(written) == 1
    wanted, found = (session(one).run(["y"], data)[0] for one in (model, written))
    assert [row["yes"] for row in found] == pytest.approx([row["yes"] for row in wanted], abs=0.05)


def test_a_scan_of_opset_8_keeps_its_batch_axis():
    model = build(
        """(float[N,6,16] x, float[N,8] h) => (float[N,6,8] y, float[N,8] last) {
            p = MatMul(x, w)
            last, y = Scan<num_scan_inputs=1, directions=[1],
                body=step(float[8] s, float[8] f) => (float[8] t, float[8] o) {
                u = Add(s, f) t = Tanh(u) o = Identity(t)
            }>("", h, p)
        }""",
        opset=8,
        w=weights(16, 8),
    )
    checked(model, {"x": TOKENS, "h": normal(12, 8)})


def test_low_bit_training_counts_as_integer_weights():
    model = build(
        """(float[N,16] x) => (float[N,8] y) {
            q = QuantizeLinear(x, step, zero) c = Clip(q, low, high) d = DequantizeLinear(c, step, zero)
            wq = QuantizeLinear(w, fine, zero) wc = Clip(wq, low, high) wd = DequantizeLinear(wc, fine, zero)
            a = Gemm(d, wd, b)
            aq = QuantizeLinear(a, step, zero) ac = Clip(aq, low, high) y = DequantizeLinear(ac, step, zero)
        }""",
        opset=13,
        w=weights(16, 8),
        b=weights(8),
        step=0.4,
        fine=0.1,
        zero=np.int8(0),
        low=np.int8(-7),
        high=np.int8(7),
    )
    summary = bittrue.quantize(model, normal(40, 16), effort="fast").summary
    assert (summary.size.integer_weight_share, summary.warnings) == (1, [])


def test_a_cache_with_an_open_head_size_starts_empty():
    model = build(
        """(float[1,6,16] x, float[1,H,P,D] past_key, float[1,H,P,D] past_value)
            => (float[1,6,16] y, float[1,H,T,D] present_key, float[1,H,T,D] present_value) {
            qkv = MatMul(x, w)
            y, present_key, present_value = com.microsoft.GroupQueryAttention<num_heads=2, kv_num_heads=1>(
                qkv, "", "", past_key, past_value, last, total)
        }""",
        domains=ORT,
        w=weights(16, 32),
        last=np.array([5], np.int32),
        total=np.int32(6),
    )
    result = bittrue.quantize(model, {"x": TOKENS}, effort="fast")
    assert bittrue.run(result, {"x": TOKENS[:1]})["present_key"].shape == (1, 1, 6, 8)
    assert result.summary.outputs["y"].sqnr_db > 25


def test_a_forecasters_past_values_are_its_data(tmp_path):
    model = build("(float[N,T,16] past_values) => (float[N,T,4] y) { y = MatMul(past_values, w) }", w=weights(16, 4))
    np.save(tmp_path / "series.npy", TOKENS)
    assert bittrue.run(model, tmp_path / "series.npy")["y"] == pytest.approx(TOKENS @ weights(16, 4), abs=1e-5)


@pytest.mark.parametrize("length", ["16", "T"])
def test_a_list_of_rank_1_samples(length):
    model = build(f"(float[{length}] x) => (float[4] y) {{ y = MatMul(x, w) }}", w=weights(16, 4))
    assert bittrue.run(model, list(TOKENS[0]))["y"] == pytest.approx(TOKENS[0] @ weights(16, 4), abs=1e-5)


def test_a_failure_of_our_own_graph_is_not_blamed_on_the_samples(monkeypatch):
    text = "(float[N,T] x) => (float[N,4] y) { r = Reshape(x, shape) y = MatMul(r, w) }"
    good, bad = (build(text, shape=[rows, 16], w=weights(16, 4)) for rows in (-1, 3))
    monkeypatch.setattr("bittrue._pipeline.run.canonicalize", lambda _: canonicalize(ir.serde.deserialize_model(bad)))
    with pytest.raises(Exception, match="converted graph") as raised:
        bittrue.quantize(good, TOKENS[:, 0], effort="fast")
    assert not isinstance(raised.value, bittrue.InputError)
    with pytest.raises(bittrue.InputError, match="fails on sample"):
        bittrue.quantize(good, TOKENS[:, 0, :5], effort="fast")


@pytest.mark.parametrize(
    ("name", "content", "advice"),
    [
        ("m.h5", b"\x89HDF", "Keras model.*export"),
        ("m.keras", b"PK", "Keras model.*export"),
        ("m.safetensors", b"{}", "no graph.*optimum-cli"),
        ("m.onnx", b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n", "git lfs pull"),
        ("m.tflite", b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    ],
)
def test_other_files_are_named_for_what_they_are(name, content, advice, tmp_path):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(bittrue.InputError, match=advice):
        bittrue.quantize(tmp_path / name, activations="float")


def test_a_model_with_local_functions_is_verified():
    text = """(float[N,16] x) => (float[N,8] y) { a = MatMul(x, w) y = own.Twice(a) }
        <domain: "own", opset_import: ["": 17]> Twice(p) => (q) { q = Add(p, p) }"""
    model = build(text, domains=', "own": 1', w=weights(16, 8))
    assert bittrue.quantize(model, TOKENS[:, 0], effort="fast").summary.outputs["y"].sqnr_db > 25
