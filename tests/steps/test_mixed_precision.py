"""Tensors and samples that 8 bits cannot hold."""

import numpy as np
import pytest
from support import (
    build,
    exported,
    integer_share,
    kernels,
    normal,
    outputs,
    small_cnn,
    sqnr,
    stored,
    weights,
    worst_sqnr,
)

import bittrue


def test_a_logarithmic_front_end_stays_float_and_nothing_else_does():
    model = build(
        """(float[N,32] x) => (float[N,8] y) {
            [bank] m = MatMul(x, filters) o = Add(m, tiny) l = Log(o) a = Gemm(l, w0) r = Relu(a) y = Gemm(r, w1)
        }""",
        filters=np.kron(np.eye(16), [[0.5], [0.5]]),
        tiny=1e-6,
        w0=weights(16, 64),
        w1=weights(64, 8),
    )

    def spectra(seed):
        rng = np.random.default_rng(seed)
        return np.float32(10 ** rng.uniform(-6, 0, (100, 1)) * rng.exponential(size=(100, 32)))

    result = bittrue.quantize(model, spectra(0))
    ((reason, names),) = result.summary.left_in_float.items()
    assert (names, "8 bits cannot hold" in reason) == (["bank"], True)
    written = exported(result)
    assert worst_sqnr(model, written, spectra(1)) > 30
    assert (kernels(written)["QGemm"], integer_share(written)) == (2, 1)
    assert (
        worst_sqnr(model, exported(bittrue.quantize(model, spectra(0), recipe={"steps": {"care": False}})), spectra(1))
        < 15
    )


def test_one_layer_that_writes_boxes_and_scores_keeps_its_scores():
    model = build(
        "(float[N,16,4,4] x) => (float[N,6,4,4] y) { a = Conv(x, w0) r = Relu(a) y = Conv(r, w1) }",
        w0=weights(16, 16, 1, 1),
        w1=weights(6, 16, 1, 1) * np.reshape([200, 200, 200, 200, 0.3, 0.3], (6, 1, 1, 1)),
    )
    written, fresh = exported(bittrue.quantize(model, normal(100, 16, 4, 4))), normal(20, 16, 4, 4, seed=1)
    assert sqnr(outputs(model, fresh)[0][:, 4:], outputs(written, fresh)[0][:, 4:]) > 30
    assert kernels(written)["QLinearConv"] >= 1


def test_outlier_channels_of_a_layer_norm_move_into_the_weights():
    gains = np.where(np.arange(32) < 2, 80.0, 1.0)
    model = build(
        "(float[N,6,32] x) => (float[N,6,16] y) { n = LayerNormalization(x, gain) y = MatMul(n, w) }",
        gain=gains,
        w=weights(32, 16) / gains[:, None],
    )
    result = bittrue.quantize(model, normal(100, 6, 32))
    assert worst_sqnr(model, exported(result), normal(20, 6, 32, seed=1)) > 33
    assert result.summary.kernels.integer_layers == 1


def test_raw_features_that_go_straight_into_a_layer():
    centre, spread = np.float32([1e5, 0.01, 20, 0]), np.float32([500, 0.002, 5, 1])
    first = weights(4, 64) / spread[:, None]
    model = build(
        "(float[N,4] x) => (float[N,64] y) { a = Gemm(x, w0, b0) r = Relu(a) y = Gemm(r, w1) }",
        w0=first,
        b0=-centre @ first,
        w1=weights(64, 64),
    )
    written = exported(bittrue.quantize(model, normal(100, 4) * spread + centre))
    assert worst_sqnr(model, written, normal(30, 4, seed=1) * spread + centre) > 25
    assert integer_share(written) > 0.9


@pytest.mark.parametrize("bad", [[7], [0, 20, 21, 40]])
@pytest.mark.parametrize("seed", range(4))
def test_a_recipe_leaves_bad_samples_out_wherever_the_split_puts_them(bad, seed):
    data = normal(64, 3, 8, 8)
    data[bad[0], 0, 0, 0] = 400
    data[bad[1:]] *= 255
    result = bittrue.quantize(small_cnn(), data, seed=seed, recipe={"steps": {"outliers": True}})
    assert sorted(int(name.split()[1]) for name in result.summary.samples.left_out) == bad
    assert "far beyond" in result.summary.warnings[0]
    assert worst_sqnr(small_cnn(), exported(result), normal(20, 3, 8, 8, seed=1)) > 30
    assert not result.summary.left_in_float


