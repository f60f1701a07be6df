"""SiLU, hard-swish and their kin: equalized, cut to what they can tell apart, and run on integer kernels."""

import numpy as np
import onnx_ir as ir
import pytest
from support import build, exported, kernels, normal, outputs, sqnr, weights, worst_sqnr

import bittrue
from bittrue._fitting.calibration import collector
from bittrue._numerics.formats import Format
from bittrue._numerics.ranges import constant_qparams

SPELLINGS = {
    "SiLU": "g = Sigmoid(a) m = Mul(a, g)",
    "SiLU times one": "u = Mul(a, one) g = Sigmoid(u) m = Mul(a, g)",
    "HardSwish": "m = HardSwish(a)",
    "HardSigmoid": "g = HardSigmoid<alpha=0.16666667, beta=0.5>(a) m = Mul(g, a)",
    "divided last": "s = Add(a, three) g = Clip(s, zero, six) p = Mul(a, g) m = Div(p, six)",
    "divided first": "s = Add(three, a) c = Clip(s, zero, six) g = Div(c, six) m = Mul(a, g)",
    "with a gain and an offset": "h = HardSwish(a) p = Mul(h, three) m = Add(p, small)",
}
NUMBERS = {"zero": 0.0, "small": 0.1, "one": 1.0, "three": 3.0, "six": 6.0}
UNEVEN = np.geomspace(20, 0.2, 16)
DATA, FRESH = normal(64, 4, 6, 6), normal(16, 4, 6, 6, seed=1)
PLAIN = {"effort": "fast", "activations": "int8"}
EQUALIZED = PLAIN | {"recipe": {"steps": {"equalization": True}}}


def network(activation, sizes=1.0, shift=0.0, padding=0):
    sizes = np.broadcast_to(sizes, 16)
    return build(
        f"""(float[1,4,6,6] x) => (float[1,8,?,?] y) {{
            a = Conv(x, w, b) {activation} y = Conv<pads={[padding] * 4}>(m, v)
        }}""",
        opset=20,
        ir_version=9,
        w=weights(16, 4, 3, 3) * sizes[:, None, None, None],
        b=weights(16) * sizes + shift,
        v=weights(8, 16, 3, 3) / sizes[:, None, None],
        **{name: value for name, value in NUMBERS.items() if name in activation},
    )


def written_sqnr(model, result):
    wanted = outputs(model, FRESH, optimize=False)[0]
    if result.summary.target == "onnxruntime":
        return sqnr(wanted, outputs(exported(result), FRESH)[0])
    return result.summary.outputs["y"].sqnr_db


def lowest(result, tensor):
    return float(result._state.plan.specs[tensor].fitted.bounds()[0])


@pytest.mark.parametrize("padding", [0, 1])
@pytest.mark.parametrize("activation", SPELLINGS.values(), ids=SPELLINGS)
def test_every_spelling_runs_without_conversions_between_its_layers(activation, padding):
    model = network(activation, 2.0, padding=padding)
    result = bittrue.quantize(model, DATA, effort="fast")
    assert sqnr(outputs(model, FRESH)[0], outputs(ir.to_proto(result._state.model), FRESH)[0]) > 100
    found = kernels(exported(result))
    assert (found["QuantizeLinear"], found["DequantizeLinear"], found["QLinearMul"]) == (1, 1, 1)
    assert worst_sqnr(model, exported(result), FRESH) > 30


def test_a_hard_sigmoid_stays_right_where_its_quantizer_does_not_saturate_at_zero():
    model = network(SPELLINGS["HardSwish"], 3.0)
    result = bittrue.quantize(model, DATA, effort="fast", recipe={"activations": {"symmetric": True}})
    assert worst_sqnr(model, exported(result), FRESH) > 25


