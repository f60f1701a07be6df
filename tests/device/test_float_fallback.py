"""What stays float in a TFLite file, against ONNX Runtime's results for the same model."""

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema
from devices import as_c, header_values, litert, needs_compiler, on_litert, real_outputs, tflite_bytes, tflite_kinds
from support import build, needs_runtime, normal, outputs, small_cnn, sqnr, weights

import bittrue

# Each reads x, which is 1x4x6x8, and gives y. No convolution comes first, so the file keeps ONNX's order of axes.
PLAIN = {
    "functions": "a = Erf(x) b = Softplus(a) c = Mish(b) y = Softsign(c)",
    "angles": "a = Atan(x) b = Sinh(a) c = Cosh(b) d = Atan(c) y = Tan(d)",
    "rectifiers": "a = Selu(x) b = Celu<alpha=2.0>(a) c = Elu<alpha=0.5>(b) y = LeakyRelu<alpha=0.3>(c)",
    "slopes": "y = PRelu(x, row)",
    "gates": "a = Gelu(x) b = HardSwish(a) c = ThresholdedRelu<alpha=0.1>(b) d = HardSigmoid(c) y = Reciprocal(d)",
    "arithmetic": "a = Pow(x, two) b = Sqrt(a) c = Mod<fmod=1>(x, row) d = Mean(b, c, x) e = Max(d, row) y = Div(e, a)",
    "logic": "a = Less(x, row) b = Greater(x, zero) c = Xor(a, b) d = Not(c) e = Round(x) y = Where(d, e, row)",
    "sums": "a = ReduceL2(x, last) b = ReduceLogSumExp(x, second) c = ReduceProd(x, last) d = Add(a, b) y = Add(c, d)",
    "running sum": "y = CumSum<reverse=1>(x, one)",
    "softmax": "a = Softmax<axis=1>(x) y = LogSoftmax<axis=2>(a)",
    "arg min": "a = ArgMin<axis=2, keepdims=0>(x) y = Cast<to=1>(a)",
    "top k": "v, i = TopK<axis=2, largest=0>(x, three) g = GatherElements<axis=2>(x, i) y = Mul(v, g)",
    "whole numbers": """m = Mul(x, row) i = Cast<to=6>(m) n = Neg(i) p = ReduceMax(n, planes) s = Add(n, p)
        y = Cast<to=1>(s)""",
    "one hot": "a = ArgMax<axis=1, keepdims=0>(x) y = OneHot<axis=1>(a, four, pair)",
    "layer norm": "a = LayerNormalization(x, row, row) y = LpNormalization<axis=2, p=1>(a)",
    "group norm": "a = GroupNormalization<num_groups=2>(x, gains, gains) y = LRN<size=3, alpha=0.5>(a)",
    "pads": 'a = Pad<mode="edge">(x, sides) b = Pad<mode="reflect">(a, sides) c = Pad(b, crop, two) y = Trilu(c)',
    "gathers": "a = Gather<axis=3>(x, picks) b = Tile(a, repeats) y = GatherND(b, places)",
    "scatter": "a = GatherND(x, places) b = Neg(a) y = ScatterND(x, places, b)",
    "products": 'a = Einsum<equation="bhqd,bhkd->bkhq">(x, x) t = Transpose<perm=[0,2,1,3]>(a) y = MatMul(t, x)',
    "cubic": 'a = Reshape(x, signal) y = Resize<mode="cubic">(a, , scales)',
    "short-time": "a = Reshape(x, sound) y = STFT<onesided=1>(a, four, window)",
    "lstm": """a = Reshape(x, steps) s, h, c = LSTM<hidden_size=3, direction="bidirectional">(a, into4, back4, bias4)
        t = Transpose<perm=[0,2,1,3]>(s) u = Mul(h, c) v = Transpose<perm=[1,0,2]>(u) y = Add(t, v)""",
    "gru": "a = Reshape(x, steps) y = GRU<hidden_size=3>(a, into3, back3, bias3)",
    "late reset": """a = Reshape(x, steps)
        y = GRU<hidden_size=3, direction="reverse", linear_before_reset=1>(a, into3, back3, bias3)""",
    "fourier": "a = Reshape(x, sound) y = DFT(a)",
    "fourier and back": "a = Reshape(x, sound) b = DFT(a) c = Abs(b) y = DFT<inverse=1>(c)",
    "inverse angles": "a = Softsign(x) b = Asin(a) c = Acos(a) d = Atanh(a) e = Asinh(x) y = Sum(b, c, d, e)",
    "inverse cosine": "a = Abs(x) b = Add(a, two) y = Acosh(b)",
    "infinities": "a = Round(x) b = Div(x, a) c = IsInf<detect_negative=0>(b) y = Where(c, x, row)",
    "last peak": """r = Round(x) a = ArgMax<axis=2, select_last_index=1>(r) b = Cast<to=1>(a)
        h = Hardmax(r) y = Add(b, h)""",
    "scatter by value": "v, i = TopK<axis=2>(x, three) n = Neg(v) y = ScatterElements<axis=2>(x, i, n)",
    "scattered sums": 'a = GatherND(x, places) y = ScatterND<reduction="add">(x, places, a)',
    "norm with statistics": "a, m, i = LayerNormalization(x, row) y = Sum(a, m, i)",
    "sum over nothing": "y = ReduceSum<noop_with_empty_axes=1>(x, none)",
    "by definition": "a = MeanVarianceNormalization(x) y = Shrink<lambd=0.3, bias=0.1>(a)",
}
# Images and volumes, which the file takes and gives with channels last.
WINDOWED = {
    "dilated": "y = Conv<pads=[2,0,1,3], dilations=[2,1], strides=[1,2], group=2>(x, grouped, gains)",
    "transposed": "y = ConvTranspose<strides=[2,3], pads=[1,0,0,1]>(x, square, gains)",
    "average": "a = AveragePool<kernel_shape=[3,2], pads=[2,0,0,1]>(x) y = MaxPool<kernel_shape=[2,2]>(a)",
    "overhanging average": "y = AveragePool<kernel_shape=[3,3], strides=[2,2], ceil_mode=1, count_include_pad=1>(x)",
    "dilated pools": "a = MaxPool<kernel_shape=[2,2], dilations=[2,3]>(x) y = LpPool<kernel_shape=[2,2]>(a)",
    "unpool": """a, i = MaxPool<kernel_shape=[2,2], strides=[2,2]>(x)
        y = MaxUnpool<kernel_shape=[2,2], strides=[2,2]>(a, i)""",
    "fold": "a = Reshape(x, patches) y = Col2Im<pads=[1,0,0,1]>(a, area, patch)",
    "warp": "y = GridSample(x, grid)",
    "warp by the data": 'g = Reshape(x, pairs) y = GridSample<padding_mode="border", align_corners=1>(x, g)',
    "warp to the nearest": 'y = GridSample<mode="nearest", padding_mode="reflection">(x, grid)',
    "volume": """a = Reshape(x, volume) b = Conv<pads=[1,1,1,1,1,1]>(a, cube)
        c = Conv<group=2, pads=[1,0,1,1,0,0]>(b, thin) d = MaxPool<kernel_shape=[2,1,2], strides=[1,1,2]>(c)
        e = AveragePool<kernel_shape=[1,2,2], pads=[0,1,0,0,0,1]>(d) y = Flatten(e)""",
}
CONSTANTS = {
    "zero": 0.0,
    "two": 2.0,
    "one": 1,
    "four": 4,
    "three": [3],
    "last": [-1],
    "planes": [2, 3],
    "second": [1],
    "pair": [-1.0, 3.0],
    "row": np.linspace(0.5, 2, 8),
    "gains": np.linspace(1, 2, 4),
    "window": np.hanning(16),
    "sides": [0, 0, 1, 2, 0, 1, 2, 0],
    "crop": [0, 0, -1, 1, 0, 0, 1, -2],
    "picks": [-1, 0, 3],
    "repeats": [1, 2, 1, 2],
    "places": [[[0, 1], [0, -1]]],
    "signal": [24, 8],
    "scales": [1.0, 1.5],
    "sound": [1, 192, 1],
    "volume": [1, 2, 4, 4, 6],
    "steps": [6, 4, 8],
    "none": np.zeros(0, np.int64),
    "patches": [1, 8, 24],
    "area": [4, 6],
    "patch": [2, 2],
    "pairs": [1, 8, 12, 2],
    "grid": normal(1, 5, 3, 2),
    **{f"into{gates}": weights(gates - 2, 3 * gates, 8, fan_in=8) for gates in (3, 4)},
    **{f"back{gates}": weights(gates - 2, 3 * gates, 3, fan_in=3) for gates in (3, 4)},
    **{f"bias{gates}": weights(gates - 2, 6 * gates, fan_in=4) for gates in (3, 4)},
    "grouped": weights(4, 2, 3, 3),
    "square": weights(4, 4, 3, 3),
    "cube": weights(2, 2, 3, 3, 3),
    "thin": weights(4, 1, 3, 2, 2),
}
DATA = normal(3, 4, 6, 8)


