"""The share of a written model's weights that are integers, whatever operator reads them."""

import math
from collections import Counter
from collections.abc import Iterator

import onnx_ir as ir

from bittrue._graph.access import all_values, attribute, constant
from bittrue._graph.passthrough import is_passthrough, passthrough_model
from bittrue._graph.tflite_objects import indices, unpack
from bittrue._graph.traits import Trait, has
from bittrue._support.extras import tflite_schema

# Kernels of ONNX Runtime that pack several weights into a byte, and take their scales from input 2 on.
_PACKING = ("MatMulNBits", "GatherBlockQuantized")


def integer_weight_share(model: ir.Model) -> float:
    """By their number. Weights are the constants with several axes, so biases and gains are none."""
    weights = [*_weights(model), *_passed_through(model)]
    counts = Counter[bool]()
    for _, count, is_integer in [weight for weight in weights if weight[0] > 1] or weights:
        counts[is_integer] += count
    return counts[True] / max(counts.total(), 1)


def _weights(model: ir.Model) -> Iterator[tuple[int, int, bool]]:
    """The number of axes longer than one, the number of values, and whether they are integers."""
    for value in all_values(model):
        tensor = ir.convenience.get_const_tensor(value)
        if tensor is None or len(tensor.shape) < 2 or not value.uses():
            continue
        if any(_is_parameter(use.node, use.idx) for use in value.uses()):
            continue
        if tensor.dtype.is_floating_point() and all(has(use.node, Trait.ADDS) for use in value.uses()):
            continue  # an offset, as a bias is: a detector's anchors, or a mask
        shape, is_integer = tensor.shape.numpy(), tensor.dtype.is_integer()
        is_dequantized = any(has(use.node, Trait.DEQUANTIZES) for use in value.uses())
        # Wider integers are indices or shapes.
        if tensor.dtype.is_floating_point() or (is_integer and (tensor.dtype.bitwidth <= 16 or is_dequantized)):
            packers = [use.node for use in value.uses() if use.node.op_type in _PACKING and is_integer]
            per_value = tensor.dtype.bitwidth // attribute(packers[0], "bits", 4) if packers else 1
            yield sum(size > 1 for size in shape), math.prod(shape) * per_value, is_integer


def _passed_through(model: ir.Model) -> Iterator[tuple[int, int, bool]]:
    """The same of the constants that TFLite operators carry with them."""
    for flat in (unpack(passthrough_model(node)) for node in model.graph if is_passthrough(node)):
        types = tflite_schema().TensorType
        for tensor in (tensor for graph in flat.subgraphs for tensor in graph.tensors or ()):
            shape, is_stored = indices(tensor.shape), flat.buffers[tensor.buffer].data is not None
            if is_stored and len(shape) > 1 and tensor.type not in (types.INT32, types.INT64):
                yield (
                    sum(size > 1 for size in shape),
                    math.prod(shape),
                    tensor.type not in (types.FLOAT32, types.FLOAT16),
                )


def _is_parameter(node: ir.Node, index: int) -> bool:
    """A scale or a zero point."""
    if has(node, Trait.MULTIPLIES):  # weights that are cast and then scaled
        makers = [value.producer() for value in node.inputs if value is not None]
        return any(maker and has(maker, Trait.CASTS) and constant(maker.inputs[0]) is not None for maker in makers)
    return index >= 2 if node.op_type in _PACKING else index >= 1 and has(node, Trait.QUANTIZES | Trait.DEQUANTIZES)
