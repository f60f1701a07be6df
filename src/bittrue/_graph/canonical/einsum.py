"""Rewrite an Einsum with constant weights, as Keras and JAX export their dense layers, into a MatMul."""

import math

import numpy as np
import onnx_ir as ir

from bittrue._graph.core.access import attribute, constant, rank_of
from bittrue._graph.core.editing import Editor, become
from bittrue._graph.core.traits import is_op


def einsum_to_matmul(editor: Editor, node: ir.Node) -> None:
    if not is_op(node, "Einsum") or [constant(value) is None for value in node.inputs] not in ([1, 0], [0, 1]):
        return
    at = int(constant(node.inputs[0]) is None)
    source, weights = node.inputs[1 - at], constant(node.inputs[at])
    assert source is not None
    assert weights is not None
    operands, arrow, result = "".join(attribute(node, "equation").split()).partition("->")
    ours, theirs = operands.split(",")[1 - at], operands.split(",")[at]
    if not arrow:
        result = "..." * ("..." in ours) + "".join(sorted(one for one in ours + theirs if operands.count(one) == 1))
    if "..." in ours:
        if (rank := rank_of(source)) is None:
            return
        leading = "".join(map(str, range(rank - len(ours) + 3)))
        ours, result = ours.replace("...", leading), result.replace("...", leading)
    rows, columns = ([one for one in labels if one in result] for labels in (ours, theirs))
    summed = [one for one in ours if one not in result]
    repeats = any(len(set(labels)) < len(labels) for labels in (ours, theirs))
    if repeats or not summed or not columns or set(rows) & set(columns) or set(theirs) != {*summed, *columns}:
        return  # a trace, or a product for each head, is no single matrix
    sizes = dict(zip(theirs, weights.shape, strict=True))
    if source.shape is not None and any(
        isinstance(size := source.shape[ours.index(one)], int) and size != sizes[one] for one in summed
    ):
        return  # it broadcasts

    def shape(lengths: list[int]) -> ir.Value:
        return editor.constant(f"{node.name}_shape", np.array([0] * len(rows) + lengths, np.int64))

    depth = math.prod(sizes[one] for one in summed)
    if (order := [ours.index(one) for one in rows + summed]) != sorted(order):
        source = editor.before(node, "Transpose", [source], f"{node.name}_rows", perm=order)
    if len(summed) > 1:
        source = editor.before(node, "Reshape", [source, shape([depth])], f"{node.name}_joined")
    matrix = np.ascontiguousarray(weights.transpose([theirs.index(one) for one in summed + columns]).reshape(depth, -1))
    become(node, "MatMul", source, node.inputs[at])
    editor.set_input(node, 1, matrix, f"{node.name}_weight")
    if (order := [(rows + columns).index(one) for one in result]) != sorted(order):
        editor.append_to(node.outputs[0], "Transpose", perm=order)
        node.outputs[0].shape = None
    if len(columns) > 1:
        editor.append_to(node.outputs[0], "Reshape", shape([sizes[one] for one in columns]))
        node.outputs[0].shape = None
