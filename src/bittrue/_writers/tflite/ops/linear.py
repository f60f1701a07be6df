"""Convolutions and fully connected layers as TFLite operators."""

from dataclasses import replace

import numpy as np

from bittrue._device.ops.linear import LinearOp
from bittrue._device.ops.movement import Slice
from bittrue._device.program.operation import Op, Tensor
from bittrue._writers.tflite.ops.movement import write_slice
from bittrue._writers.tflite.writer import Entry, Writer, variant

_GROUPED_CONV_VERSIONS = (6, 6)


def _layer(writer: Writer, op: LinearOp) -> None:
    wide = op.inputs[0].dtype.itemsize > 1
    bias = writer.flat.index(op.bias, dtype=np.dtype(np.int64 if wide else np.int32))
    {"Dense": _dense, "TransposedConv": _transposed}.get(op.kind, _convolution)(writer, op, bias)


def _dense(writer: Writer, op: LinearOp, bias: int) -> None:
    matrix = replace(op.weights, shape=(op.weights.shape[0], op.weights.shape[3]))
    writer.flat.add(
        "FULLY_CONNECTED",
        [*op.inputs, matrix, bias],
        op.output,
        "FullyConnected",
        (4, 7),
        fusedActivationFunction=writer.activation,
    )


def _convolution(writer: Writer, op: LinearOp, bias: int) -> None:
    flat, window, weights = writer.flat, op.window, op.weights
    source, options = writer.padded(op.inputs[0], window, None), writer.window_options(window)
    options["dilationHFactor"], options["dilationWFactor"] = window.dilations
    if op.kind == "Conv":
        versions = _GROUPED_CONV_VERSIONS if op.groups > 1 else (3, 4)
        flat.add("CONV_2D", [source, weights, bias], op.output, "Conv2D", versions, **options)
        return
    kernel = replace(weights, shape=(1, *window.kernel, weights.shape[0]), codes=weights.values.transpose(3, 1, 2, 0))
    options["depthMultiplier"] = weights.shape[0] // op.groups
    inputs: list[Tensor | int] = [source, flat.index(kernel, axis=3), bias]
    flat.add("DEPTHWISE_CONV_2D", inputs, op.output, "DepthwiseConv2D", (3, 5), **options)


def _transposed(writer: Writer, op: LinearOp, bias: int) -> None:
    window, result = op.window, op.output
    if window.named_padding is None:
        area = tuple(max(window.span[axis], window.before[axis] + window.area[axis]) for axis in (0, 1))
        result = variant(result, "uncropped", (result.shape[0], *area, result.shape[3]))
    inputs: list[Tensor | int] = [writer.flat.numbers(result.shape), op.weights, op.inputs[0], bias]
    versions = (4, 4) if writer.activation else (3, 4)
    writer.flat.add("TRANSPOSE_CONV", inputs, result, "TransposeConv", versions, **writer.window_options(window))
    if result is not op.output:
        write_slice(writer, Slice(op.name, (result,), op.outputs, (0, *window.before, 0), (1, 1, 1, 1)))


WRITERS: dict[type[Op], Entry] = {LinearOp: Entry(_layer, fuses_activation=True)}
