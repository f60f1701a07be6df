"""Compensated rounding and measured bias correction."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import (
    build,
    exported,
    needs_runtime,
    normal,
    outputs,
    quantized,
    require_runtime,
    session,
    sqnr,
    weights,
    worst_sqnr,
)

import bittrue
from bittrue._fitting import layer_rounding
from bittrue._fitting.calibration import covariances
from bittrue._numerics.compensation import refit_to_inputs, round_at_best_scale, round_compensated
from bittrue._numerics.formats import Format
from bittrue._steps import rounding

LIMITS = np.full((1, 1), -127), np.full((1, 1), 127)


def test_the_error_of_one_weight_moves_onto_its_twin():
    """Both inputs are always equal, so only the sum counts: 0.8 is nearer to 1 than to 0."""
    codes = round_compensated(np.full((1, 1, 2), 0.4), np.ones((1, 2, 2), np.float32), *LIMITS, Format(), 0.01)
    assert sorted(codes.ravel()) == [0, 1]


def test_inputs_without_correlation_or_with_a_broken_covariance_round_to_nearest(rng):
    steps = rng.uniform(-50, 50, (1, 3, 40))
    for covariance in (np.eye(40), np.zeros((40, 40)), np.full((40, 40), np.nan), 1 - 2 * np.eye(40)):
        codes = round_compensated(steps, np.float32(covariance[None]), *LIMITS, Format(), 0.01)
        assert np.array_equal(codes, np.rint(steps))


@given(st.integers(0, 1000), st.integers(2, 70))
def test_the_pair_bound_holds_at_its_edge(seed, inputs):
    rng = np.random.default_rng(seed)
    steps = rng.choice([-1, 1], (1, 4, 1)) * (64 + rng.uniform(-0.6, 0.6, (1, 4, inputs)))
    patches = np.float32(rng.normal(size=(100, inputs)) + 3 * rng.normal(size=(100, 1)))
    codes = round_compensated(steps, (patches.T @ patches)[None], *LIMITS, Format(pair_limit=128), 0.01)
    assert np.abs(codes[..., : inputs // 2 * 2].reshape(-1, 2).sum(axis=1)).max() <= 128


def test_few_weights_find_the_scale_that_holds_them_exactly():
    """At their own scale they round to 4, -2 and 1, which no scale brings back to 3 : -2 : 1."""
    steps, ends = 1.2 * np.float32([[[3, -2, 1]]]), (np.full((1, 1), -8), np.full((1, 1), 7))
    codes = round_at_best_scale(steps, np.eye(3, dtype=np.float32)[None], *ends, Format(4), 0.01)
    assert codes.ravel().tolist() == [3, -2, 1]


@needs_runtime(23)
def test_depthwise_kernels_gain_by_their_choice_of_scale(monkeypatch):
    """On smooth inputs the sum of the weights counts most, and one scale holds it only to a whole step."""
    model = build("(float[N,32,8,8] x) => (float[N,32,6,6] y) { y = Conv<group=32>(x, w) }", w=weights(32, 1, 3, 3))
    data, fresh = (smooth(200, 32, 8, 8, seed=seed) for seed in range(2))

    def decibels():
        written = exported(bittrue.quantize(model, data, weights="int4", activations="float"))
        return sqnr(*(session(one).run(None, {"x": np.float32(fresh)})[0] for one in (model, written)))

    searched = decibels()
    monkeypatch.setattr(layer_rounding, "_FEW_INPUTS", 0)
    assert searched > decibels() + 1.5


def smooth(count, *shape, seed=0):
    """Strongly correlated, as real activations are."""
    return normal(count, *shape, seed=seed) / 8 + 2 * np.tanh(normal(count, *[1] * len(shape), seed=seed))


@pytest.mark.parametrize(
    ("operator", "shape", "kernel"),
    [
        ("Conv<pads=[1,1,1,1], strides=[2,1]>", (6, 7, 7), (8, 6, 3, 3)),
        ("Conv<group=2, dilations=[2]>", (10, 12), (8, 5, 3)),
        ("Conv<group=8>", (8, 7, 7), (8, 1, 3, 3)),
        ("Conv", (200, 5, 5), (8, 200, 2, 2)),
        ("Conv", (24, 3, 3), (8, 24, 1, 1)),
        ("ConvTranspose<group=2, strides=[2,2]>", (16, 4, 4), (16, 3, 3, 3)),
        ("Gemm<transB=1>", (32,), (8, 32)),
        ("MatMul", (5, 32), (32, 8)),
    ],
)
@pytest.mark.parametrize("activations", ["int8", "float"])
def test_compensation_beats_nearest_rounding(operator, shape, kernel, activations):
    if activations == "int8" or "Conv" in operator:  # the others are stored in blocks
        require_runtime(23)
    sizes, results = ",".join(map(str, shape)), ",".join("?" * len(shape))
    model = build(f"(float[N,{sizes}] x) => (float[N,{results}] y) {{ y = {operator}(x, w) }}", w=weights(*kernel))

    def decibels(enabled):
        recipe = {"steps": {"rounding": enabled}}
        written = quantized(model, smooth(120, *shape), weights="int4", activations=activations, recipe=recipe)
        return worst_sqnr(model, written, smooth(20, *shape, seed=1))

    assert decibels(True) > decibels(False) + 4


@pytest.mark.parametrize("channels", [3, 16, 150])
def test_rounded_weights_do_not_saturate_the_real_kernel(channels):
    kernel = 1 + weights(8, channels, 3, 3, fan_in=1) / 300
    model = build(f"(float[N,{channels},5,5] x) => (float[N,8,3,3] y) {{ y = Conv(x, w) }}", w=kernel)
    data = smooth(60, channels, 5, 5).clip(0, 1)
    written = quantized(model, data, recipe={"steps": {"rounding": True}, "guard": {"tolerance": 0.01}})
    assert sqnr(outputs(written, data, optimize=False)[0], outputs(written, data)[0]) > 55


def test_measured_correction_removes_the_mean_error_that_clipping_leaves():
    model = build(
        """(float[N,8,16,16] x) => (float[N,8] y) {
            a = Conv(x, w) r = Relu(a) p = GlobalAveragePool(r) f = Flatten(p) y = Gemm(f, positive)
        }""",
        w=weights(8, 8, 1, 1),
        positive=np.abs(weights(8, 8, seed=1)),
    )
    fresh = normal(200, 8, 16, 16, seed=1)

    def mean_error(measured):
        recipe = {
            "steps": {"bias_correction": {"measured": measured}},
            "activations": {"range": "percentile", "percentile": 98},
        }
        written = quantized(model, normal(200, 8, 16, 16), recipe=recipe)
        return np.abs((outputs(written, fresh)[0] - outputs(model, fresh)[0]).mean(axis=0)).mean()

    assert mean_error(True) < mean_error(False) / 4


def test_weights_are_refitted_to_inputs_that_arrive_weakened_and_mixed(rng):
    exact, steps = rng.normal(size=(500, 2)), np.array([[[3.0, -1.0]]])
    real = exact @ np.array([[0.5, 0.0], [0.25, 1.0]])
    found = refit_to_inputs(steps, (real.T @ real)[None], (real.T @ (exact - real))[None], 1e-9)
    assert found.ravel() == pytest.approx([6, -2.5], abs=1e-4)  # 6 (x / 2 + y / 4) - 2.5 y = 3 x - y


@needs_runtime(23)
def test_the_positions_of_one_picture_do_not_count_as_independent(monkeypatch):
    """Each picture shows one thing all over, so 40 of them tell little about how 96 channels go together."""
    model = build("(float[N,96,4,4] x) => (float[N,32,4,4] y) { y = Conv(x, w) }", w=weights(32, 96, 1, 1))
    data, fresh = (normal(count, 96, 1, 1) + normal(count, 96, 4, 4) / 8 for count in (40, 200))
    options = {"weights": "int4", "recipe": {"steps": {"rounding": True}, "guard": {"tolerance": 0.01}}}

    damped = worst_sqnr(model, quantized(model, data, **options), fresh)
    monkeypatch.setattr(covariances, "_ALIKE_POSITIONS", 1)
    assert damped > worst_sqnr(model, quantized(model, data, **options), fresh) + 1


@needs_runtime(23)
def test_a_refitted_layer_cancels_the_mean_error_of_its_inputs():
    """Clipping lowers every input of the second layer, whose weights are all positive."""
    model = build(
        "(float[N,8,8,8] x) => (float[N,4,8,8] y) { a = Conv(x, w0) r = Relu(a) y = Conv(r, w1) }",
        w0=weights(16, 8, 1, 1),
        w1=np.abs(weights(4, 16, 1, 1)),
    )
    recipe = {
        "steps": {"rounding": True},
        "rule": [{"op": "Relu", "activations": {"range": "percentile", "percentile": 90}}],
    }
    written, fresh = quantized(model, normal(100, 8, 8, 8), weights="int4", recipe=recipe), normal(100, 8, 8, 8, seed=1)
    errors = outputs(written, fresh)[0] - outputs(model, fresh)[0]
    assert np.abs(errors.mean(axis=(0, 2, 3))).max() < 0.05 * errors.std()


def test_a_few_huge_tokens_do_not_decide_the_rounding_for_all():
    model = build("(float[N,16,64] x) => (float[N,16,32] y) { y = MatMul(x, w) }", w=weights(64, 32))
    mixing = normal(64, 64) * np.geomspace(1, 0.01, 64, dtype=np.float32)[:, None]
    data, fresh = normal(40, 16, 64) @ mixing, normal(10, 16, 64, seed=1) @ mixing
    data[:, 0] = 100 * normal(40, 64)
    options = {"weights": "int4", "activations": "float", "effort": "fast"}
    nearest, compensated = (
        sqnr(
            outputs(model, fresh)[0],
            outputs(exported(bittrue.quantize(model, data, recipe=recipe, **options)), fresh)[0],
        )
        for recipe in ({}, {"steps": {"rounding": True}})
    )
    assert compensated > nearest + 4


@needs_runtime(23)
def test_a_token_layer_makes_up_for_the_error_of_the_residual_stream():
    text = """(float[N,T,64] x) => (float[N,T,64] y) {
        [first] stream = MatMul(x, a) signs = Tanh(stream)
        [second] branch = MatMul(signs, b) y = Add(stream, branch)
    }"""
    model = build(text, a=weights(64, 64), b=weights(64, 64, seed=1) / 3)
    steps = {"smoothing": False, "equalization": False, "care": False, "mixed_widths": False}
    rules = [{"name": "first", "weights": {"format": "int2"}}]

    def decibels():
        recipe = {"steps": steps, "rule": rules}
        result = bittrue.quantize(model, normal(64, 50, 64), weights="int6", activations="float", recipe=recipe)
        return sqnr(outputs(model, fresh := normal(8, 50, 64, seed=3))[0], outputs(exported(result), fresh)[0])

    with_residual = decibels()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(rounding, "residual_streams", lambda *_: {})
        assert with_residual > decibels() + 0.5
