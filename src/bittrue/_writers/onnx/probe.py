"""The float graph with only some tensors quantized, to measure their sensitivity."""

from collections.abc import Collection, Mapping

import numpy as np
import onnx_ir as ir

from bittrue._graph.core.access import constant, name_of, values_by_name
from bittrue._graph.core.editing import Editor, set_constant
from bittrue._graph.patterns.layers import all_layers
from bittrue._numerics.formats import QParams
from bittrue._plan.plan import Role, State
from bittrue._support.arrays import Array
from bittrue._writers.onnx.qdq import WIDEST_QUANTIZER


def probe(state: State, tensors: Collection[str], dynamic: Mapping[str, bool] | None = None) -> ir.Model:
    """`dynamic` has further activations, whose range is taken at run time: for each row if true."""
    model, plan = state.model.clone(), state.plan
    editor, values = Editor(model), values_by_name(model)
    for layer in all_layers(model):
        if layer.weight.name in tensors and layer.bias is not None and layer.bias.name in plan.corrections:
            shift = plan.corrections[name_of(layer.bias)]
            set_constant(layer.bias, (constant(layer.bias) + shift).astype(np.float32))
    for name in tensors:
        value, spec = values[name], plan.specs[name]
        qparams = spec.fitted
        if (array := constant(value)) is not None:
            set_constant(value, qparams.dequantize(qparams.quantize(array) if spec.codes is None else spec.codes))
        elif spec.role is Role.ACTIVATION and qparams.format.bits <= WIDEST_QUANTIZER:
            add_quantizer(editor, value, qparams)
    for name, by_row in (dynamic or {}).items():
        _add_dynamic_quantizer(editor, values[name], by_row=by_row)
    return model


def _add_dynamic_quantizer(editor: Editor, value: ir.Value, *, by_row: bool) -> None:
    name, restored = name_of(value), editor.append_to(value, "Mul")
    restored.resize_inputs(2)

    def node(op_type: str, *inputs: ir.Value) -> ir.Value:
        return editor.before(restored, op_type, inputs, f"{name}_{op_type.lower()}")

    def number(given: float) -> ir.Value:
        return editor.constant(f"{name}_number", np.array(given, np.float32))

    if by_row:
        span = node("ReduceMax", node("Abs", value), editor.constant(f"{name}_axes", np.array([-1])))
    else:
        span = node("Sub", node("ReduceMax", value), node("ReduceMin", value))
    scale = node("Max", node("Div", span, number(127 if by_row else 255)), number(1e-30))
    restored.replace_input_with(0, node("Round", node("Div", value, scale)))
    restored.replace_input_with(1, scale)


def add_quantizer(editor: Editor, value: ir.Value, qparams: QParams, gain: Array | None = None) -> None:
    """Fake-quantize a value. The quantization parameters are for the value times `gain`."""
    name = name_of(value)
    parameters = [editor.constant(f"{name}_scale", qparams.scale), editor.constant(f"{name}_zero", qparams.zero_point)]
    restored = editor.append_to(value, "DequantizeLinear", *parameters)
    if gain is not None:
        factors = editor.constant(f"{name}_gain", gain.astype(np.float32))
        value = editor.before(restored, "Mul", [value, factors], f"{name}_scaled")
        editor.append_to(restored.outputs[0], "Div", factors)
    restored.replace_input_with(0, editor.before(restored, "QuantizeLinear", [value, *parameters], f"{name}_q"))
    container = np.iinfo(qparams.format.dtype)
    if (qparams.format.lowest, qparams.format.highest) != (container.min, container.max):
        ends = [editor.constant(f"{name}_limit", np.asarray(end, np.float32)) for end in qparams.bounds()]
        editor.append_to(restored.outputs[0], "Clip", *ends)
