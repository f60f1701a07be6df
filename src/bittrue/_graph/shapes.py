"""Type and shape inference that never stops the job."""

import onnx
import onnx_ir as ir

from bittrue._graph.access import all_nodes, name_of, values_by_name
from bittrue._graph.protos import from_proto
from bittrue._graph.serial import skeleton


def forget_shapes(model: ir.Model) -> None:
    """Shapes stored in a file go stale when someone edits its inputs, so only the interface is trusted."""
    for node in all_nodes(model.graph):
        for value in node.outputs:
            if node.domain == "" and not value.is_graph_output():
                value.shape = None


def infer_shapes(model: ir.Model) -> None:
    """Fill in what can be inferred. The model's inputs and outputs stay as the user declared them."""
    try:
        inferred = onnx.shape_inference.infer_shapes(skeleton(model)[0], data_prop=True)
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError):
        return
    found = values_by_name(from_proto(inferred))
    interface = set(model.graph.outputs)
    for node in all_nodes(model.graph):
        for value in node.outputs:
            if (twin := found.get(name_of(value))) is not None and value not in interface:
                value.type = twin.type or value.type
                value.shape = value.shape if twin.shape is None else twin.shape
