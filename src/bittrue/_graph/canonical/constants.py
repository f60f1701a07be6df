"""Bring every constant into the main graph as an initializer, however the file delivered it."""

import math
from typing import Any

import numpy as np
import onnx_ir as ir
from onnx import defs, helper, numpy_helper, shape_inference

from bittrue._graph.core.access import all_nodes, constant, name_of
from bittrue._graph.core.editing import Editor, remove, set_constant
from bittrue._graph.core.traits import is_op, traits_of
from bittrue._support import limits
from bittrue._support.arrays import Array
from bittrue._support.errors import InputError

# Folding an Expand or a Tile could blow a small file up, so larger results stay computed at run time.
_GROWTH_LIMIT = 16384
_INDEX_GROWTH_LIMIT = 256  # integers never become weights, so only sizes are worth folding


class HugeConstantError(InputError):
    """A node computes a constant that is beyond the limit."""


def gather_constants(model: ir.Model) -> None:
    """Move the initializers of bodies, and the values of Constant nodes, to the main graph."""
    editor = Editor(model)
    for body in model.graph.subgraphs():
        for name, value in list(body.initializers.items()):
            array = constant(value)
            if array is not None and not value.is_graph_input() and not value.is_graph_output():
                del body.initializers[name]
                model.graph.register_initializer(value)
    for node in all_nodes(model.graph):
        if is_op(node, "Constant") and "sparse_value" not in node.attributes:
            tensor = ir.convenience.get_const_tensor(node.outputs[0])
            if tensor is not None and tensor.dtype != ir.DataType.STRING:
                replace_by_constants(editor, node, [tensor.numpy()])


def fold_constants(model: ir.Model) -> None:
    """Compute ahead of time every node whose inputs are all constant."""
    editor = Editor(model)
    for node in all_nodes(model.graph):
        if is_op(node, "CastLike") and (like := node.inputs[1]) is not None and like.dtype is not None:
            node.op_type = "Cast"  # PyTorch's exporter types its constants after an activation
            node.attributes.add(ir.AttrInt64("to", like.dtype))
            node.resize_inputs(1)
        inputs = {name_of(value): constant(value) for value in node.inputs if value is not None}
        known = {name: array for name, array in inputs.items() if array is not None}
        if not known or len(known) < len(inputs) or not traits_of(node).foldable:
            continue
        if any(value.is_graph_output() for value in node.outputs):
            continue
        given = sum(array.size for array in known.values())
        if _result_size(node, known, model.opset_imports[""]) > max(given, _GROWTH_LIMIT):
            continue
        results = evaluate(node, known, model.opset_imports[""])
        if not results:
            continue
        limit = _GROWTH_LIMIT if results[0].dtype.kind in "fb" else _INDEX_GROWTH_LIMIT
        if sum(array.size for array in results) <= max(given, limit):
            replace_by_constants(editor, node, results)


def _result_size(node: ir.Node, inputs: dict[str, Array], opset: int) -> int:
    """The number of output values, by shape inference since they may not fit in memory. Zero if it is unknown."""
    types = {
        name: helper.make_tensor_type_proto(ir.DataType.from_numpy(one.dtype), one.shape)
        for name, one in inputs.items()
    }
    small = {
        name: numpy_helper.from_array(array) for name, array in inputs.items() if array.size <= _INDEX_GROWTH_LIMIT
    }
    try:
        schema = defs.get_schema(node.op_type, opset)
        found = shape_inference.infer_node_outputs(schema, ir.serde.serialize_node(node), types, small)
    except Exception:  # the runtime reports an unknown or faulty node
        return 0
    size = sum(math.prod(axis.dim_value for axis in one.tensor_type.shape.dim) for one in found.values())
    if size > limits.TENSOR_VALUES:
        raise HugeConstantError(
            f"{node.name} makes {size:,} values, and the limit is {limits.TENSOR_VALUES:,}. Check the model."
        )
    return size


def evaluate(node: ir.Node, inputs: dict[str, Array], opset: int) -> list[Array] | None:
    from onnx.reference import ReferenceEvaluator

    try:
        with np.errstate(all="ignore"):
            evaluator = ReferenceEvaluator(ir.serde.serialize_node(node), opsets={"": opset})
            results: Any = evaluator.run(None, inputs)
    except Exception:  # the reference lacks this case, so the runtime computes the node instead
        return None
    if not all(isinstance(result, np.ndarray | np.generic) for result in results):
        return None
    arrays = [np.asarray(result) for result in results]
    if len(arrays) != len(node.outputs) or any(array.dtype.kind in "OUS" for array in arrays):
        return None
    # The reference sometimes computes in a wider type than the operator declares.
    return [
        array if value.dtype is None else array.astype(value.dtype.numpy(), copy=False)
        for value, array in zip(node.outputs, arrays, strict=True)
    ]


def replace_by_constants(editor: Editor, node: ir.Node, arrays: list[Array]) -> None:
    if any(value.is_graph_output() for value in node.outputs):
        return
    for value, array in zip(node.outputs, arrays, strict=True):
        if value.uses():
            folded = ir.Value(name=value.name)
            set_constant(folded, array)
            editor.model.graph.register_initializer(folded)
            value.replace_all_uses_with(folded)
    remove(node)
