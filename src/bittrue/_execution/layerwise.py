"""Run a model that is too large for memory, a few layers at a time."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import onnx_ir as ir

from bittrue._execution.passthrough import SplitSession
from bittrue._execution.session import Optimization, Runner, Session
from bittrue._execution.timing import median_seconds
from bittrue._graph.core.access import constant, name_of, reads
from bittrue._graph.core.extract import extract
from bittrue._graph.core.protos import from_proto
from bittrue._graph.core.serial import is_huge, skeleton
from bittrue._graph.core.shapes import infer_shapes
from bittrue._support.arrays import Array
from bittrue._support.files.mapping import release
from bittrue._tflite.passthrough import runs_on_litert

_PART_BYTES = 128 << 20  # of weights in one part, counted as float32


def open_model(model: ir.Model, optimization: Optimization = "all") -> Runner:
    """The runner that suits the graph: split if it has TFLite operators, layerwise if it is huge, else plain."""
    if any(map(runs_on_litert, model.graph)):
        return SplitSession(model, optimization)
    return LayerwiseSession(model, optimization) if is_huge(model) else Session(model, optimization)


@dataclass(frozen=True)
class _Part:
    model: ir.Model
    session: Session
    weights: dict[str, Array]


class LayerwiseSession:
    """Weights are fed as inputs, straight from their files, so that the runtime keeps no copy."""

    def __init__(self, model: ir.Model, optimization: Optimization) -> None:
        infer_shapes(model := model.clone())
        self._outputs, self._optimization = [*map(name_of, model.graph.outputs)], optimization
        self._parts = []
        for part in _cut(model):
            light, lifted = skeleton(part)
            weights = {name: tensor.numpy() for name, tensor in lifted.items()}
            self._parts.append(_Part(part, Session(from_proto(light), optimization, frugal=True), weights))
        self._last_read = {name_of(one): part for part in self._parts for one in part.model.graph.inputs}

    def run(self, feeds: Mapping[str, Array]) -> dict[str, Any]:
        known: dict[str, Any] = dict(feeds)
        for part in self._parts:
            self._advance(part, known)
        return {name: known[name] for name in self._outputs}

    def seconds(self, feeds: Mapping[str, Array]) -> float:
        """The model's latency, as the sum over its parts. Each part is loaded with its weights, as in deployment."""
        known, total = dict(feeds), 0.0
        for part in self._parts:
            total += median_seconds([partial(Session(part.model, self._optimization).run, known)], 0)[0]
            self._advance(part, known)
        return total

    def _advance(self, part: _Part, known: dict[str, Any]) -> None:
        known |= part.session.run(known | part.weights)
        release(*part.weights.values())
        for name in [name for name in known if self._last_read.get(name) is part and name not in self._outputs]:
            del known[name]


def _cut(model: ir.Model) -> Iterator[ir.Model]:
    """Split the graph into parts of about `_PART_BYTES`, only where every crossing tensor has a known type."""
    graph = model.graph
    last_read = {value: at for at, node in enumerate(graph) for value in reads(node)}
    last_read |= dict.fromkeys(graph.outputs, len(graph))
    nodes, size = list[ir.Node](), 0
    for at, node in enumerate(graph):
        nodes.append(node)
        size += sum(4 * array.size for array in map(constant, reads(node)) if array is not None)
        if (is_last := at == len(graph) - 1) or size >= _PART_BYTES:
            leaving = [value for one in nodes for value in one.outputs if last_read.get(value, 0) > at]
            if is_last or (leaving and all(value.type is not None for value in leaving)):
                yield extract(
                    model, nodes, leaving + [one for one in graph.outputs if is_last and one.is_initializer()]
                )
                nodes, size = [], 0