OLD_ORACLES = {"overhanging average": needs_runtime(21, "to leave the overhang out of an average")}


@pytest.mark.parametrize("name", [pytest.param(name, marks=OLD_ORACLES.get(name, ())) for name in PLAIN | WINDOWED])
def test_float_operators_compute_what_onnx_runtime_does(name):
    body = (PLAIN | WINDOWED)[name]
    used = {key: value for key, value in CONSTANTS.items() if key in body.replace(",", " ").replace(")", " ").split()}
    model = build(f"(float[1,4,6,8] x) => (y) {{ {body} }}", opset=21, ir_version=10, **used)
    content = tflite_bytes(bittrue.quantize(model, target="litert", weights="float", activations="float"))
    turned = litert(content).get_input_details()[0]["shape"].tolist() != [1, 4, 6, 8]
    (actual,), (wanted,) = on_litert(content, [DATA.transpose(0, 2, 3, 1) if turned else DATA]), outputs(model, DATA)
    assert sqnr(wanted, actual if actual.shape == wanted.shape else np.moveaxis(actual, -1, 1)) > 80


def unusual_cnn():
    return build(
        """(float[N,3,8,8] x) => (float[N,4] y) {
            [wave] s = Sinh(x) a = Conv(s, w0) r = Relu(a) b = Conv(r, w1) [last] c = Conv(b, w2)
            f = Flatten(c) [tail] y = Atan(f)
        }""",
        w0=weights(8, 3, 3, 3),
        w1=weights(8, 8, 3, 3),
        w2=weights(4, 8, 4, 4),
    )


