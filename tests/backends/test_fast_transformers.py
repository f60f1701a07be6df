"""The runtime's fused kernels, graphs that come fused, and what the default effort does with wide layers."""

import numpy as np
import onnx
import onnx_ir
import pytest
from support import (
    build,
    exported,
    kernels,
    needs_runtime,
    normal,
    op_counts,
    outputs,
    session,
    sqnr,
    weights,
    worst_sqnr,
)

import bittrue
from bittrue._graph.canonical.form import canonicalize
from bittrue._readers.models import read_model

MICROSOFT = ', "com.microsoft": 1'
WIDE = 128
SCALINGS = {
    "divided": "r = MatMul(qt, kt) s = Div(r, root)",
    "computed": """
        n = Shape(qt) l = Slice(n, last, far) c = Cast<to=1>(l) d = Sqrt(c) i = Div(one, d) f = Sqrt(i)
        qs = Mul(qt, f) ks = Mul(kt, f) s = MatMul(qs, ks)""",
}


def attention(scaling="divided", opset=14, masked="m = Add(s, mask)", keys="x", order="0,2,1,3"):
    return build(
        f"""(float[N,T,128] x, float[1,T,128] other, float[N,1,1,T] mask) => (float[N,T,128] y) {{
            q = MatMul(x, wq) k = MatMul({keys}, wk) v = MatMul(x, wv)
            q4 = Reshape(q, heads) k4 = Reshape(k, heads) v4 = Reshape(v, heads)
            qt = Transpose<perm=[0,2,1,3]>(q4) kt = Transpose<perm=[0,2,3,1]>(k4) vt = Transpose<perm=[0,2,1,3]>(v4)
            {SCALINGS[scaling]}
            {masked}
            p = Softmax<axis=3>(m)
            a = MatMul(p, vt) t = Transpose<perm=[{order}]>(a) j = Reshape(t, joined)
            [out] o = MatMul(j, wo) y = Add(o, bias)
        }}""",
        opset,
        bias=weights(WIDE),
        **{f"w{name}": weights(WIDE, WIDE, seed=at) for at, name in enumerate("qkvo")},
        heads=[0, 0, -1, 32],
        joined=[0, -1, WIDE],
        root=32**0.5,
        last=[-1],
        far=[1 << 62],
        one=1.0,
    )


@pytest.mark.parametrize(
    ("model", "fused"),
    [
        (attention(opset=11), 1),
        (attention("computed"), 1),
        (attention(masked="m = Add(mask, s)"), 1),
        (attention(masked="m = Mul(s, root)"), 1),
        (attention(masked="b = Add(s, mask) m = Mul(b, root)"), 0),
        (attention(keys="other"), 0),
        (attention(order="0,2,3,1"), 0),
    ],
)
def test_self_attention_becomes_one_kernel_with_the_same_result(model, fused):
    written = exported(bittrue.quantize(model, activations="dynamic", effort="fast"))
    assert op_counts(written)["MultiHeadAttention"] == fused
    mask = np.where(np.arange(6) < [[4], [6], [2]], 0, np.finfo("f").min).astype("f")[:, None, None]
    feeds = {"x": normal(3, 6, WIDE) / 2, "other": normal(1, 6, WIDE), "mask": mask}
    assert sqnr(*(session(one).run(None, feeds)[0] for one in (model, written))) > 28


def test_static_layers_beside_fused_attention_add_their_bias_in_the_kernel():
    data = {"x": normal(8, 6, WIDE) / 2, "other": normal(8, 6, WIDE), "mask": np.zeros((8, 1, 1, 6), "f")}
    written = exported(bittrue.quantize(attention(), data, effort="fast"))
    assert (kernels(written)["MatMulIntegerToFloat"], kernels(written)["Add"]) == (4, 0)
    assert worst_sqnr(attention(), written, data) > 30
    rows = {row["layer"]: row for row in bittrue.compare(attention(), written, data).to_dict()["layers"]}
    assert (len(rows), rows["out"]["format"]) == (4, "int8 x uint8")


def feed_forward(loud=60.0):
    """The hidden channels differ a lot, so smoothing scales them."""
    gains = np.where(np.arange(256) < 3, loud, 1.0)
    return build(
        """(float[N,T,128] x) => (float[N,T,128] y) {
            [up] h = MatMul(x, w0)
            d = Div(h, root) e = Erf(d) a = Add(e, one) m = Mul(h, a) g = Mul(m, half)
            [down] y = MatMul(g, w1)
        }""",
        w0=weights(WIDE, 256) * gains,
        w1=weights(256, WIDE) / gains[:, None],
        root=2**0.5,
        one=1.0,
        half=0.5,
    )


