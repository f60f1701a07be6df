import itertools
from fractions import Fraction
from functools import reduce

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from support import build, session

from bittrue._numerics.formats import Format, QParams, fit_qparams
from bittrue._numerics.metrics import Energy
from bittrue._numerics.pairs import bound_pairs, worst_pair
from bittrue._numerics.ranges import RangeMethod, choose_qparams
from bittrue._numerics.rounding import Rounding, round_values
from bittrue._numerics.statistics import ExactMean, Sketch, TensorStatistics

finite = st.floats(-(2.0**100), 2.0**100, width=32)


@pytest.mark.parametrize(
    ("mode", "expected"),
    [
        ("half-even", [-2, -2, 0, 0, 2, 2, 1, -1, 0]),
        ("half-up", [-2, -1, 0, 1, 2, 3, 1, -1, 0]),
        ("half-down", [-3, -2, -1, 0, 1, 2, 1, -1, 0]),
        ("half-toward-zero", [-2, -1, 0, 0, 1, 2, 1, -1, 0]),
        ("half-away-from-zero", [-3, -2, -1, 1, 2, 3, 1, -1, 0]),
        ("ceiling", [-2, -1, 0, 1, 2, 3, 2, -1, 1]),
    ],
)
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_rounding_modes(mode, expected, dtype):
    just_below_half = np.nextafter(dtype(0.5), dtype(0))
    values = np.array([-2.5, -1.5, -0.5, 0.5, 1.5, 2.5, 1.2, -1.2, just_below_half], dtype)
    assert round_values(values, Rounding(mode)).tolist() == expected


@pytest.mark.parametrize(
    ("form", "low", "high", "scale", "zero_point"),
    [
        (Format(8, signed=False, symmetric=False), -1, 4.1, 0.02, 50),
        (Format(8, symmetric=False), -1, 4.1, 0.02, -78),
        (Format(8, signed=False, symmetric=False), 2, 5.1, 0.02, 0),
        (Format(8), -1.28, 1.0, 0.01, 0),
        (Format(8, narrow=True), -1.27, 1.0, 0.01, 0),
        (Format(8, signed=False), -0.5, 1.27, 0.01, 128),
        (Format(4, power_of_two=True), -1, 2, 0.5, 0),
        (Format(2), -4, 1, 2, 0),
    ],
)
def test_grids_match_worked_values(form, low, high, scale, zero_point):
    qparams = fit_qparams(form, low, high)
    assert qparams.scale == pytest.approx(scale)
    assert qparams.zero_point == zero_point


@given(
    arrays(np.float32, (3, 5), elements=finite),
    st.builds(
        Format,
        st.integers(2, 32),
        *[st.booleans()] * 4,
        st.sampled_from([mode for mode in Rounding if mode is not Rounding.CEILING]),
        st.sampled_from([None, 0, 1]),
    ),
)
def test_a_fitted_grid_holds_its_values_within_half_a_step(values, form):
    qparams = fit_qparams(form, form.reduce(np.minimum, values), form.reduce(np.maximum, values))
    codes = qparams.quantize(values)
    assert (qparams.scale > 0).all()
    assert form.lowest <= codes.min() <= codes.max() <= form.highest
    step = form.spread(qparams.scale, values.shape)
    float_error = 4e-7 * form.spread(form.reduce(np.maximum, np.abs(values)), values.shape)
    assert (np.abs(qparams.dequantize(codes) - values) <= 0.5 * step + float_error).all()
    assert not qparams.dequantize(qparams.quantize(np.zeros_like(values))).any()
    if form.power_of_two:
        assert (np.frexp(qparams.scale)[0] == 0.5).all()


@pytest.mark.parametrize(
    ("form", "attributes"),
    [
        (Format(8, signed=False, symmetric=False), ""),
        (Format(8, power_of_two=True), ""),
        (Format(16, axis=1), "<axis=1>"),
        (Format(8, axis=1, block=16, symmetric=False), "<axis=1, block_size=16>"),
    ],
)
def test_codes_equal_the_runtimes(form, attributes, rng):
    values = (rng.integers(-600, 600, (4, 40)) / 16).astype(np.float32)  # many exact ties
    qparams = fit_qparams(form, form.reduce(np.minimum, values) / 2, form.reduce(np.maximum, values) / 2)
    text = f"(float[4,40] x) => ({form.name}[4,40] y) {{ y = QuantizeLinear{attributes}(x, s, z) }}"
    model = build(text, 21, 10, s=qparams.scale, z=qparams.zero_point)
    assert np.array_equal(qparams.quantize(values), session(model).run(None, {"x": values})[0])


def test_32_bit_codes_saturate_instead_of_wrapping():
    qparams = QParams(Format(32), np.asarray(1, np.float32), np.asarray(0, np.int32))
    assert qparams.quantize(np.array([3e9, -3e9, 16777217.0])).tolist() == [2**31 - 1, -(2**31), 16777217]


@pytest.mark.parametrize("bits", [1, 33])
def test_widths_outside_2_to_32_are_refused(bits):
    with pytest.raises(ValueError, match="2 to 32"):
        Format(bits)


@given(arrays(np.int8, (2, 7), elements=st.integers(-127, 127)))
def test_bounded_pairs_never_saturate_and_others_do_not_move(codes):
    bounded = bound_pairs(codes, 128)
    for row, start in itertools.product(range(2), range(0, 7, 2)):
        before, after = (array[row, start : start + 2].astype(int) for array in (codes, bounded))
        assert 255 * max(after[after > 0].sum(), -after[after < 0].sum()) < 2**15
        assert np.abs(after - before).sum() == max(0, abs(before.sum()) - 128)


