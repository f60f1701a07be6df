"""Best-effort type and shape inference: a failure leaves the shapes unknown and raises nothing."""

import onnx
import onnx_ir as ir

from bittrue._graph.core.access import all_nodes, name_of, values_by_name
from bittrue._graph.core.protos import from_proto, graph_protos
from bittrue._graph.core.serial import skeleton


def forget_shapes(model: ir.Model) -> None:
    """Clear the shapes of inner tensors, which are stale if someone edited the model's inputs."""
    for node in all_nodes(model.graph):
        for value in node.outputs:
            if node.domain == "" and not value.is_graph_output():
                value.shape = None


def infer_shapes(model: ir.Model) -> None:
    """Fill in what can be inferred. The model's inputs and outputs stay as the user declared them."""
    try:
        proto = _without_group_norms(_with_local_constants(skeleton(model)[0]))
        inferred = onnx.shape_inference.infer_shapes(proto, data_prop=True)
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError):
        return
    found = values_by_name(from_proto(inferred))
    interface = set(model.graph.outputs)
    for node in all_nodes(model.graph):
        for value in node.outputs:
            if (twin := found.get(name_of(value))) is not None and value not in interface:
                value.type = twin.type or value.type
                value.shape = value.shape if twin.shape is None else twin.shape


def _without_group_norms(proto: onnx.ModelProto) -> onnx.ModelProto:
    """They keep their input's type and shape, which old releases of onnx do not infer."""
    for node in (node for graph in graph_protos(proto.graph) for node in graph.node):
        if (node.domain, node.op_type) == ("", "GroupNormalization"):
            node.op_type = "Identity"
            del node.input[1:], node.attribute[:]
    return proto


def _with_local_constants(proto: onnx.ModelProto) -> onnx.ModelProto:
    """Copy outer int64 constants into each subgraph, since inference there cannot see their values."""
    outer = {one.name: one for one in proto.graph.initializer if one.data_type == onnx.TensorProto.INT64}
    for number, body in enumerate(graph for graph in graph_protos(proto.graph) if graph is not proto.graph):
        local = {name: f"{name}/body_{number}" for node in body.node for name in node.input if name in outer}
        for name, renamed in local.items():
            (copy := body.initializer.add()).CopyFrom(outer[name])
            copy.name = renamed
        for node in body.node:
            node.input[:] = [local.get(name, name) for name in node.input]
    return proto