def test_an_operator_without_an_integer_kernel_stays_float_and_is_named():
    data = normal(24, 3, 8, 8) / 2  # at full size, rounding Sinh's heavy-tailed output alone would leave under 29 dB
    result = bittrue.quantize(model := unusual_cnn(), data, target="litert", effort="fast")
    content, summary = tflite_bytes(result), result.summary
    assert sqnr(outputs(model, data)[0], real_outputs(content, [data.transpose(0, 2, 3, 1)])[0]) > 32
    assert summary.left_in_float["no integer kernel for Sinh"] == ["wave"]
    assert (summary.kernels.integer_layers, summary.kernels.conversions) == (3, 2)
    assert any("0% of its multiply-accumulates" in warning for warning in summary.warnings)


@pytest.mark.parametrize("options", [{"target": "litert", "integer_only": True}, {"target": "tflite-micro"}])
def test_a_refusal_lists_every_operator_and_a_cut_that_works(options):
    with pytest.raises(bittrue.InputError, match=r"Sinh .at wave., Atan .at tail.. .* --start-at s --stop-at f, or"):
        bittrue.quantize(unusual_cnn(), normal(8, 3, 8, 8), **options)
    cut = bittrue.quantize(unusual_cnn(), normal(16, 3, 8, 8), effort="fast", start_at="s", stop_at=["f"], **options)
    assert (list(cut.summary.outputs), cut.summary.kernels.float) == (["f"], {})
    assert cut.summary.outputs["f"].sqnr_db > 28


