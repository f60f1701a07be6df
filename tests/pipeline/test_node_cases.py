"""Whatever ONNX Runtime runs, Bittrue takes: one of ONNX's node tests for each operator, drawn by a seed."""

import random

from benchmarks.node_cases import between_layers, faults, node_tests


def test_a_layer_before_each_operator_is_quantized():
    tests, cases = node_tests(), {}
    random.Random(0).shuffle(tests)
    for test in tests:
        if test.model.graph.node[0].op_type not in cases and (case := between_layers(test)):
            cases[case.operator] = case
    assert len(cases) > 80
    assert {case.name: found for case in cases.values() if (found := list(faults(case, "fast")))} == {}
