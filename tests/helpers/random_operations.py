"""Seeded integer operations of odd shapes and extreme values, and a program that runs many of them."""

import math
from dataclasses import replace

import numpy as np

from bittrue._device.ops.elementwise import Add, Mul, Rectify
from bittrue._device.ops.linear import LinearOp
from bittrue._device.ops.lstm import Gate, Lstm, fixed_qparams
from bittrue._device.ops.movement import Pad
from bittrue._device.ops.pooling import Mean, Pool
from bittrue._device.program.arithmetic import FixedPoint, Tflite
from bittrue._device.program.operation import Requantize, Tensor, Transpose
from bittrue._device.program.program import Port, Program
from bittrue._graph.patterns.windows import Window
from bittrue._numerics.fixed_point import split_factor, twice_rounding
from bittrue._numerics.formats import Format, QParams


def tensor(shape, bits=8, zero_point=0, codes=None):
    form = Format(bits, symmetric=not zero_point, narrow=False)
    qparams = QParams(form, np.asarray(1, np.float32), np.asarray(zero_point, form.dtype))
    return Tensor("t", tuple(map(int, shape)), qparams, None if codes is None else codes.astype(form.dtype))


def pick(rng, *choices):
    return choices[rng.integers(len(choices))]


def activation(rng, shape, bits):
    return tensor(shape, bits, pick(rng, -128, 127, 0, *rng.integers(-60, 60, 5).tolist()) if bits == 8 else 0)