@pytest.mark.parametrize("target", ["tflite-micro", "ethos-u"])
def test_litert_stands_in_for_float_operators_that_the_target_did_not_run(target):
    data = normal(24, 3, 8, 8)
    result = bittrue.quantize(model := unusual_cnn(), data, eval=data, target=target, integer_only=False, effort="fast")
    measured = sqnr(outputs(model, data)[0], real_outputs(tflite_bytes(result), [data.transpose(0, 2, 3, 1)])[0])
    assert (result.summary.verified_by, result.summary.runtime[:6]) == ("estimate", "LiteRT")
    assert result.summary.outputs["y"].sqnr_db == pytest.approx(measured, abs=0.2)
    assert any("no kernel for ATAN2" in one for one in result.summary.warnings) == (target == "tflite-micro")


@pytest.mark.parametrize(
    ("target", "stored"),
    [("litert", np.arange(8).reshape(1, 8)), ("litert", normal(1, 8)), ("tflite-micro", normal(1, 8))],
)
@pytest.mark.parametrize("writer", ["", "Neg", "Cast<to=1>"])
def test_an_output_may_be_a_constant(target, stored, writer, tmp_path):
    tail, constants = (f"anchors = {writer}(stored)", {"stored": stored}) if writer else ("", {"anchors": stored})
    model = build(f"(float[N,9] x) => (y, anchors) {{ y = MatMul(x, w) {tail} }}", w=weights(9, 8), **constants)
    result = bittrue.quantize(model, data := normal(24, 9), target=target)
    y, anchors = real_outputs(content := tflite_bytes(result), [data])
    assert sqnr(data @ weights(9, 8), y) > 30
    assert sqnr(np.repeat(-stored if writer == "Neg" else stored, 24, axis=0), anchors) > 40
    result.save(tmp_path / "run.bittrue")
    assert tflite_bytes(bittrue.load(tmp_path / "run.bittrue")) == content


def test_a_cast_to_another_type_is_not_taken_for_a_copy():
    model = build("(float[1,9] x) => (y, int32[1,9] z) { y = MatMul(x, w) z = Cast<to=6>(x) }", w=weights(9, 8))
    with pytest.raises(bittrue.InputError, match=r"'z' only repeats or casts an input"):
        bittrue.quantize(model, normal(24, 9), target="litert")


@needs_compiler
def test_the_c_writes_a_constant_output(tmp_path):
    model = build("(float[1,9] x) => (y, z) { y = MatMul(x, w) }", w=weights(9, 8), z=(stored := normal(1, 8)))
    bittrue.quantize(model, normal(24, 9), target="tflite-micro", effort="fast").export(source := tmp_path / "model.c")
    (_, codes), edges = as_c(source, [np.zeros((1, 9), np.int8)]), header_values(source)
    assert sqnr(stored, (codes - edges["OUTPUT1_ZERO_POINT"]) * edges["OUTPUT1_SCALE"]) > 40


def test_what_tflite_lacks_altogether_is_refused_with_its_cut():
    model = build("(float[1,9] x) => (y) { a = MatMul(x, w) y = Unique(a) }", w=weights(9, 9))
    with pytest.raises(bittrue.InputError, match=r"no kernel for Unique .* --stop-at a, or"):
        bittrue.quantize(model, normal(8, 9), target="litert")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"stop_at": "aa"}, "no tensor 'aa' to cut at. Did you mean 'a'"),
        ({"start_at": "t", "stop_at": "a"}, "No output of the cut model depends on 't'"),
        ({"input_type": "uint8"}, "--input-type is for TFLite and C"),
        ({"target": "pow2", "integer_only": False}, "no float kernels"),
        ({"target": "litert", "output_type": "int4"}, "device.output_type is 'int4'"),
        ({"target": "tflite-micro", "max_flash": "a lot"}, "'a lot' is not a size"),
    ],
)
def test_wrong_options_are_named(options, message):
    with pytest.raises(bittrue.InputError, match=message):
        bittrue.quantize(small_cnn(), normal(8, 3, 8, 8), **options)


