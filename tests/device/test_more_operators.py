"""Functions, norms, products, padding and recurrent layers: the executor, TFLite Micro and C give the same bits."""

import re

import numpy as np
import onnx
import pytest
from devices import as_c, differing, needs_compiler, on_litert, on_micro, program_of
from operator_cases import executed, trying_codes
from support import build, normal, outputs, sqnr, weights

import bittrue

CONSTANTS = {
    "point": weights(4, 4, 1, 1),
    "four": np.linspace(0.5, 2, 4),
    "six": np.linspace(0.5, 2, 6),
    "tiny": 1e-5,
    "half": 0.5,
    "two": 2.0,
    "three": 3.0,
    "lowest": -3e38,
    "root": -0.5,
    "pads": [0, 0, 2, 1, 0, 0, 1, 3],
    "apart": [1, 3],
    "last": [3],
    "steps": [4, 7, 6],
    "one_head": [1, 1, 6, 28],
    "flat": [1, -1],
    **{f"w{gates}": weights(1, 5 * gates, 6) for gates in (1, 3, 4)},
    **{f"r{gates}": weights(1, 5 * gates, 5) * 2 for gates in (1, 3, 4)},
    **{f"b{gates}": weights(1, 10 * gates) for gates in (3, 4)},
    "w44": weights(2, 20, 6),
    "r44": weights(2, 20, 5) * 2,
    "w33": weights(2, 15, 6),
    "r33": weights(2, 15, 5) * 2,
    "first": normal(1, 7, 5) / 4,
}
POSITIVE = "a = Abs(x) p = Add(a, half) "
SEQUENCE = "s = Reshape(x, steps) {} y = Reshape(h, flat)"
BYTE_ONLY = {
    "elu": "y = Elu(x) z = Elu<alpha=0.4>(x)",
    "gelu": 'y = Gelu(x) z = Gelu<approximate="tanh">(x)',
    "exp and log": "t = Tanh(x) y = Exp(t) z = Log(y)",
    "root and reciprocal": POSITIVE + "y = Sqrt(p) z = Div(x, p)",
    "other functions": "a = Mish(x) b = Softplus(a) y = Sin(b) e = Erf(x) z = Pow(e, three)",
    "log softmax": "y = LogSoftmax(x) a = Conv(x, point) z = LogSoftmax<axis=1>(a)",
}
BODIES = {
    "abs and rsqrt": POSITIVE + "y = Pow(p, root) z = Abs(x)",
    "attention": "t = Transpose<perm=[0,1,3,2]>(x) s = MatMul(x, t) y = MatMul(s, x) "
    "o = Reshape(x, one_head) z = MatMul(x, o)",
    "sum and maximum": "y = ReduceSum<keepdims=0>(x, apart) a = Conv(x, point) z = ReduceMax(a, apart)",
    "reflect and edge": 'y = Pad<mode="reflect">(x, pads) z = Pad<mode="edge">(x, pads)',
    "filled": "p = Pad(x, pads, lowest) y = MaxPool<kernel_shape=[4,4]>(p) t = Tanh(x) z = Pad(t, pads, three)",
    "layer norm": "n = LayerNormalization(x, six, six) y = Conv(n, point)",
    "layer norm spelt out": "m = ReduceMean(x, last) d = Sub(x, m) q = Pow(d, two) v = ReduceMean(q, last) "
    "e = Add(v, tiny) s = Sqrt(e) n = Div(d, s) y = Conv(n, point)",
    "instance and group norm": "n = InstanceNormalization(x, four, four) y = Relu(n) "
    "z = GroupNormalization<num_groups=2>(x, four, four)",
    "l2 norm": "y = LpNormalization<axis=1>(x) n = ReduceL2(x, last) c = Max(n, tiny) z = Div(x, c)",
    "lstm": SEQUENCE.format("h = LSTM<hidden_size=5>(s, w4, r4, b4)"),
    "lstm both ways": SEQUENCE.format('h, z = LSTM<hidden_size=5, direction="bidirectional">(s, w44, r44)'),
    "lstm with state": SEQUENCE.format("h, l, z = LSTM<hidden_size=5>(s, w4, r4, b4, , first, first)"),
    "gru": SEQUENCE.format("h, z = GRU<hidden_size=5, linear_before_reset=1>(s, w3, r3, b3)"),
    "gru both ways": SEQUENCE.format('h = GRU<hidden_size=5, direction="bidirectional">(s, w33, r33)'),
    "rnn": SEQUENCE.format("h = RNN<hidden_size=5>(s, w1, r1)"),
}
MICRO, MICRO16, LITERT = (
    {"target": "tflite-micro"},
    {"target": "tflite-micro", "activations": "int16", "budget_for": "tflite"},
    {"target": "litert"},
)