def limits(rng, result):
    low, high = result.qparams.format.lowest, result.qparams.format.highest
    return pick(rng, (low, high), (low, high), (min(result.zero_point, 50), high), (low // 2, high // 3))


def window(rng, *, pooling=False):
    kernel = pick(rng, (1, 1), (3, 3), (3, 3), (5, 5), *rng.integers(1, 7, (3, 2)).tolist())
    strides = pick(rng, (1, 1), (1, 1), (2, 2), rng.integers(1, 4, 2).tolist())
    dilations = (1, 1) if pooling else pick(rng, (1, 1), (1, 1), (1, 1), rng.integers(1, 4, 2).tolist())
    reach = (np.array(kernel) - 1) * dilations + 1
    before, after = pick(rng, np.zeros((2, 2), int), [reach // 2] * 2, rng.integers(0, reach + (not pooling), (2, 2)))
    area = np.maximum(rng.integers(1, 12, 2), reach - before - after)
    stops = (area + before + after - reach) // strides + 1
    return Window(*(tuple(map(int, pair)) for pair in (area, stops, kernel, strides, dilations, before)))


def layer(rng, kind, bits, weight_bits):
    slide, batch = window(rng), pick(rng, 1, 1, 1, 1, 2)
    depth, filters = (pick(rng, 1, 3, 4, 8, 16, 32, *rng.integers(1, 40, 4).tolist()) for _ in range(2))
    groups = pick(rng, 1, 1, 1, 1, 2, 3)
    if kind == "Dense":
        slide, groups, depth = Window((1, 1), (1, 1), (1, 1)), 1, depth * pick(rng, 1, 7)
        batch = pick(rng, 1, 1, 3, 7)
    elif kind == "DepthwiseConv":
        groups, depth, filters = max(depth, 2), 1, pick(rng, 1, 1, 1, 1, 2, 3)
    source, result = (
        activation(rng, (batch, *size * (kind != "Dense"), channels * groups), bits)
        for size, channels in ((slide.area, depth), (slide.stops, filters))
    )
    most, shape = (1 << weight_bits - 1) - 1, (filters * groups, *slide.kernel, depth)
    codes = pick(rng, *rng.integers(-most, most + 1, (2, *shape)), rng.choice([-most - 1, most], shape))
    spread = math.sqrt(codes[0].size) * most * 2**bits / 4
    bias = rng.normal(0, spread / 3, len(codes)).astype(np.int64)
    factors = 2**bits / spread / 4 * 2 ** rng.uniform(-2, 1, pick(rng, (), len(codes), len(codes)))
    factors = np.minimum(pick(rng, factors, 2 ** np.round(np.log2(factors))), 0.25)  # powers of two give ties
    if factors.size > 2:
        factors[1] = pick(rng, factors[1], 1e-9, 1e-12)
    scaling = pick(rng, Tflite(), Tflite(), FixedPoint(8 if bits == 8 else 15)).scaling(factors)
    largest = int(np.abs(codes).reshape(len(codes), -1).sum(1).max() * 2**bits + np.abs(bias).max())
    constants = tensor(shape, weight_bits, 0, codes), tensor(bias.shape, 32, 0, bias)
    return LinearOp(kind, (source,), (result,), limits(rng, result), kind, slide, *constants, 0, largest, scaling)


def pool(rng, bits, *, average):
    slide, channels = window(rng, pooling=True), int(rng.integers(1, 40))
    source = activation(rng, (1, *slide.area, channels), bits)
    return Pool("pool", (source,), (replace(source, shape=(1, *slide.stops, channels)),), slide, average)


def mean(rng, bits):
    source, axes = activation(rng, rng.integers(1, 12, 4), bits), pick(rng, (1, 2), (1, 2), (3,), (1,))
    result = activation(rng, [1 if axis in axes else size for axis, size in enumerate(source.shape)], bits)
    scaling = Tflite().scaling(rng.uniform(0.5, 2) * result.size / source.size)
    return Mean("mean", (source,), (result,), limits(rng, result), axes, scaling)


def add(rng, bits):
    shape, headroom = (1, rng.integers(1, 70) * pick(rng, 1, 4)), 20 if bits == 8 else 15
    first, second, result = (activation(rng, shape, bits) for _ in range(3))
    scales = pick(rng, *rng.uniform(0.1, 1.3, (3, 2)), np.array([0.5, 0.5]))
    operands = tuple(twice_rounding(*split_factor(scale / 2 / scales.max()), headroom) for scale in scales)
    scaling = Tflite().scaling(2 * scales.max() / 2**headroom)
    return Add("add", (first, second), (result,), limits(rng, result), operands, scaling, pick(rng, False, False, True))


def requantize(rng, bits):
    shape = (1, rng.integers(1, 300))
    source, result = activation(rng, shape, bits), activation(rng, shape, bits)
    return Requantize("requantize", (source,), (result,), limits(rng, result), Tflite().scaling(rng.uniform(0.2, 3)))


def broadcasting(rng, bits):
    """A product or a PReLU, whose second input has one value for each channel or each pixel."""
    shape = (rng.integers(1, 9), 4 * rng.integers(1, 9))
    inputs = activation(rng, shape, bits), activation(rng, pick(rng, (1, shape[1]), (shape[0], 1), shape), bits)
    result, scaling = activation(rng, shape, bits), Tflite().scaling(pick(rng, 4, rng.uniform(1, 8)) / 2**bits)
    head = "broadcasting", inputs, (result,), limits(rng, result)
    return pick(rng, Mul(*head, scaling), Rectify(*head, Tflite().scaling(rng.uniform(0.3, 2)), scaling, 0))


def pad(rng, bits):
    source, (before, after) = activation(rng, rng.integers(1, (9, 40)), bits), rng.integers(0, 20, 2).tolist()
    return Pad(
        "pad", (source,), (replace(source, shape=(source.shape[0], before + source.shape[1] + after)),), (0, before)
    )


def lstm(rng):
    steps, width, units = rng.integers(1, (4, 40, 20)).tolist()
    source, result = activation(rng, (1, steps, width), 8), activation(rng, (1, steps, units), 8)
    result = replace(result, qparams=replace(result.qparams, scale=np.asarray(1 / 128, np.float32)))
    cell = Tensor("cell", (1, units), fixed_qparams(2.0**-12), variable=True)
    gates = tuple(
        Gate(
            tuple(tensor((units, size), 8, 0, rng.integers(-127, 128, (units, size))) for size in (width, units)),
            tuple(Tflite().scaling(factor) for factor in rng.uniform(0.02, 0.7, 2)),
            tensor((units,), 32, 0, rng.integers(-9999, 9999, units)),
        )
        for _ in range(4)
    )
    return Lstm("lstm", (source, replace(result, shape=(1, units), variable=True), cell), (result,), gates, 0, False)


def operations(seed):
    rng = np.random.default_rng(seed)
    widths = [(8, 8), (8, 8), (8, 4), (16, pick(rng, 8, 8, 4))]
    layers = [layer(rng, kind, *both) for kind in ("Conv", "DepthwiseConv", "Dense") for both in widths]
    others = [pool(rng, pick(rng, 8, 8, 16), average=average) for average in (False, True)]
    others += [mean(rng, pick(rng, 8, 16)), add(rng, 8), add(rng, 16), requantize(rng, 8)]
    return [
        *layers,
        *others,
        broadcasting(rng, 8),
        broadcasting(rng, pick(rng, 8, 16)),
        lstm(rng),
        pad(rng, pick(rng, 8, 16)),
    ]


def program_around(ops, *, copies=True):
    """With `copies` of their inputs and outputs, the operations work inside the arena, where they overlap."""
    inputs, outputs, steps = [], [], []
    for op in ops:
        given, result = [one for one in op.inputs if not one.variable], op.output
        sources = [replace(one) if copies else one for one in given]
        steps += [_copy(outer, inner) for outer, inner in zip(sources, given, strict=True) if copies]
        steps += [op, _copy(result, result := replace(result))] if copies else [op]
        inputs += sources
        outputs.append(result)
    ports = [
        tuple(Port(f"{side}{at}", one, tuple(range(len(one.shape)))) for at, one in enumerate(tensors))
        for side, tensors in (("x", inputs), ("y", outputs))
    ]
    return Program(*ports, tuple(steps))


def _copy(source, result):
    return Transpose("copy", (source,), (result,), tuple(range(len(source.shape))))


def trying_feeds(program, seed):
    """The two extremes alone and mixed, and small values, among which ties are common. A self-test adds noise."""
    rng, feeds = np.random.default_rng(seed), [{}, {}, {}, {}]
    for port in program.inputs:
        shape, ends = port.tensor.shape, np.iinfo(port.tensor.dtype)
        small = (port.tensor.zero_point + rng.integers(-9, 10, shape)).clip(ends.min, ends.max)
        codes = np.full(shape, ends.min), np.full(shape, ends.max), rng.choice([ends.min, ends.max], shape), small
        for feed, one in zip(feeds, codes, strict=True):
            feed[port.name] = one.astype(port.tensor.dtype)
    return feeds
