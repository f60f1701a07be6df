"""QDQ as the QNN provider takes it: every operator between a DequantizeLinear and a QuantizeLinear of its own."""

from dataclasses import replace

import numpy as np
import onnx_ir as ir

from bittrue._backends.qnn.target import NORMALIZATIONS
from bittrue._graph.core.access import constant, input_at, name_of
from bittrue._graph.core.traits import is_op
from bittrue._numerics.formats import Format, QParams, fit_qparams
from bittrue._plan.plan import Mode, Placement
from bittrue._support.arrays import Array
from bittrue._writers.onnx.qdq import QdqLowering

_GAIN_FORMAT = Format(8, signed=False, symmetric=False)  # beside 16-bit activations too, which take no uint16 gain


class QnnLowering(QdqLowering):
    widest_fused_clamp = 16

    def _lower_inputs(self, node: ir.Node, placement: Placement) -> None:
        source = node.inputs[0] if node.inputs else None
        operand = constant(second := input_at(node, 1))
        super()._lower_inputs(node, placement)
        if placement.mode is not Mode.INTEGER or source is None:
            return
        if is_op(node, "MatMul") and operand is None and second is not None:
            self._narrow_second_operand(node, self._plan.reading(name_of(second), name_of(node)).fitted)
        elif node.op_type in NORMALIZATIONS:
            self._quantize_gain_and_bias(node, self._plan.reading(name_of(source), name_of(node)).fitted)
        elif is_op(node, "PRelu", "Min") and operand is not None:
            form = _GAIN_FORMAT if is_op(node, "PRelu") else self._plan.reading(name_of(source), name_of(node)).format
            self._quantize_constant(node, 1, operand, fit_qparams(form, operand.min(), operand.max()))

    def _narrow_second_operand(self, node: ir.Node, wide: QParams) -> None:
        """The HTP multiplies by 8 bits of it whatever the file says, so the file says that, and estimates hold."""
        if wide.format.bits > 8:
            name, qparams = f"{node.name}_input1", fit_qparams(_GAIN_FORMAT, *wide.bounds())
            inputs = [node.inputs[1], *self._parameters_of(qparams, name)]
            codes = self._editor.before(node, "QuantizeLinear", inputs, f"{name}_q")
            node.replace_input_with(1, self._restore(node, codes, name, qparams))

    def _quantize_gain_and_bias(self, node: ir.Node, source: QParams) -> None:
        if (gain := constant(node.inputs[1])) is None:
            return
        self._quantize_constant(node, 1, gain, qparams := fit_qparams(_GAIN_FORMAT, gain.min(), gain.max()))
        if (bias := constant(input_at(node, 2))) is not None:
            self._quantize_constant(
                node, 2, bias, fit_qparams(Format(32), 0, np.abs(bias).max(), source.scale * qparams.scale)
            )

    def _quantize_constant(self, node: ir.Node, index: int, array: Array, qparams: QParams) -> None:
        name = f"{node.name}_input{index}"
        codes = self._editor.constant(f"{name}_q", qparams.quantize(array))
        node.replace_input_with(index, self._restore(node, codes, name, qparams))

    def _quantize(
        self, anchor: ir.Node, value: ir.Value, name: str, qparams: QParams, low: Array, high: Array
    ) -> ir.Value:
        """The HTP cannot clip raw integers, so a clamp that the range does not imply gets its own QDQ pair."""
        editor, form = self._editor, qparams.format

        def encode(real: ir.Value) -> ir.Value:
            return editor.before(anchor, "QuantizeLinear", [real, *self._parameters_of(qparams, name)], f"{name}_q")

        def clamp(op_type: str, codes: ir.Value, *limits: ir.Value) -> ir.Value:
            real = self._restore(anchor, codes, name, qparams)
            return encode(editor.before(anchor, op_type, [real, *limits], f"{name}_clamped"))

        codes, lowest, highest = encode(value), qparams.quantize(low), qparams.quantize(high)
        if lowest.max() > form.lowest or highest.max() < form.highest:
            ends = (qparams.dequantize(np.asarray(end.max())) for end in (lowest, highest))
            codes = clamp("Clip", codes, *(editor.constant(f"{name}_limit", np.asarray(end)) for end in ends))
        if highest.min() < highest.max():
            codes = clamp("Min", codes, self._restore(anchor, editor.constant(f"{name}_cap", highest), name, qparams))
        return codes

    def _restore(self, reader: ir.Node, codes: ir.Value, name: str, qparams: QParams) -> ir.Value:
        inputs = [codes, *self._parameters_of(qparams, name)]
        return self._editor.before(reader, "DequantizeLinear", inputs, f"{name}_dq")

    def _integers(self, name: str) -> Array:
        form = self._plan.specs[name].format
        codes = super()._integers(name)
        return codes if _is_packed(form) else codes.astype(form.dtype, copy=False)

    def _stored_codes(self, reader: ir.Node, name: str, dtype: np.dtype[np.generic]) -> ir.Value:
        """INT4 goes to DequantizeLinear as it is."""
        if _is_packed(self._plan.specs[name].format) and dtype.kind != "f":
            dtype = ir.DataType.INT4.numpy()
        return super()._stored_codes(reader, name, dtype)

    def _parameters_of(self, qparams: QParams, name: str) -> list[ir.Value]:
        if _is_packed(qparams.format):
            qparams = replace(qparams, zero_point=qparams.zero_point.astype(ir.DataType.INT4.numpy()))
        return super()._parameters_of(qparams, name)


def _is_packed(form: Format) -> bool:
    """The provider takes INT4 only with a scale for each channel."""
    return form.bits <= 4 and form.axis is not None
