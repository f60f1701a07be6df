"""Keep layers that came quantized from saturating on the fused kernel, without changing their values."""

import numpy as np
import onnx_ir as ir

from bittrue._graph.core.access import attribute, constant, input_at, name_of
from bittrue._graph.core.editing import Editor
from bittrue._graph.core.traits import is_op
from bittrue._numerics.pairs import PAIR_LIMIT, worst_pair


def unsign_saturating_weights(editor: Editor, node: ir.Node) -> None:
    """Shift int8 weights to uint8 at load time. That kernel does not saturate, so it needs no pair bound."""
    weight = input_at(node, 1)
    restore = weight.producer() if weight is not None else None
    if restore is None or not is_op(restore, "DequantizeLinear") or not is_op(node, "Conv", "Gemm", "MatMul"):
        return
    codes, scale = constant(restore.inputs[0]), constant(restore.inputs[1])
    if codes is None or scale is None or codes.dtype != np.int8 or codes.ndim < 2:
        return
    if is_op(node, "Conv"):
        depthwise = codes.shape[:2] == (attribute(node, "group", 1), 1) and len(codes) > 1
        rows = np.moveaxis(codes, 1, -1).reshape(len(codes), -1)[: 0 if depthwise else None]
    else:
        rows = codes if attribute(node, "transB", 0) else codes.swapaxes(-1, -2)
    zero_point = np.zeros(scale.shape, np.int8) if input_at(restore, 2) is None else constant(restore.inputs[2])
    if zero_point is None or worst_pair(rows).max(initial=0) <= PAIR_LIMIT:
        return
    name = name_of(restore.outputs[0])
    wide = editor.before(restore, "Cast", restore.inputs[:1], f"{name}_wide", to=ir.DataType.INT32)
    shifted = editor.before(
        restore, "Add", [wide, editor.constant(f"{name}_shift", np.asarray(128, np.int32))], f"{name}_shifted"
    )
    restore.replace_input_with(0, editor.before(restore, "Cast", [shifted], f"{name}_unsigned", to=ir.DataType.UINT8))
    editor.set_input(restore, 2, np.asarray(zero_point.astype(np.int16) + 128).astype(np.uint8), f"{name}_zero_point")
