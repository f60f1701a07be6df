"""The arena that CMSIS-NN's kernels ask for beyond the reference kernels', on whichever core needs the most.

The sizes follow its functions `arm_*_get_buffer_size`, and the `Prepare` functions in TFLite Micro's `cmsis_nn/`.
"""

import math
from typing import Any

from bittrue._support.extras import tflite_schema
from bittrue._tflite.objects import indices, operator_kind

_ALIGNMENT = 16  # of each buffer, and the bytes of a Helium vector
_PIXELS = 4  # whose patches a Helium kernel copies at once
_DEPTHWISE_CHANNELS = 124  # CH_IN_BLOCK_MVE
_REVERSED_FROM_CHANNELS = 17  # above REVERSE_TCOL_EFFICIENT_THRESHOLD
_LSTM_PARAMETER_BYTES = 256  # cmsis_nn_lstm_params, rounded up


def cmsis_bytes(model: Any) -> int:
    """The largest scratch buffer, which operators share, plus all persistent buffers."""
    types, scratch, persistent = tflite_schema().TensorType, [0], 0
    for graph in model.subgraphs:
        for operator in graph.operators or ():
            kind, results = operator_kind(model, operator), indices(operator.outputs)
            width = {types.INT8: 1, types.INT16: 2}.get(graph.tensors[results[0]].type) if results else None
            if width:
                shapes = [indices(graph.tensors[index].shape) for index in indices(operator.inputs)]
                output = indices(graph.tensors[results[0]].shape)
                scratch.append(_aligned(_scratch(kind, operator.builtinOptions, shapes, output, width)))
                persistent += _persistent(kind, shapes, output, width)
    return max(scratch) + persistent


def _scratch(kind: str, options: Any, inputs: list[list[int]], output: list[int], width: int) -> int:
    """`width` is the bytes of an activation."""
    if kind in ("CONV_2D", "FULLY_CONNECTED"):
        return _patches(inputs[1], width) if kind == "CONV_2D" or len(output) > 2 else 0
    if kind == "DEPTHWISE_CONV_2D":
        _, rows, columns, channels = inputs[1]
        if width == 2:
            return _PIXELS * 2 * channels * rows * columns + 8
        return max(_PIXELS * _DEPTHWISE_CHANNELS, 2 * channels) * rows * columns  # with Helium, and with DSP
    if kind == "TRANSPOSE_CONV" and width == 1:
        _, weights, (_, _, columns, depth) = inputs[:3]
        if max(options.strideH, options.strideW) <= 2 and depth >= _REVERSED_FROM_CHANNELS:
            return _patches(weights, 1) + math.prod(weights)  # as a convolution, with a reversed copy of the weights
        band_columns = (columns - 1) * options.strideW + max(weights[2], options.strideH, options.strideW)
        return int(4 * band_columns * max(weights[1], options.strideH) * output[-1])
    return 4 * output[-1] if kind in ("AVERAGE_POOL_2D", "BATCH_MATMUL") else 0  # a sum for each channel


def _persistent(kind: str, inputs: list[list[int]], output: list[int], width: int) -> int:
    """The sum of each filter's weights. A dense layer of more axes has a multiplier and a shift for each instead."""
    if kind in ("FULLY_CONNECTED", "SVDF"):
        return _aligned(4 * inputs[1][0]) * (2 if len(output) > 2 else 1)
    if kind == "UNIDIRECTIONAL_SEQUENCE_LSTM":  # four gates, with two matrices each
        return 8 * _aligned(4 * width * output[-1]) + _LSTM_PARAMETER_BYTES
    return 0


def _patches(weights: list[int], width: int) -> int:
    return _PIXELS * _aligned(width * math.prod(weights[1:]))


def _aligned(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT
