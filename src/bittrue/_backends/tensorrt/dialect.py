"""QDQ as TensorRT parses it: INT8 and INT4 are read by DequantizeLinear and by nothing else."""

import numpy as np
import onnx_ir as ir

from bittrue._graph.canonical.constants import replace_by_constants
from bittrue._graph.core.access import attribute, constant, input_at, name_of
from bittrue._graph.core.editing import Editor, prune
from bittrue._graph.core.traits import is_op
from bittrue._graph.patterns.quantizers import PresetQuantizer, restore_rectifiers, strip_quantizers
from bittrue._support.arrays import Array
from bittrue._writers.onnx.qdq import QdqLowering


class TensorRtLowering(QdqLowering):
    def _integers(self, name: str) -> Array:
        """Narrow weights without blocks are stored as INT8."""
        form = self._plan.specs[name].format
        return super()._integers(name).astype(ir.DataType.INT4.numpy() if form.block else form.dtype)

    def _store_weight(self, node: ir.Node, index: int) -> None:
        name = name_of(node.inputs[index] or node)
        form, editor = self._plan.specs[name].format, self._editor
        self._stored[name] = editor.constant(f"{name}_q", self._integers(name))
        self._scales[name] = editor.constant(f"{name}_scale", self._plan.specs[name].fitted.scale)
        layout = {key: value for key, value in (("axis", form.axis), ("block_size", form.block)) if value is not None}
        inputs = [self._stored[name], self._scales[name]]
        node.replace_input_with(index, editor.before(node, "DequantizeLinear", inputs, f"{name}_dq", **layout))


def without_forbidden_quantizers(canonical: ir.Model) -> tuple[ir.Model, dict[str, PresetQuantizer]]:
    """Remove unsigned or asymmetric quantizers, so that the model is quantized afresh. Integer biases become floats."""
    model = canonical.clone()
    editor, restorers = Editor(model), [node for node in model.graph if is_op(node, "DequantizeLinear")]
    for node in restorers:
        codes, scale = constant(node.inputs[0]), constant(node.inputs[1])
        if codes is not None and scale is not None and codes.dtype == np.int32 and codes.ndim <= 1:
            replace_by_constants(editor, node, [(codes * scale.astype(np.float64)).astype(np.float32)])
    prune(model.graph)
    converters = [node for node in model.graph if is_op(node, "QuantizeLinear", "DequantizeLinear")]
    if all(map(is_signed_symmetric, converters)):
        return model, {}
    restore_rectifiers(model)
    return model, strip_quantizers(model)


def is_signed_symmetric(converter: ir.Node) -> bool:
    codes = converter.outputs[0] if is_op(converter, "QuantizeLinear") else converter.inputs[0]
    zero_point = constant(input_at(converter, 2))
    dtype = codes.dtype if zero_point is None and codes is not None else None
    if zero_point is not None:
        dtype = ir.DataType.from_numpy(zero_point.dtype)
    is_wide_or_unsigned = dtype is not None and dtype.is_integer() and (dtype.bitwidth > 8 or not dtype.is_signed())
    needs_blocks = dtype == ir.DataType.INT4 and not attribute(converter, "block_size")
    return not (is_wide_or_unsigned or needs_blocks or (zero_point is not None and zero_point.astype(float).any()))
