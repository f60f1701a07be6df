"""Graphs as today's exporters write them, and as those of long ago did, reach every target."""

import json
import zipfile

import numpy as np
import onnx
import pytest
from ai_edge_litert import schema_py_generated as schema
from devices import needs_compiler, real_outputs, run_with, tflite_bytes, tflite_kinds
from onnx import helper
from support import build, exported, integer_share, normal, op_counts, outputs, sqnr, weights

import bittrue
from bittrue._tflite.objects import pack

GRU = """az, ar, an = Split<axis=1>(a) r = MatMul(h, rk) rz, rr, rn = Split<axis=1>(r)
    zs = Add(az, rz) z = Sigmoid(zs) gs = Add(ar, rr) g = Sigmoid(gs) m = Mul(g, rn) ns = Add(an, m) n = %s(ns)
    kept = Mul(%s) rest = Sub(unit, z) new = Mul(%s) h2 = Add(kept, new) c2 = Identity(c)"""
LSTM = """r = MatMul(h, rk) s = Add(a, r) si, sf, sg, so = Split<axis=-1>(s)
    gi = Sigmoid(si) gf = Sigmoid(sf) gg = Tanh(sg) go = Sigmoid(so) kept = Mul(gf, c) new = Mul(gi, gg)
    c2 = Add(kept, new) shown = Tanh(c2) h2 = Mul(go, shown)"""
CELLS = {
    "gru": (GRU % ("Tanh", "z, h", "rest, n"), 3, "GRU"),
    "gru with the gate reversed": (GRU % ("Tanh", "z, n", "rest, h"), 3, "GRU"),
    "lstm": (LSTM, 4, "LSTM"),
    "rnn": ("r = MatMul(h, rk) s = Add(a, r) h2 = Tanh(s) c2 = Identity(c)", 1, "RNN"),
    "another cell": (GRU % ("Tanh", "g, h", "rest, n"), 3, "Loop"),
}


def counted_loop(cell, gates, steps=6, index="i"):
    """As tf2onnx writes it: the condition reads a counter that the loop carries."""
    return build(
        f"""(float[1,{steps},5] x) => (float[1,{steps},16] y) {{
        t = Transpose<perm=[1,0,2]>(x)
        count, hl, cl, all = Loop(most, yes, zero, first, first) <body = step (
            int64 round, bool going, int64 i, float[1,16] h, float[1,16] c
        ) => (bool again, int64 i2, float[1,16] h2, float[1,16] c2, float[1,16] row) {{
            back = Sub(last, i) xi = Gather(t, {index}) p = MatMul(xi, k) a = Add(p, b) {cell}
            i2 = Add(i, one) again = Less(i2, steps) row = Identity(h2)
        }}>
        y = Transpose<perm=[1,0,2]>(all) }}""",
        most=10**9,
        yes=True,
        zero=0,
        one=1,
        unit=1.0,
        steps=steps,
        last=steps - 1,
        first=np.zeros((1, 16)),
        k=weights(5, 16 * gates),
        rk=weights(16, 16 * gates),
        b=weights(16 * gates),
    )


def on_device(model, data, **options):
    """The file's bytes, and its SQNR on LiteRT against the model on ONNX Runtime."""
    result = bittrue.quantize(model, data, **{"target": "litert", "effort": "fast", "integer_only": True} | options)
    wanted, content = outputs(model, data)[0], tflite_bytes(result)
    images = wanted.ndim == 4
    found = real_outputs(content, [np.moveaxis(data, 1, -1) if data.ndim == 4 else data])[0]
    return content, sqnr(wanted, np.moveaxis(found, -1, 1) if images else found)


@pytest.mark.parametrize("index", ["i", "back"])
@pytest.mark.parametrize(("cell", "gates", "op_type"), CELLS.values(), ids=CELLS)
def test_a_counted_loop_becomes_its_recurrent_layer(cell, gates, op_type, index):
    model, data = counted_loop(cell, gates, index=index), normal(24, 6, 5)
    written = exported(bittrue.quantize(model, weights="float", activations="float"))
    assert op_counts(written)[op_type] == 1
    assert sqnr(outputs(model, data)[0], outputs(written, data)[0]) > 100
    assert on_device(model, data)[1] > 22


