"""Equalization must leave the float function alone, whatever lies between the layers, and must lower the error."""

import numpy as np
import onnx_ir as ir
import pytest
from support import build, exported, kernels, normal, outputs, sqnr, weights, worst_sqnr

import bittrue
from bittrue._graph.canonical.form import canonicalize
from bittrue._graph.core.editing import Editor
from bittrue._graph.patterns.coupled_channels import find_equalization_groups
from bittrue._readers.models import read_model
from bittrue._steps.equalization.rescaling import rescale
from bittrue._steps.equalization.ssd import candidate_factors

UNEVEN = np.geomspace(1, 1 / 300, 8)
CONSTANTS = {
    "w": weights(8, 4, 3, 3) * UNEVEN[:, None, None, None] * 4,
    "b": weights(8) * UNEVEN,
    "point": weights(8, 8, 1, 1) / UNEVEN[:, None, None],
    "grouped": weights(4, 4, 1, 1) / np.repeat(UNEVEN.reshape(2, 4), 2, axis=0)[..., None, None],
    "depth": weights(8, 1, 3, 3) / UNEVEN[:, None, None, None],
    "up": weights(8, 3, 2, 2) / UNEVEN[:, None, None, None],
    "dense": weights(32, 5) / np.repeat(UNEVEN, 4)[:, None],
    "dense_t": weights(5, 8) / UNEVEN,
    "first_up": weights(4, 4, 2, 2) * UNEVEN[::2, None, None],
    "square": weights(8, 8, 1, 1),
    "slope": np.linspace(0.1, 0.4, 8).reshape(8, 1, 1),
    "wide": weights(4, 16, 1, 1),
    "one": [1],
    "third": [3],
    "seven": [7],
    "three": 3.0,
    "zero": 0.0,
    "six": 6.0,
}
START = "a = Conv(x, w, b) "
PAIRS = {
    "groups": START + "r = Relu(a) y = Conv<group=2>(r, grouped)",
    "depthwise": START + "r = PRelu(a, slope) y = Conv<group=8>(r, depth)",
    "transposed reader": START + "r = LeakyRelu(a) y = ConvTranspose<group=2>(r, up)",
    "flattened into a Gemm": START
    + "p = MaxPool<kernel_shape=[2,2], strides=[2,2]>(a) f = Flatten(p) y = Gemm(f, dense)",
    "pooled into a transposed Gemm": START + "p = GlobalAveragePool(a) f = Flatten(p) y = Gemm<transB=1>(f, dense_t)",
    "several readers with one weight": START + "r = Relu(a) c = Conv(r, point) d = Conv(r, point) y = Add(c, d)",
    "capped": START + "r = Clip(a, zero, six) y = Conv(r, point)",
}
OTHERS = {
    "transposed writer": "a = ConvTranspose<group=1>(x, first_up) r = Relu(a) y = Conv(r, first_up)",
    "shared weight": START + "c = Conv(a, square) r = Relu(c) y = Conv(r, square)",
    "residual": START + "c = Conv(a, square) s = Add(a, c) r = Relu(s) y = Conv(r, point)",
    "a reader that does not commute": START + "c = Conv(a, point) t = Tanh(a) y = Add(c, t)",
    "gated": START + "p = GlobalAveragePool(a) c = Conv(p, point) g = Sigmoid(c) m = Mul(a, g) y = Conv(m, point)",
    "swish": START + "g = Sigmoid(a) m = Mul(a, g) y = Conv(m, point)",
    "hard swish": START + "m = HardSwish(a) y = Conv(m, point)",
    "spelt-out hard swish": START + "s = Add(a, three) g = Clip(s, zero, six) m = Mul(g, a) y = Conv(m, point)",
    "joined with itself": START + "r = Relu(a) j = Concat<axis=1>(r, a) y = Conv(j, wide)",
    "joined with an input": START + "t = Tanh(a) j = Concat<axis=1>(t, a) y = Conv(j, wide)",
    "halves added": START + "p, q = Split<axis=1>(a) s = Add(p, q) j = Concat<axis=-3>(s, q) y = Conv(j, point)",
    "sliced": START + "p = Slice(a, one, seven, one) q = Slice(a, one, third, one) j = Concat<axis=1>(q, p) "
    "y = Conv(j, point)",
    "joined along another axis": START + "c = Conv(a, point) j = Concat<axis=2>(c, a) y = Conv(j, point)",
    "an output in between": "y = Conv(x, w, b) r = Relu(y) z = Conv(r, point)",
}


