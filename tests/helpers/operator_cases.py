"""A small model for each operator of the integer program, and codes that try its corners."""

import re

import numpy as np
import onnx
from support import build, weights

from bittrue._device.program.executor import execute

CONSTANTS = {
    "w": weights(8, 4, 3, 3),
    "b": weights(8),
    "odd": weights(5, 4, 2, 3),
    "point": weights(4, 4, 1, 1),
    "half": weights(6, 2, 3, 3),
    "depth": weights(4, 1, 3, 3),
    "twice": weights(8, 1, 2, 2),
    "up": weights(4, 3, 3, 3),
    "line": weights(6, 4, 3),
    "dense": weights(168, 10),
    "last": weights(6, 5),
    "five": weights(5),
    "four": np.linspace(0.5, 2, 4),
    "each": np.array([-0.3, 0.1, 0.5, 1.2]).reshape(4, 1, 1),
    "caps": np.array([0.5, 1.0, 1.5, 9.0]).reshape(4, 1, 1),
    "zero": 0.0,
    "low": -0.7,
    "three": 3.0,
    "six": 6.0,
    "double": np.array([1.0, 1, 2, 2]),
    "sizes": [1, 4, 10, 4],
    "rows": [1, 4, 42],
    "shuffle": [1, 2, 2, 7, 6],
    "image": [1, 4, 7, 6],
    "pads": [0, 1, 2, 0, 0, 0, 1, 3],
    "starts": [1, -1],
    "ends": [6, -100],
    "axes": [2, 3],
    "steps": [2, -2],
    "one": [1],
    "last_size": [-1],
    "parts": [1, 3],
}
RESIZE = 'y = Resize<mode="{}", coordinate_transformation_mode="{}", nearest_mode="{}">(x, , {})'
BODIES = {
    "conv same": "a = Conv<pads=[1,1,1,1]>(x, w, b) y = Relu(a)",
    "conv strided": "a = Conv<pads=[1,1,1,1], strides=[2,2]>(x, w, b) y = Clip(a, zero, six)",
    "conv odd padding": "a = Conv<pads=[0,2,3,1], strides=[1,2]>(x, odd) y = Clip(a, low, three)",
    "conv dilated": "y = Conv<dilations=[2,1], pads=[2,0,2,0]>(x, w)",
    "conv lower": 'y = Conv<auto_pad="SAME_LOWER", strides=[2,2]>(x, odd)',
    "conv grouped": "y = Conv<group=2>(x, half)",
    "conv capped by channel": "a = Conv(x, point) r = Relu(a) y = Min(r, caps)",
    "conv on a line": "a = Reshape(x, rows) c = Conv<pads=[2,1]>(a, line) y = MaxPool<kernel_shape=[2]>(c)",
    "depthwise": "y = Conv<group=4, strides=[2,1], pads=[0,1,1,1]>(x, depth)",
    "depthwise doubled": "y = Conv<group=4, dilations=[2,2]>(x, twice, b)",
    "transposed": "a = ConvTranspose<strides=[2,2], pads=[0,0,1,1]>(x, up) y = Relu(a)",
    "transposed cropped": "y = ConvTranspose<strides=[2,3], pads=[1,1,1,0], output_padding=[1,2]>(x, up)",
    "transposed in groups": "y = ConvTranspose<group=2, strides=[2,1]>(x, up)",
    "dense": "a = Conv(x, point) f = Flatten(a) y = Gemm(f, dense)",
    "product": "a = MatMul(x, last) y = Add(a, five)",
    "batch norm": "a = BatchNormalization(x, four, four, four, four) y = Relu(a)",
    "add": "a = Conv(x, point) s = Add(a, x) y = Relu(s)",
    "sub": "a = Conv(x, point) s = Sub(x, a) y = Sub(each, s)",
    "mul": "a = Conv(x, point) m = Mul(a, x) y = Div(m, three)",
    "gate": "p = GlobalAveragePool(x) c = Conv(p, point) g = HardSigmoid(c) y = Mul(x, g)",
    "leaky": "y = LeakyRelu<alpha=0.3>(x)",
    "prelu": "y = PRelu(x, each)",
    "sigmoid": "y = Sigmoid(x)",
    "tanh": "y = Tanh(x)",
    "hard swish": "y = HardSwish(x)",
    "hard swish spelt out": "a = Add(x, three) c = Clip(a, zero, six) m = Mul(x, c) y = Div(m, six)",
    "clip alone": "y = Clip(x, low, three)",
    "softmax": "y = Softmax(x)",
    "softmax on channels": "a = Conv(x, w) y = Softmax<axis=1>(a)",
    "max pool": "y = MaxPool<kernel_shape=[3,3], strides=[2,2], pads=[1,1,1,1]>(x)",
    "max pool overhanging": "a = MaxPool<kernel_shape=[2,4], strides=[2,3], ceil_mode=1>(x) y = Relu(a)",
    "average pool": "y = AveragePool<kernel_shape=[2,2], strides=[2,2], ceil_mode=1>(x)",
    "padded average": "y = AveragePool<kernel_shape=[3,3], strides=[2,2], pads=[1,1,1,1], count_include_pad=1>(x)",
    "overhanging average": "y = AveragePool<kernel_shape=[2,2], strides=[2,2], ceil_mode=1, count_include_pad=1>(x)",
    "global pools": "a = GlobalAveragePool(x) m = GlobalMaxPool(x) y = Concat<axis=1>(a, m)",
    "mean": "y = ReduceMean<axes=[1,3], keepdims=0>(x)",
    "concat": "a = Conv(x, point) g = Sigmoid(a) y = Concat<axis=1>(x, a, g)",
    "concat of many": f"y = Concat<axis=2>({', '.join('x' * 12)})",
    "split": "a = Conv(x, point) y, z = Split<axis=1>(a, parts)",
    "slice": "a = Conv(x, point) y = Slice(a, starts, ends, axes, steps)",
    "gather": "y = Gather<axis=1>(x, parts)",
    "pad": "y = Pad(x, pads)",
    "shuffle": "a = Conv(x, point) r = Reshape(a, shuffle) t = Transpose<perm=[0,2,1,3,4]>(r) "
    "s = Reshape(t, image) y = Conv(s, w)",
    "transpose": "y = Transpose<perm=[3,0,2,1]>(x)",
    "computed shape": "s = Shape(x) n = Gather(s, one) t = Concat<axis=0>(one, n, last_size) y = Reshape(x, t)",
    "depth to space": 'y = DepthToSpace<blocksize=2, mode="CRD">(x) a = Conv(x, w) z = DepthToSpace<blocksize=2>(a)',
    "space to depth": "a = Conv<pads=[1,0,0,0]>(x, w) y = SpaceToDepth<blocksize=2>(a)",
    "only a copy": "y = Identity(x) z = Flatten(x)",
    "nearest": RESIZE.format("nearest", "asymmetric", "floor", "double"),
    "nearest centred": RESIZE.format("nearest", "half_pixel", "round_prefer_ceil", ", sizes"),
    "bilinear": RESIZE.format("linear", "half_pixel", "floor", "double"),
    "bilinear corners": RESIZE.format("linear", "align_corners", "floor", ", sizes"),
}


def model_of(body):
    used = {name: value for name, value in CONSTANTS.items() if re.search(rf"[ (]{name}[,)]", body)}
    results = "float[] y, float[] z" if "z =" in body else "float[] y"
    return onnx.shape_inference.infer_shapes(build(f"(float[1,4,7,6] x) => ({results}) {{ {body} }}", **used))


def trying_codes(tensor, rng, count=24):
    """Uniform noise, the two extremes alone and mixed, and small values, among which ties are common."""
    limits, shape = np.iinfo(tensor.dtype), (count, *tensor.shape[1:])
    codes = rng.integers(limits.min, limits.max, shape, endpoint=True)
    codes[0], codes[1], codes[2:6] = limits.min, limits.max, rng.choice([limits.min, limits.max], codes[2:6].shape)
    codes[6:12] = (tensor.zero_point + rng.integers(-9, 10, codes[6:12].shape)).clip(limits.min, limits.max)
    return codes.astype(tensor.dtype)


def executed(program, codes):
    rows = [execute(program, {"x": sample[None]}).values() for sample in codes]
    return [np.concatenate(parts) for parts in zip(*rows, strict=True)]
