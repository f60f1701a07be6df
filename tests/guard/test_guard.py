"""The guard, and users' own steps under it."""

from dataclasses import replace

import numpy as np
import pytest
from support import build, exported, formats, needs_runtime, normal, outputs, small_cnn, weights, worst_sqnr

import bittrue
from bittrue import InputError
from bittrue._fitting.plan import fit_plan
from bittrue._fitting.plan_edits import with_qparams
from bittrue._graph.canonical.form import canonicalize
from bittrue._graph.patterns.watched_tensors import smooth_outputs
from bittrue._guard.guard import _gains_by_stretch
from bittrue._pipeline import efforts
from bittrue._readers.models import read_model
from bittrue._steps import registry

DATA = normal(64, 3, 8, 8)


def with_steps(*steps, recipe=None, data=DATA, **options):
    return bittrue.quantize(small_cnn(), data, effort="fast", steps=steps, recipe=recipe, **options)


def idle(draft):
    pass


def vandal(draft):
    for layer in draft.layers:
        draft.set_weights(layer, -draft.weights(layer))
        draft.set_bias(layer, draft.bias(layer) + 1)
    draft.set_range(draft.tensors[0], -0.1, 0.1)


def test_a_harmful_step_leaves_the_same_bytes_as_no_step():
    harmed, untouched = with_steps(vandal), with_steps(idle)
    (stage,) = harmed.summary.stages
    assert (stage.name, stage.kept) == ("vandal", False)
    assert stage.error_after > 100 * stage.error_before
    assert exported(harmed) == exported(untouched)
    assert "rolled back" in str(harmed.summary)
    assert untouched.summary.stages[0].error_after is None


def test_a_helpful_step_is_kept_and_the_next_starts_from_it():
    def widen(draft):
        before = draft.error()
        draft.set_range("x", -4, 4)
        assert draft.range("x") == pytest.approx((-4, 4), abs=0.02)
        assert draft.error() < before

    clipping = {"rule": [{"name": "stem", "activations": {"range": "percentile", "percentile": 90}}]}
    result = with_steps(widen, idle, recipe=clipping)
    first, second = result.summary.stages
    assert first.kept
    assert second.error_before == first.error_after
    assert formats(result)["x"]["scale"] == pytest.approx(8 / 255)
    assert formats(result)["b0"]["scale"] == pytest.approx(np.multiply(formats(result)["w0"]["scale"], 8 / 255))
    fresh = normal(30, 3, 8, 8, seed=1)
    plain = exported(with_steps(idle, recipe=clipping))
    assert worst_sqnr(small_cnn(), exported(result), fresh) > worst_sqnr(small_cnn(), plain, fresh) + 1


def test_a_tie_is_rolled_back_and_the_tolerance_moves_the_bar():
    def rewrite(draft):
        draft.set_weights("head", draft.weights("head"))

    (tie,) = with_steps(rewrite).summary.stages
    assert (tie.error_after, tie.kept) == (tie.error_before, False)
    assert with_steps(rewrite, recipe={"guard": {"tolerance": 0.9}}).summary.stages[0].kept
    strict = bittrue.quantize(small_cnn(), DATA, recipe={"guard": {"tolerance": 100}})
    assert not any(stage.kept for stage in strict.summary.stages)


def test_the_error_is_the_mean_noise_signal_ratio_on_the_real_runtime():
    few = DATA[:10]  # too few to hold any out, so the guard's samples are known
    result = with_steps(idle, data=few)
    wanted, actual = outputs(small_cnn(), few)[0], outputs(exported(result), few)[0]
    ratio = np.mean(np.square(actual - wanted).sum(axis=1) / np.square(wanted).sum(axis=1))
    assert result.summary.stages[0].error_before == pytest.approx(ratio, rel=1e-3)
    assert result.summary.samples.guard == 0


def test_the_three_uses_of_samples_do_not_overlap():
    samples = with_steps(idle).summary.samples
    assert (samples.calibration, samples.guard, samples.verification) == (48, 8, 8)


def test_nothing_is_fitted_to_eval_samples():
    written = [
        exported(bittrue.quantize(small_cnn(), DATA, eval=normal(9, 3, 8, 8, seed=seed) * seed, activations="int8"))
        for seed in (1, 9)
    ]
    assert written[0] == written[1]


def test_a_watched_tensor_replaces_the_outputs():
    def harm_the_head(draft):
        draft.set_bias("head", draft.bias("head") + 5)

    (stage,) = with_steps(harm_the_head, recipe={"guard": {"watch": "residual"}}).summary.stages
    assert stage.error_after == stage.error_before > 0
    with pytest.raises(InputError, match="Did you mean 'residual'"):
        with_steps(idle, recipe={"guard": {"watch": "residul"}})


