"""Resource variables, and the subgraph that initializes them."""

from typing import Any

from bittrue._readers.tflite.builder import GraphBuilder, Operator, text
from bittrue._readers.tflite.ops.common import Converter
from bittrue._support.errors import InputError
from bittrue._support.extras import tflite_schema
from bittrue._tflite.objects import enum_names

LSTM = "UNIDIRECTIONAL_SEQUENCE_LSTM"


def _kinds(root: Any) -> list[str]:
    names = enum_names("BuiltinOperator")
    codes = map(root.OperatorCodes, range(root.OperatorCodesLength()))
    return [names.get(max(code.BuiltinCode(), code.DeprecatedBuiltinCode()), "") for code in codes]


def operator_kinds(content: bytes) -> list[str]:
    return _kinds(tflite_schema().Model.GetRootAs(content))


def is_streaming(content: bytes) -> bool:
    """Whether the model keeps state between calls. An LSTM over several steps does not count."""
    root = tflite_schema().Model.GetRootAs(content)
    kinds, graph = _kinds(root), root.Subgraphs(0)
    for operator in map(graph.Operators, range(graph.OperatorsLength())):
        if kinds[operator.OpcodeIndex()] == LSTM:
            options, table = tflite_schema().UnidirectionalSequenceLSTMOptions(), operator.BuiltinOptions()
            options.Init(table.Bytes, table.Pos)
            if graph.Tensors(operator.Inputs(0)).Shape(0 if options.TimeMajor() else 1) == 1:
                return True
    return "ASSIGN_VARIABLE" in kinds or "SVDF" in kinds


def _variable_name(graph: GraphBuilder, handle: int) -> str:
    options = next(op.options for op in graph.operators if op.outputs == [handle])
    return text(options.container) + text(options.sharedName)


def _call_once(graph: GraphBuilder, op: Operator) -> None:
    inner = graph.subgraph(op.options.initSubgraphIndex)
    for step in inner.operators:
        if step.kind == "ASSIGN_VARIABLE" and (first := inner.real_numbers(step.inputs[1])) is not None:
            graph.initial_values[_variable_name(inner, step.inputs[0])] = first
        elif step.kind != "VAR_HANDLE":
            raise InputError(
                f"The model computes the first values of its variables, with {step.kind}, and Bittrue reads only "
                "constant ones. Convert it with constant initializers."
            )


def _read(graph: GraphBuilder, op: Operator) -> None:
    name, (result,) = _variable_name(graph, op.inputs[0]), op.outputs
    if name in graph.variables:
        graph.define(result, graph.variables[name], first=False)
    else:
        graph.declare_variable(name, result, graph.shape(result))


def _assign(graph: GraphBuilder, op: Operator) -> None:
    graph.variables[_variable_name(graph, op.inputs[0])] = graph.value(op.inputs[1], first=False)


CONVERTERS: dict[str, Converter] = {
    "CALL_ONCE": _call_once,
    "VAR_HANDLE": lambda graph, op: None,
    "READ_VARIABLE": _read,
    "ASSIGN_VARIABLE": _assign,
}
