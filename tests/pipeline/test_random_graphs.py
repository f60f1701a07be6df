"""Seeded random graphs go through every writer. Each runs and matches, or is refused by name."""

import os

import numpy as np
import onnx
import pytest
from devices import as_c, differing, needs_compiler, on_litert, on_micro, program_of
from support import build, exported, normal, outputs, sqnr

import bittrue

SEEDS = range(int(os.environ.get("BITTRUE_GRAPHS", "16")))
UNARY = ["Relu", "Sigmoid", "Tanh", "HardSwish", "HardSigmoid", "LeakyRelu", "Neg", "Identity"]
NEAREST = 'Resize<coordinate_transformation_mode="asymmetric", nearest_mode="floor">'
RARE_UNARY = ["Abs", "Erf", "Softplus"]


def random_graph(seed):
    """Any earlier tensor may be read again, so there are branches, sums and several outputs."""
    rng, lines, constants = np.random.default_rng(seed), [], {}
    shapes = {"x": (int(rng.integers(1, 6)), *map(int, rng.integers(5, 10, 2)))}

    def constant(array):
        constants[name := f"c{len(constants)}"] = array
        return name

    def some_groups(channels):
        return int(rng.choice([1, 1, channels, *(part for part in range(1, channels) if channels % part == 0)]))

    def transposed(source, channels):
        groups = some_groups(channels)
        filters = rng.normal(size=(channels, int(rng.integers(1, 4)), 2, 2)) * groups / channels
        return f"ConvTranspose<group={groups}, strides=[2,1]>({source}, {constant(filters)})"

    def convolution(source, channels):
        kernel, groups = rng.integers(1, 4, 2), some_groups(channels)
        count, stride = groups * int(rng.integers(1, 9 if groups == 1 else 3)), int(rng.choice([1, 1, 2]))
        filters = rng.normal(size=(count, channels // groups, *kernel)) / np.sqrt(kernel.prod() * channels / groups)
        bias = f", {constant(rng.normal(size=count) / 4)}" * int(rng.integers(2))
        pads = [*(kernel // 2).tolist(), *((kernel - 1) // 2).tolist()]
        return f"Conv<group={groups}, strides=[{stride},{stride}], pads={pads}>({source}, {constant(filters)}{bias})"

    for at in range(int(rng.integers(3, 10))):
        source = list(shapes)[-1] if rng.random() < 0.75 else str(rng.choice(list(shapes)))
        channels, _, width = shape = shapes[source]
        twin = rng.choice([name for name in shapes if shapes[name] == shape])
        choices = [
            *[convolution(source, channels) for _ in range(3)],
            f"{rng.choice(UNARY + RARE_UNARY * (seed % 4 == 3))}({source})",
            f"Clip({source}, {constant(-rng.random())}, {constant(1 + rng.random())})",
            f"{rng.choice(['Add', 'Mul'])}({source}, {twin})",
            f"{rng.choice(['Add', 'Sub', 'Mul'])}({source}, {constant(rng.uniform(0.5, 1, (channels, 1, 1)))})",
            f"Concat<axis={rng.integers(1, 4)}>({source}, {twin})",
            f"{rng.choice(['MaxPool', 'AveragePool'])}<kernel_shape=[3,3], pads=[1,1,1,1], strides=[2,1]>({source})",
            f"Transpose<perm={[0, *(1 + rng.permutation(3)).tolist()]}>({source})",
            f"MatMul({source}, {constant(rng.normal(size=(width, 6)) / np.sqrt(width))})",
            transposed(source, channels),
            f"{NEAREST}({source}, , {constant(np.array([1.0, 1, 1, 2]))})",
        ]
        lines.append(f"t{at} = {choices[rng.integers(len(choices)) if at else 0]}")
        shapes[f"t{at}"] = outputs(assemble(shapes, lines, constants, [f"t{at}"]), normal(1, *shapes["x"]))[0].shape[1:]
    unread = [name for name in list(shapes)[1:] if sum(line.count(name) for line in lines) == 1]
    return assemble(shapes, lines, constants, unread), normal(60, *shapes["x"], seed=seed)


def assemble(shapes, lines, constants, results):
    text = (
        f"(float{[1, *shapes['x']]} x) => ({', '.join(f'float[] {name}' for name in results)}) {{ {' '.join(lines)} }}"
    )
    return onnx.shape_inference.infer_shapes(build(text, **constants))


def follows(wanted, found):
    """The error is judged against the tensor's spread too, since a wrong layout would keep a large mean."""
    return sqnr(wanted, found) > 15 and (
        wanted.std() < 0.1 * np.abs(wanted).max() or sqnr(wanted - wanted.mean(), found - wanted.mean()) > 8
    )


@pytest.mark.parametrize("seed", SEEDS)
def test_onnx(seed):
    model, data = random_graph(seed)
    for options in ({}, {"activations": "dynamic"}, {"target": "tensorrt"}, {"target": "openvino"}):
        try:
            result = bittrue.quantize(model, data, **options)
        except bittrue.InputError as error:
            if "[MatMulTransformation]" not in str(error):  # OpenVINO's own fault, for one column after a Concat
                raise
            continue
        found = list(bittrue.run(result, data).values()) if "target" in options else outputs(exported(result), data)
        assert all(map(follows, outputs(model, data), found)), options


@needs_compiler
@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.usefixtures("builds_own_c")
def test_tflite_and_c(seed, tmp_path):
    model, data = random_graph(seed)
    for target in ("tflite-micro", ("sq8", "pow2")[seed % 2]):
        try:
            result = bittrue.quantize(model, data, target=target)
        except bittrue.InputError as error:
            if "AveragePool that leaves " not in str(error):
                raise
            continue
        (port,) = program_of(result).inputs
        codes = np.concatenate([port.to_device(port.tensor.qparams.quantize(sample[None])) for sample in data])
        result.export(tmp_path / "model.c", force=True)
        found = as_c(tmp_path / "model.c", [codes])
        for port, wanted, integers in zip(program_of(result).outputs, outputs(model, data), found, strict=True):
            wanted = wanted.reshape(-1, *port.shape).transpose(0, *np.add(port.order, 1))
            assert follows(wanted, port.tensor.qparams.dequantize(integers).reshape(wanted.shape)), target
        assert differing(found, bittrue.run(result, data).values()) == 0
        if target == "tflite-micro":
            result.export(tmp_path / "model.tflite", force=True)
            content = (tmp_path / "model.tflite").read_bytes()
            assert differing(found, on_micro(content, [codes], len(found))) == 0
            for exact, near in zip(found, on_litert(content, [codes]), strict=True):
                assert np.abs(exact.ravel().astype(int) - near.ravel()).mean() < 3
