"""Files built here, operator by operator, against LiteRT's own outputs."""

import zipfile

import numpy as np
import onnx_ir as ir
import pytest
from ai_edge_litert import schema_py_generated as schema
from devices import differing, litert, on_litert, on_micro
from hypothesis import given, settings
from hypothesis import strategies as st
from support import exported, normal, op_counts, outputs, small_cnn, sqnr, weights
from tflite_nets import DATA, IMAGE, RELU, RELU6, STRIDES, VALID, Net

import bittrue
from bittrue._graph.canonical.form import canonicalize
from bittrue._readers.models import read_model


def stored_small(net, kind, axis=0):
    kernel = weights(5, 1, 1, 4)
    if kind == "FLOAT16":
        return net.op("DEQUANTIZE", [net.tensor(kernel.shape, kernel.astype("f2"), kind)], kernel.shape)
    scales = schema.QuantizationParametersT(
        scale=np.linspace(0.01, 0.02, 5, dtype="f4"), zeroPoint=[0] * 5, quantizedDimension=axis
    )
    return net.tensor(kernel.shape, (kernel * 50).astype("i1"), kind, scales)


POOL = {"filterHeight": 3, "filterWidth": 3, **STRIDES}
CASES = {
    "conv strided": lambda n: n.conv(n.x, (1, 4, 3, 5), weights(5, 3, 3, 4), fusedActivationFunction=RELU6, **STRIDES),
    "conv dilated": lambda n: n.conv(n.x, (1, 3, 4, 5), weights(5, 3, 3, 4), padding=VALID, dilationHFactor=2),
    "conv grouped": lambda n: n.conv(n.x, (1, 7, 6, 6), weights(6, 2, 2, 2), fusedActivationFunction=RELU),
    "fp16": lambda n: n.conv(n.x, (1, 7, 6, 5), stored_small(n, "FLOAT16")),
    "depthwise": lambda n: n.op(
        "DEPTHWISE_CONV_2D",
        [n.x, weights(1, 3, 2, 8), weights(8)],
        (1, 4, 3, 8),
        "DepthwiseConv2D",
        depthMultiplier=2,
        **STRIDES,
    ),
    "transposed": lambda n: n.op(
        "TRANSPOSE_CONV",
        [[1, 14, 12, 5], weights(5, 3, 3, 4), n.x, weights(5)],
        (1, 14, 12, 5),
        "TransposeConv",
        **STRIDES,
    ),
    "transposed valid": lambda n: n.op(
        "TRANSPOSE_CONV",
        [[1, 15, 14, 5], weights(5, 2, 3, 4), n.x],
        (1, 15, 14, 5),
        "TransposeConv",
        padding=VALID,
        **STRIDES,
    ),
    "dense": lambda n: n.op("FULLY_CONNECTED", [n.x, weights(5, 168), -1], (1, 5), "FullyConnected"),
    "flatten": lambda n: n.op(
        "FULLY_CONNECTED",
        [n.op("RESHAPE", [n.x, [-1, 168]], (1, 168)), weights(5, 168), weights(5)],
        (1, 5),
        "FullyConnected",
    ),
    "dense on pixels": lambda n: n.op(
        "FULLY_CONNECTED", [n.x, weights(5, 4), weights(5)], (1, 7, 6, 5), "FullyConnected", keepNumDims=True
    ),
    "max pool": lambda n: n.op("MAX_POOL_2D", [n.x], (1, 4, 3, 4), "Pool2D", **POOL),
    "average pool": lambda n: n.op("AVERAGE_POOL_2D", [n.x], (1, 4, 3, 4), "Pool2D", **POOL),
    "mean": lambda n: n.op("MEAN", [n.x, [1, 2]], (1, 4), "Reducer"),
    "mean of rows": lambda n: n.op("MEAN", [n.x, [-3]], (1, 6, 4), "Reducer"),
    "mean of channels": lambda n: n.op("MEAN", [n.x, [3]], (1, 7, 6, 1), "Reducer", keepDims=True),
    "add": lambda n: n.op(
        "ADD", [n.x, n.conv(n.x, IMAGE, weights(4, 1, 1, 4))], IMAGE, "Add", fusedActivationFunction=RELU
    ),
    "sub": lambda n: n.op("SUB", [weights(6, 4), n.x], IMAGE, "Sub"),
    "mul": lambda n: n.op("MUL", [n.x, n.op("MEAN", [n.x, [1, 2]], (1, 4), "Reducer")], IMAGE, "Mul"),
    "concat": lambda n: n.op("CONCATENATION", [n.input, n.x], (1, 7, 6, 7), "Concatenation", axis=-1),
    "split": lambda n: n.op("SPLIT", [np.array(2), n.x], [(1, 7, 3, 4)] * 2, "Split", numSplits=2),
    "split unevenly": lambda n: n.op(
        "SPLIT_V", [n.x, [1, -1], np.array(3)], [(1, 7, 6, 1), (1, 7, 6, 3)], "SplitV", numSplits=2
    ),
    "unpack": lambda n: n.op("UNPACK", [n.x], [(1, 7, 6)] * 4, "Unpack", num=4, axis=3),
    "pack": lambda n: n.op("PACK", [n.x, n.x], (1, 7, 2, 6, 4), "Pack", valuesCount=2, axis=2),
    "pad": lambda n: n.op("PAD", [n.x, [[0, 0], [1, 2], [0, 1], [2, 0]]], (1, 10, 7, 6)),
    "reshape": lambda n: n.op("RESHAPE", [n.x, [1, 21, 8]], (1, 21, 8)),
    "transpose": lambda n: n.op("TRANSPOSE", [n.x, [0, 2, 3, 1]], (1, 6, 4, 7)),
    "slice": lambda n: n.op("SLICE", [n.x, [0, 1, 2, 1], [-1, 3, -1, 2]], (1, 3, 4, 2)),
    "strided slice": lambda n: n.op(
        "STRIDED_SLICE",
        [n.x, [0, 5, -1, 1], [1, 0, 0, 4], [1, -2, 1, 2]],
        (1, 3, 2),
        "StridedSlice",
        endMask=2,
        shrinkAxisMask=4,
    ),
    "nearest": lambda n: n.op(
        "RESIZE_NEAREST_NEIGHBOR", [n.x, [14, 12]], (1, 14, 12, 4), "ResizeNearestNeighbor", halfPixelCenters=True
    ),
    "nearest uneven": lambda n: n.op("RESIZE_NEAREST_NEIGHBOR", [n.x, [10, 5]], (1, 10, 5, 4), "ResizeNearestNeighbor"),
    "bilinear": lambda n: n.op(
        "RESIZE_BILINEAR", [n.x, [10, 9]], (1, 10, 9, 4), "ResizeBilinear", halfPixelCenters=True
    ),
    "bilinear corners": lambda n: n.op(
        "RESIZE_BILINEAR", [n.x, [14, 12]], (1, 14, 12, 4), "ResizeBilinear", alignCorners=True
    ),
    "depth to space": lambda n: n.op("DEPTH_TO_SPACE", [n.x], (1, 14, 12, 1), "DepthToSpace", blockSize=2),
    "softmax": lambda n: n.op("SOFTMAX", [n.x], IMAGE, "Softmax", beta=0.5),
    "leaky": lambda n: n.op("LEAKY_RELU", [n.x], IMAGE, "LeakyRelu", alpha=0.25),
    "prelu": lambda n: n.op("PRELU", [n.x, weights(1, 1, 4)], IMAGE),
    "maximum": lambda n: n.op("MAXIMUM", [n.x, [0.3]], IMAGE),
    **{
        kind.lower(): lambda n, kind=kind: n.op(kind, [n.x], IMAGE)
        for kind in ("LOGISTIC", "TANH", "HARD_SWISH", "RELU6")
    },
}
FLOAT_ONLY = {
    "hybrid": lambda n: n.conv(n.x, (1, 7, 6, 5), stored_small(n, "INT8")),
    "mirror": lambda n: n.op("MIRROR_PAD", [n.x, [[0, 0], [1, 2], [0, 1], [0, 0]]], (1, 10, 7, 4), "MirrorPad"),
    "difference": lambda n: n.op("RSQRT", [n.op("SQUARED_DIFFERENCE", [n.x, [9.0]], IMAGE)], IMAGE),
    "product": lambda n: n.op("BATCH_MATMUL", [n.x, n.x], (1, 7, 6, 6), "BatchMatMul", adjY=True),
    "gather": lambda n: n.op("GATHER", [n.x, [3, 0, 1]], (1, 7, 3, 4), "Gather", axis=2),
    "gelu": lambda n: n.op("GELU", [n.x], IMAGE, "Gelu"),
}


