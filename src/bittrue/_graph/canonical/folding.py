"""Fold padding, batch normalization and per-channel constants into the neighbouring layer."""

from collections import defaultdict

import numpy as np
import onnx_ir as ir

from bittrue._graph.core.access import attribute, constant, input_at, rank_of, sole_reader
from bittrue._graph.core.editing import Editor, hand_over, remember, remove
from bittrue._graph.core.traits import is_op
from bittrue._graph.patterns.layers import Layer, as_layer
from bittrue._support.arrays import Array


def fold_padding(editor: Editor, node: ir.Node) -> None:
    if not is_op(node, "Pad") or attribute(node, "mode", "constant") != "constant":
        return
    conv, pads, fill = sole_reader(node.outputs[0]), constant(input_at(node, 1)), input_at(node, 2)
    if conv is None or not is_op(conv, "Conv") or conv.inputs[0] is not node.outputs[0] or pads is None:
        return
    if input_at(node, 3) is not None or attribute(conv, "auto_pad", "NOTSET") not in ("NOTSET", "VALID"):
        return
    sides = pads.reshape(2, -1)
    filler = np.zeros(()) if fill is None else constant(fill)
    if filler is None or filler.any() or sides[:, :2].any() or (sides < 0).any():
        return
    total = sides[:, 2:].ravel() + np.asarray(attribute(conv, "pads", 0))
    conv.attributes.pop("auto_pad", None)
    conv.attributes.add(ir.AttrInt64s("pads", total.tolist()))
    conv.replace_input_with(0, node.inputs[0])
    remember(conv, node)
    remove(node)


def fold_into_layer(editor: Editor, node: ir.Node) -> None:
    """Fold batch normalization, and constants added to or multiplied with each channel, into the weights."""
    folded = defaultdict[ir.Node, list[ir.Node]](list)
    while (layer := as_layer(node)) and (follower := sole_reader(layer.output)):
        affine = _as_affine(layer, follower)
        if affine is None or layer.bias is None:
            break
        factors, offsets = affine
        bias = constant(layer.bias) * factors + offsets
        if not (np.isfinite(factors).all() and np.isfinite(bias).all()):
            break
        adder = layer.output.producer()
        assert adder is not None
        if (factors != 1).any():
            editor.set_input(node, 1, layer.scale_outputs(factors), f"{node.name}_weight")
        editor.set_input(adder, adder.inputs.index(layer.bias), bias.astype(np.float32), f"{node.name}_bias")
        if adder not in folded:
            remember(adder)
        folded[adder].append(follower)
        hand_over(follower.outputs[0], adder.outputs[0])
        remove(follower)
    for adder, formers in folded.items():
        remember(adder, *formers)


def _as_affine(layer: Layer, node: ir.Node) -> tuple[Array, Array] | None:
    """A node's effect on a layer's output, as a factor and an offset for each channel."""
    channels = layer.output_channels
    is_matmul = is_op(layer.node, "MatMul")
    if is_op(node, "BatchNormalization"):
        return None if is_matmul else batch_norm_as_affine(node, channels)
    if not is_op(node, "Add", "Sub", "Mul", "Div"):
        return None
    ours_first = node.inputs[0] is layer.output
    rank = (rank_of(layer.input) or 1) if is_matmul else layer.weights.ndim
    operand = per_channel(constant(node.inputs[ours_first]), rank, layer.channel_axis, channels)
    if operand is None or (node.op_type == "Div" and not (ours_first and operand.all())):
        return None
    ones, zeros = np.ones(channels), np.zeros(channels)
    if node.op_type == "Add":
        return ones, operand
    if node.op_type == "Sub":
        return (ones, -operand) if ours_first else (-ones, operand)
    return (operand if node.op_type == "Mul" else 1 / operand), zeros


def batch_norm_as_affine(node: ir.Node, channels: int) -> tuple[Array, Array] | None:
    """Its factor and offset for each channel, if they are constant."""
    found = [per_channel(constant(value), 1, 0, channels) for value in node.inputs[1:]]
    is_training = attribute(node, "training_mode", 0) or any(value.name for value in node.outputs[1:])
    if is_training or len(vectors := [vector for vector in found if vector is not None]) != 4:
        return None
    gain, shift, mean, variance = vectors
    with np.errstate(all="ignore"):
        factors = gain / np.sqrt(variance + attribute(node, "epsilon", 1e-5))
        return factors, shift - mean * factors


def per_channel(array: Array | None, rank: int, axis: int, channels: int) -> Array | None:
    """A constant as one number per channel, if that is how it broadcasts against a tensor of `rank`."""
    if array is None or array.ndim > rank:
        return None
    shape = (1,) * (rank - array.ndim) + array.shape
    if array.size != 1 and not array.size == shape[axis] == channels:
        return None
    return np.broadcast_to(array.ravel(), channels).astype(np.float64)