def test_a_gru_file_does_not_grow_with_its_steps():
    short, long = (on_device(counted_loop(*CELLS["gru"][:2], steps), normal(16, steps, 5)) for steps in (6, 60))
    assert len(long[0]) == pytest.approx(len(short[0]), rel=0.02)
    assert long[1] > 25


def keras_rnn(steps=7, units=16):
    """A SimpleRNN that returns its sequence, with the operators that TensorFlow's converter gives it."""
    model = schema.ModelT(3, [], [], buffers=[schema.BufferT()])
    kernel, recurrent = weights(units, 4, fan_in=4).astype("f"), weights(units, units).astype("f")

    def tensor(shape, kind="FLOAT32", data=None):
        model.buffers.append(schema.BufferT(None if data is None else np.asarray(data, kind.lower()).tobytes()))
        tensors = model.subgraphs[-1].tensors
        tensors.append(
            schema.TensorT(shape, getattr(schema.TensorType, kind), len(model.buffers) - 1, f"t{len(tensors)}")
        )
        return len(tensors) - 1

    def numbers(values):
        return tensor([*np.shape(values)], "INT32", values)

    def add(kind, inputs, results, options=None, **fields):
        code = getattr(schema.BuiltinOperator, kind)
        model.operatorCodes.append(schema.OperatorCodeT(min(code, 127), None, 1, code))
        table = [getattr(schema.BuiltinOptions, options), getattr(schema, f"{options}T")(**fields)] if options else []
        results = np.ravel(results).tolist()
        model.subgraphs[-1].operators.append(schema.OperatorT(len(model.operatorCodes) - 1, inputs, results, *table))
        return results[0]

    def carried():
        return [tensor([], "INT32"), tensor([steps, 1, units]), tensor([1, units]), tensor([steps, 1, 4])]

    def subgraph(ports):
        model.subgraphs.append(schema.SubGraphT([], [], [], []))
        model.subgraphs[-1].inputs = ports()
        return model.subgraphs[-1], model.subgraphs[-1].inputs

    def any_rows():
        index = tensor([1, 1, units])
        model.subgraphs[-1].tensors[index].shapeSignature = [-1, 1, units]
        return index

    def dense(source, matrix):
        inputs = [source, tensor([*matrix.shape], data=matrix), -1]
        return add("FULLY_CONNECTED", inputs, tensor([1, units]), "FullyConnectedOptions")

    def join(parts, shape, kind):
        return add("CONCATENATION", parts, tensor(shape, kind), "ConcatenationOptions")

    def place(counter, rest):
        return join([add("RESHAPE", [counter, numbers([1])], tensor([1], "INT32")), numbers(rest)], [3], "INT32")

    main, (x,) = subgraph(lambda: [tensor([steps, 1, 4])])
    zeros, ends = [tensor(shape, data=np.zeros(shape)) for shape in ([steps, 1, units], [1, units])], carried()
    add("WHILE", [numbers(0), *zeros, x], ends, "WhileOptions", condSubgraphIndex=1, bodySubgraphIndex=2)
    main.outputs = [ends[1]]
    test, (count, *_) = subgraph(carried)
    test.outputs = [add("LESS", [count, numbers(steps)], tensor([], "BOOL"))]
    body, (count, rows, hidden, x) = subgraph(carried)
    following = add("ADD", [count, numbers(1)], tensor([], "INT32"), "AddOptions")
    row = add("GATHER", [x, count], tensor([1, 4]), "GatherOptions")
    total = add("ADD", [dense(row, kernel), dense(hidden, recurrent)], tensor([1, units]), "AddOptions")
    hidden = add("TANH", [total], tensor([1, units]))
    parts = [
        add("SLICE", [rows, numbers([0, 0, 0]), place(count, [-1, -1])], any_rows()),
        add("RESHAPE", [hidden, numbers([1, 1, units])], tensor([1, 1, units])),
        add("SLICE", [rows, place(following, [0, 0]), numbers([-1, -1, -1])], any_rows()),
    ]
    body.outputs = [following, join(parts, [steps, 1, units], "FLOAT32"), hidden, x]
    return pack(model)


@needs_compiler
def test_the_while_of_keras_becomes_a_loop_in_c(tmp_path):
    (path := tmp_path / "keras.tflite").write_bytes(keras_rnn())
    summary = bittrue.quantize(path, [{"t0": one} for one in normal(24, 7, 1, 4)], target="sq8", effort="fast").summary
    assert (summary.verified_by, summary.size.integer_weight_share) == ("file", 1)
    assert min(output.sqnr_db for output in summary.outputs.values()) > 25
    assert not any("already differs" in warning for warning in summary.warnings)


