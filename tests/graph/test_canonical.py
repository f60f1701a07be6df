"""The canonical form computes what the user's model does, as judged by the runtime without optimizations."""

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from support import build, needs_runtime, nodes, normal, op_counts, outputs, session, small_cnn, sqnr, weights

from bittrue._graph.canonical.form import canonicalize
from bittrue._graph.patterns.layers import all_layers
from bittrue._graph.patterns.patches import Patches
from bittrue._readers.models import read_model


def canonical(model, data, least_db=100):
    before = model.SerializeToString()
    result = ir.to_proto(canonicalize(read_model(model).model))
    assert model.SerializeToString() == before
    onnx.checker.check_model(result, full_check=True)
    for wanted, actual in zip(outputs(model, data, False), outputs(result, data, False), strict=True):
        assert wanted.dtype == actual.dtype
        assert sqnr(wanted, actual) > least_db
    return result


NORM = {
    "gain": np.linspace(-1, 2, 6),
    "shift": weights(6),
    "mean": weights(6, seed=1),
    "variance": np.linspace(1, 3, 6),
}


@pytest.mark.parametrize(
    ("layer", "shape", "source"),
    [
        ("Conv<group=2>", (6, 2, 3, 3), "N,4,5,5"),
        ("Conv", (6, 4, 3), "N,4,5"),
        ("ConvTranspose<group=2>", (4, 3, 2, 2), "N,4,5,5"),
        ("Gemm<transB=1, alpha=0.5>", (6, 4), "N,4"),
        ("MatMul", (4, 6), "N,4"),
    ],
)
def test_batch_norm_and_constant_arithmetic_fold_into_the_layer(layer, shape, source):
    vector = np.linspace(1, 2, 6).reshape(6, *[1] * (len(shape) - 2))
    model = build(
        f"""(float[{source}] x) => (float[{",".join("?" * len(shape))}] y) {{
            a = {layer}(x, w)
            b = Add(v, a)
            c = BatchNormalization<epsilon=0.1>(b, gain, shift, mean, variance)
            d = Mul(c, half)
            e = Sub(v, d)
            y = Div(e, v)
        }}""",
        w=weights(*shape),
        v=vector,
        half=0.5,
        **NORM,
    )
    assert len(canonical(model, normal(2, *map(int, source.split(",")[1:]))).graph.node) == 1


@pytest.mark.parametrize(
    "tail",
    [
        "y = Add(a, along_width)",
        "y = Div(per_channel, a)",
        "b = BatchNormalization(a, gain, shift, mean, variance) y = Add(b, a)",
    ],
)
def test_what_is_not_a_sole_per_channel_follower_stays(tail):
    model = build(
        f"(float[N,4,6,6] x) => (float[N,6,6,6] y) {{ a = Conv(x, w) {tail} }}",
        w=weights(6, 4, 1, 1),
        along_width=weights(6),
        per_channel=weights(6, 1, 1),
        **NORM,
    )
    assert len(canonical(model, normal(2, 4, 6, 6)).graph.node) == len(model.graph.node)


def test_folding_into_one_user_of_a_shared_weight_leaves_the_other():
    model = build(
        """(float[N,4,3,3] x) => (float[N,6,3,3] y, float[N,6,3,3] z) {
            a = Conv(x, w, shift)
            y = BatchNormalization(a, gain, shift, mean, variance)
            z = Conv(x, w, shift)
        }""",
        w=weights(6, 4, 1, 1),
        **NORM,
    )
    first, second = canonical(model, normal(2, 4, 3, 3)).graph.node
    assert set(first.input) & set(second.input) == {"x"}


def test_weights_hidden_behind_constant_identity_cast_and_transpose_come_out():
    model = build(
        """(float[N,2] x) => (float[N,3] y) {
            c = Constant<value = double[3,2] {1, 2, 3, 4, 5, 6}>()
            i = Identity(c)
            f = Cast<to=1>(i)
            t = Transpose(f)
            m = MatMul(x, t)
            d = Dropout(m)
            y = Identity(d)
        }"""
    )
    assert op_counts(canonical(model, normal(2, 2))) == {"Gemm": 1}