def saved(name, folder, **options):
    net = Net(**options)
    (CASES | FLOAT_ONLY)[name](net)
    return net.save(folder / "model.tflite")


def dequantized(content, data):
    interpreter = litert(content)
    scale, zero_point = interpreter.get_input_details()[0]["quantization"]
    results = on_litert(content, [np.clip(np.rint(data / scale) + zero_point, -128, 127).astype(np.int8)])
    grids = [details["quantization"] for details in interpreter.get_output_details()]
    return [
        (codes.astype(float) - zero_point) * scale for codes, (scale, zero_point) in zip(results, grids, strict=True)
    ]


def kinds(content):
    model, names = (
        schema.ModelT.InitFromPackedBuf(content, 0),
        {number: name for name, number in vars(schema.BuiltinOperator).items()},
    )
    return [names[model.operatorCodes[op.opcodeIndex].builtinCode] for op in model.subgraphs[0].operators]


@pytest.mark.parametrize("name", CASES | FLOAT_ONLY)
def test_outputs_match_litert(name, tmp_path):
    path = saved(name, tmp_path)
    ours = outputs(ir.to_proto(canonicalize(read_model(path).model)), DATA)
    # LiteRT rounds the activations of a hybrid layer.
    assert min(map(sqnr, on_litert(path.read_bytes(), [DATA]), ours)) > (35 if name == "hybrid" else 90)