def test_a_loop_that_collects_a_sequence_is_unrolled():
    model = build(
        """(float[1,4,8] x) => (float[1,4,8] y) {
        a = MatMul(x, w) none = SequenceEmpty()
        all = Loop(four, yes, none) <body = step (int64 i, bool going, seq(float) s) => (bool again, seq(float) s2) {
            again = Identity(going) row = Gather<axis=1>(a, i) r = Relu(row) s2 = SequenceInsert(s, r)
        }>
        y = ConcatFromSequence<axis=1, new_axis=1>(all) }""",
        w=weights(8, 8),
        four=4,
        yes=True,
    )
    assert on_device(model, normal(24, 4, 8))[1] > 30


REWRITES = {
    "tile": "a = Conv(x, w) y = Tile(a, repeats)",
    "expand into a sum": "a = Conv(x, w) m = ReduceMean<axes=[2]>(a) e = Expand(m, whole) y = Add(a, e)",
    "expand": "a = Conv(x, w) m = ReduceMean<axes=[2]>(a) y = Expand(m, whole)",
    "dilated": "y = ConvTranspose<dilations=[2,1], pads=[1,0,2,1], group=4>(x, depth)",
    "dilated with strides": "y = ConvTranspose<dilations=[2,3], strides=[2,1], group=2>(x, depth)",
    "mask": "a = Conv(x, w) m = Where(causal, a, lowest) s = Softmax(m) y = Conv(s, w)",
    "reversed mask": "a = Conv(x, w) n = Not(causal) m = Where(n, lowest, a) s = Softmax(m) y = Conv(s, w)",
    "added mask": "a = Conv(x, w) m = Add(a, infinities) s = Softmax(m) y = Conv(s, w)",
}


@pytest.mark.parametrize("body", REWRITES.values(), ids=REWRITES)
def test_a_rewrite_gives_integer_kernels(body):
    causal = np.tri(6, dtype=bool)
    constants = {"w": weights(4, 4, 1, 1), "depth": weights(4, 1, 3, 3), "repeats": [1, 1, 5, 2], "lowest": -3e38}
    constants |= {"whole": [1, 4, 6, 6], "causal": causal, "infinities": np.where(causal, 0, -np.inf)}
    model = build(f"(float[1,4,6,6] x) => (float[1,?,?,?] y) {{ {body} }}", **constants)
    assert on_device(model, normal(24, 4, 6, 6))[1] > 27


@pytest.mark.parametrize("kind", ["int32", "float"])
def test_an_embedding_as_keras_writes_it(kind, rng):
    model = build(
        f"""({kind}[1,6] x) => (float[1,4] y) {{ ids = Cast<to=6>(x)
        under = Less(ids, zero) moved = Add(ids, count) i = Where(under, moved, ids)
        e = Gather(table, i) f = Flatten(e) y = Gemm(f, w) }}""",
        zero=np.int32(0),
        count=np.int32(50),
        table=weights(50, 8),
        w=weights(48, 4),
    )
    content, decibels = on_device(model, rng.integers(0, 50, (32, 6)).astype(kind + "32" * (kind == "float")))
    flat = schema.ModelT.InitFromPackedBuf(content, 0).subgraphs[0]
    lookup = flat.operators[tflite_kinds(content).index("GATHER")]
    assert decibels > 30
    assert len(flat.tensors[lookup.inputs[1]].shape) == 1  # which the GPU delegate needs


