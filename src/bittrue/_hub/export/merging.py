"""Merge a decoder's graphs without and with a cache into one, whose input `use_cache_branch` picks between them."""

import hashlib

import numpy as np
import onnx_ir as ir

from bittrue._data.streams.decoder_feeds import CACHE_SWITCH
from bittrue._graph.core.access import all_nodes, name_of


def merge_decoders(first: ir.Model, later: ir.Model) -> ir.Model:
    """Both are used up. Equal weights are stored once. With a cache, the encoder's part of the next one is empty."""
    inputs: dict[str, ir.Value] = {}
    weights: dict[tuple[object, ...], ir.Value] = {}
    outputs = [ir.Value(name=one.name, type=one.type, shape=one.shape) for one in first.graph.outputs]
    for output in outputs:
        if name_of(output) not in [*map(name_of, later.graph.outputs)]:
            later.graph.append(empty := _empty_cache(output))
            later.graph.outputs.append(empty.outputs[0])
    for prefix, graph in (("", first.graph), ("cached", later.graph)):
        results = {name_of(value): value for value in graph.outputs}
        graph.outputs[:] = [results[name_of(output)] for output in outputs]
        for value in graph.inputs:
            shared = inputs.setdefault(name_of(value), ir.Value(name=value.name, type=value.type, shape=value.shape))
            value.replace_all_uses_with(shared)
        for value in graph.initializers.values():
            tensor = value.const_value
            assert tensor is not None
            key = tensor.dtype, tensor.shape.numpy(), hashlib.sha256(tensor.tobytes()).digest()
            own = ir.Value(name=f"{prefix}{value.name}", type=value.type, shape=value.shape, const_value=tensor)
            value.replace_all_uses_with(weights.setdefault(key, own))
        graph.inputs.clear()
        graph.initializers.clear()
        graph.name = prefix or "first"
        for node in all_nodes(graph):
            node.name = f"{prefix}{node.name}"
            for value in node.outputs:
                value.name = f"{graph.name}/{value.name}"
    switch = ir.Value(name=CACHE_SWITCH, type=ir.TensorType(ir.DataType.BOOL), shape=ir.Shape([1]))
    branches = {"then_branch": later.graph, "else_branch": first.graph}
    choice = ir.node("If", [switch], branches, outputs=outputs, name="decoder")
    graph = ir.Graph(
        [*inputs.values(), switch],
        outputs,
        nodes=[choice],
        initializers=[*weights.values()],
        opset_imports=dict(first.opset_imports),
        name="merged",
    )
    return ir.Model(graph, ir_version=first.ir_version, producer_name=first.producer_name)


def _empty_cache(like: ir.Value) -> ir.Node:
    sizes = [size if isinstance(size, int) else 1 for size in like.shape or ()]
    node = ir.node("Constant", [], {"value": ir.tensor(np.zeros([0, *sizes[1:]], np.float32))}, name=f"/no_{like.name}")
    node.outputs[0].name, node.outputs[0].type = like.name, like.type
    return node
