"""Wrap an operator that has no converter in a pass-through node."""

from typing import Any

import onnx_ir as ir

from bittrue._readers.tflite.builder import GraphBuilder, Operator
from bittrue._readers.tflite.trial import try_on_litert
from bittrue._support.errors import InputError
from bittrue._support.extras import tflite_schema
from bittrue._tflite.objects import Copier, builtin_code, code_index, empty_model, indices, pack
from bittrue._tflite.passthrough import passthrough_node

_OPAQUE_TYPES = ("RESOURCE", "VARIANT")


def pass_through(graph: GraphBuilder, op: Operator, flat: Any, content: bytes) -> None:
    """`flat` and `content` are the file that `graph` reads."""
    if not op.outputs:
        raise InputError(f"{op.kind} only changes the model's state, and Bittrue cannot carry it over. Remove it.")
    if (trial := try_on_litert(content)).crashes:
        raise ValueError("it crashes the interpreter")
    tensors = flat.subgraphs[0].tensors
    for index in (index for index in op.outputs if not graph.shape(index) and index in trial.shapes):
        tensors[index].shape = trial.shapes[index]  # converters cannot know the shapes of a custom operator
    read = [index for index in dict.fromkeys(op.inputs) if index >= 0 and not tensors[index].isVariable]
    computed = [index for index in read if not graph.is_constant(index)]
    alone = _alone(graph, op, flat, computed)
    is_opaque = any(graph.type_name(index) in _OPAQUE_TYPES for index in (*computed, *op.outputs))
    runs = not is_opaque and bool(trial.shapes or try_on_litert(alone).shapes)
    node = passthrough_node(
        op.kind, [graph.value(one, first=False) for one in computed], len(op.outputs), alone, runs=runs
    )
    graph.append(node, op.outputs)
    for index, value in zip(op.outputs, node.outputs, strict=True):
        # Its kernel sizes an output of the model by itself.
        is_fixed = index in graph.outputs or not (
            graph.varies(index) or -1 in indices(tensors[index].shapeSignature)[1:]
        )
        value.type = ir.TensorType(graph.data_type(index))
        value.shape = ir.Shape(graph.shape(index) if is_fixed else [None] * len(graph.shape(index)))
        graph.define(index, value, first=False)


def _alone(graph: GraphBuilder, op: Operator, flat: Any, inputs: list[int]) -> bytes:
    """A TFLite model of the one operator. Quantized inputs and outputs become float ones, as they are in the graph."""
    schema, model = tflite_schema(), empty_model()
    into = model.subgraphs[0]
    copier = Copier(flat, flat.subgraphs[0], model, into, {})

    def port(index: int, conversion: str) -> int:
        inner = copier.tensor(index)
        if not graph.is_quantized(index):
            return inner
        into.tensors.append(schema.TensorT(list(graph.shape(index)), name=graph.name(index)))
        ends = [[len(into.tensors) - 1], [inner]]
        code = code_index(model, builtin_code(conversion, 1 if graph.type_name(index) == "UINT8" else 2))
        into.operators.append(schema.OperatorT(code, *(ends if conversion == "QUANTIZE" else ends[::-1])))
        return len(into.tensors) - 1

    def copy_with_conversions(operator: Operator) -> None:
        for index in (index for index in operator.inputs if index in graph.aliases and index not in copier.tensors):
            copy_with_conversions(next(one for one in graph.operators if index in one.outputs))
        copier.operator(operator.stored)

    into.inputs = [port(index, "QUANTIZE") for index in inputs]
    copy_with_conversions(op)
    into.outputs = [port(index, "DEQUANTIZE") for index in op.outputs]
    return pack(model)