def test_wide_layers_are_smoothed_first_and_stay_fused():
    result = bittrue.quantize(feed_forward(), normal(32, 8, WIDE))
    assert {stage.name for stage in result.summary.stages if stage.kept} >= {"smoothing"}
    found = kernels(written := exported(result))
    assert (found["MatMulIntegerToFloat"], found["Gelu"], found["ReduceMax"], found["Erf"]) == (2, 1, 0, 0)
    fresh = normal(8, 8, WIDE, seed=1)
    assert worst_sqnr(feed_forward(), written, fresh) > 30
    # What was verified on single samples holds in a batch, beside the loudest padding.
    batch = session(written).run(None, {"x": np.concatenate([fresh, 50 * fresh])})[0][:8]
    assert sqnr(outputs(written, fresh)[0], batch) > 60


def test_loud_tokens_get_ranges_of_their_own():
    loudness = np.float32([[100], *[[1]] * 7])
    written = exported(
        bittrue.quantize(feed_forward(1.0), normal(32, 8, WIDE) * loudness, recipe={"steps": {"smoothing": False}})
    )
    assert (op_counts(written)["ReduceMax"], op_counts(written)["Abs"]) == (2, 1)  # GELU's result needs no Abs
    fresh = normal(8, 8, WIDE, seed=1) * loudness
    assert sqnr(*(outputs(model, fresh)[0][:, 1:] for model in (feed_forward(1.0), written))) > 30


def test_long_samples_calibrate_in_smaller_numbers():
    assert bittrue.quantize(feed_forward(), normal(48, 200, WIDE)).summary.samples.calibration == 24


def fused_bert(mask="lengths"):
    vectors = {name: weights(64, seed=at) + 1 for at, name in enumerate(["g0", "s0", "g1", "s1", "b1", "g2", "b2"])}
    return build(
        f"""(int32[N,T] ids, int32[N,T] kinds, int32[N,T] mask) => (float[N,T,64] y) {{
            e, lengths = com.microsoft.EmbedLayerNormalization(ids, kinds, words, places, segments, g0, s0, mask)
            a = com.microsoft.Attention<num_heads=4>(e, qkv, qkv_bias, {mask})
            o = MatMul(a, w0)
            n = com.microsoft.SkipLayerNormalization<epsilon=1e-5>(o, e, g1, s1, b1)
            u = com.microsoft.FusedMatMul<alpha=0.5, transB=1>(n, w1)
            g = com.microsoft.BiasGelu(u, b2)
            f = com.microsoft.FastGelu(g)
            y = com.microsoft.SkipSimplifiedLayerNormalization<epsilon=1e-5>(f, n, g2)
        }}""",
        domains=MICROSOFT,
        words=weights(300, 64),
        places=weights(16, 64),
        segments=weights(2, 64),
        qkv=weights(64, 192),
        qkv_bias=weights(192),
        w0=weights(64, 64),
        w1=weights(64, 64, seed=1),
        **vectors,
    )


def fused_layers():
    return build(
        """(float[N,4,6,6] x) => (float[N,8] y) {
            c = com.microsoft.FusedConv<activation="Clip", activation_params=[0.0, 1.0], pads=[1,1,1,1]>(x, w0, b0, x)
            f = Flatten(c)
            y = com.microsoft.FusedGemm<activation="LeakyRelu", activation_alpha=0.3>(f, w1, b1)
        }""",
        domains=MICROSOFT,
        w0=weights(4, 4, 3, 3),
        b0=weights(4),
        w1=weights(144, 8),
        b1=weights(8),
    )


def tokens(count):
    rng = np.random.default_rng(count)
    arrays = (
        rng.integers(300, size=(count, 12)),
        rng.integers(2, size=(count, 12)),
        np.arange(12) < rng.integers(4, 13, (count, 1)),
    )
    return {name: array.astype(np.int32) for name, array in zip(("ids", "kinds", "mask"), arrays, strict=True)}


@pytest.mark.parametrize(
    ("model", "data"),
    [
        (fused_bert(), tokens(8)),
        (fused_bert("mask"), tokens(8)),
        pytest.param(fused_layers(), normal(8, 4, 6, 6), marks=needs_runtime(27, "to run a FusedConv with a sum")),
    ],
)
def test_a_graph_that_comes_fused_is_quantized_whole(model, data):
    assert worst_sqnr(model, onnx_ir.to_proto(canonicalize(read_model(model).model)), data) > 100
    written = exported(bittrue.quantize(model, data), check=False)
    floats = [one for one in written.graph.initializer if one.data_type == onnx.TensorProto.FLOAT]
    assert max(np.prod(one.dims) for one in floats) <= 300
    assert worst_sqnr(model, written, data) > 28


def test_the_summary_names_the_runtimes_own_operators_and_its_integer_providers():
    result = bittrue.quantize(attention(), activations="dynamic", effort="fast")
    own = {node.op_type for node in exported(result).graph.node if node.domain == "com.microsoft"}
    assert "MultiHeadAttention" in own
    assert (set(result.summary.contrib_operators), result.summary.integer_providers) == (own, ["CPU", "DirectML"])
    floating = bittrue.quantize(attention(), activations="float", effort="fast").summary
    assert floating.integer_providers == []
