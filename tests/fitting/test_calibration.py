"""The collector, and statistics that are derived without running the model."""

import numpy as np
import pytest
from support import build, normal, small_cnn, stored, weights

import bittrue
from bittrue._fitting.calibration import subsamples
from bittrue._fitting.calibration.collector import Request, collect_statistics
from bittrue._fitting.calibration.saturation import Saturation
from bittrue._graph.canonical.form import canonicalize
from bittrue._graph.patterns.coupled_channels import channel_axes, find_equalization_groups
from bittrue._graph.patterns.layers import all_layers
from bittrue._pipeline.inputs.opening import open_inputs
from bittrue._steps.equalization.statistics import rescale_with_statistics
from bittrue._support.process.progress import Progress


def open_ended():
    """Its groups have an open source, an open sink, a cap, a depthwise sink and a flattened tensor."""
    return build(
        """(float[N,4,40,40] x) => (float[N,6,40,40] side, float[N,3] y) {
            a = Conv(x, w0, b0) side = Clip(a, low, high) c = Conv<group=6, strides=[20,20]>(side, w1, b1)
            d = Relu(c) e = Flatten(d) y = Gemm(e, w2)
        }""",
        w0=weights(6, 4, 1, 1),
        b0=weights(6),
        w1=weights(6, 1, 3, 3),
        b1=weights(6),
        w2=weights(24, 3),
        low=0.0,
        high=0.5,
    )


def collected(model, samples):
    request = Request([*channel_axes(model)], [one.name for one in all_layers(model)], moments=True, rescalable=True)
    return collect_statistics(model, request, samples, Progress())


def opened(model, data):
    inputs = open_inputs(model, data, None, {})
    return canonicalize(inputs.source.model), inputs.data


def equalized(model, statistics):
    rng = np.random.default_rng(0)
    factors = {group: rng.uniform(0.2, 5, group.channels) for group in find_equalization_groups(model)}
    return rescale_with_statistics(model, factors, statistics)[1]


@pytest.mark.parametrize(("make", "shape"), [(small_cnn, (3, 8, 8)), (open_ended, (4, 40, 40))])
def test_rescaled_statistics_are_those_of_running_the_rescaled_model(make, shape):
    model, samples = opened(make(), normal(20, *shape))
    before = collected(model, samples)
    derived, actual = equalized(model, before), collected(model, samples)
    assert len(derived.tensors) >= len(before.tensors)
    shared = derived.tensors.keys() & actual.tensors.keys()
    assert len(shared) >= len(before.tensors) - 1
    for name in shared:
        ours, theirs = derived.tensors[name], actual.tensors[name]
        assert ours.high == pytest.approx(theirs.high, rel=1e-3, abs=1e-5)
        assert ours.extremes == pytest.approx(theirs.extremes, rel=1e-3, abs=1e-5)
        assert derived.moments[name].value == pytest.approx(actual.moments[name].value, rel=1e-3, abs=1e-5)
        assert ours.histogram.exponent == theirs.histogram.exponent
        moved = np.abs(np.cumsum(ours.histogram.counts) - np.cumsum(theirs.histogram.counts)).max()
        assert moved <= 0.01 * theirs.histogram.counts.sum()
    for name, patch in actual.patches.items():
        assert derived.patches[name].value == pytest.approx(patch.value, rel=1e-3, abs=1e-5)


def test_nothing_is_derived_from_values_that_did_not_fit_on_disk(monkeypatch):
    monkeypatch.setattr(subsamples, "_MOST_BYTES", 50_000)
    model, samples = opened(small_cnn(), normal(20, 3, 8, 8))
    before = collected(model, samples)
    assert not before.subsamples
    for name, seen in equalized(model, before).tensors.items():
        assert seen is before.tensors[name]  # outside every group, so still true


def test_a_residual_branch_keeps_the_peaks_that_its_relu_passes(monkeypatch):
    """The branch is mostly far below zero, so its rare peaks are all that the sum's ReLU lets through."""
    model = build(
        """(float[N,8,16,16] x) => (float[N,4,16,16] y) {
            a = Conv(x, w0) b = Conv(a, w1, low) s = Add(a, b) r = Relu(s) y = Conv(r, w2)
        }""",
        w0=weights(8, 8, 1, 1) / 8,
        w1=weights(8, 8, 1, 1) * 8,
        low=np.full(8, -4.0),
        w2=weights(4, 8, 1, 1),
    )
    data = np.float32(np.random.default_rng(0).laplace(size=(400, 8, 16, 16)))
    constants = stored(model)
    branch = np.einsum("oc,nchw->nohw", constants["w1"][..., 0, 0] @ constants["w0"][..., 0, 0], data) - 4

    def clipped_below_and_above():
        low, high = bittrue.quantize(model, data, effort="fast")._state.plan.specs["b"].fitted.bounds()
        return np.count_nonzero(branch < low), np.count_nonzero(branch > high)

    below, above = clipped_below_and_above()
    monkeypatch.setattr(Saturation, "clipping_costs", lambda self, tensor: (1, 1))
    plain_below, plain_above = clipped_below_and_above()
    assert below > plain_below
    assert above < plain_above / 10