def test_a_glitch_in_a_small_feature_is_seen_after_standardization():
    model = build(
        "(float[N,2] x) => (float[N,8] y) { s = Div(x, spread) y = Gemm(s, w) }", spread=[1e5, 0.01], w=weights(2, 8)
    )
    data = normal(64, 2) * np.float32([1e5, 0.01])
    data[5, 1] = 9
    assert [name.split()[1] for name in bittrue.quantize(model, data).summary.samples.loud] == ["5"]


@pytest.mark.parametrize("loudness", [np.geomspace(0.01, 10, 64), np.tile([1, 1, 30, 1], 16), np.arange(64) % 9 == 0])
def test_loud_samples_that_are_part_of_the_data_stay(loudness):
    data = normal(64, 3, 8, 8) * np.float32(loudness).reshape(-1, 1, 1, 1)
    assert not bittrue.quantize(small_cnn(), data).summary.samples.left_out


def test_eval_samples_are_never_left_out_for_their_loudness():
    evaluation = normal(20, 3, 8, 8, seed=1)
    evaluation[3] *= 100
    samples = bittrue.quantize(small_cnn(), normal(40, 3, 8, 8), eval=evaluation).summary.samples
    assert (samples.verification, samples.left_out) == (20, {})


@pytest.mark.parametrize("effort", ["fast", "standard"])
def test_a_trained_layer_keeps_its_parameters_and_does_not_saturate(effort, rng):
    codes = rng.integers(60, 128, (8, 4, 3, 3)).astype(np.int8)
    model = build(
        """(float[N,4,6,6] x) => (float[N,4,4,4] y) {
            q = QuantizeLinear(x, step, zero) d = DequantizeLinear(q, step, zero)
            k = DequantizeLinear<axis=0>(codes, scales) [trained] a = Conv(d, k) r = Relu(a) y = Conv(r, w)
        }""",
        step=1 / 64,
        zero=np.int8(0),
        codes=codes,
        scales=np.linspace(0.002, 0.004, 8),
        w=weights(4, 8, 1, 1),
    )
    result = bittrue.quantize(model, normal(60, 4, 6, 6), effort=effort)
    written = exported(result)
    assert np.array_equal(stored(written)["codes"], codes)
    assert stored(written)["step"] == 1 / 64
    assert worst_sqnr(model, written, normal(20, 4, 6, 6, seed=1)) > 30
    assert kernels(written)["QLinearConv"] == 2
    assert list(result.summary.left_in_float.values()) == [["trained"]]


def test_extremes_that_do_not_matter_are_clipped():
    """The first feature falls far below the point where the ReLU cuts it off."""
    kernel = weights(16, 16)
    kernel[0], kernel[:, 0], kernel[0, 0] = 0, 0, 1
    model = build(
        "(float[N,16] x) => (float[N,8] y) { a = Gemm(x, w) r = Relu(a) y = Gemm(r, v) }", w=kernel, v=weights(16, 8)
    )

    def samples(count, seed):
        data = normal(count, 16, seed=seed)
        data[::2, 0] = -60
        return data

    def decibels(enabled):
        result = bittrue.quantize(
            model,
            samples(200, 0),
            target="sq8",
            effort="fast",
            eval=samples(50, 1),
            recipe={"steps": {"clipping": enabled}},
        )
        return result.summary.outputs["y"].sqnr_db

    assert decibels(True) > decibels(False) + 10


def test_clipping_does_not_give_up_strong_channels_for_a_weak_one():
    model = build(
        "(float[1,4,6,6] x) => (float[1,4,6,6] y) { c = Conv<group=4>(x, w) y = Mul(c, c) }",
        w=np.reshape([0.6, 1.3, 0.1, 1.0], (4, 1, 1, 1)),
    )
    data = normal(100, 4, 6, 6)
    clipped, plain = (
        bittrue.quantize(model, data, eval=data, target="tflite-micro", recipe={"steps": {"clipping": on}}).summary
        for on in (True, False)
    )
    assert clipped.outputs["y"].sqnr_db > plain.outputs["y"].sqnr_db - 1.5


