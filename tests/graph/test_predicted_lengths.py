import numpy as np
import pytest
from support import build, weights

import bittrue

VOICE = """(float[1,16] x) => (float[T,64] y) {
    [duration] d = MatMul(x, w_duration)
    e = Exp(d)
    c = Ceil(e)
    n = ReduceSum<keepdims=0>(c)
    steps = Range(zero, n, one)
    column = Unsqueeze(steps, axis)
    frames = Add(column, x)
    [decoder] y = MatMul(frames, w)
}"""


@pytest.mark.parametrize(("options", "in_float"), [({}, [["duration"]]), ({"weights": "int8"}, [])])
def test_a_layer_that_predicts_a_length_stays_float_unless_a_format_is_given(options, in_float, rng):
    numbers = {"zero": np.float32(0), "one": np.float32(1), "axis": [1]}
    model = build(VOICE, w_duration=weights(16, 8), w=weights(16, 64), **numbers)
    summary = bittrue.quantize(model, rng.normal(size=(20, 16)).astype(np.float32), effort="fast", **options).summary
    assert [*summary.left_in_float.values()] == in_float
