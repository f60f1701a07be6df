"""SPACE_TO_BATCH_ND and BATCH_TO_SPACE_ND, which TensorFlow puts around a convolution to dilate it."""

import math

import numpy as np

from bittrue._readers.tflite.builder import GraphBuilder, Operator
from bittrue._readers.tflite.ops.common import Converter, sizes
from bittrue._readers.tflite.ops.movement import RESHAPES

_VALID = 1  # of the enumeration Padding


def _space_to_batch(graph: GraphBuilder, op: Operator) -> None:
    (result,), blocks, paddings = op.outputs, graph.numbers(op, 1).tolist(), graph.numbers(op, 2)
    _, *area = graph.shape(result)
    sides = np.pad(paddings, ((1, len(area) - len(blocks)), (0, 0)))
    value = graph.node("Pad", [graph.value(op.inputs[0], first=False), sizes(graph, op, sides.T)], result)
    if not _dilate(graph, op, blocks):
        for axis, block in reversed(list(enumerate(blocks))):
            before = math.prod(area[: axis + 1]) * math.prod(blocks[:axis])
            split = graph.reshape(value, (-1, before, block, math.prod(area[axis + 1 :])), result)
            value = graph.node("Transpose", [split], result, perm=(2, 0, 1, 3))
        value = graph.reshape(value, (-1, *area), result)
    graph.define(result, value, first=False)


def _batch_to_space(graph: GraphBuilder, op: Operator) -> None:
    (result,), blocks, crops = op.outputs, graph.numbers(op, 1).tolist(), graph.numbers(op, 2)
    (batch, *area), count, value = graph.shape(op.inputs[0]), len(blocks), graph.value(op.inputs[0], first=False)
    if batch != graph.shape(result)[0]:  # no dilated convolution has taken the blocks' place
        for axis, block in enumerate(blocks):
            split = graph.reshape(value, (block, -1, math.prod(area[: axis + 1]), math.prod(area[axis + 1 :])), result)
            value = graph.node("Transpose", [split], result, perm=(1, 2, 0, 3))
            area[axis] *= block
        value = graph.reshape(value, (-1, *area), result)
    if crops.any():
        bounds = crops[:, 0], crops[:, 0] + graph.shape(result)[1 : count + 1], range(1, count + 1)
        value = graph.node("Slice", [value, *(sizes(graph, op, row) for row in bounds)], result)
    graph.define(result, value, first=False)


def _dilate(graph: GraphBuilder, op: Operator, blocks: list[int]) -> bool:
    """If one plain convolution stands between the pair, dilate it, and give its tensors their shapes without blocks."""
    chain = [op]
    while chain[-1].kind != "BATCH_TO_SPACE_ND":
        readers = [one for one in graph.operators if chain[-1].outputs[0] in one.inputs]
        if len(readers) != 1 or len(readers[0].outputs) != 1 or chain[-1].outputs[0] in graph.outputs:
            return False
        chain += readers
    layers = [one for one in chain[1:-1] if one.kind not in RESHAPES]
    if [one.kind for one in layers] not in (["CONV_2D"], ["DEPTHWISE_CONV_2D"]):
        return False
    options = layers[0].options
    steps = options.strideH, options.strideW, options.dilationHFactor, options.dilationWFactor
    if options.padding != _VALID or max(steps) > 1 or graph.numbers(chain[-1], 1).tolist() != blocks:
        return False
    source, image = graph.shape(op.outputs[0]), graph.shape(layers[0].inputs[0])
    last, result = graph.shape(chain[-1].inputs[0]), graph.shape(layers[0].outputs[0])
    if (source, last) == (image, result) and len(blocks) == 2 and len(chain) == 3:
        factors = blocks
    elif len(blocks) == 1 and len(chain) == 5 and (image[:1] + image[2:], result[:1] + result[2:]) == (source, last):
        factors = [1, *blocks]
    elif len(blocks) == 1 and len(chain) == 5 and (image[:2] + image[3:], result[:2] + result[3:]) == (source, last):
        factors = [*blocks, 1]
    else:
        return False
    options.dilationHFactor, options.dilationWFactor = factors
    for index in (one.outputs[0] for one in chain[:-1]):
        batch, *area, channels = graph.shape(index)
        area = np.multiply(area, factors if len(area) == 2 else blocks).tolist()
        graph.set_shape(index, (batch // math.prod(blocks), *area, channels))
    return True


CONVERTERS: dict[str, Converter] = {"SPACE_TO_BATCH_ND": _space_to_batch, "BATCH_TO_SPACE_ND": _batch_to_space}
