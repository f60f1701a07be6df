"""Run a graph that holds TFLite operators: those on LiteRT, and the nodes between them on ONNX Runtime."""

import threading
from collections.abc import Mapping
from itertools import groupby
from typing import Any

import numpy as np
import onnx_ir as ir

from bittrue._execution.litert import load_interpreter
from bittrue._execution.session import Optimization, Runner, RuntimeRefusalError, Session
from bittrue._graph.core.access import constant, name_of, reads
from bittrue._graph.core.extract import extract
from bittrue._graph.core.shapes import infer_shapes
from bittrue._support.arrays import Array
from bittrue._support.errors import one_line
from bittrue._tflite.passthrough import passthrough_model, runs_on_litert


class SplitSession:
    def __init__(self, model: ir.Model, optimization: Optimization) -> None:
        infer_shapes(model := model.clone())
        graph, self._parts = model.graph, list[Runner]()
        self._outputs = [*map(name_of, graph.outputs)]
        passed = [*graph.outputs, *(value for node in graph if runs_on_litert(node) for value in reads(node))]
        self._constants = {name_of(value): array for value in passed if (array := constant(value)) is not None}
        for on_litert, group in groupby(graph, runs_on_litert):
            nodes = list(group)
            if on_litert:
                self._parts += map(_Operator, nodes)
                continue
            inside = set(nodes)
            results = [value for node in nodes for value in node.outputs]
            leaving = [one for one in results if one.is_graph_output() or not inside.issuperset(one.consumers())]
            piece = extract(model, nodes, leaving)
            for value in (*piece.graph.inputs, *piece.graph.outputs):
                value.shape = None  # a file's own may be mere placeholders
            self._parts += [Session(piece, optimization)] if leaving else []

    def run(self, feeds: Mapping[str, Array]) -> dict[str, Any]:
        known = {**self._constants, **feeds}
        for part in self._parts:
            known |= part.run(known)
        return {name: known[name] for name in self._outputs}


class _Operator:
    def __init__(self, node: ir.Node) -> None:
        self._content, self._local = passthrough_model(node), threading.local()
        self._inputs, self._outputs = [*map(name_of, reads(node))], [*map(name_of, node.outputs)]

    def run(self, feeds: Mapping[str, Array]) -> dict[str, Any]:
        if not hasattr(self._local, "interpreter"):
            self._local.interpreter = load_interpreter(self._content)
        interpreter = self._local.interpreter
        try:
            interpreter.reset_all_variables()
            for name, port in zip(self._inputs, interpreter.get_input_details(), strict=True):
                interpreter.set_tensor(port["index"], np.asarray(feeds[name], port["dtype"]))
            interpreter.invoke()
        except (ValueError, RuntimeError) as error:
            raise RuntimeRefusalError(one_line(error)) from error
        results = [interpreter.get_tensor(port["index"]) for port in interpreter.get_output_details()]
        return dict(zip(self._outputs, results, strict=True))