@pytest.mark.parametrize("bias", [(), (1,), (1, 5), (5,), (1, 1)])
@pytest.mark.parametrize("flags", ["alpha=0.5, beta=2.0", "transA=1, beta=-1.0"])
def test_every_legal_gemm_becomes_a_plain_one(bias, flags):
    source = "t = Transpose(x)" if "transA" in flags else "t = Relu(x)"
    text = f"(float[N,4] x) => (float[N,5] y) {{ {source} y = Gemm<{flags}>(t, w, c) }}"
    result = canonical(build(text, w=weights(4, 5), c=normal(*bias) if bias else 0.7), normal(3, 4))
    assert not result.graph.node[-1].attribute


def test_a_computed_gemm_addend_moves_to_its_own_node():
    model = build("(float[N,4] x) => (float[N,4] y) { y = Gemm<beta=0.5>(x, w, x) }", w=weights(4, 4))
    assert op_counts(canonical(model, normal(3, 4))) == {"Gemm": 1, "Mul": 1, "Add": 1}


@pytest.mark.parametrize(("fill", "folds"), [(0.0, True), (1.0, False)])
def test_only_zero_padding_folds_into_a_convolution(fill, folds):
    model = build(
        "(float[N,2,5,5] x) => (float[N,3,?,?] y) { p = Pad(x, sides, fill) y = Conv<pads=[1,0,0,0]>(p, w) }",
        sides=[0, 0, 0, 1, 0, 0, 2, 1],
        fill=fill,
        w=weights(3, 2, 3, 3),
    )
    assert ("Pad" not in op_counts(canonical(model, normal(2, 2, 5, 5)))) == folds


@pytest.mark.parametrize(("keep", "shape"), [(0, "N,2"), (1, "N,2,1,1")])
def test_a_spatial_mean_becomes_global_pooling(keep, shape):
    model = build(f"(float[N,2,5,5] x) => (float[{shape}] y) {{ y = ReduceMean<axes=[-1,2], keepdims={keep}>(x) }}")
    assert "GlobalAveragePool" in op_counts(canonical(model, normal(2, 2, 5, 5)))


@pytest.mark.parametrize(
    ("opset", "body"),
    [
        (7, 'y = Upsample<mode="nearest", scales=[1.0,1.0,2.0,3.0]>(x)'),
        (7, 'y = Upsample<mode="linear", scales=[1.0,1.0,2.0,2.0]>(x)'),
        (9, 'y = Upsample<mode="nearest">(x, scales)'),
        (9, 'y = Upsample<mode="linear">(x, scales)'),
        (10, 'y = Resize<mode="linear">(x, scales)'),
        (10, 'y = Resize<mode="nearest">(x, scales)'),
        (10, 'y = Resize<mode="nearest">(x, shrink)'),
        (7, "y = BatchNormalization<spatial=1>(x, gain, shift, mean, variance)"),
        (8, "y = Clip<min=-0.5, max=0.5>(x)"),
        (9, "y = Pad<pads=[0,0,1,1,0,0,1,1], value=2.0>(x)"),
        (9, "y = Slice<axes=[2], starts=[1], ends=[3]>(x)"),
        (9, "y = Dropout<ratio=0.5>(x)"),
        (11, "y = Softmax<axis=1>(x)"),
        (11, "y = LogSoftmax<axis=2>(x)"),
        (11, "y = Hardmax<axis=2>(x)"),
        (11, "y, rest = Split<axis=1>(x)"),
        (13, "y, rest = Split<axis=1>(x)"),
        (13, "y = LayerNormalization<axis=-1>(x, width)"),
        pytest.param(22, "y = Relu(x)", marks=needs_runtime(21)),
    ],
)
def test_old_operators_keep_their_meaning(opset, body):
    text = f"(float[1,6,5,5] x) => (float[?,?,?,?] y) {{ {body} }}"
    scales = {"scales": [1.0, 1.0, 1.5, 3.0], "shrink": [1.0, 1.0, 0.6, 0.8], "width": weights(5)}
    result = canonical(build(text, opset, 10 if opset > 20 else 6, **scales, **NORM), normal(2, 6, 5, 5))
    assert result.opset_import[0].version == max(opset, 21)


def test_half_precision_computes_in_float32_behind_its_interface():
    model = build(
        """(float16[N,4] x) => (float16[N,3] y, float[N,3] z) {
            m = MatMul(x, w)
            s = Shape(m)
            ones = ConstantOfShape<value = float16[1] {15360}>(s)
            y = Add(m, ones)
            wide = Cast<to=1>(y)
            narrow = Cast<to=10>(wide)
            r = Mul(narrow, y)
            z = Cast<to=1>(r)
        }""",
        w=weights(4, 3).astype(np.float16),
    )
    result = canonical(model, normal(8, 4).astype(np.float16), least_db=55)
    assert {tensor.data_type for tensor in result.graph.initializer} == {onnx.TensorProto.FLOAT}
    assert op_counts(result)["Cast"] == 2


