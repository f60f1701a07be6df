"""Fold padding, batch normalization and per-channel constants into the neighbouring layer."""

from collections import defaultdict
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from bittrue._graph.core.access import attribute, constant, input_at, rank_of, sole_reader
from bittrue._graph.core.editing import Editor, hand_over, remember, remove
from bittrue._graph.core.traits import RESHAPES, is_op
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


def fold_across_reshapes(editor: Editor, node: ir.Node) -> None:
    """Likewise where axes of length one come or go first, as after Keras's Conv1D. A Relu moves up to the layer."""
    layer, moves = as_layer(node), list[ir.Node]()
    if layer is None or not layer.is_convolution or layer.bias is None:
        return
    value, axis = layer.output, 1
    while (follower := sole_reader(value)) is not None:
        if (moved := _moved_axis(follower, axis)) is not None:
            moves.append(follower)
            value, axis = follower.outputs[0], moved
            continue
        if not moves:
            return
        affine = _as_affine(replace(layer, output=value), follower, (rank_of(value) or 0, axis))
        if not is_op(follower, "Relu") and (affine is None or not np.isfinite(affine).all()):
            return
        if affine is None:
            remember(editor.append_to(layer.output, "Relu"), follower)
        else:
            editor.set_input(node, 1, layer.scale_outputs(affine[0]), f"{node.name}_weight")
            editor.set_input(
                node, 2, (constant(node.inputs[2]) * affine[0] + affine[1]).astype("f"), f"{node.name}_bias"
            )
            remember(node, follower)
        hand_over(follower.outputs[0], value)
        remove(follower)
        if affine is None or (layer := as_layer(node)) is None:
            return


def _moved_axis(node: ir.Node, axis: int) -> int | None:
    """Where a Transpose, or a reshape that only adds or drops axes of length one, puts an axis of a longer length."""
    source, result = node.inputs[0], node.outputs[0]
    if source is None or source.shape is None or result.shape is None:
        return None
    if is_op(node, "Transpose"):
        return list(attribute(node, "perm", range(len(source.shape))[::-1])).index(axis)
    before, after = ([at for at, size in enumerate(one) if size != 1] for one in (source.shape, result.shape))
    is_alike = [source.shape[at] for at in before] == [result.shape[at] for at in after]
    return after[before.index(axis)] if is_op(node, *RESHAPES) and is_alike and axis in before else None


def _as_affine(layer: Layer, node: ir.Node, moved: tuple[int, int] | None = None) -> tuple[Array, Array] | None:
    """A node's effect on a layer's output, as a factor and an offset for each channel. `moved` is its rank and axis."""
    channels = layer.output_channels
    is_matmul = is_op(layer.node, "MatMul")
    if is_op(node, "BatchNormalization"):
        return None if is_matmul or (moved and moved[1] != 1) else batch_norm_as_affine(node, channels)
    if not is_op(node, "Add", "Sub", "Mul", "Div"):
        return None
    ours_first = node.inputs[0] is layer.output
    rank = (rank_of(layer.input) or 1) if is_matmul else layer.weights.ndim
    operand = per_channel(constant(node.inputs[ours_first]), *moved or (rank, layer.channel_axis), channels)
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
