import numpy as np
from support import build, weights

import bittrue

MODEL = build("(float[N,3,32,32] x) => (float[N,8,32,32] y) { y = Conv<pads=[1,1,1,1]>(x, w) }", w=weights(8, 3, 3, 3))
WORK = 8 * 32 * 32 * (1 + 27 / 200)  # values, and the multiplications for each


def test_large_samples_are_used_sparingly_and_the_loud_ones_stay(monkeypatch, rng):
    data = rng.normal(size=(100, 3, 32, 32)).astype(np.float32)
    assert bittrue.quantize(MODEL, data).summary.samples.calibration == 76
    monkeypatch.setattr("bittrue._fitting.sample_budget._WORK_OF_A_PASS", 18.5 * WORK)
    samples = bittrue.quantize(MODEL, data).summary.samples
    assert (samples.calibration, samples.guard) == (18, 6)
    data[[5, 50]] *= 20
    assert bittrue.quantize(MODEL, data, effort="fast").summary.samples.calibration == 18 + 2