def test_names_are_stable_and_unique_across_scopes():
    model = build(
        """(float[1,4] x) => (float[1,4] y) {
            [same] w_1 = MatMul(x, w)
            total = ReduceSum<keepdims=0>(w_1)
            positive = Greater(total, zero)
            y = If(positive) <
                then_branch = a () => (float[1,4] out) { [same] t = MatMul(w_1, w) out = Relu(t) },
                else_branch = b () => (float[1,4] out) { t = MatMul(x, w) out = Neg(t) }>
        }""",
        w=weights(4, 4),
        zero=0.0,
    )
    result = canonical(model, normal(8, 4))
    names = [node.name for node in nodes(result.graph)]
    tensors = [name for node in nodes(result.graph) for name in node.output]
    tensors += [tensor.name for tensor in result.graph.initializer]
    assert all(names)
    assert (len(set(names)), len(set(tensors))) == (len(names), len(tensors))
    assert canonical(model, normal(8, 4)) == result


def test_local_functions_are_inlined():
    model = build(
        """(float[N,4] x) => (float[N,4] y) { y = mine.Dense(x, w) }
        <domain: "mine", opset_import: ["": 17]> Dense (a, b) => (c) { m = MatMul(a, b) c = Relu(m) }""",
        domains=', "mine": 1',
        w=weights(4, 4),
    )
    assert op_counts(canonical(model, normal(2, 4))) == {"Gemm": 1, "Relu": 1}


def test_stale_shapes_and_unsorted_nodes_do_no_harm():
    model = onnx.shape_inference.infer_shapes(small_cnn())
    for value in model.graph.value_info:
        value.type.tensor_type.shape.dim[0].dim_value = 1
    order = list(model.graph.node)[::-1]
    del model.graph.node[:]
    model.graph.node.extend(order)
    result = canonical(model, normal(2, 3, 8, 8))
    assert session(result).run(None, {"x": normal(3, 3, 8, 8)})[0].shape == (3, 5)


GEOMETRIES = [
    ("Conv<pads=[1,0,2,1], strides=[2,1], dilations=[1,2], group=2>", (6, 2, 3, 2), (2, 4, 7, 6)),
    ('Conv<auto_pad="SAME_UPPER", strides=[2,2]>', (3, 4, 3, 4), (1, 4, 6, 7)),
    ('Conv<auto_pad="SAME_LOWER", strides=[2]>', (3, 4, 3), (1, 4, 8)),
    ("Conv<pads=[1,1,1,1,1,1], group=4>", (4, 1, 3, 3, 3), (1, 4, 3, 4, 5)),
    ("ConvTranspose<pads=[1,0,0,1], strides=[2,3], output_padding=[1,0], group=2>", (4, 3, 3, 3), (1, 4, 4, 3)),
    ('ConvTranspose<auto_pad="SAME_UPPER", strides=[2]>', (4, 3, 3), (1, 4, 5)),
    ("ConvTranspose<output_shape=[10], strides=[2]>", (4, 3, 3), (1, 4, 5)),
    ("Gemm<transB=1>", (3, 4), (5, 4)),
    ("MatMul", (4, 3), (2, 5, 4)),
]


@pytest.mark.parametrize(("operator", "shape", "input_shape"), GEOMETRIES)
def test_weights_times_the_mean_patch_give_the_runtimes_mean_output(operator, shape, input_shape):
    axes = ",".join("?" * len(input_shape))
    model = build(f"(float[{axes}] x) => (float[{axes}] y) {{ y = {operator}(x, w) }}", w=weights(*shape))
    (layer,), inputs = all_layers(read_model(model).model), normal(*input_shape) + 1
    result = np.moveaxis(session(model).run(None, {"x": inputs})[0], layer.channel_axis, 0)
    patches, matrix = Patches(layer), layer.to_matrix(layer.weights)
    mean = matrix @ patches.total(inputs)[..., None] / patches.count(inputs.shape)
    assert mean.ravel() == pytest.approx(result.reshape(len(result), -1).mean(axis=1), abs=1e-5)
    assert np.array_equal(layer.from_matrix(matrix), layer.weights)
