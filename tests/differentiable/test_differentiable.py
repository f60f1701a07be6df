"""The PyTorch executor against ONNX Runtime, on ONNX's own node cases; and block reconstruction, which uses it."""

import warnings

import numpy as np
import onnx_ir as ir
import pytest
import torch
from support import (
    build,
    exported,
    needs_runtime,
    normal,
    outputs,
    session,
    small_cnn,
    sqnr,
    stored,
    weights,
    worst_sqnr,
)

import bittrue
from bittrue._differentiable.fake import fake_quantize
from bittrue._differentiable.ops import OPERATORS, attributes_of, call, is_supported
from bittrue._graph.canonical.form import canonicalize
from bittrue._graph.patterns.blocks import cut_blocks
from bittrue._numerics.formats import Format
from bittrue._readers.models import read_model


def test_every_operator_matches_the_runtime_on_the_official_cases():
    from onnx.backend.test.case.node import collect_testcases

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        cases = [case for case in collect_testcases(None) if case.model and len(case.model.graph.node) == 1]
    covered, faults = set(), []
    for case in cases:
        (node,), (arrays, expected) = ir.from_proto(case.model).graph, case.data_sets[0]
        usual = all(
            isinstance(one, np.ndarray | np.generic) and one.dtype.name in ("float32", "int32", "int64", "bool")
            for one in (*arrays, *expected)
        )
        if node.op_type == "LayerNormalization":  # its statistics are optional outputs, and end a block
            node.graph.outputs.clear()
            node.resize_outputs(1)
        if (
            not usual
            or not is_supported(node)
            or case.model.opset_import[0].version
            < {"Split": 18, "And": 7, "Or": 7, "Not": 1, "Range": 11}.get(node.op_type, 13)
        ):
            continue
        feeds = {value.name: np.asarray(array) for value, array in zip(case.model.graph.input, arrays, strict=True)}
        try:
            expected = session(case.model).run(None, feeds)
        except Exception:  # the runtime lags behind the standard, and the case has its own answer
            expected = list(expected)
        if not all(np.size(one) for one in feeds.values()):
            continue
        covered.add(node.op_type)
        try:
            found = call(
                node.op_type, [value and torch.tensor(feeds[value.name]) for value in node.inputs], attributes_of(node)
            )
            for ours, theirs in zip(found, expected[: len(node.outputs)], strict=True):
                np.testing.assert_allclose(ours.numpy(), theirs, rtol=1e-3, atol=1e-5, strict=True)
        except Exception as error:
            faults.append((case.name, str(error)[:90]))
    assert not faults, faults
    assert set(OPERATORS) - covered <= {"Cast"}


def test_gradients_of_a_quantizer_by_hand():
    x, scale = torch.tensor([-9.0, 0.3, 1.4, 9.0], requires_grad=True), torch.tensor(0.5, requires_grad=True)
    result = fake_quantize(x, scale, 0, Format(4))
    result.sum().backward()
    assert result.tolist() == [-4, 0.5, 1.5, 3.5]
    assert x.grad.tolist() == [0, 1, 1, 0]
    assert scale.grad == pytest.approx(-8 + (1 - 0.6) + (3 - 2.8) + 7)


def test_blocks_end_where_branches_rejoin_and_at_an_operator_without_a_gradient():
    model = build(
        """(float[N,8] x) => (float[N,8] y) {
            [a] a = Gemm(x, w) [r] r = Relu(a) [b] b = Gemm(r, w) [c] c = Gemm(b, w) [s] s = Add(c, r)
            [d] d = Gemm(s, w) [odd] e = Atan(d) [f] y = Gemm(e, w)
        }""",
        w=weights(8, 8),
    )
    blocks = cut_blocks(canonicalize(read_model(model).model).graph, 2, is_supported)
    assert [[node.name for node in block.nodes] for block in blocks] == [
        ["a", "r", "b", "c", "s"],
        ["d"],
        ["odd"],
        ["f"],
    ]
    summary = bittrue.quantize(
        model, normal(60, 8), effort="max", recipe={"steps": {"reconstruction": {"steps": 5}}}
    ).summary
    assert summary.stages[-1].name == "reconstruction"


def reconstructed(model, data, steps=200, **options):
    recipe = {"steps": {"reconstruction": {"steps": steps} if steps else False}}
    return bittrue.quantize(model, data, effort="fast", recipe=recipe, **options)


def correlated(count, seed):
    return normal(count, 3, 8, 8, seed=seed) / 3 + normal(count, 3, 1, 1, seed=seed)


@pytest.mark.parametrize(
    "options", [{"weights": "int3"}, {"weights": "int4", "activations": "int4"}, {"weights": "int3", "target": "pow2"}]
)
@needs_runtime(23)
def test_reconstruction_beats_nearest_rounding(options):
    plain, trained = (
        reconstructed(small_cnn(), correlated(300, 0), steps, eval=correlated(100, 1), **options) for steps in (0, 200)
    )
    assert trained.summary.outputs["y"].sqnr_db > plain.summary.outputs["y"].sqnr_db + 1
    assert "target" not in options or all(np.frexp(row["scale"])[0] == 0.5 for row in trained.formats())


def test_the_pair_bound_survives_training():
    model = build(
        "(float[N,16,5,5] x) => (float[N,8,3,3] y) { y = Conv(x, w) }", w=1 + weights(8, 16, 3, 3, fan_in=1) / 300
    )
    result = reconstructed(model, normal(60, 16, 5, 5).clip(0, 1), 100)
    assert (
        np.abs(stored(exported(result))["w_q"].astype(int).transpose(0, 2, 3, 1).reshape(-1, 2).sum(axis=1)).max()
        <= 128
    )


def test_a_block_that_training_harms_is_rolled_back(monkeypatch):
    monkeypatch.setattr("bittrue._differentiable.training._SCALE_RATE", 3.0)
    plain, harmed = (reconstructed(small_cnn(), correlated(60, 0), steps) for steps in (0, 10))
    assert harmed.summary.stages[0].error_after is None
    assert (
        worst_sqnr(small_cnn(), exported(harmed), correlated(20, 1))
        > worst_sqnr(small_cnn(), exported(plain), correlated(20, 1)) - 3
    )


def test_a_time_budget_ends_the_training_and_a_missing_device_is_refused():
    assert reconstructed(small_cnn(), correlated(60, 0), 10**9, time_budget=0.5).summary.stages
    with pytest.raises(bittrue.InputError, match="cannot use the device 'abacus'"):
        reconstructed(small_cnn(), correlated(60, 0), device="abacus")


@needs_runtime(23)
def test_samples_of_unequal_length_train_too():
    model = build(
        "(float[1,T,8] x) => (float[1,T,8] y) { a = MatMul(x, w) r = Relu(a) y = MatMul(r, w) }", w=weights(8, 8)
    )
    data = [normal(1, 3 + seed % 3, 8, seed=seed) / 4 + 1 for seed in range(60)]
    fresh = normal(20, 4, 8) / 4 + 1
    plain, trained = (exported(reconstructed(model, data, steps, weights="int3")) for steps in (0, 200))
    assert sqnr(outputs(model, fresh)[0], outputs(trained, fresh)[0]) > sqnr(
        outputs(model, fresh)[0], outputs(plain, fresh)[0]
    )
