"""Run a graph piece by piece, each piece on all samples, with the tensors in between stored on disk.

A layer can then be fitted to its actual inputs, after the earlier layers were changed, for the cost of one pass.
"""

from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import TypeVar

import numpy as np
import onnx_ir as ir

from bittrue._data.samples.samples import Samples
from bittrue._data.sources.columns import Spool
from bittrue._execution.pieces import PieceRunner, cut_piece, store_feeds
from bittrue._execution.session import Optimization
from bittrue._execution.taps import Tapped
from bittrue._graph.core.access import all_nodes, name_of, rank_of, reads, subgraphs
from bittrue._graph.core.editing import Editor
from bittrue._graph.core.extract import ancestors, places
from bittrue._graph.core.traits import Trait, has
from bittrue._support.arrays import Array

_Value = TypeVar("_Value")


class PiecewiseExecutor:
    """The part of `model` that has not run yet may be edited between calls."""

    def __init__(self, model: ir.Model, samples: Samples, optimization: Optimization) -> None:
        self._model, self._optimization = model, optimization
        feeds = store_feeds(model, samples)
        self._stored = {value: feeds[name_of(value)] for value in model.graph.inputs}
        self._count = len(list(samples.shards(1)))
        self._order, self._repeated = places(model.graph), _repeated_nodes(model.graph)
        self._needs = {node: set(self._kept_reads(node)) for node in model.graph if node not in self._repeated}
        self._readers = Counter(value for values in self._needs.values() for value in values)  # still to run
        self._owner = {inner: node for node in model.graph for body in subgraphs(node) for inner in all_nodes(body)}

    def __len__(self) -> int:
        return self._count

    def read(
        self, wanted: Sequence[tuple[ir.Node, ir.Value]], work: Callable[[int, list[list[Array]]], _Value]
    ) -> Iterator[_Value]:
        """Run the graph up to the first wanted node, and compute the wanted values without advancing further.

        `work` gets each batch's index and, for each value, one array for each time that it was computed.
        """
        graph, tops = self._model.graph, [self._owner.get(node, node) for node, _ in wanted]
        values = [value for _, value in wanted]
        done = [earlier for earlier in ancestors(self._order, reads(tops[0]), self._stored) if earlier in self._needs]
        for earlier in done:
            self._readers.subtract(self._needs.pop(earlier))
        fresh = {result: Spool() for earlier in done for result in earlier.outputs if self._readers[result]}
        outputs = list(fresh)
        for value, top in zip(values, tops, strict=True):
            outputs += [value] if value.graph is graph else top.outputs
        given = {name_of(stored): spool for stored, spool in self._stored.items()}
        nodes = ancestors(self._order, outputs, self._stored)
        piece = cut_piece(self._model, nodes, list(dict.fromkeys(outputs)), given)
        transposed = {name_of(one) for one in [*piece.graph.inputs, *piece.graph.outputs]}
        transposed &= {
            name_of(one) for one in [*self._stored, *outputs] if self._optimization == "all" and _holds_image_codes(one)
        }
        _transpose_to_channels_last(piece, transposed)

        def visit(index: int, tapped: Tapped) -> _Value:
            found = [
                [np.moveaxis(array, -1, 1) if name in transposed else array for array in tapped[name] if array.size]
                for name in map(name_of, values)
            ]
            return work(index, found)

        runner = PieceRunner(piece, self._optimization, [*map(name_of, [*fresh, *values])])
        yield from runner.map(given, range(self._count), visit, {name_of(one): spool for one, spool in fresh.items()})
        self._stored = {stored: spool for stored, spool in (self._stored | fresh).items() if self._readers[stored]}

    def _kept_reads(self, node: ir.Node) -> Iterator[ir.Value]:
        for value in reads(node):
            producer = value.producer()
            if producer is None or producer not in self._repeated:
                yield value
            else:
                yield from self._kept_reads(producer)


def _repeated_nodes(graph: ir.Graph) -> set[ir.Node]:
    """Nodes that run again in each piece: the runtime must see them to fuse, or their results are not tensors."""
    constant: set[ir.Node] = set()
    for node in graph:
        if all(value.is_initializer() or value.producer() in constant for value in reads(node)):
            constant.add(node)
    return constant | {
        node
        for node in graph
        if has(node, Trait.DEQUANTIZES)
        or any(isinstance(value.type, ir.SequenceType | ir.OptionalType) for value in node.outputs)
    }


def _holds_image_codes(value: ir.Value) -> bool:
    node = value.producer()
    if node is None or not has(node, Trait.QUANTIZES | Trait.CAPS) or (source := node.inputs[0]) is None:
        return False
    return rank_of(source) == 4 if has(node, Trait.QUANTIZES) else _holds_image_codes(source)


def _transpose_to_channels_last(piece: ir.Model, names: Collection[str]) -> None:
    """Integer kernels work with channels last, and the runtime cancels these transposes against its own."""
    editor, graph = Editor(piece), piece.graph
    for value in list(graph.outputs):
        if value.name in names and value.producer() is not None:
            inner = list(value.uses())
            editor.append_to(value, "Transpose", perm=[0, 2, 3, 1]).outputs[0].shape = None
            for reader, index in inner:
                reader.replace_input_with(index, value)
    for value in graph.inputs:
        if value.name in names and value.uses():
            value.shape = None
            editor.append_to(value, "Transpose", perm=[0, 3, 1, 2])