def test_worst_pair_ignores_neighbours_from_different_pairs():
    assert worst_pair(np.array([[0, 100, 100, -100, 127]], np.int8)).tolist() == [100]


@given(st.lists(arrays(np.float32, (1, 2, 6), elements=finite), min_size=2, max_size=5), st.randoms())
def test_statistics_merge_exactly_in_any_order(batches, random):
    whole = TensorStatistics.of([Sketch.of(np.concatenate(batches), 1)])
    random.shuffle(batches)
    merged = reduce(TensorStatistics.merge, [TensorStatistics.of([Sketch.of(batch, 1)]) for batch in batches])
    assert np.array_equal(merged.low, whole.low)
    assert np.array_equal(merged.high, whole.high)
    assert (merged.histogram.exponent, merged.histogram.zeros) == (whole.histogram.exponent, whole.histogram.zeros)
    assert np.array_equal(merged.histogram.counts, whole.histogram.counts)


@given(st.lists(finite, min_size=1, max_size=8), st.randoms())
def test_means_are_exact_in_any_order(numbers, random):
    def mean():
        return reduce(ExactMean.merge, [ExactMean.of([(np.float32([number]), 1)]) for number in numbers]).value[0]

    first = mean()
    random.shuffle(numbers)
    assert mean() == first == pytest.approx(float(sum(map(Fraction, numbers)) / len(numbers)), rel=1e-6, abs=0)


def test_a_thinned_histogram_sees_every_channel_alike():
    values = np.broadcast_to(np.arange(1, 65, dtype=np.float32), (16384, 64))
    counts = TensorStatistics.of([Sketch.of(values)]).histogram.counts
    assert counts[counts > 0] == pytest.approx([16384] * 64, rel=0.01)


UINT8 = Format(8, signed=False, symmetric=False)


def streamed(values):
    return TensorStatistics.of([Sketch.of(part) for part in np.array_split(values.astype(np.float32), 40)])


def test_percentile_range_matches_numpy(rng):
    values = rng.standard_t(4, 400_000)
    qparams = choose_qparams(streamed(values), UINT8, RangeMethod("percentile", 99.9))
    assert qparams.bounds() == pytest.approx(np.percentile(values, [0.1, 99.9]), rel=0.02)


@pytest.mark.parametrize("form", [UINT8, Format(4), Format(6, symmetric=False), Format(8, power_of_two=True)])
@pytest.mark.parametrize("rectified", [False, True])
def test_least_squared_error_matches_a_search_on_the_values(form, rectified, rng):
    values = rng.laplace(0.5, 1, 100_000).astype(np.float32).clip(0 if rectified else -np.inf)

    def error(qparams):
        return np.mean(np.square(qparams.dequantize(qparams.quantize(values)) - values))

    shares = np.linspace(0.2, 1, 17)
    best = min(error(fit_qparams(form, values.min() * a, values.max() * b)) for a in shares for b in shares)
    assert error(choose_qparams(streamed(values), form, RangeMethod("mse"))) < 1.1 * best  # headroom costs a little


@pytest.mark.parametrize(("bits", "count"), [(8, 1000), (16, 100_000)])
def test_headroom_pays_on_fresh_data_and_stops_at_a_clamp(bits, count, rng):
    form, fresh = Format(bits, symmetric=False), rng.normal(size=1_000_000).astype(np.float32)
    draws = [streamed(rng.normal(size=count)) for _ in range(8)]

    def error(method):
        grids = [choose_qparams(seen, form, RangeMethod(method)) for seen in draws]
        return np.mean([np.square(qparams.dequantize(qparams.quantize(fresh)) - fresh) for qparams in grids])

    assert error("mse") < 0.7 * error("minmax")
    cap = draws[0].extremes[1] * 1.01
    qparams = choose_qparams(draws[0], form, RangeMethod("mse"), (-np.inf, cap))
    assert qparams.bounds()[1] <= cap + qparams.scale


def test_kl_cuts_a_lone_spike_but_not_a_flat_distribution(rng):
    spiked = np.append(rng.normal(size=400_000), 40)
    assert 3 < choose_qparams(streamed(spiked), UINT8, RangeMethod("kl")).bounds()[1] < 8
    flat = rng.uniform(0, 6, 400_000)
    assert choose_qparams(streamed(flat), UINT8, RangeMethod("kl")).bounds()[1] == pytest.approx(6, rel=0.01)


@pytest.mark.parametrize("method", ["minmax", "percentile", "kl", "mse"])
@pytest.mark.parametrize("value", [0, 3, -1e-30, 1e30])
def test_a_constant_tensor_gets_a_usable_scale(method, value):
    values = np.full(400, value, np.float32)
    qparams = choose_qparams(streamed(values), UINT8, RangeMethod(method))
    assert 0 < qparams.scale < np.inf
    assert qparams.dequantize(qparams.quantize(values)) == pytest.approx(values, rel=0.01, abs=1e-20)


def test_sqnr_of_worked_values():
    assert Energy.between(np.array([3.0, 4.0]), np.array([3.0, 4.5])).sqnr_db == pytest.approx(20)
    assert Energy.between(np.array([3.0, -np.inf]), np.array([3.3, -np.inf])).sqnr_db == pytest.approx(20)
    assert Energy.between(np.ones(2), np.array([1, np.nan])).sqnr_db == 0
    assert Energy.between(np.ones(2), np.ones(3)).sqnr_db == 0
