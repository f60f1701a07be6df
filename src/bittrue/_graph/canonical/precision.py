"""Make float16 and float64 models compute in float32. Their inputs and outputs keep their types."""

import numpy as np
import onnx_ir as ir

from bittrue._graph.core.access import all_nodes, all_values, constant
from bittrue._graph.core.editing import Editor, set_constant
from bittrue._graph.core.traits import Kind, Trait, has, kind_of, traits_of

_HALF, _FLOAT, _DOUBLE = ir.DataType.FLOAT16, ir.DataType.FLOAT, ir.DataType.DOUBLE


def widen_half_precision(model: ir.Model) -> None:
    graph = model.graph
    halves = [value for value in all_values(model) if value.dtype == _HALF]
    if not halves:
        return
    inputs = [value for value in graph.inputs if value.dtype == _HALF]
    outputs = [value for value in dict.fromkeys(graph.outputs) if value.dtype == _HALF and value.producer()]
    for value in halves:
        if value.is_graph_output() and value.graph is graph and value.producer() is None:
            inputs += [] if value in inputs else [value]
        elif value.is_initializer() and (array := constant(value)) is not None:
            set_constant(value, array.astype(np.float32))
        elif value not in inputs:
            value.type = _widened(value.type)
    for node in all_nodes(graph):
        _widen_attributes(node)

    editor = Editor(model)
    for value in inputs:
        if value.uses():
            editor.append_to(value, "Cast", to=_FLOAT).outputs[0].type = ir.TensorType(_FLOAT)
    for value in outputs:
        narrowed = editor.append_to(value, "Cast", to=_HALF).outputs[0]
        narrowed.type = ir.TensorType(_HALF)
        for reader, index in list(narrowed.uses()):
            reader.replace_input_with(index, value)


def _widened(kind: ir.TypeProtocol | None) -> ir.TypeProtocol:
    if isinstance(kind, ir.SequenceType | ir.OptionalType):
        return type(kind)(_widened(kind.elem_type))
    return ir.TensorType(_FLOAT)


def _widen_attributes(node: ir.Node) -> None:
    for name, attr in list(node.attributes.items()):
        if name in ("to", "dtype") and attr.type == ir.AttributeType.INT and attr.value == _HALF:
            node.attributes.add(ir.AttrInt64(name, _FLOAT))
        elif attr.type == ir.AttributeType.TENSOR and attr.as_tensor().dtype == _HALF:
            node.attributes.add(ir.AttrTensor(name, ir.tensor(attr.as_tensor().numpy().astype(np.float32))))


def narrow_double_layers(model: ir.Model) -> None:
    """Convert float64 layers, and all after them, to float32.

    Earlier nodes may need the precision, as timestamps do.
    """
    editor = Editor(model)
    narrowed: dict[ir.Value, ir.Value] = {}  # the float32 behind each float64 result
    for node in all_nodes(model.graph):
        doubles = {at: value for at, value in enumerate(node.inputs) if value is not None and value.dtype == _DOUBLE}
        multiplies = (
            kind_of(node) in (Kind.LINEAR, Kind.RECURRENT) or traits_of(node).weights or has(node, Trait.LOOKS_UP)
        )
        is_layer = multiplies and any(
            (array := constant(one)) is not None and array.ndim > 1 for one in doubles.values()
        )
        if not (is_layer or narrowed.keys() & doubles.values()) or not _follows_input_type(node):
            continue
        for at, value in doubles.items():
            if (array := constant(value)) is not None:
                editor.set_input(node, at, array.astype(np.float32), f"{value.name}_float")
            else:
                single = narrowed.get(value) or editor.before(node, "Cast", [value], f"{value.name}_float", to=_FLOAT)
                single.type, single.shape = ir.TensorType(_FLOAT), value.shape
                node.replace_input_with(at, single)
        for value in [value for value in node.outputs if value.dtype == _DOUBLE]:
            narrowed[editor.append_to(value, "Cast", to=_DOUBLE).outputs[0]] = value
            value.type = ir.TensorType(_FLOAT)


def _follows_input_type(node: ir.Node) -> bool:
    """Whether a node gives float32 for float32 inputs, and its constants fit float32."""
    values = [value for value in (*node.inputs, *node.outputs) if value is not None and value.name]
    arrays = [array for value in values if value.dtype == _DOUBLE and (array := constant(value)) is not None]
    return (
        not node.domain
        and kind_of(node) not in (Kind.CONTROL, Kind.SHAPE)
        and node.attributes.keys().isdisjoint(("to", "dtype", "value"))
        and all(isinstance(value.type, ir.TensorType) for value in values)
        and not any((np.isfinite(array) & (np.abs(array) > np.finfo(np.float32).max)).any() for array in arrays)
    )