@pytest.mark.parametrize("target", ["onnxruntime", "litert"])
@pytest.mark.parametrize(
    "body",
    [
        "s = Gemm(x, gate) i = ArgMax<axis=1>(s) e = GatherND(experts, i) u = Unsqueeze(x, one) p = MatMul(u, e)",
        "s = Reshape(x, across) k = Mul(kernel, s) u = Reshape(x, image) p = Conv<pads=[1,1,1,1]>(u, k)",
    ],
    ids=["experts", "modulated"],
)
def test_weights_that_reach_a_layer_indirectly_are_integers(body, target):
    constants = {"gate": 4 * np.eye(16, 4), "experts": weights(4, 16, 64), "kernel": weights(32, 16, 3, 3)}
    constants |= {"one": [1], "across": [1, 16, 1, 1], "image": [1, 16, 1, 1]}
    used = {name: value for name, value in constants.items() if name in body}
    model, data = build(f"(float[1,16] x) => (float[1,?] y) {{ {body} y = Flatten(p) }}", **used), normal(32, 16)
    data[np.arange(32), np.arange(32) % 4] = 4  # so that no choice is close
    result = bittrue.quantize(model, data, target=target, effort="fast")
    assert result.summary.outputs["y"].sqnr_db > 28
    if target == "litert":
        assert len(tflite_bytes(result)) < 0.6 * model.ByteSize()
    else:
        assert integer_share(exported(result)) > 0.95


def test_a_sequence_keeps_its_free_length_and_samples_may_differ_in_it():
    model = build(
        """(float[N,T,8] x) => (float[N,T,8] y) { q = MatMul(x, w) r = Reshape(q, heads)
        h = Transpose<perm=[0,2,1,3]>(r)
        k = Transpose<perm=[0,2,3,1]>(r) s = MatMul(h, k) p = Softmax(s) o = MatMul(p, h)
        t = Transpose<perm=[0,2,1,3]>(o) y = Reshape(t, joined) }""",
        w=weights(8, 8) / 2,
        heads=[0, 0, 2, 4],
        joined=[0, 0, 8],
    )
    result = bittrue.quantize(
        model, [normal(1, 9 + at % 5, 8, seed=at) for at in range(40)], target="litert", effort="fast"
    )
    fresh = normal(3, 23, 8)
    assert sqnr(outputs(model, fresh)[0], real_outputs(tflite_bytes(result), [fresh], (1, 23, 8))[0]) > 22
    assert not any("sizes" in warning for warning in result.summary.warnings)


@pytest.mark.parametrize("opset", [1, 6, 8])
def test_an_early_opset_is_converted(opset):
    scale = "Mul<broadcast=1, axis=1>(c, gain)" if opset < 7 else "Mul(c, spread)"
    flatten = "Reshape<shape=[1,-1]>(r)" if opset < 5 else "Flatten(r)"
    rest = f"c = Conv(s, w) m = {scale} r = Relu(m) f = {flatten} y = MatMul(f, head)"
    gain, w, head = weights(4), weights(4, 3, 1, 1), weights(16, 5)
    model = build(
        f"(float[1,3,2,2] x) => (float[1,5] y) {{ s = ImageScaler<scale=2.0, bias=[0.0,1.0,2.0]>(x) {rest} }}",
        opset,
        4,
        w=w,
        head=head,
        **({"gain": gain} if opset < 7 else {"spread": gain[:, None, None]}),
    )
    data = normal(24, 3, 2, 2)
    sums = np.einsum("oc,nchw,o->nohw", w[..., 0, 0], 2 * data + np.arange(3)[:, None, None], gain)
    wanted = sums.clip(0).reshape(24, -1) @ head
    assert sqnr(wanted, outputs(exported(bittrue.quantize(model, data, effort="fast")), data)[0]) > 30


def pipeline(classifier):
    """As skl2onnx writes a StandardScaler and a classifier."""
    names = {"classlabels_strings": ["cat", "dog", "fox"]}
    nodes = [
        helper.make_node("Scaler", ["x"], ["s"], domain="ai.onnx.ml", offset=[1e3, 0.0, 5.0], scale=[0.01, 90.0, 1.0]),
        helper.make_node(classifier[0], ["s"], ["label", "p"], domain="ai.onnx.ml", **names, **classifier[1]),
        helper.make_node("Normalizer", ["p"], ["n"], domain="ai.onnx.ml", norm="L1"),
        helper.make_node("ZipMap", ["n"], ["scores"], domain="ai.onnx.ml", **names),
    ]
    strings, scalar = onnx.TensorProto.STRING, helper.make_tensor_type_proto(onnx.TensorProto.FLOAT, [])
    maps = helper.make_sequence_type_proto(helper.make_map_type_proto(strings, scalar))
    ports = [helper.make_tensor_value_info("label", strings, [None]), helper.make_value_info("scores", maps)]
    graph = helper.make_graph(
        nodes, "g", [helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, [None, 3])], ports
    )
    opsets = [helper.make_opsetid("", 15), helper.make_opsetid("ai.onnx.ml", 1)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=8)


