"""Depthwise channels are padded for ONNX Runtime's fast kernel, and no result changes."""

import numpy as np
import pytest
from support import build, exported, kernels, needs_runtime, normal, outputs, weights

import bittrue
from bittrue._backends.onnxruntime import backend

DATA = normal(40, 8, 6, 6)
BETWEEN = {
    "ReLU": "r = Relu(a) b = {depthwise}(r, w1, b1) s = Relu(b)",
    "hard-swish": "r = HardSwish(a) b = {depthwise}(r, w1, b1) s = HardSwish(b)",
    "residual": "r = Relu(a) b = {depthwise}(r, w1, b1) s = Add(b, r)",
    "offsets": "r = Relu(a) t = Add(r, offsets) b = {depthwise}(t, w1, b1) s = Relu(b)",
    "squeeze and excitation": """r = Relu(a) b = {depthwise}(r, w1, b1) p = GlobalAveragePool(b) q = Conv(p, down)
        u = Conv(q, up) g = Sigmoid(u) s = Mul(b, g)""",
    "spatial gate": "r = Relu(a) b = {depthwise}(r, w1, b1) q = Conv(b, across) g = Sigmoid(q) s = Mul(b, g)",
    "softmax": "r = Softmax<axis=1>(a) b = {depthwise}(r, w1, b1) s = Relu(b)",
}


def block(between="ReLU", channels=24, kernel=1, wide=8):
    body = BETWEEN[between].format(depthwise=f"Conv<group={channels}, pads=[1,1,1,1]>")
    optional = {
        "offsets": weights(channels, 1, 1),
        "down": weights(4, channels, 1, 1),
        "up": weights(channels, 4, 1, 1),
        "across": weights(1, channels, 1, 1),
    }
    return build(
        f"(float[N,8,6,6] x) => (float[N,{wide},?,?] y) {{ a = Conv(x, w0, b0) {body} y = Conv(s, w2) }}",
        w0=weights(channels, 8, 1, 1) * np.geomspace(0.1, 3, channels)[:, None, None, None],
        b0=weights(channels),
        w1=weights(channels, 1, 3, 3),
        b1=weights(channels, seed=1),
        w2=weights(wide, channels, kernel, kernel),
        **{name: value for name, value in optional.items() if f"{name})" in body},
    )


def groups(model):
    return {field.i for node in model.graph.node for field in node.attribute if field.name == "group"} - {1}


def padded_and_plain(result, monkeypatch):
    padded = exported(result)
    monkeypatch.setattr(backend, "pad_depthwise_channels", lambda lowered: None)
    return padded, exported(result)


@pytest.mark.parametrize(
    "options",
    [
        {},
        pytest.param({"weights": "int4"}, marks=needs_runtime(23)),
        {"recipe": {"weights": {"granularity": "tensor"}}},
    ],
    ids=str,
)
@pytest.mark.parametrize("between", list(BETWEEN)[:5])
def test_padding_changes_no_bit_and_adds_no_kernel(between, options, monkeypatch):
    padded, plain = padded_and_plain(bittrue.quantize(block(between), DATA, **options), monkeypatch)
    assert (groups(padded), groups(plain)) == ({32}, {24})
    assert kernels(padded) == kernels(plain)
    assert np.array_equal(outputs(padded, DATA)[0], outputs(plain, DATA)[0])


@pytest.mark.parametrize(
    ("model", "channels"),
    [
        (block("spatial gate"), 24),
        (block("softmax"), 24),
        (block(channels=27, kernel=3), 27),
        (block(channels=18, kernel=3, wide=64), 18),
        (block(channels=4), 4),
    ],
    ids=["broadcast", "softmax", "pairs would shift", "costly neighbour", "too few"],
)
def test_channels_stay_where_their_number_matters_or_padding_would_not_pay(model, channels):
    assert groups(exported(bittrue.quantize(model, DATA, effort="fast"))) == {channels}


def test_compare_sees_through_the_padding(monkeypatch):
    files = padded_and_plain(bittrue.quantize(block(), DATA), monkeypatch)
    padded, plain = (bittrue.compare(block(), one, DATA)["layers"] for one in files)
    assert len(padded) == 3
    assert padded == plain
