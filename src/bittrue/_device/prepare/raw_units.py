"""Move a normalization of features in raw units into the input's conversion, since no one scale suits them."""

from collections.abc import Iterable

import numpy as np
import onnx_ir as ir

from bittrue._graph.canonical.folding import batch_norm_as_affine
from bittrue._graph.core.access import attribute, constant, sole_reader
from bittrue._graph.core.editing import Editor, remember, remove
from bittrue._graph.core.traits import is_op
from bittrue._plan.device.options import keep_float, mark_edge
from bittrue._support.arrays import Array

_MOST_COARSENING = 4  # of a feature's step if the raw input is quantized, which is two of its bits
_REASON = "it normalizes features that share no scale"


def normalize_at_input(model: ir.Model, port: ir.Value, samples: Iterable[Array], *, float_fallback: bool) -> None:
    """The normalization becomes an Add and a Mul straight after the input, if the samples show that this matters."""
    if port.dtype != ir.DataType.FLOAT or port.shape is None:
        return
    rank, nodes, value = len(port.shape), list[ir.Node](), port
    order, gains, offsets = list(range(rank)), np.ones([1] * rank), np.zeros([1] * rank)
    while (node := sole_reader(value)) is not None and not node.outputs[0].is_graph_output():
        if is_op(node, "Transpose"):
            order = [order[axis] for axis in attribute(node, "perm", range(rank)[::-1])]
        elif (affine := _as_affine(node, value, rank)) is not None:
            gain, offset = (part.transpose(np.argsort(order)) for part in affine)
            gains, offsets, nodes = gains * gain, offsets * gain + offset, [*nodes, node]
        else:
            break
        value = node.outputs[0]
    if not nodes or not (np.isfinite(gains).all() and np.isfinite(offsets).all() and gains.all()):
        return
    raw, normalized = [0.0], [0.0]
    for sample in samples:
        if (scaled := sample * gains + offsets).shape != sample.shape:
            return
        raw += sample.min(initial=0), sample.max(initial=0)
        normalized += scaled.min(initial=0), scaled.max(initial=0)
    if not np.ptp(raw) * np.abs(gains).max() > _MOST_COARSENING * np.ptp(normalized):
        return
    editor, value = Editor(model), port
    for node in nodes:
        node.outputs[0].replace_all_uses_with(next(one for one in node.inputs if one and constant(one) is None))
        remove(node)
    for op_type, operand in (("Add", offsets / gains), ("Mul", gains)):
        added = editor.append_to(value, op_type, editor.constant(f"{port.name}_units", operand.astype(np.float32)))
        remember(added, *nodes)
        if float_fallback:
            keep_float(added, _REASON)
        else:
            mark_edge(added)
        value = added.outputs[0]


def _as_affine(node: ir.Node, source: ir.Value, rank: int) -> tuple[Array, Array] | None:
    """The factor and the offset, with the rank of the input."""
    if is_op(node, "BatchNormalization") and (gain := constant(node.inputs[1])) is not None:
        affine, shape = batch_norm_as_affine(node, gain.size), (1, -1, *[1] * (rank - 2))
        return affine and (affine[0].reshape(shape), affine[1].reshape(shape))
    is_first = node.inputs[0] is source
    operand = constant(node.inputs[is_first]) if is_op(node, "Add", "Sub", "Mul", "Div") else None
    if operand is None or operand.ndim > rank or (is_op(node, "Div") and not (is_first and operand.all())):
        return None
    operand = operand.astype(np.float64).reshape((1,) * (rank - operand.ndim) + operand.shape)
    one = np.ones([1] * rank)
    if is_op(node, "Mul", "Div"):
        return operand if is_op(node, "Mul") else 1 / operand, 0 * one
    return (one, operand) if is_op(node, "Add") else (one, -operand) if is_first else (-one, operand)
