"""Small models, and oracles that use ONNX Runtime directly rather than through Bittrue."""

import os
import tempfile
from collections import Counter
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import numpy_helper

import bittrue

CORPUS = Path(os.environ.get("BITTRUE_CORPUS", Path(__file__).parents[3] / "shared/corpus"))
needs_corpus = pytest.mark.skipif(not CORPUS.is_dir(), reason="the corpus is not here")


def needs_runtime(release, why=""):
    """For a test whose format, float model or peer is too new for the ONNX Runtime of `make test-lowest`."""
    installed = int(onnxruntime.__version__.split(".")[1])
    return pytest.mark.skipif(installed < release, reason=f"needs ONNX Runtime 1.{release} {why}".strip())


def require_runtime(release):
    """The same from within a fixture or a test."""
    if (mark := needs_runtime(release)).args[0]:
        pytest.skip(mark.kwargs["reason"])


def build(text, opset=17, ir_version=8, domains="", **constants):
    """A model from ONNX's text syntax. Constants of Python or 64-bit floats become float32."""
    model = onnx.parser.parse_model(f'<ir_version: {ir_version}, opset_import: ["": {opset}{domains}]> g {text}')
    for name, value in constants.items():
        array = np.asarray(value)
        array = array.astype(np.float32) if array.dtype == np.float64 else array
        model.graph.initializer.append(numpy_helper.from_array(array, name))
    return model


def weights(*shape, seed=0, fan_in=None):
    """Random, and scaled so that a layer keeps its input's magnitude."""
    fan_in = fan_in or (np.prod(shape[1:]) if len(shape) != 2 else shape[0])
    return np.random.default_rng([seed, *shape]).normal(size=shape) / np.sqrt(fan_in)


def normal(*shape, seed=0):
    return np.random.default_rng([seed, 1, *shape]).normal(size=shape).astype(np.float32)


def small_cnn():
    return build(
        """(float[N,3,8,8] x) => (float[N,5] y) {
            [stem] a = Conv<pads=[1,1,1,1]>(x, w0, b0)
            [stem_relu] r = Relu(a)
            [body] c = Conv<pads=[1,1,1,1]>(r, w1)
            [body_norm] n = BatchNormalization(c, gain, shift, mean, variance)
            [residual] s = Add(n, r)
            [body_relu] t = Relu(s)
            [pool] p = MaxPool<kernel_shape=[2,2], strides=[2,2]>(t)
            [flatten] f = Flatten(p)
            [head] y = Gemm(f, w2, b2)
        }""",
        w0=weights(8, 3, 3, 3),
        b0=weights(8) / 4,
        w1=weights(8, 8, 3, 3),
        gain=np.linspace(0.5, 1.5, 8),
        shift=weights(8, seed=1) / 4,
        mean=weights(8, seed=2) / 4,
        variance=np.linspace(2, 0.5, 8),
        w2=weights(128, 5),
        b2=weights(5),
    )


def session(model, optimize=True, optimized_path=""):
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    options.optimized_model_filepath = optimized_path
    if not optimize:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else model
    return onnxruntime.InferenceSession(source, options, ["CPUExecutionProvider"])


def outputs(model, data, optimize=True):
    """Each output over all samples, run one at a time and joined along axis 0."""
    runner = session(model, optimize)
    if not isinstance(data, dict):
        data = {runner.get_inputs()[0].name: data}
    count = len(next(iter(data.values())))
    rows = [runner.run(None, {name: array[i : i + 1] for name, array in data.items()}) for i in range(count)]
    return [np.concatenate(parts) for parts in zip(*rows, strict=True)]


def sqnr(reference, actual):
    assert reference.shape == actual.shape
    wanted = reference.astype(np.float64)
    noise = np.sum((wanted - actual) ** 2)
    return 10 * np.log10(np.sum(wanted**2) / noise) if noise else np.inf


def worst_sqnr(model, written, data):
    return min(map(sqnr, outputs(model, data, optimize=False), outputs(written, data)))


def nodes(graph):
    for node in graph.node:
        yield node
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from nodes(attribute.g)


def op_counts(model):
    return Counter(node.op_type for node in nodes(model.graph))


def kernels(model):
    """What the runtime really runs."""
    with tempfile.TemporaryDirectory() as folder:
        session(model, optimized_path=f"{folder}/optimized.onnx")
        return op_counts(onnx.load(f"{folder}/optimized.onnx"))


def stored(model):
    return {tensor.name: numpy_helper.to_array(tensor) for tensor in model.graph.initializer}


def integer_share(model, row_scales=False):
    """Of the values in all matrices and kernels of a file; with `row_scales`, also in the columns that it looks up."""
    tables = {node.input[0] for node in nodes(model.graph) if node.op_type == "Gather" and row_scales}
    large = [
        array
        for name, array in stored(model).items()
        if sum(size > 1 for size in array.shape) > 1 or (array.ndim == 2 and name in tables)
    ]
    return sum(array.size for array in large if "int" in array.dtype.name) / sum(array.size for array in large)


def exported(result, check=True):
    with tempfile.TemporaryDirectory() as folder:
        result.export(f"{folder}/model.onnx")
        model = onnx.load(f"{folder}/model.onnx")
    if check:
        onnx.checker.check_model(model, full_check=True)
    return model


def quantized(model, data, effort="fast", **options):
    return exported(bittrue.quantize(model, data, effort=effort, **options))


def formats(result):
    return {row["name"]: row for row in result.formats() if row["reader"] is None}


def twenty_layers(sensitive=13):
    """One layer has large weights on an input that is nearly always zero, which leave no steps for the others."""
    rng, constants = np.random.default_rng(0), {}
    for at in range(20):
        constants[f"w{at}"] = np.pad(np.linalg.qr(rng.normal(size=(23, 23)))[0], (0, 1))
    constants[f"w{sensitive}"][-1, :-1] = 30
    body = " ".join(f"[layer{at}] t{at + 1} = Gemm(t{at}, w{at})" for at in range(20))
    return build(f"(float[N,24] t0) => (float[N,24] t20) {{ {body} }}", **constants)
