"""What is told of a file's weights, layers and multiply-accumulates equals a count of the written file."""

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema
from devices import tflite_bytes
from support import build, exported, normal, stored, weights
from tflite_nets import DATA, Net

import bittrue
from bittrue._backends.weight_share import tflite_weight_share
from bittrue._support.errors import percent

LITERT = {"target": "litert", "effort": "fast"}
IDS = np.random.default_rng(0).integers(300, size=(12, 5))


def share_of(counts):
    return sum(size for size, is_integer in counts if is_integer) / sum(size for size, _ in counts)


def onnx_share(result):
    return share_of([(one.size, "int" in one.dtype.name) for one in stored(exported(result)).values() if one.ndim > 1])


def tflite_share(content):
    model = schema.ModelT.InitFromPackedBuf(content, 0)
    tensors = [one for graph in model.subgraphs for one in graph.tensors if model.buffers[one.buffer].data is not None]
    matrices = [one for one in tensors if len(one.shape) > 1 and one.type != schema.TensorType.INT32]  # no indices
    return share_of([(np.prod(one.shape), one.type == schema.TensorType.INT8) for one in matrices])


def recommender(width):
    text = """(int64[N,5] ids) => (float[N,1] y) {
        [look] e = Gather(table, ids) f = Flatten(e) a = Gemm(f, w) r = Relu(a) [head] y = Gemm(r, v)
    }"""
    return build(text, table=weights(300, width), w=weights(5 * width, 64), v=weights(64, 1))


@pytest.mark.parametrize(("width", "skip"), [(1, ()), (2, ()), (8, ()), (8, "head"), (8, "look")])
def test_the_weight_share_is_that_of_the_file(width, skip):
    result = bittrue.quantize(recommender(width), IDS, effort="fast", skip=skip)
    assert result.summary.size.integer_weight_share == pytest.approx(onnx_share(result))
    result = bittrue.quantize(recommender(width), IDS, skip=skip, **LITERT)
    counted = tflite_share(content := tflite_bytes(result))
    assert result.summary.size.integer_weight_share == pytest.approx(counted)
    assert tflite_weight_share(content) == pytest.approx(counted)


def test_the_row_scales_of_a_narrow_table_count():
    model = build("(int64[N,5] ids) => (float[N,5,8] y) { y = Gather(table, ids) }", table=weights(300, 8))
    summary = bittrue.quantize(model, IDS, effort="fast").summary
    assert summary.size.integer_weight_share == pytest.approx(8 / 9)
    assert "89% of weights" in str(summary)


def test_only_all_is_100_percent_and_only_none_is_0():
    told = [percent(share) for share in (0, 1e-6, 0.01, 0.894, 0.996, 1 - 1e-9, 1)]
    assert told == ["0%", "under 1%", "1%", "89%", "99%", "99%", "100%"]


def looping(path, test):
    """A convolution, and then a WHILE that takes its 42 pixels through a dense layer three times."""
    net, shape = Net(), (42, 4)
    main, rows = net.graph, net.op("RESHAPE", [net.x, list(shape)], shape)
    for is_body in (False, True):
        net.graph = schema.SubGraphT(tensors=[], operators=[], inputs=[0, 1])
        net.model.subgraphs.append(net.graph)
        count, values = net.tensor((), kind="INT32"), net.tensor(shape)
        if is_body:
            counted = net.op("ADD", [count, np.int32(2)], (), "Add")
            net.graph.tensors[counted].type = schema.TensorType.INT32
            net.graph.outputs = [
                counted,
                net.op("FULLY_CONNECTED", [values, weights(4, 4), -1], shape, "FullyConnected"),
            ]
        else:
            net.graph.outputs = [net.op(test, [count, np.int32(7)], ())]
            net.graph.tensors[-1].type = schema.TensorType.BOOL
    net.graph = main
    looped = net.op("WHILE", [np.int32(1), rows], [(), shape], "While", condSubgraphIndex=1, bodySubgraphIndex=2)
    main.tensors[looped - 1].type = schema.TensorType.INT32
    net.op("TANH", [looped], shape)
    return net.save(path)


def test_a_counted_loop_is_unrolled_and_runs_in_integer(tmp_path):
    summary = bittrue.quantize(looping(tmp_path / "model.tflite", "LESS"), DATA, **LITERT).summary
    assert (summary.kernels.integer_layers, summary.kernels.layers, summary.size.integer_weight_share) == (4, 4, 1)


def test_layers_in_a_loop_that_passes_through_count(tmp_path):
    result = bittrue.quantize(looping(tmp_path / "model.tflite", "NOT_EQUAL"), DATA, **LITERT)
    summary = result.summary
    assert (summary.kernels.integer_layers, summary.kernels.layers) == (1, 2)
    assert any("one round" in warning for warning in summary.warnings)
    assert summary.size.integer_weight_share == tflite_weight_share(tflite_bytes(result)) == 108 / (108 + 16)


def test_a_float_product_of_two_tensors_counts():
    text = """(float[1,8,8] x) => (float[1,8,8] y) { a = MatMul(x, w) [attend] y = MatMul(a, a) }"""
    summary = bittrue.quantize(build(text, w=weights(8, 8)), normal(12, 8, 8), skip="attend", **LITERT).summary
    assert (summary.kernels.integer_layers, summary.kernels.layers) == (1, 1)
    assert any("50% of its multiply-accumulates" in warning for warning in summary.warnings)
