"""`compare` finds dynamic and block-quantized layers in a file, whichever tool wrote it."""

import copy

import numpy as np
import onnx
import pytest
from onnxruntime.quantization import QuantFormat, quantize_dynamic
from support import build, exported, needs_runtime, normal, outputs, session, sqnr, weights

import bittrue

MODEL = build(
    """(float[N,4,6] x) => (float[N,8,16] y) {
        [stem] c = Conv(x, w0, b0)
        [left] a = MatMul(c, w1) [right] b = MatMul(c, w2)
        s = Mul(a, b)
        [last] m = MatMul(s, w3) y = Add(m, b3)
    }""",
    opset=21,
    ir_version=10,
    w0=weights(8, 4, 1),
    b0=weights(8),
    w1=weights(6, 80),
    w2=weights(6, 80, seed=1),
    w3=weights(80, 16),
    b3=weights(16),
)
DATA = normal(4, 4, 6)


def their_dynamic(folder, fused=False):
    onnx.save(MODEL, folder / "float.onnx")
    quantize_dynamic(folder / "float.onnx", folder / "q.onnx", per_channel=True, reduce_range=True)
    if fused:
        session(str(folder / "q.onnx"), optimized_path=str(folder / "fused.onnx"))
    return onnx.load(folder / ("fused.onnx" if fused else "q.onnx"))


def their_blocks(**options):
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    quantizer = MatMulNBitsQuantizer(copy.deepcopy(MODEL), block_size=16, **options)
    quantizer.process()
    return quantizer.model.model


def ours(**options):
    return exported(bittrue.quantize(MODEL, effort="fast", **options))


@pytest.mark.parametrize(
    ("make", "form"),
    [
        (lambda _: ours(activations="dynamic"), "int8 x dynamic"),
        pytest.param(lambda _: ours(activations="float", weights="int4"), "int4 x float", marks=needs_runtime(23)),
        pytest.param(their_dynamic, "int8 x dynamic", marks=needs_runtime(24, "for its ConvInteger")),
        pytest.param(
            lambda folder: their_dynamic(folder, fused=True),
            "int8 x dynamic",
            marks=needs_runtime(24, "for its ConvInteger"),
        ),
        pytest.param(
            lambda _: their_blocks(is_symmetric=False), "int4 x float", marks=needs_runtime(22, "for its quantizer")
        ),
        pytest.param(
            lambda _: their_blocks(is_symmetric=True, quant_format=QuantFormat.QDQ),
            "int4 x float",
            marks=needs_runtime(22, "for its quantizer"),
        ),
    ],
)
def test_every_layer_is_paired_with_its_own_weights_and_result(make, form, tmp_path):
    written = make(tmp_path)
    rows = {row["layer"]: row for row in bittrue.compare(MODEL, written, DATA).to_dict()["layers"]}
    assert rows.keys() == {"stem", "left", "right", "last"}
    assert [rows[name]["format"] for name in ("left", "right", "last")] == [form] * 3
    assert rows["last"]["sqnr_db"] == pytest.approx(sqnr(outputs(MODEL, DATA)[0], outputs(written, DATA)[0]), abs=0.1)
    # Weights that were unpacked wrongly, or taken from the layer beside, would leave nothing of the output.
    assert np.min([[row["own_sqnr_db"], row["sqnr_db"]] for row in rows.values()]) > 12
    assert rows["last"]["own_sqnr_db"] < 60