@pytest.mark.parametrize("target", ["onnxruntime", "tflite-micro", "pow2"])
@pytest.mark.parametrize("name", ["SiLU", "HardSwish"])
def test_uneven_channels_are_evened_out_in_one_pass(name, target, monkeypatch):
    model, passes, collect = network(SPELLINGS[name], UNEVEN), [], collector.collect_into
    options = {"target": target, "activations": "int8"}
    plain = bittrue.quantize(model, DATA, effort="fast", **options)
    monkeypatch.setattr(collector, "collect_into", lambda *arguments: passes.append(1) or collect(*arguments))
    equalized = bittrue.quantize(model, DATA, **EQUALIZED | options)
    assert sqnr(outputs(model, FRESH)[0], outputs(ir.to_proto(equalized._state.model), FRESH)[0]) > 100
    assert written_sqnr(model, equalized) > written_sqnr(model, plain) + 10
    assert (equalized.summary.kernels.integer_layers, equalized.summary.kernels.layers) == (2, 2)
    assert len(passes) == 1


def test_an_offset_after_an_equalized_gate_is_scaled_too():
    model = network(SPELLINGS["with a gain and an offset"], UNEVEN, padding=1)
    plain, equalized = bittrue.quantize(model, DATA, **PLAIN), bittrue.quantize(model, DATA, **EQUALIZED)
    assert written_sqnr(model, equalized) > written_sqnr(model, plain) + 10
    assert kernels(exported(equalized))["DequantizeLinear"] == 1


def test_channels_are_evened_out_across_a_split_and_a_join():
    model = build(
        """(float[1,4,6,6] x) => (float[1,8,4,4] y) {
            a = Conv(x, w) r = Relu(a) p, q = Split<axis=1>(r) c = Conv(q, u) j = Concat<axis=1>(c, p) y = Conv(j, v)
        }""",
        w=weights(16, 4, 3, 3) * UNEVEN[:, None, None, None],
        u=weights(8, 8, 1, 1) / UNEVEN[8:, None, None],
        v=weights(8, 16, 1, 1) / np.r_[np.ones(8), UNEVEN[:8]][:, None, None],
    )
    plain, equalized = bittrue.quantize(model, DATA, **PLAIN), bittrue.quantize(model, DATA, **EQUALIZED)
    assert written_sqnr(model, equalized) > written_sqnr(model, plain) + 8
    assert kernels(exported(equalized)) == kernels(exported(plain))


@pytest.mark.parametrize(
    ("activation", "floor"),
    [(SPELLINGS["SiLU"], -6.93), (SPELLINGS["HardSwish"], -3), ("m = Gelu(a)", -3.72), ("m = Mish(a)", -6.93)],
)
def test_no_codes_are_spent_under_an_activations_floor(activation, floor):
    model = network(activation, 8.0, shift=-10)
    cut = bittrue.quantize(model, DATA, effort="fast", recipe={"steps": {"bias_correction": {"measured": True}}})
    whole = bittrue.quantize(model, DATA, effort="fast", recipe={"activations": {"range": "minmax"}})
    assert floor - 0.4 < lowest(cut, "a") < floor
    assert lowest(whole, "a") < -30
    assert written_sqnr(model, cut) > 30
    # Bias correction must not take the values that were cut for an error.
    (stage,) = cut.summary.stages
    assert stage.error_after < 1.3 * stage.error_before


@pytest.mark.parametrize("activation", ["g = Sigmoid(a) m = Log(g)", "g = Sigmoid(a) s = Mul(a, g) m = Add(s, a)"])
def test_a_range_stays_whole_for_a_reader_that_needs_it(activation):
    assert lowest(bittrue.quantize(network(activation, 4.0), DATA, **PLAIN), "a") < -12


def test_factors_that_are_whole_steps_are_held_exactly():
    factors = np.array([3, 7, 50, 101], np.float32) / 113
    qparams = constant_qparams(factors, Format(8, signed=False, symmetric=False))
    assert qparams.dequantize(qparams.quantize(factors)) == pytest.approx(factors, rel=1e-6)


def test_what_an_exponential_reads_has_room_for_larger_values():
    text = "(float[1,4,6,6] x) => (float[1,?,?,?] y) { a = Conv(x, w) t = Transpose<perm=[0,2,3,1]>(a) y = Exp(t) }"
    model = build(text, w=weights(4, 4, 3, 3))
    seen = np.log(outputs(model, DATA)[0])
    top = bittrue.quantize(model, DATA, eval=FRESH, effort="fast")._state.plan.specs["a"].fitted.bounds()[1]
    assert top > seen.max() + 0.15 * np.ptp(seen)


