"""From the canonical graph to one with fixed shapes, whose operators the HTP has."""

from collections.abc import Mapping

import numpy as np
import onnx_ir as ir

from bittrue._backends.qnn.target import NORMALIZATIONS, TARGET
from bittrue._device.prepare.form import to_device_form
from bittrue._device.prepare.unsupported import refusal
from bittrue._graph.core.access import attribute, constant, input_at, is_static, name_of, static_shape, values_by_name
from bittrue._graph.core.editing import Editor
from bittrue._graph.core.shapes import infer_shapes
from bittrue._graph.core.traits import Kind, data_inputs, is_op, kind_of
from bittrue._graph.patterns.clamps import clamp_limits
from bittrue._graph.patterns.layers import as_layer, is_embedding, weight_values
from bittrue._graph.patterns.quantizers import PresetQuantizer, restore_rectifiers
from bittrue._graph.patterns.windows import window_of
from bittrue._plan.device.full_integer import edge_nodes
from bittrue._plan.device.options import DeviceOptions, keep_float
from bittrue._plan.recipe import Recipe

_NATIVE = {*NORMALIZATIONS, "HardSigmoid", "Neg", "Gather", "LogSoftmax", "Softplus", "LSTM", "GRU", "RNN"}
_NATIVE |= {"Expand", "Tile"}
_HIGHEST_RANK = 5


def prepare_for_htp(
    canonical: ir.Model, shapes: Mapping[str, tuple[int, ...]], recipe: Recipe
) -> tuple[ir.Model, dict[str, PresetQuantizer]]:
    restore_rectifiers(source := canonical.clone())
    model, quantizers = to_device_form(source, shapes, hard_swish=True, native=_NATIVE)
    editor = Editor(model)
    for node in list(model.graph):
        _avoid_wrong_kernels(editor, node)
        _add_axis_to_embedding(editor, node)
    infer_shapes(model)
    edges = edge_nodes(model.graph)
    nodes = [node for node in model.graph if node not in edges]
    faults = {node: fault for node in nodes if _computes_floats(node) and (fault := _fault(node)) is not None}
    if faults and recipe.device.integer_only is not False:
        other = "add --no-integer-only, which leaves it to the HTP's float16 kernels or the CPU"
        raise refusal(
            model, "qnn has no integer kernel for", faults, {name: name for name in values_by_name(canonical)}, other
        )
    for node in nodes:
        if node in faults:
            keep_float(node, f"no integer kernel for {faults[node]}")
        elif not _computes_floats(node):
            keep_float(node, "")
    inputs = zip(canonical.graph.inputs, model.graph.inputs, strict=True)
    fixed = [name_of(new) for old, new in inputs if not is_static(old)]
    DeviceOptions(float_fallback=True, fixed_inputs=fixed).attach(model)
    return model, quantizers


def _avoid_wrong_kernels(editor: Editor, node: ir.Node) -> None:
    """Rewrite two forms for which the simulator of onnxruntime-qnn 2.7 silently gives wrong results."""
    if is_op(node, "AveragePool") and attribute(node, "ceil_mode") and is_static(node.outputs[0]):
        window, rank = window_of(node), len(static_shape(node.inputs[0])) - 2
        for name in ("ceil_mode", "auto_pad", "count_include_pad"):
            node.attributes.pop(name, None)
        node.attributes.add(ir.AttrInt64s("pads", [*window.before[-rank:], *window.after[-rank:]]))
    pads = constant(node.inputs[1]) if is_op(node, "Pad") and input_at(node, 3) is None else None
    if pads is not None and pads[-1] and pads.reshape(2, -1)[:, :-1].any():  # so the last axis is padded apart
        last = np.tile(np.arange(len(pads) // 2) == len(pads) // 2 - 1, 2)
        inputs = [node.inputs[0], editor.constant(f"{node.name}_pads", pads * ~last), *node.inputs[2:]]
        padded = editor.before(node, "Pad", inputs, f"{node.name}_padded", mode=attribute(node, "mode", "constant"))
        node.replace_input_with(0, padded)
        editor.set_input(node, 1, pads * last, f"{node.name}_pads")


def _add_axis_to_embedding(editor: Editor, node: ir.Node) -> None:
    """Give an embedding table a third axis, so that it gets one scale. The HTP has no scale per row."""
    if is_embedding(node) and (table := constant(node.inputs[0])) is not None:
        editor.set_input(node, 0, table[:, None], f"{node.name}_table")
        result = node.outputs[0]
        editor.append_to(result, "Squeeze", editor.constant(f"{node.name}_axis", np.array([-2], np.int64)))
        result.shape = None


def _computes_floats(node: ir.Node) -> bool:
    """Whether it reads and writes floats. Indices and masks need no quantizers."""
    makes_floats = any(value.dtype == ir.DataType.FLOAT for value in node.outputs)
    reads_floats = any(value.dtype == ir.DataType.FLOAT for value in data_inputs(node))
    return makes_floats and reads_floats


def _fault(node: ir.Node) -> str | None:
    if not TARGET.has_integer_kernel(node):
        return node.op_type
    values = [*data_inputs(node), *(value for value in node.outputs if value.name)]
    if not all(map(is_static, values)):
        return f"{node.op_type} on a tensor whose shape depends on the data"
    if max(len(static_shape(value)) for value in values) > _HIGHEST_RANK:
        return f"{node.op_type} with over {_HIGHEST_RANK} axes"
    multiplies_activations = is_op(node, "MatMul") and not weight_values(node)
    takes_constants = node.op_type in NORMALIZATIONS and any(constant(one) is None for one in node.inputs[1:] if one)
    if (
        (kind_of(node) is Kind.LINEAR and as_layer(node) is None and not multiplies_activations)
        or (kind_of(node) is Kind.CLAMP and clamp_limits(node) is None)
        or takes_constants
    ):
        return f"{node.op_type} with computed parameters"
    return None