def model_of(body):
    shape = "float[N,?]" if "Gemm" in body else "float[N,?,?,?]"
    results = f"{shape} y, {shape} z" if " z =" in body else f"{shape} y"
    used = {name: value for name, value in CONSTANTS.items() if f" {name})" in body or f" {name}," in body}
    return build(f"(float[N,4,6,6] x) => ({results}) {{ {body} }}", **used)


@pytest.mark.parametrize("body", (PAIRS | OTHERS).values(), ids=PAIRS | OTHERS)
@pytest.mark.parametrize("crosses", [False, True])
def test_any_factors_leave_the_float_outputs_alone(body, crosses, rng):
    model, data = model_of(body), normal(6, 4, 6, 6) * 3
    graph = canonicalize(read_model(model).model)
    editor, groups = Editor(graph), find_equalization_groups(graph, crosses=lambda _: crosses)
    assert any(group.sources and group.sinks for group in groups) or not crosses
    for group in groups:
        rescale(editor, group, np.exp(rng.normal(size=group.channels)))
    assert min(map(sqnr, outputs(model, data, False), outputs(ir.to_proto(graph), data, False))) > 100


@pytest.mark.parametrize("step", ["equalization", "ssd"])
@pytest.mark.parametrize("granularity", ["channel", "tensor"])
@pytest.mark.parametrize("body", PAIRS.values(), ids=PAIRS)
def test_uneven_channels_are_evened_out(body, granularity, step):
    model, fresh = model_of(body), normal(20, 4, 6, 6, seed=1)

    def run(enabled):
        recipe = {"steps": {step: enabled}, "weights": {"granularity": granularity}}
        return bittrue.quantize(model, normal(100, 4, 6, 6), effort="fast", recipe=recipe)

    plain, equalized = run(False), run(True)
    assert sqnr(outputs(model, fresh)[0], outputs(ir.to_proto(equalized._state.model), fresh)[0]) > 100
    gain = worst_sqnr(model, exported(equalized), fresh) - worst_sqnr(model, exported(plain), fresh)
    assert gain > (10 if step == "equalization" else 4)
    assert equalized.summary.kernels.integer_layers == equalized.summary.kernels.layers or "ConvTranspose" in body


def test_a_cap_that_is_reached_survives_at_no_cost():
    model, data = model_of(PAIRS["capped"]), normal(100, 4, 6, 6) * 3
    result = bittrue.quantize(model, data)
    assert result.summary.stages[1].kept
    assert worst_sqnr(model, exported(result), normal(20, 4, 6, 6, seed=1) * 3) > 25
    assert not {"Min", "Clip", "Relu"} & set(kernels(exported(result)))


def test_ssd_leaves_an_even_pair_alone():
    model = build("(float[N,8] x) => (float[N,8] y) { a = Gemm(x, w) r = Relu(a) y = Gemm(r, w) }", w=np.eye(8))
    (stage,) = bittrue.quantize(model, normal(99, 8), effort="fast", recipe={"steps": {"ssd": True}}).summary.stages
    assert stage.error_after is None


def test_the_four_candidates_by_hand():
    found = candidate_factors(np.array([4.0, 1, 3]), np.array([1.0, 4, 3]), np.array([6.0, 4, 1]), 0.5)
    # Floored at half their maxima, the rooms are K = 1, 2, 4/3; N = 2, 1, 4/3; A = 1, 3/2, 2.
    wanted = [[0.5, 2, 1], [1, 1.5, 4 / 3], [1, 2, 2], [1, np.sqrt(1.5 * np.sqrt(2)), np.sqrt(2)]]
    assert np.array(found) == pytest.approx(np.array(wanted))
