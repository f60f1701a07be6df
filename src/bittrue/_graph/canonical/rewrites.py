"""Rewrites that leave a model's function unchanged and give integer kernels more of it."""

from collections import defaultdict

import numpy as np
import onnx_ir as ir

from bittrue._graph.canonical.einsum import einsum_as_product
from bittrue._graph.canonical.plain_attributes import spell_plainly
from bittrue._graph.core.access import all_nodes, attribute, constant, input_at, name_of, rank_of, sole_reader
from bittrue._graph.core.editing import Editor, absorb, hand_over, remember, remove, retype
from bittrue._graph.core.traits import is_op
from bittrue._graph.patterns.layers import Layer, as_layer, weight_inputs
from bittrue._support.arrays import Array


def simplify(model: ir.Model) -> None:
    editor, dropped = Editor(model), defaultdict[ir.Node, list[ir.Node]](list)
    for node in all_nodes(model.graph):
        _drop_no_op(node, dropped)
    for producer, formers in dropped.items():
        remember(producer, *formers)
    for rewrite in (
        spell_plainly,
        einsum_as_product,
        _pool_instead_of_mean,
        _fold_padding,
        standardize_layer,
        _fold_into_layer,
    ):
        for node in all_nodes(model.graph):
            if node.graph is not None:  # not absorbed by an earlier node
                rewrite(editor, node)
    for node in all_nodes(model.graph):
        _unshare_parameters(editor, node)


def _drop_no_op(node: ir.Node, dropped: defaultdict[ir.Node, list[ir.Node]]) -> None:
    """`dropped` gathers the removed nodes by the producer that will answer to their names."""
    source, output = input_at(node, 0), node.outputs[0] if node.outputs else None
    if source is None or output is None:
        return
    if is_op(node, "Dropout"):
        training = input_at(node, 2)
        mode = np.zeros(()) if training is None else constant(training)
        mask_used = any(mask.uses() or mask.is_graph_output() for mask in node.outputs[1:])
        idle = mode is not None and not mode.any() and not mask_used
    else:
        idle = is_op(node, "Identity") or (is_op(node, "Cast") and attribute(node, "to") == source.dtype)
    if not idle:
        return
    producer = source.producer()
    if not output.is_graph_output():
        if producer is not None:
            dropped[producer].append(node)
        output.replace_all_uses_with(source)
        remove(node)
    elif producer is not None and len(producer.outputs) == 1 and sole_reader(source) is node:
        absorb(producer, node)


def _pool_instead_of_mean(editor: Editor, node: ir.Node) -> None:
    """Exporters spell global pooling as a mean over the spatial axes, which has no integer kernel."""
    if not is_op(node, "ReduceMean") or rank_of(node.inputs[0]) != 4:
        return
    axes = constant(input_at(node, 1))
    source = node.inputs[0]
    if axes is None or sorted(axes % 4) != [2, 3] or source is None or source.dtype != ir.DataType.FLOAT:
        return
    keep_axes = attribute(node, "keepdims", 1)
    retype(node, "GlobalAveragePool")
    node.attributes.clear()
    node.resize_inputs(1)
    if not keep_axes:
        pooled = node.outputs[0]
        editor.append_to(pooled, "Flatten")
        pooled.shape = None


def _fold_padding(editor: Editor, node: ir.Node) -> None:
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


def standardize_layer(editor: Editor, node: ir.Node) -> None:
    """Make every two-dimensional product a plain Gemm, and give all but MatMul a bias vector."""
    if is_op(node, "MatMul") and rank_of(node.inputs[0]) == 2 and as_layer(node):
        retype(node, "Gemm")
    if is_op(node, "Gemm") and 1 in weight_inputs(node) and constant(node.inputs[0]) is None:
        _standardize_gemm(editor, node)
    layer = as_layer(node)
    if layer is not None and layer.bias is None and not is_op(node, "MatMul"):
        editor.set_input(node, 2, np.zeros(layer.output_channels, np.float32), f"{node.name}_bias")


def _standardize_gemm(editor: Editor, node: ir.Node) -> None:
    weights, addend = constant(node.inputs[1]), input_at(node, 2)
    assert weights is not None
    alpha, beta = (np.float32(attribute(node, name, 1.0)) for name in ("alpha", "beta"))
    if attribute(node, "transA", 0):
        node.replace_input_with(0, editor.before(node, "Transpose", node.inputs[:1], f"{node.name}_rows"))
    for name in ("alpha", "beta", "transA"):
        node.attributes.pop(name, None)
    if alpha != 1:
        editor.set_input(node, 1, weights * alpha, f"{node.name}_weight")
    if addend is None:
        return
    channels = weights.shape[0 if attribute(node, "transB", 0) else 1]
    bias = _per_channel(constant(addend), 2, 1, channels)
    if bias is not None:
        editor.set_input(node, 2, (bias * beta).astype(np.float32), f"{node.name}_bias")
        return
    node.resize_inputs(2)
    if beta != 1:
        factor = editor.constant(f"{node.name}_beta", np.asarray(beta))
        addend = editor.before(node, "Mul", [addend, factor], f"{node.name}_addend")
    editor.append_to(node.outputs[0], "Add", addend)


def _fold_into_layer(editor: Editor, node: ir.Node) -> None:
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
        if is_matmul or attribute(node, "training_mode", 0) or any(v.name for v in node.outputs[1:]):
            return None
        found = [_per_channel(constant(value), 1, 0, channels) for value in node.inputs[1:]]
        if len(vectors := [vector for vector in found if vector is not None]) != 4:
            return None
        gain, shift, mean, variance = vectors
        with np.errstate(all="ignore"):
            factors = gain / np.sqrt(variance + attribute(node, "epsilon", 1e-5))
            return factors, shift - mean * factors
    if not is_op(node, "Add", "Sub", "Mul", "Div"):
        return None
    ours_first = node.inputs[0] is layer.output
    rank = (rank_of(layer.input) or 1) if is_matmul else layer.weights.ndim
    operand = _per_channel(constant(node.inputs[ours_first]), rank, layer.channel_axis, channels)
    if operand is None or (node.op_type == "Div" and not (ours_first and operand.all())):
        return None
    ones, zeros = np.ones(channels), np.zeros(channels)
    if node.op_type == "Add":
        return ones, operand
    if node.op_type == "Sub":
        return (ones, -operand) if ours_first else (-ones, operand)
    return (operand if node.op_type == "Mul" else 1 / operand), zeros


def _per_channel(array: Array | None, rank: int, axis: int, channels: int) -> Array | None:
    """A constant as one number per channel, if that is how it broadcasts against a tensor of `rank`."""
    if array is None or array.ndim > rank:
        return None
    shape = (1,) * (rank - array.ndim) + array.shape
    if array.size != 1 and not array.size == shape[axis] == channels:
        return None
    return np.broadcast_to(array.ravel(), channels).astype(np.float64)


def _unshare_parameters(editor: Editor, node: ir.Node) -> None:
    """Each use of a weight or bias needs its own format. The copies share their storage."""
    slots = [(node, index) for index in weight_inputs(node)]
    layer = as_layer(node)
    if layer is not None and layer.bias is not None and (adder := layer.output.producer()) is not None:
        slots.append((adder, adder.inputs.index(layer.bias)))
    for reader, index in slots:
        value = reader.inputs[index]
        if value is not None and (array := constant(value)) is not None:
            editor.set_input(reader, index, array, name_of(value))
