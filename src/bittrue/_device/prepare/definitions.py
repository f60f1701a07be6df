"""Replace an operator by its function body from the ONNX specification."""

from collections.abc import Collection

import onnx
import onnx_ir as ir
from onnx import defs
from onnx_ir.passes import common

from bittrue._graph.canonical.constants import gather_constants
from bittrue._graph.core.access import all_nodes
from bittrue._graph.core.editing import aliases, remember
from bittrue._graph.core.naming import name_everything
from bittrue._graph.core.shapes import infer_shapes
from bittrue._graph.core.traits import is_op

_DOMAIN = "bittrue.definition"


def expand_definitions(model: ir.Model, known: Collection[str]) -> None:
    """Inline the function body of each operator that has one and is not `known`."""
    opset = model.opset_imports[""]
    unknown = [node for node in all_nodes(model.graph) if not node.domain and node.op_type not in known]
    for number, node in enumerate(unknown):
        if (function := _definition(node, opset)) is not None:
            function.name = node.op_type = f"{node.op_type}_{number}"
            function.domain = node.domain = _DOMAIN
            function.opset_imports[""] = opset
            for part in all_nodes(function.graph):
                part.name = f"{aliases(node)[0]}_{part.op_type.lower()}"
                remember(part, node)
            model.functions[function.identifier()] = function
    if model.functions:
        common.InlinePass()(model)
        name_everything(model)
        gather_constants(model)
        infer_shapes(model)
        expand_definitions(model, known)  # a definition may use another


def _definition(node: ir.Node, opset: int) -> ir.Function | None:
    """A node's function body, or None. A random operator is not expanded, so that its refusal can name it."""
    if (
        not defs.has(node.op_type, opset)
        or is_op(node, "Bernoulli")
        or any(one and not one.type for one in node.inputs)
    ):
        return None
    schema, content = defs.get_schema(node.op_type, opset), b""
    if versions := [one for one in schema.function_opset_versions if one <= opset]:  # type: ignore[attr-defined]
        content = schema.get_function_with_opset_version(max(versions))  # type: ignore[attr-defined]
    elif versions := [one for one in schema.context_dependent_function_opset_versions if one <= opset]:  # type: ignore[attr-defined]
        types = [(ir.serde.serialize_value(one).type if one else onnx.TypeProto()) for one in node.inputs]
        content = schema.get_context_dependent_function_with_opset_version(  # type: ignore[attr-defined]
            max(versions), ir.serde.serialize_node(node).SerializeToString(), [one.SerializeToString() for one in types]
        )
    if not content:
        return None
    for name, declared in schema.attributes.items():
        if name not in node.attributes and declared.default_value.name:
            node.attributes.add(ir.serde.deserialize_attribute(declared.default_value))
    proto = onnx.FunctionProto.FromString(content)
    # It computes only the outputs that the node has. Those that the node leaves out repeat the first, and are dropped.
    proto.output[:] = [
        name if value.name else proto.output[0] for name, value in zip(proto.output, node.outputs, strict=False)
    ]
    return ir.serde.deserialize_function(proto)
