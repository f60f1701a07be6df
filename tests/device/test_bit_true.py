"""Operator by operator: the executor, TFLite Micro and the compiled C give the same bits, and those are right."""

import numpy as np
import pytest
from devices import as_c, differing, needs_compiler, on_litert, on_micro, program_of
from operator_cases import BODIES, executed, model_of, trying_codes
from support import build, needs_runtime, normal, outputs, sqnr

import bittrue

SCHEMES = {
    "micro": {"target": "tflite-micro"},
    "micro16": {"target": "tflite-micro", "activations": "int16"},
    "sq8": {"target": "sq8"},
    "pow2": {"target": "pow2"},
    "pow2-16": {"target": "pow2", "weights": "int16", "activations": "int16"},
    "pow2-32": {"target": "pow2", "min_qsnr": 120},
}
LEAST_DB = {"micro": 22, "micro16": 35, "sq8": 20, "pow2": 14, "pow2-16": 45, "pow2-32": 45}


def quantize(name, scheme, seed=0, **options):
    if scheme == "micro16" and name.startswith(("prelu", "bilinear")):
        pytest.skip("refused, as test_integer_targets checks")
    rng = np.random.default_rng([seed, *name.encode()])
    data = normal(48, 4, 7, 6, seed=seed) * rng.uniform(0.8, 3) + rng.uniform(-0.5, 0.5)
    data = data.astype(np.float32)
    return bittrue.quantize(model_of(BODIES[name]), data, effort="fast", **SCHEMES[scheme], **options), data, rng


@pytest.mark.parametrize("scheme", ["micro", "micro16"])
@pytest.mark.parametrize("name", BODIES)
def test_the_executor_equals_tflite_micro(name, scheme, tmp_path):
    for seed in range(3):
        result, _, rng = quantize(name, scheme, seed, budget_for="tflite")
        result.export(tmp_path / "model.tflite")
        content, codes = (
            (tmp_path / "model.tflite").read_bytes(),
            trying_codes(program_of(result).inputs[0].tensor, rng),
        )
        ours = executed(program_of(result), codes)
        assert differing(ours, on_micro(content, [codes], len(ours))) == 0
    for exact, near in zip(ours, on_litert(content, [codes]), strict=True):
        assert np.abs(exact.astype(int) - near).mean() < np.iinfo(exact.dtype).max / 128


OLD_ORACLES = {"overhanging average": needs_runtime(21, "to leave the overhang out of an average")}


@needs_compiler
@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize("name", [pytest.param(name, marks=OLD_ORACLES.get(name, ())) for name in BODIES])
@pytest.mark.usefixtures("builds_own_c")
def test_the_c_equals_the_executor_and_both_follow_float(name, scheme, tmp_path):
    result, data, rng = quantize(name, scheme)
    program = program_of(result)
    result.export(tmp_path / "model.c")
    codes = trying_codes(program.inputs[0].tensor, rng)
    assert differing(executed(program, codes), as_c(tmp_path / "model.c", [codes])) == 0

    found = bittrue.run(result, data)
    for port, wanted in zip(program.outputs, outputs(model_of(BODIES[name]), data), strict=True):
        actual = (found[port.name].astype(float) - port.tensor.zero_point) * port.tensor.scale
        wanted = wanted.reshape(-1, *port.shape).transpose(0, *np.add(port.order, 1))
        assert sqnr(wanted, actual.reshape(wanted.shape)) > LEAST_DB[scheme]


@pytest.mark.parametrize(
    ("opset", "body"),
    [
        pytest.param(28, 'y = SpaceToDepth<blocksize=2, mode="CRD">(x)', marks=needs_runtime(32)),
        (18, "a = ReduceSum<noop_with_empty_axes=1>(x, none) y = ReduceMean<noop_with_empty_axes=1>(a, none)"),
    ],
)
def test_attributes_of_later_opsets_are_followed(opset, body):
    model = build(f"(float[1,4,6,8] x) => (y) {{ {body} }}", opset=opset, ir_version=10, none=np.zeros(0, np.int64))
    result = bittrue.quantize(model, data := normal(16, 4, 6, 8), target="litert", effort="fast")
    (port,), (wanted,) = program_of(result).outputs, outputs(model, data)
    codes = bittrue.run(result, data)["y"]
    assert sqnr(wanted, port.qparams.dequantize(port.from_device(codes))) > 30
