"""The target openvino, and what it shares with tensorrt."""

import numpy as np
import pytest
from onnx_runtimes import on_openvino
from support import build, exported, needs_runtime, normal, outputs, small_cnn, sqnr, worst_sqnr

import bittrue


def opposed_pairs(rng, *shape):
    """Neighbours 2i and 2i+1 cancel, so the bound leaves them at full range, and any other pairing saturates."""
    halves = rng.uniform(-1, 1, (*shape[:-1], shape[-1] // 2 + 1))
    return np.stack([halves, -halves], axis=-1).reshape(*shape[:-1], -1)[..., : shape[-1]]


def test_openvino_does_not_saturate_without_vnni(tmp_path, rng):
    lines, constants = [], {}
    for at, (groups, channels) in enumerate([(1, 3), (1, 5), (1, 8), (4, 1), (2, 3), (2, 5), (2, 8)]):
        by_position, across = opposed_pairs(rng, 8, 3, 3, channels), opposed_pairs(rng, 8, 9 * channels)
        kernel = np.stack([by_position, across.reshape(by_position.shape)], axis=1).reshape(16, 3, 3, channels)
        transposed = np.moveaxis(kernel.reshape(groups, -1, 3, 3, channels), -1, 1).reshape(groups * channels, -1, 3, 3)
        constants |= {f"w{at}": np.moveaxis(kernel, -1, 1), f"v{at}": transposed}
        constants[f"part{at}"] = np.arange(groups * channels)
        lines += [
            f"x{at} = Gather<axis=1>(x, part{at})",
            f"y{at} = Conv<group={groups}, pads=[1,1,1,1]>(x{at}, w{at})",
            f"z{at} = ConvTranspose<group={groups}, pads=[1,1,1,1]>(x{at}, v{at})",
        ]
    results = ", ".join(f"float[1,16,8,8] {line.split()[0]}" for line in lines if "Conv" in line)
    model = build(f"(float[1,16,8,8] x) => ({results}) {{ {' '.join(lines)} }}", **constants)
    data = np.float32(rng.random((20, 16, 8, 8)) > 0.2)
    result = bittrue.quantize(model, data, target="openvino", effort="fast")
    assert result.summary.kernels.integer_layers >= 7
    result.export(tmp_path / "model.onnx")
    found = on_openvino(tmp_path / "model.onnx", data, ONEDNN_MAX_CPU_ISA="AVX2")
    ratios = list(map(sqnr, outputs(exported(result), data, optimize=False), found))
    assert min(ratios) > 50, str(np.round(ratios))


@pytest.mark.parametrize(
    "window",
    [
        "MaxPool<kernel_shape=[3,3], pads=[1,1,1,1]>(m)",
        "AveragePool<kernel_shape=[3,3], pads=[1,1,1,1]>(m)",
        "Resize(m, , twice)",
    ],
)
@pytest.mark.parametrize("between", ["Identity", "Relu"])
def test_openvino_gets_one_scale_where_a_window_follows_a_matrix_product(window, between):
    model = build(
        f"(float[1,3,5,4] x) => (float[1,3,5,W] y) {{ p = MatMul(x, w) m = {between}(p) y = {window} }}",
        w=normal(4, 6) * np.geomspace(0.3, 3, 6),
        twice=np.array([1.0, 1, 1, 2]),
    )
    result = bittrue.quantize(model, normal(100, 3, 5, 4), target="openvino", effort="fast")
    assert result.summary.outputs["y"].sqnr_db > 25


@pytest.mark.parametrize("target", [pytest.param("openvino", marks=needs_runtime(23)), "tensorrt"])
def test_weights_alone_and_refusals(target):
    written = exported(bittrue.quantize(small_cnn(), target=target, activations="float", weights="int4"))
    assert {node.domain for node in written.graph.node} == {""}
    assert worst_sqnr(small_cnn(), written, normal(9, 3, 8, 8)) > 14
    with pytest.raises(bittrue.InputError, match="no dynamic"):
        bittrue.quantize(small_cnn(), target=target, activations="dynamic")