def test_the_layers_that_compute_an_exponent_have_room_too():
    model = build(
        "(float[1,4,6,6] x) => (float[1,4,6,6] y) { a = Conv(x, w) r = Relu(a) b = Conv(r, v) y = Exp(b) }",
        w=weights(8, 4, 1, 1),
        v=np.abs(weights(4, 8, 1, 1)),
    )
    loudest = DATA[[outputs(model, DATA)[0].max(axis=(1, 2, 3)).argmax()]] * np.float32(1.3)
    written = exported(bittrue.quantize(model, DATA, eval=FRESH, effort="fast"))
    assert outputs(written, loudest)[0].max() == pytest.approx(outputs(model, loudest)[0].max(), rel=0.1)


def test_the_runtime_quantizes_nothing_in_front_of_a_pooling_that_gives_indices():
    model = build(
        """(float[1,4,6,6] x) => (float[1,4,3,3] y, int64[1,4,3,3] at) {
            t = Tanh(x) p, at = MaxPool<kernel_shape=[2,2], strides=[2,2]>(t) y = Conv(p, w)
        }""",
        w=weights(4, 4, 1, 1),
    )
    written = exported(bittrue.quantize(model, DATA, effort="fast"))
    assert np.array_equal(outputs(written, DATA * 2)[1], outputs(model, DATA * 2)[1])


def test_adding_a_number_moves_only_the_zero_point():
    model = network("h = HardSwish(a) m = Add(h, one)", 2.0, padding=1)
    result = bittrue.quantize(model, DATA, effort="fast")
    before, after = (result._state.plan.specs[name].fitted for name in "hm")
    codes = np.arange(256, dtype=np.uint8)
    assert after.dequantize(codes) == pytest.approx(before.dequantize(codes) + 1, abs=1e-5)


def test_a_sensitive_first_activation_goes_float_whole_and_without_its_factors():
    model = network(SPELLINGS["SiLU"], UNEVEN)
    result = bittrue.quantize(
        model, DATA, effort="fast", recipe={"steps": {"equalization": True, "care": {"sqnr": 60}}}
    )
    assert [stage.kept for stage in result.summary.stages] == [True, True]
    assert {"a", "g", "m"} <= result._state.plan.fallbacks.keys()
    assert [node.op_type for node in result._state.model.graph] == ["Conv", "Sigmoid", "Mul", "Conv"]
    assert sqnr(outputs(model, FRESH)[0], outputs(ir.to_proto(result._state.model), FRESH)[0]) > 100


@pytest.mark.parametrize("activation", [SPELLINGS["SiLU"], SPELLINGS["HardSwish"]])
@pytest.mark.parametrize(("sizes", "options"), [(6.0, {"effort": "fast"}), (UNEVEN, EQUALIZED)], ids=["even", "uneven"])
def test_compare_does_not_count_a_cut_range_as_error(activation, sizes, options):
    model = network(activation, sizes)
    result = bittrue.quantize(model, DATA, **options)
    for candidate in (result, exported(result)):
        layers = bittrue.compare(model, candidate, DATA)["layers"]
        assert min(layer["sqnr_db"] for layer in layers) > 22
        assert max(layer["clipped"] for layer in layers) < 0.02


def test_errors_where_a_silu_is_flat_do_not_shift_the_bias(rng):
    """The input's range ends at -4, so a fifth of the values are off by 2.5, which the SiLU all but cuts off."""
    text = "(float[N,8] x) => (float[N,8] y) { h = Gemm(x, w) g = Sigmoid(h) a = Mul(h, g) y = Gemm(a, w) }"
    data = rng.choice(np.float32([-6.5, -4, 1, 2, 2]), (256, 8))
    recipe = {
        "activations": {"range": "percentile", "percentile": 75},
        "steps": {"bias_correction": {"measured": True}},
    }
    (stage,) = bittrue.quantize(build(text, w=np.eye(8)), data, effort="fast", recipe=recipe).summary.stages
    assert stage.error_after < stage.error_before < 0.01
