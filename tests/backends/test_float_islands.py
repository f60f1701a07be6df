"""Operators without an integer kernel, in forms that have one; and the speed of a default run."""

import numpy as np
import pytest
from support import build, exported, kernels, normal, outputs, sqnr, weights

import bittrue
from bittrue._backends.onnxruntime.profile import profile
from bittrue._backends.onnxruntime.rewrites.islands import without_float_islands
from bittrue._graph.canonical.form import canonicalize
from bittrue._graph.core import serial
from bittrue._plan.recipe import Recipe
from bittrue._readers.models import read_model

X = normal(24, 16, 8, 8)
RAMP = np.linspace(0.5, 2, 16, dtype=np.float32)
ISLANDS = {
    "convex prelu": ("b = PRelu(a, s)", {"s": (RAMP - 1).reshape(-1, 1, 1)}),
    "steep prelu": ("b = PRelu(a, s)", {"s": RAMP.reshape(-1, 1, 1)}),
    "plain prelu": ("b = PRelu(a, s)", {"s": np.float32([0.25])}),
    "batch norm": ("r = Relu(a) b = BatchNormalization(r, s, t, t, s)", {"s": RAMP, "t": 1 - RAMP}),
    "shuffle": (
        "r = Relu(a) p = Reshape(r, s) q = Transpose<perm=[0,2,1,3,4]>(p) b = Reshape(q, t)",
        {"s": [1, 2, 8, 8, 8], "t": [1, 16, 8, 8]},
    ),
}


def with_island(name):
    text, constants = ISLANDS[name]
    body = f"a = Conv<group=2>(x, w0, b0) [island] {text} y = Conv(b, w1)"
    layers = {"w0": weights(16, 8, 1, 1), "b0": RAMP / 4, "w1": weights(16, 16, 1, 1, seed=1)}
    return build(f"(float[1,16,8,8] x) => (float[1,16,8,8] y) {{ {body} }}", **layers, **constants)


@pytest.mark.parametrize("name", ISLANDS)
def test_an_island_keeps_its_function_and_runs_in_integer(name):
    model = with_island(name)
    rewritten = without_float_islands(canonicalize(read_model(model).model), Recipe(), 8)
    assert sqnr(outputs(model, X)[0], outputs(serial.to_bytes(rewritten), X)[0]) > 100
    result = bittrue.quantize(model, X)
    assert (result.summary.kernels.float, result.summary.kernels.conversions) == ({}, 2)
    assert kernels(exported(result))["Transpose"] == 2
    assert sqnr(outputs(model, X)[0], outputs(exported(result), X)[0]) > 30


def test_a_skipped_island_stays_as_it_is():
    assert bittrue.quantize(with_island("steep prelu"), X, skip="island").summary.kernels.float == {"PRelu": 1}


@pytest.mark.parametrize("shape", [(16,), (16, 8, 8)])
def test_an_old_batch_norm_that_is_not_spatial_is_taken(shape):
    gain = np.abs(normal(*shape)) + 0.5
    text = (
        "(float[1,16,8,8] x) => (float[1,16,8,8] y) { a = Conv(x, w) y = BatchNormalization<spatial=0>(a, g, g, g, g) }"
    )
    model, spread = build(text, opset=8, w=(w := weights(16, 16, 1, 1)), g=gain), gain.reshape(16, *shape[1:] or (1, 1))
    wanted = (np.einsum("oi,nihw->nohw", w[..., 0, 0], X) - spread) * spread / np.sqrt(spread + 1e-5) + spread
    assert sqnr(wanted, outputs(exported(bittrue.quantize(model, X, effort="fast")), X)[0]) > 30


def pictures(channels, groups):
    """Over a millisecond of convolutions."""
    layers = " ".join(f"t{at + 1} = Conv<group={groups}, pads=[1,1,1,1]>(t{at}, w)" for at in range(3))
    text = f"(float[1,{channels},160,160] t0) => (float[1,{channels},160,160] t3) {{ {layers} }}"
    return build(text, w=weights(channels, channels // groups, 3, 3)), normal(8, channels, 160, 160)


def test_a_profile_counts_multiplications():
    model, data = pictures(32, 1)
    calls = profile(read_model(model).model, {"t0": data[:1]}, runs=2)
    assert sum(call.macs for call in calls) == 3 * 160 * 160 * 32 * 32 * 9


def test_the_default_keeps_activations_float_where_integer_kernels_are_slower():
    model, data = pictures(24, 24)  # no multiple of 16, and nothing beside them to pad
    summary = bittrue.quantize(model, data, effort="fast").summary
    assert (summary.activations, summary.kernels.integer_layers, summary.size.integer_weight_share) == ("float", 0, 1)
    assert any("give --activations int8" in warning for warning in summary.warnings)
    asked = bittrue.quantize(model, data, effort="fast", activations="int8").summary
    assert asked.kernels.integer_layers == 3
    assert sum(asked.speed.integer_shares.values()) + sum(asked.speed.float_shares.values()) == pytest.approx(1)
    assert {"QuantizeLinear", "DequantizeLinear"} <= asked.speed.float_shares.keys()


@pytest.mark.parametrize(("has_dot_product", "activations"), [(True, "int8"), (False, "float")])
def test_on_litert_that_depends_on_the_instructions_of_the_cpu(has_dot_product, activations, monkeypatch):
    monkeypatch.setattr("bittrue._backends.cost_model.has_dot_product", lambda: has_dot_product)
    model, data = pictures(16, 1)
    assert bittrue.quantize(model, data, effort="fast", target="litert").summary.activations == activations
    assert (
        bittrue.quantize(model, data, effort="fast", target="litert", integer_only=True).summary.activations == "int8"
    )


def test_long_names_are_not_most_of_a_small_file(monkeypatch):
    layers = " ".join(f"[{'block' * 20}{at}] {'t' * 100}{at + 1} = Conv({'t' * 100}{at}, w{at})" for at in range(40))
    text = f"(float[1,16,8,8] {'t' * 100}0) => (float[1,16,8,8] {'t' * 100}40) {{ {layers} }}"
    turns = {f"w{at}": np.linalg.qr(weights(16, 16, seed=at))[0].reshape(16, 16, 1, 1) for at in range(40)}
    result = bittrue.quantize(model := build(text, **turns), X, effort="fast", activations="int8")
    assert len(bittrue.compare(model, exported(result), X[:4]).to_dict()["layers"]) == 40
    monkeypatch.setattr("bittrue._backends.onnxruntime.backend.shorten_names", lambda _: None)
    assert result.summary.size.quantized_bytes < 0.7 * exported(result).ByteSize()
