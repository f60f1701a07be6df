"""Matrix products in float, and with dynamic quantization."""

import math
import re

import numpy as np
import onnx_ir as ir

from bittrue._device.float_ops.builder import FloatBuilder, FloatLowering, NoKernelError, as_view, broadcast
from bittrue._device.program.layout import View
from bittrue._device.program.operation import Tensor
from bittrue._graph.core.access import attribute, constant, input_at, static_shape
from bittrue._graph.patterns.layers import as_layer
from bittrue._support.arrays import Array

_HYBRID_DENSE_VERSION = 12  # the first with a scale for each channel
_BLOCKWISE_DENSE_VERSION = 13


def dense(floats: FloatBuilder, x: View, weights: Tensor, bias: Tensor, version: int = 1) -> View:
    """A fully connected layer over the last axis, with weights as [output, input]."""
    shape = (*x.shape[:-1], weights.shape[0])
    rows = floats.plain(floats.reshaped(x, (math.prod(shape[:-1]), weights.shape[1])))
    product = floats.emit(
        "FULLY_CONNECTED",
        [rows, weights, bias],
        (rows.shape[0], shape[-1]),
        None,
        "FullyConnected",
        version=version,
        macs=abs(rows.shape[0]) * weights.size,
        asymmetricQuantizeInputs=version > 1,
    )
    return as_view(product, shape)


def along_axis(floats: FloatBuilder, x: View, axis: int, matrix: Array) -> View:
    """Multiply each line along this axis by a constant matrix of [output, input]."""
    axes = [*(other for other in range(len(x.shape)) if other != axis), axis]
    weights, bias = (floats.literal(array, np.float32).tensor for array in (matrix, np.zeros(len(matrix))))
    return dense(floats, x.transposed(axes), weights, bias).transposed(np.argsort(axes).tolist())


def _product(floats: FloatBuilder, first: View, second: View) -> View:
    first = floats.reshaped(first, (1, *first.shape)) if len(first.shape) == 1 else first
    second = floats.reshaped(second, (*second.shape, 1)) if len(second.shape) == 1 else second
    shape = (*broadcast(first.shape[:-2], second.shape[:-2]), first.shape[-2], second.shape[-1])
    inputs = [floats.plain(floats.cast(view, "float32")) for view in (first, second)]
    macs = abs(math.prod(shape) * first.shape[-1])
    return as_view(floats.emit("BATCH_MATMUL", inputs, shape, None, "BatchMatMul", macs=macs))


def _operand(floats: FloatBuilder, node: ir.Node, at: int) -> View:
    value = node.inputs[at]
    return floats.read(node, at) if constant(value) is None else as_view(floats.weights(value, np.asarray))


def _matrix_product(floats: FloatBuilder, node: ir.Node) -> View:
    return _product(floats, _operand(floats, node, 0), _operand(floats, node, 1))


def _gemm(floats: FloatBuilder, node: ir.Node) -> View:
    if (layer := as_layer(node)) is not None and layer.bias is not None:
        stored = floats.stored_weights if floats.is_dynamic else floats.weights
        weights = stored(layer.weight, np.transpose if layer.weight_axis else np.asarray)
        hybrid = _BLOCKWISE_DENSE_VERSION if weights.qparams.format.block else _HYBRID_DENSE_VERSION
        return dense(
            floats, floats.read(node), weights, floats.read(node, 2).tensor, hybrid if floats.is_dynamic else 1
        )
    first, second = (
        _operand(floats, node, at).transposed((1, 0) if attribute(node, flag) else (0, 1))
        for at, flag in enumerate(("transA", "transB"))
    )
    result = floats.mul(_product(floats, first, second), attribute(node, "alpha", 1))
    if input_at(node, 2) is None:
        return result
    return floats.add(result, floats.mul(floats.read(node, 2), attribute(node, "beta", 1)))


def _einsum(floats: FloatBuilder, node: ir.Node) -> View:
    found = re.fullmatch(r"([a-zA-Z]+),([a-zA-Z]+)->([a-zA-Z]+)", attribute(node, "equation").replace(" ", ""))
    left, right, result = found.groups() if found else ("", "", "")
    batch = [name for name in result if name in left and name in right]
    rows, columns = ([name for name in result if name not in other] for other in (right, left))
    summed = [name for name in left if name in right and name not in result]
    if not found or sorted(batch + rows + summed) != sorted(left) or sorted(batch + summed + columns) != sorted(right):
        raise NoKernelError("Einsum that is no plain product of two tensors")
    sizes = dict(zip(left + right, static_shape(node.inputs[0]) + static_shape(node.inputs[1]), strict=True))

    def matrices(at: int, names: str, *groups: list[str]) -> View:
        view = floats.read(node, at).transposed([names.index(name) for group in groups for name in group])
        return floats.reshaped(view, [math.prod(sizes[name] for name in group) for group in groups])

    product = _product(floats, matrices(0, left, batch, rows, summed), matrices(1, right, batch, summed, columns))
    names = batch + rows + columns
    return floats.reshaped(product, [sizes[name] for name in names]).transposed([names.index(name) for name in result])


LOWERINGS: dict[str, FloatLowering] = {"Gemm": _gemm, "MatMul": _matrix_product, "Einsum": _einsum}
