"""Which matrix products are treated as a transformer's."""

import pytest
from support import build, exported, normal, op_counts, weights

import bittrue


@pytest.mark.parametrize(("inputs", "is_wide"), [(120, False), (128, True)])
def test_only_wide_layers_with_tied_weights_start_dynamic(inputs, is_wide):
    model = build(
        f"(float[N,4,{inputs}] x) => (float[N,4,{inputs}] y) {{ a = MatMul(x, w) r = Relu(a) y = MatMul(r, w) }}",
        w=weights(inputs, inputs),
    )
    result = bittrue.quantize(model, normal(24, 4, inputs), effort="fast", recipe={"steps": {"dynamic": {"sqnr": 1}}})
    assert ("DynamicQuantizeLinear" in op_counts(exported(result))) == is_wide
