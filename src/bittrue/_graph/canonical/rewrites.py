"""Simplify a graph without changing its function, so that more of it fits integer kernels."""

from collections import defaultdict

import numpy as np
import onnx_ir as ir

from bittrue._graph.canonical.einsum import einsum_to_matmul
from bittrue._graph.canonical.folding import fold_across_reshapes, fold_into_layer, fold_padding, per_channel
from bittrue._graph.canonical.plain_attributes import normalize_attributes
from bittrue._graph.core.access import all_nodes, attribute, constant, input_at, name_of, rank_of, sole_reader
from bittrue._graph.core.editing import Editor, absorb, become, remember, remove, retype
from bittrue._graph.core.traits import is_op
from bittrue._graph.patterns.layers import as_layer, weight_inputs


def simplify(model: ir.Model) -> None:
    editor, dropped = Editor(model), defaultdict[ir.Node, list[ir.Node]](list)
    for node in all_nodes(model.graph):
        _drop_no_op(node, dropped)
    for producer, formers in dropped.items():
        remember(producer, *formers)
    for rewrite in (
        normalize_attributes,
        einsum_to_matmul,
        _drop_index_wrapping,
        _mean_to_global_pool,
        fold_padding,
        standardize_layer,
        fold_into_layer,
        fold_across_reshapes,
    ):
        for node in all_nodes(model.graph):
            if node.graph is not None:  # not absorbed by an earlier node
                rewrite(editor, node)
    for node in all_nodes(model.graph):
        _unshare_parameters(editor, node)


def _drop_no_op(node: ir.Node, dropped: defaultdict[ir.Node, list[ir.Node]]) -> None:
    """Remove an Identity, idle Dropout or same-type Cast.

    `dropped` collects them by the producer that gets their names.
    """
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


def _drop_index_wrapping(editor: Editor, node: ir.Node) -> None:
    """Keras looks up `where(ids < 0, ids + length, ids)`, which Gather does by itself."""
    table, choice = (node.inputs[0], _maker(node.inputs[1], "Where")) if is_op(node, "Gather") else (None, None)
    if choice is None or table is None or table.shape is None:
        return
    test, moved, ids = _maker(choice.inputs[0], "Less"), _maker(choice.inputs[1], "Add"), choice.inputs[2]
    if test is not None and moved is not None and test.inputs[0] is moved.inputs[0] is ids:
        numbers = [np.ravel(np.asarray(constant(one.inputs[1]))).tolist() for one in (test, moved)]
        if numbers == [[0], [table.shape[attribute(node, "axis", 0)]]]:
            node.replace_input_with(1, ids)


def _maker(value: ir.Value | None, op_type: str) -> ir.Node | None:
    return value.producer() if value is not None and is_op(value.producer(), op_type) else None


def _mean_to_global_pool(editor: Editor, node: ir.Node) -> None:
    """Turn a ReduceMean over the spatial axes, which has no integer kernel, into GlobalAveragePool."""
    if not is_op(node, "ReduceMean") or rank_of(node.inputs[0]) != 4:
        return
    axes = constant(input_at(node, 1))
    source = node.inputs[0]
    if axes is None or sorted(axes % 4) != [2, 3] or source is None or source.dtype != ir.DataType.FLOAT:
        return
    keep_axes = attribute(node, "keepdims", 1)
    become(node, "GlobalAveragePool", source)
    if not keep_axes:
        pooled = node.outputs[0]
        editor.append_to(pooled, "Flatten")
        pooled.shape = None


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
    bias = per_channel(constant(addend), 2, 1, channels)
    if bias is not None:
        editor.set_input(node, 2, (bias * beta).astype(np.float32), f"{node.name}_bias")
        return
    node.resize_inputs(2)
    if beta != 1:
        factor = editor.constant(f"{node.name}_beta", np.asarray(beta))
        addend = editor.before(node, "Mul", [addend, factor], f"{node.name}_addend")
    editor.append_to(node.outputs[0], "Add", addend)


def _unshare_parameters(editor: Editor, node: ir.Node) -> None:
    """Give each use of a weight or bias its own constant, so that it can have its own format. Storage stays shared."""
    slots = [(node, index) for index in weight_inputs(node)]
    layer = as_layer(node)
    if layer is not None and layer.bias is not None and (adder := layer.output.producer()) is not None:
        slots.append((adder, adder.inputs.index(layer.bias)))
    for reader, index in slots:
        value = reader.inputs[index]
        if value is not None and (array := constant(value)) is not None:
            editor.set_input(reader, index, array, name_of(value))
