"""Refuse an ONNX model that is damaged, exceeds the limits, or refers to files outside its folder."""

import functools
import math
from collections.abc import Iterator
from pathlib import PureWindowsPath

import onnx_ir as ir

from bittrue._graph.core.access import all_nodes, all_values, name_of, subgraphs
from bittrue._support import limits
from bittrue._support.errors import InputError


def check_size(model: ir.Model, name: str) -> None:
    @functools.cache
    def count(graph: ir.Graph, depth: int) -> int:
        if depth > limits.NESTING:
            raise InputError(f"{name} nests bodies or functions more than {limits.NESTING} deep. Flatten it.")
        called = [model.functions[key].graph for node in graph if (key := node.op_identifier()) in model.functions]
        inner = [*called, *(body for node in graph for body in subgraphs(node))]
        return len(graph) + sum(count(body, depth + 1) for body in inner)

    if (nodes := count(model.graph, 0)) > limits.NODES:
        raise InputError(f"{name} has {nodes:,} operators, and the limit is {limits.NODES:,}. Export it in parts.")
    for value in model.graph.inputs:
        if math.prod(size for size in value.shape or () if isinstance(size, int) and size > 0) > limits.INPUT_VALUES:
            raise InputError(
                f"The input {value.name!r} of {name} has more than {limits.INPUT_VALUES:,} values. "
                "Export the model with a smaller or dynamic shape."
            )


def external_tensors(model: ir.Model) -> Iterator[ir.ExternalTensor]:
    graphs = [*model.graphs(), *(function.graph for function in model.functions.values())]
    tensors = [value.const_value for graph in graphs for value in graph.initializers.values()]
    for attr in (attr for graph in graphs for node in all_nodes(graph) for attr in node.attributes.values()):
        if not attr.is_ref() and attr.type in (ir.AttributeType.TENSOR, ir.AttributeType.TENSORS):
            tensors += attr.value if attr.type == ir.AttributeType.TENSORS else [attr.value]
    return (tensor for tensor in tensors if isinstance(tensor, ir.ExternalTensor))


def leaves_folder(location: str) -> bool:
    path = PureWindowsPath(location)  # which knows both separators
    return bool(path.anchor) or ".." in path.parts


def check_structure(model: ir.Model) -> None:
    texts = [*model.opset_imports, *map(name_of, all_values(model))]
    for node in all_nodes(model.graph):
        texts += [name_of(node), node.op_type, node.domain, *node.attributes]
    if not all(isinstance(text, str) for text in texts):  # protobuf gives bytes for broken UTF-8
        raise ValueError("a name in it is not text")
    wanted = [*(value for node in all_nodes(model.graph) for value in node.inputs), *model.graph.outputs]
    for value in wanted:
        if value is not None and not (value.producer() or value.is_graph_input() or value.is_initializer()):
            raise ValueError(f"nothing computes the tensor {value.name!r}")