def test_a_skipped_layer_stays_float_through_a_run_file(tmp_path):
    data = normal(16, 3, 8, 8)
    result = bittrue.quantize(small_cnn(), data, target="litert", effort="fast", skip="head")
    result.save(tmp_path / "run.bittrue")
    assert tflite_bytes(bittrue.load(tmp_path / "run.bittrue")) == (content := tflite_bytes(result))
    assert tflite_kinds(content)[-2:] in (["DEQUANTIZE", "FULLY_CONNECTED"], ["RESHAPE", "FULLY_CONNECTED"])
    assert sqnr(outputs(small_cnn(), data)[0], real_outputs(content, [data.transpose(0, 2, 3, 1)])[0]) > 30


def test_a_sigmoid_that_uses_little_of_its_fixed_range_falls_back_to_float():
    model = build(
        "(float[1,12] x) => (y) { a = Gemm(x, w, low) s = Sigmoid(a) y = Reciprocal(s) }",
        w=weights(12, 6) / 4,
        low=np.full(6, -6.0),
    )
    content = tflite_bytes(bittrue.quantize(model, data := normal(48, 12), target="litert"))
    assert sqnr(outputs(model, data)[0], real_outputs(content, [data])[0]) > 30


@pytest.mark.parametrize(("target", "kind"), [("litert", np.float32), ("tflite-micro", np.int16)])
def test_scores_survive_beside_pixel_boxes(target, kind):
    model = build(
        "(float[1,12] x) => (y) { b = MatMul(x, w) l = MatMul(x, v) s = Sigmoid(l) y = Concat<axis=1>(b, s) }",
        w=100 * weights(12, 4),
        v=weights(12, 4, seed=1),
    )
    content = tflite_bytes(bittrue.quantize(model, data := normal(40, 12), target=target, effort="fast"))
    assert litert(content).get_output_details()[0]["dtype"] == kind
    assert sqnr(outputs(model, data)[0][:, 4:], real_outputs(content, [data])[0][:, 4:]) > 30


@pytest.mark.parametrize(("form", "least_db", "most_bytes"), [("int8", 33, 30_000), ("int4", 15, 22_000)])
def test_dynamic_ranges_need_no_samples_and_four_bits_come_in_blocks(form, least_db, most_bytes):
    model = build(
        """(int64[1,6] ids) => (float[1,6,64] y) {
            e = Gather(table, ids) n = LayerNormalization(e, gain) a = MatMul(n, up) g = Gelu(a) y = MatMul(g, down)
        }""",
        opset=21,
        ir_version=10,
        table=weights(50, 64),
        gain=np.ones(64),
        up=weights(64, 128),
        down=weights(128, 64),
    )
    ids = np.random.default_rng(0).integers(0, 50, (8, 6))
    result = bittrue.quantize(model, target="litert", activations="dynamic", weights=form, eval=ids)
    content = tflite_bytes(result)
    assert sqnr(outputs(model, ids)[0], on_litert(content, [ids])[0]) > least_db
    assert (len(content) < most_bytes, result.summary.kernels.integer_layers) == (True, 2)
    assert result.summary.size.integer_weight_share > 0.99
    tensors = schema.ModelT.InitFromPackedBuf(content, 0).subgraphs[0].tensors
    blocks = [one.quantization.details.blockSize for one in tensors if one.type == schema.TensorType.INT4]
    assert blocks == ([32, 32] if form == "int4" else [])