@needs_compiler
@pytest.mark.parametrize("transform", ["SOFTMAX", "LOGISTIC"])
def test_a_scikit_learn_pipeline_becomes_c(transform, tmp_path):
    linear = {"coefficients": np.eye(3).ravel().tolist(), "intercepts": [0.0] * 3, "post_transform": transform}
    model, plain = pipeline(("LinearClassifier", linear)), normal(48, 3) + 5 * np.eye(3)[np.arange(48) % 3]
    data = (plain / [0.01, 90, 1] + [1e3, 0, 5]).astype(np.float32)
    assert (outputs(exported(bittrue.quantize(model, data)), data[:3])[0] == ["cat", "dog", "fox"]).all()
    bittrue.quantize(model, data, target="tflite-micro", effort="fast").export(source := tmp_path / "net.c")
    body = """int main(void) { float x[3]; const char *names[] = NET_CLASS_NAMES;
        while (fread(x, sizeof x, 1, stdin)) {
            net_run(x, NET_OUTPUT0_IN(arena), NET_OUTPUT1_IN(arena), arena);
            printf("%s ", names[*NET_OUTPUT0_IN(arena)]);
        }
        return 0; }"""
    assert run_with(source, body, data.tobytes()).split() == [b"cat", b"dog", b"fox"] * 16


@pytest.mark.parametrize("op_type", ["TreeEnsembleClassifier", "SVMClassifier"])
def test_trees_and_svms_have_nothing_to_quantize(op_type):
    with pytest.raises(bittrue.InputError, match="nothing to quantize"):
        bittrue.quantize(pipeline((op_type, {})), normal(8, 3))


def test_a_yolo_follows_the_loader_of_ultralytics(tmp_path):
    model = build(
        """(float[1,3,4,8] x) => (float[1,6,32] y) { a = Conv(x, w) r = Reshape(a, rows) s = Sigmoid(r)
        b, scores = Split<axis=1>(s, parts) boxes = Mul(b, pixels) y = Concat<axis=1>(boxes, scores) }""",
        w=weights(6, 3, 1, 1),
        rows=[1, 6, 32],
        parts=[4, 2],
        pixels=8.0,
    )
    with pytest.raises(bittrue.InputError, match="metadata of Ultralytics"):
        bittrue.quantize(model, data := normal(24, 3, 4, 8), target="litert", ultralytics=True)
    texts = {"author": "Ultralytics", "task": "detect", "imgsz": "[4, 8]", "names": "{0: 'a', 1: 'b'}"}
    helper.set_model_props(model, texts)
    options = {"target": "litert", "effort": "fast", "activations": "int8"}
    assert any("--ultralytics" in one for one in bittrue.quantize(model, data, **options).summary.warnings)
    bittrue.quantize(model, data, ultralytics=True, **options).export(path := tmp_path / "yolo.tflite")
    assert json.loads(zipfile.ZipFile(path).read("metadata.json")) == texts
    found = real_outputs(path.read_bytes(), [np.moveaxis(data, 1, -1)])[0] * np.array([8, 4, 8, 4, 1, 1])[:, None]
    assert sqnr(outputs(model, data)[0], found) > 30


@pytest.mark.parametrize(
    ("body", "kind", "version"),
    [
        ("y = Conv<group=2>(x, grouped)", "CONV_2D", 6),
        ("y = Conv<group=4, dilations=[2,2]>(x, depth)", "DEPTHWISE_CONV_2D", 2),
        ('a = Conv<group=4>(x, depth) y = Resize<mode="linear">(a, , double)', "RESIZE_BILINEAR", 3),
    ],
)
def test_float_operators_have_the_version_that_tensorflow_gives_them(body, kind, version):
    constants = {"grouped": weights(4, 2, 1, 1), "depth": weights(4, 1, 3, 3), "double": [1.0, 1.0, 2.0, 2.0]}
    model = build(f"(float[1,4,6,6] x) => (float[1,?,?,?] y) {{ {body} }}", **constants)
    content = tflite_bytes(bittrue.quantize(model, target="litert", activations="float"))
    codes = schema.ModelT.InitFromPackedBuf(content, 0).operatorCodes
    assert [code.version for code in codes if code.builtinCode == getattr(schema.BuiltinOperator, kind)] == [version]