@pytest.mark.parametrize("name", CASES)
def test_a_round_trip_keeps_the_layout_and_then_every_bit(name, tmp_path):
    path, first, second = saved(name, tmp_path), tmp_path / "first.tflite", tmp_path / "second.tflite"
    bittrue.quantize(path, DATA, target="litert", effort="fast").export(first)
    assert min(map(sqnr, on_litert(path.read_bytes(), [DATA]), dequantized(first.read_bytes(), DATA))) > 25
    assert kinds(first.read_bytes()).count("TRANSPOSE") == (name in ("transpose", "depth to space"))

    bittrue.quantize(first, target="tflite-micro").export(second)
    codes, count = (
        np.random.default_rng(0).integers(-128, 128, DATA.shape, np.int8),
        len(litert(first.read_bytes()).get_output_details()),
    )
    assert differing(*(on_micro(file.read_bytes(), [codes], count) for file in (first, second))) == 0


def test_onnx_keeps_the_interface_and_transposes_only_at_its_edge(tmp_path):
    path = saved("flatten", tmp_path, dynamic=True)
    result = bittrue.quantize(path, DATA)
    written = exported(result)
    assert [size.dim_param or size.dim_value for size in written.graph.input[0].type.tensor_type.shape.dim] == [
        "batch",
        7,
        6,
        3,
    ]
    assert op_counts(written)["Transpose"] == 1
    assert result.summary.kernels.integer_layers == 2
    assert sqnr(on_litert(path.read_bytes(), [DATA])[0], outputs(written, DATA)[0]) > 30


def test_signatures_metadata_and_packed_files_survive_a_run_file(tmp_path):
    net = Net()
    net.model.signatureDefs = [
        schema.SignatureDefT([schema.TensorMapT("image", 0)], [schema.TensorMapT("features", net.x)], "embed")
    ]
    net.model.buffers.append(schema.BufferT([0, 255, 7]))
    net.model.metadata = [
        schema.MetadataT(name, len(net.model.buffers) - 1) for name in ("own", "OfflineMemoryAllocation")
    ]
    with zipfile.ZipFile(net.save(tmp_path / "model.tflite"), "a") as archive:
        archive.writestr("labels.txt", "cat\ndog")
    bittrue.quantize(tmp_path / "model.tflite", DATA, target="litert", effort="fast").save(tmp_path / "run.bittrue")
    bittrue.load(tmp_path / "run.bittrue").export(path := tmp_path / "out.tflite")
    interpreter, model = litert(path.read_bytes()), schema.ModelT.InitFromPackedBuf(path.read_bytes(), 0)
    assert interpreter.get_signature_list() == {"embed": {"inputs": ["image"], "outputs": ["features"]}}
    assert interpreter.get_signature_runner()(image=np.zeros((1, 7, 6, 3), np.int8))["features"].dtype == np.int8
    assert {entry.name: bytes(model.buffers[entry.buffer].data) for entry in model.metadata} == {b"own": b"\0\xff\7"}
    assert zipfile.ZipFile(path).read("labels.txt") == b"cat\ndog"
    assert "FLOAT32" not in {
        name for name, kind in vars(schema.TensorType).items() for one in model.subgraphs[0].tensors if one.type == kind
    }


def test_onnx_metadata_reaches_the_file(tmp_path):
    model = small_cnn()
    model.metadata_props.add(key="classes", value="é")
    bittrue.quantize(model, normal(20, 3, 8, 8), target="litert", effort="fast").export(path := tmp_path / "out.tflite")
    flat = schema.ModelT.InitFromPackedBuf(path.read_bytes(), 0)
    assert bytes(flat.buffers[flat.metadata[0].buffer].data).decode() == "é"
    assert litert(path.read_bytes()).get_input_details()[0]["shape"].tolist() == [1, 8, 8, 3]


def test_an_operator_that_onnx_lacks_is_named(tmp_path):
    net = Net()
    net.op("CUMSUM", [net.x, np.int32(1)], IMAGE, "Cumsum")
    with pytest.raises(bittrue.InputError, match=r"ONNX lacks: CUMSUM .at t5"):
        bittrue.quantize(net.save(tmp_path / "model.tflite"), DATA)


@settings(max_examples=150)
@given(st.integers(0, 10**6), st.booleans())
def test_a_damaged_file_is_read_or_refused(tmp_path_factory, seed, cut):
    path, rng = saved("flatten", tmp_path_factory.mktemp("damaged")), np.random.default_rng(seed)
    content = np.frombuffer(path.read_bytes(), np.uint8).copy()
    content[rng.integers(0, len(content), 12)] = rng.integers(0, 256, 12)
    path.write_bytes(content[: rng.integers(len(content)) if cut else None].tobytes())
    try:
        assert read_model(path).model.graph.outputs
    except bittrue.InputError as error:
        assert str(error).endswith(".")  # noqa: PT017
