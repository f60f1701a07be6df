import numpy as np
import pytest
from support import build, needs_runtime, normal, quantized, stored, weights


@pytest.mark.parametrize(
    ("effort", "width"),
    [
        ("standard", "int8"),
        pytest.param("standard", "int4", marks=needs_runtime(23)),
        pytest.param("max", "int4", marks=needs_runtime(23)),
    ],
)
def test_pruned_weights_stay_zero(effort, width):
    if effort == "max":
        pytest.importorskip("torch")
    two_of_four = np.random.default_rng(0).permuted(np.tile([0, 0, 1, 1], (24, 8, 1)), axis=2).reshape(24, 32)
    model = build(
        "(float[N,32] x) => (float[N,5] y) { a = Gemm<transB=1>(x, w) r = Relu(a) y = Gemm(r, v) }",
        w=weights(24, 32) * two_of_four,
        v=weights(24, 5),
    )
    correlated = normal(200, 6) @ normal(6, 32) + normal(200, 32) / 20  # which makes compensation worth its while
    recipe = {"steps": {"care": False, "reconstruction": {"steps": 30} if effort == "max" else False}}
    written = quantized(model, correlated, effort, weights=width, activations="int16", recipe=recipe)
    (codes,) = (array.astype(int) for array in stored(written).values() if array.shape == (24, 32))
    assert codes[two_of_four == 1].any()
    assert not codes[two_of_four == 0].any()