@pytest.mark.parametrize("seed", range(4))
def test_pooling_indices_are_accurate_whichever_samples_are_held_out(seed):
    """Noise makes a pooling pick another index now and then, which a few samples can miss."""
    model = build(
        """(float[N,3,12,12] x) => (float[N,4,12,12] y) {
            a = Conv<pads=[1,1,1,1]>(x, w0) r = Relu(a) p, at = MaxPool<kernel_shape=[2,2], strides=[2,2]>(r)
            b = Conv<pads=[1,1,1,1]>(p, w1) s = Relu(b) u = MaxUnpool<kernel_shape=[2,2], strides=[2,2]>(s, at)
            y = Conv<pads=[1,1,1,1]>(u, w2)
        }""",
        w0=weights(8, 3, 3, 3),
        w1=weights(8, 8, 3, 3),
        w2=weights(4, 8, 3, 3),
    )
    written = exported(bittrue.quantize(model, normal(48, 3, 12, 12), seed=seed))
    assert worst_sqnr(model, written, normal(100, 3, 12, 12, seed=1)) > 30
    assert integer_share(written) > 0.5


ONLY_MIXED_PRECISION = dict.fromkeys(["outliers", "equalization", "clipping", "rounding", "bias_correction"], False)


def with_a_useless_feature(size, *, stream=False):
    """A model and its samples. The model ignores the first feature, whose size sets the input's scale."""
    ports, end = "(float[N,16] x) => (float[N,8] y)", "y = Gemm(r, w1)"
    if stream:
        ports = "(float[1,16] x, float[1,8] h) => (float[1,8] y, float[1,8] g)"
        end = "b = Gemm(r, w1) k = Mul(h, decay) y = Add(b, k) g = Identity(y)"
    first, data = weights(16, 32), normal(200, 16)
    first[0], data[:, 0] = 0, np.random.default_rng(0).permutation(np.linspace(-size, size, 200))
    constants = {"w0": first, "w1": weights(32, 8)} | ({"decay": 0.1} if stream else {})
    return build(f"{ports} {{ a = Gemm(x, w0) r = Relu(a) {end} }}", **constants), {"x": data}


@pytest.mark.parametrize(("size", "integer_db", "falls_back"), [(38, 19.5, False), (65, 14.7, True)])
def test_on_a_device_only_a_ruined_model_gets_float_operators_unasked(size, integer_db, falls_back):
    result = bittrue.quantize(
        *with_a_useless_feature(size), target="litert", max_drop="10%", recipe={"steps": ONLY_MIXED_PRECISION}
    )
    (stage,) = result.summary.stages
    assert -10 * np.log10(stage.error_before) == pytest.approx(integer_db, abs=1)
    assert stage.kept == bool(result.summary.kernels.float) == falls_back


@pytest.mark.parametrize(("settings", "falls_back"), [({}, True), ({"sqnr": 25}, False)])
def test_a_stream_aims_higher_unless_the_recipe_states_the_goal(settings, falls_back):
    recipe = {"steps": ONLY_MIXED_PRECISION | {"care": settings}}
    result = bittrue.quantize(*with_a_useless_feature(15, stream=True), state={"g": "h"}, recipe=recipe)
    (stage,) = result.summary.stages
    assert 25.5 < -10 * np.log10(stage.error_before) < 28
    assert (result.summary.outputs["y"].sqnr_db > 33) == falls_back


def test_a_first_activation_goes_float_for_less_than_half_of_the_noise():
    """Rotations pass all noise on unchanged, so the SiLU's three tensors cause about 40% of it."""
    rotations = {name: np.linalg.qr(normal(16, 16, seed=seed))[0] for name, seed in (("w", 20), ("v", 0), ("u", 21))}
    model = build(
        """(float[N,16,6,6] x) => (float[N,16,6,6] y) {
            a = Conv(x, w) g = Sigmoid(a) m = Mul(a, g) t = Conv(m, v) y = Conv(t, u)
        }""",
        **{name: matrix[..., None, None] for name, matrix in rotations.items()},
    )
    result = bittrue.quantize(model, normal(48, 16, 6, 6), effort="fast", recipe={"steps": {"care": {"sqnr": 34}}})
    assert set(result._state.plan.fallbacks) == {"a", "g", "m"}
    assert result.summary.outputs["y"].sqnr_db > 33.5