def model_of(body):
    used = {key: value for key, value in CONSTANTS.items() if re.search(rf"[ (]{key}[,)]", body)}
    results = "float[] y, float[] z" if "z =" in body else "float[] y"
    return onnx.shape_inference.infer_shapes(build(f"(float[1,4,7,6] x) => ({results}) {{ {body} }}", 21, 10, **used))


def quantize(name, **options):
    model, data = model_of((BODIES | BYTE_ONLY)[name]), normal(24, 4, 7, 6) + np.float32(0.3)
    result = bittrue.quantize(model, data, effort="fast", **options)
    found, decibels = bittrue.run(result, data), []
    for port, wanted in zip(program_of(result).outputs, outputs(model, data), strict=True):
        wanted = wanted.reshape(-1, *port.shape).transpose(0, *np.add(port.order, 1))
        decibels.append(sqnr(wanted, port.tensor.qparams.dequantize(found[port.name]).reshape(wanted.shape)))
    return result, min(decibels), trying_codes(program_of(result).inputs[0].tensor, np.random.default_rng(0))


def written(result, path):
    result.export(path)
    return path.read_bytes()


@needs_compiler
@pytest.mark.parametrize("name", BODIES | BYTE_ONLY)
@pytest.mark.usefixtures("builds_own_c")
def test_the_three_forms_agree_and_follow_float(name, tmp_path):
    result, decibels, codes = quantize(name, **MICRO)
    ours = executed(program_of(result), codes)
    assert differing(ours, on_micro(written(result, tmp_path / "model.tflite"), [codes], len(ours))) == 0
    result.export(tmp_path / "model.c")
    assert differing(ours, as_c(tmp_path / "model.c", [codes])) == 0
    assert decibels > 22


@pytest.mark.parametrize("name", [*list(BODIES)[:6], "lstm"])
def test_sixteen_bits_equal_tflite_micro(name, tmp_path):
    result, decibels, codes = quantize(name, **MICRO16)
    ours = executed(program_of(result), codes)
    assert differing(ours, on_micro(written(result, tmp_path / "model.tflite"), [codes], len(ours))) == 0
    assert decibels > 35


@pytest.mark.parametrize("name", ["gelu", "exp and log", "root and reciprocal", "layer norm", "lstm both ways", "gru"])
def test_litert_follows_float_and_keeps_nothing_between_calls(name, tmp_path):
    result, decibels, codes = quantize(name, **LITERT)
    assert decibels > 22
    for found in on_litert(written(result, tmp_path / "model.tflite"), [codes[[-1, -1]]]):
        assert np.array_equal(*np.split(found, 2))


@needs_compiler
@pytest.mark.parametrize("name", ["attention", "layer norm", "lstm"])
@pytest.mark.usefixtures("builds_own_c")
def test_q_formats_have_them_too(name, tmp_path):
    result, decibels, codes = quantize(name, target="pow2", weights="int16", activations="int16")
    result.export(tmp_path / "model.c")
    assert differing(executed(program_of(result), codes), as_c(tmp_path / "model.c", [codes])) == 0
    assert decibels > 35
