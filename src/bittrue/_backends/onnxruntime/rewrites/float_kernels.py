"""Fuse decomposed GELU and Softmax into single operators, so that no step changes their parts."""

import math

import onnx_ir as ir

from bittrue._graph.core.access import all_nodes, attribute, constant, sole_reader
from bittrue._graph.core.editing import become, prune, remember
from bittrue._graph.core.traits import is_op


def with_fused_float_ops(canonical: ir.Model) -> ir.Model:
    if not any(_gelu_chain(node) or _flattened_input(node) for node in all_nodes(canonical.graph)):
        return canonical
    model = canonical.clone()
    for node in all_nodes(model.graph):
        if chain := _gelu_chain(node):
            for part in chain[:-1]:
                remember(chain[-1], part)
            become(chain[-1], "Gelu", chain[0].inputs[0])
        elif (source := _flattened_input(node)) is not None and (restore := sole_reader(node.outputs[0])):
            remember(restore, node)
            become(restore, "Softmax", source)
    prune(model.graph)
    return model


def _gelu_chain(erf: ir.Node) -> list[ir.Node]:
    """The nodes of x * (erf(x / sqrt(2)) + 1) * 0.5. Smoothing would fold its factors into that last number."""
    divide = erf.inputs[0].producer() if is_op(erf, "Erf") and erf.inputs[0] is not None else None
    if divide is None or not _applies(divide, "Div", math.sqrt(2)):
        return []
    chain = [divide, erf]
    while len(chain) < 5 and (reader := sole_reader(chain[-1].outputs[0])) is not None:
        chain.append(reader)
    if len(chain) < 5 or not _applies(chain[2], "Add", 1) or not _applies(chain[4], "Mul", 0.5):
        return []
    return chain if is_op(chain[3], "Mul") and divide.inputs[0] in chain[3].inputs else []


def _applies(node: ir.Node, op_type: str, number: float) -> bool:
    operand = constant(node.inputs[1]) if is_op(node, op_type) else None
    return operand is not None and operand.shape == () and math.isclose(operand.item(), number, rel_tol=1e-6)


def _flattened_input(softmax: ir.Node) -> ir.Value | None:
    """The input of a Softmax that the opset converter needlessly wrapped in Flatten and Reshape."""
    flatten = softmax.inputs[0].producer() if is_op(softmax, "Softmax") and softmax.inputs[0] is not None else None
    if flatten is None or not is_op(flatten, "Flatten") or (source := flatten.inputs[0]) is None:
        return None
    restore = sole_reader(softmax.outputs[0])
    sizes = restore.inputs[1].producer() if restore and is_op(restore, "Reshape") and restore.inputs[1] else None
    restored = sizes is not None and is_op(sizes, "Shape") and not sizes.attributes and sizes.inputs[0] is source
    last_axes = (-1,) if source.shape is None else (-1, len(source.shape) - 1)
    is_last = attribute(flatten, "axis", 1) in last_axes and attribute(softmax, "axis", -1) in (-1, 1)
    return source if restored and is_last else None
