"""Tied embeddings: gather rows from the quantized weights of the output head, so that they are stored once."""

import numpy as np
import onnx_ir as ir

from bittrue._graph.core.access import name_of
from bittrue._graph.core.editing import Editor, become
from bittrue._graph.patterns.layers import Layer
from bittrue._graph.patterns.tied_weights import tied_embeddings
from bittrue._numerics.formats import QParams
from bittrue._plan.plan import Mode, State
from bittrue._support.arrays import Array


def tied_heads(state: State) -> dict[str, tuple[Layer, Array]]:
    """For each tied lookup, its head and each column's factor. A table with a wider format is not tied."""
    plan, found = state.plan, {}
    heads = [layer for layer in state.quantized_layers() if plan.mode(layer.name) is not Mode.INTEGER]
    for node, (head, factors) in tied_embeddings(state.model, heads).items():
        own, form = plan.specs.get(name_of(node.inputs[0] or node)), plan.specs[name_of(head.weight)].format
        can_gather = form.symmetric and form.axis is not None and (form.block or form.bits > 4)
        if own and own.format.bits <= form.bits and can_gather:
            found[name_of(node)] = head, factors
    return found


def look_up_in_head(
    editor: Editor, node: ir.Node, head: Layer, codes: ir.Value, qparams: QParams, factors: Array
) -> None:
    """Rewrite a Gather to read the head's weights. `codes` are in the layout of the head's kernel."""
    form, tokens, width = qparams.format, node.inputs[1], head.input_channels

    def add(op_type: str, what: str, *inputs: ir.Value | Array | list[int] | None, **attributes: object) -> ir.Value:
        name = f"{node.name}_{what}"
        given = [
            editor.constant(f"{name}_value", np.asarray(one)) if isinstance(one, list | np.ndarray) else one
            for one in inputs
        ]
        return editor.before(node, op_type, given, name, **attributes)

    flat = add("Reshape", "tokens", tokens, [-1])
    if form.block:
        packed = add("Cast", "bytes", add("Gather", "packed", codes, flat), to=ir.DataType.INT32)
        byte = np.arange(256)[:, None]
        meanings = (byte if form.bits == 8 else np.hstack([byte & 15, byte >> 4])) + form.lowest
        steps = add("Reshape", "blocks", add("Gather", "steps", meanings.astype(np.float32), packed), [0, 0, -1])
        scales = np.ascontiguousarray(qparams.scale if form.axis == 1 else qparams.scale.T)  # as the head has them
        rows = add("Mul", "scaled", steps, add("Unsqueeze", "scale", add("Gather", "scales", scales, flat), [2]))
        rows = add("Slice", "rows", add("Reshape", "padded", rows, [0, -1]), [0], [width], [1])
    else:
        steps = add("Gather", "steps", codes, flat, axis=head.weight_axis)
        steps = add(
            "Cast", "cast", add("Transpose", "rows", steps) if head.weight_axis else steps, to=ir.DataType.FLOAT
        )
        rows = add("Mul", "scaled", steps, add("Unsqueeze", "scale", add("Gather", "scales", qparams.scale, flat), [1]))
    if not np.allclose(factors, 1):
        rows = add("Mul", "unsmoothed", rows, factors)
    become(node, "Reshape", rows, add("Concat", "shape", add("Shape", "sizes", tokens), [width], axis=0))