def test_weights_that_a_user_sets_keep_the_pair_bound():
    seen = {}

    def flatten(draft):
        draft.set_weights("head", np.ones((128, 5)))
        seen["values"] = draft.weights("head", quantized=True)

    result = with_steps(flatten, recipe={"guard": {"tolerance": 1e-12}})
    assert seen["values"] == pytest.approx(1)
    assert formats(result)["w2"]["scale"] == pytest.approx([1 / 64] * 5)


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (lambda draft: draft.weights("haed"), "Did you mean 'head'"),
        (lambda draft: draft.set_weights("head", np.ones(3)), "Expected 128x5 values"),
        (lambda draft: draft.set_bias("head", [np.nan] * 5), "finite"),
        (lambda draft: draft.set_range("x", 1, -1), "the lower first"),
        (lambda draft: draft.range("w0"), "no activation 'w0'"),
        ("rounding", "list of functions"),
    ],
)
def test_a_faulty_step_is_explained(step, message):
    with pytest.raises(InputError, match=message):
        with_steps(step)


@pytest.mark.parametrize(
    ("effort", "steps", "names"),
    [
        ("fast", {}, []),
        ("standard", {}, ["outliers", "equalization", "care", "clipping", "rounding", "bias_correction"]),
        ("fast", {"rounding": {"damping": 0.1}, "ssd": True, "bias_correction": True}, ["ssd", "rounding"]),
        ("fast", {"bias_correction": {"measured": True}}, ["bias_correction"]),
        (
            "standard",
            {"care": False, "outliers": False, "bias_correction": False},
            ["equalization", "clipping", "rounding"],
        ),
    ],
)
def test_a_recipe_switches_steps(effort, steps, names):
    summary = bittrue.quantize(small_cnn(), DATA, effort=effort, recipe={"steps": steps}).summary
    assert [stage.name for stage in summary.stages] == names


PICKING = """(float[N,16] x) => (int64[N,1] best, float[N,1] kept, float[N,8] plain) {
    scores = Gemm(x, w) best = ArgMax<axis=1>(scores) boxes = Gemm(x, w) kept = GatherElements<axis=1>(boxes, best)
    shape = Shape(scores) plain = Reshape(boxes, shape)
}"""


def test_picked_outputs_are_judged_by_what_they_are_picked_from():
    model = build(PICKING, w=weights(16, 8))
    assert set(smooth_outputs(canonicalize(read_model(model).model))) == {"scores", "boxes", "plain"}
    summary = bittrue.quantize(model, normal(200, 16)).summary
    assert 0 < summary.stages[0].error_before < 1e-3
    assert not summary.left_in_float


@pytest.mark.parametrize("finer", [True, False])
def test_equalization_that_only_burdens_the_weights_gets_a_second_chance(finer, monkeypatch):
    model = build("(float[N,64] x) => (float[N,32] y) { y = Gemm(x, w) }", w=weights(64, 32))
    data = normal(200, 64)

    def with_coarse_input(state, factor):
        qparams = state.plan.specs["x"].fitted
        return with_qparams(state, "x", replace(qparams, scale=qparams.scale * np.float32(factor)))

    def equalize(state, context):
        """Adds noise that rounding afresh removes, and changes the input's."""
        state = with_coarse_input(state, 0.5 if finer else 1.1)
        spec = state.plan.specs["w"]
        jitter = np.random.default_rng(0).integers(-1, 2, spec.codes.shape)
        return replace(
            state,
            plan=state.plan.with_specs({"w": replace(spec, codes=np.int8((spec.codes + jitter).clip(-127, 127)))}),
        )

    monkeypatch.setattr(efforts, "fit_plan", lambda state, context: with_coarse_input(fit_plan(state, context), 2))
    steps = [replace(step, run=equalize) if step.name == "equalization" else step for step in registry.STEPS]
    monkeypatch.setattr(registry, "STEPS", steps)
    stages = {stage.name: stage for stage in bittrue.quantize(model, data).summary.stages}
    assert not stages["equalization"].kept
    assert ("equalized_rounding" in stages) == finer
    if finer:
        assert stages["equalized_rounding"].error_after < 0.6 * stages["equalization"].error_before
        assert stages["rounding"].error_after is None


def test_one_burst_in_a_stream_does_not_outweigh_the_other_stretches():
    """Three stretches gain 10 dB each, and the fourth loses 7 dB, which raises the mean noise."""
    before, after = np.ones(8), np.repeat([0.1, 0.1, 0.1, 5], 2)
    assert after.mean() > before.mean()
    assert _gains_by_stretch(before, after, [2] * 4)
    assert not _gains_by_stretch(after, before, [2] * 4)
    assert not _gains_by_stretch(before, before, [2] * 4)
    assert not _gains_by_stretch(before, after, [8])


@needs_runtime(23)
def test_max_is_standard_where_training_does_harm(monkeypatch):
    pytest.importorskip("torch")
    from bittrue._steps.reconstruction import block_training

    def spoil(state, context):
        return with_qparams(state, "x", replace(state.plan.specs["x"].fitted, scale=np.asarray(0.5, np.float32)))

    monkeypatch.setattr(block_training, "reconstruct_blocks", spoil)
    standard, most = (bittrue.quantize(small_cnn(), DATA, weights="int4", effort=one) for one in ("standard", "max"))
    assert (most.summary.stages[-1].name, most.summary.stages[-1].kept) == ("reconstruction", False)
    assert exported(most) == exported(standard)
