"""Run a graph one piece at a time over all samples.

A layer can then be fitted to the inputs that it really gets, with the layers before it already changed, and the
whole walk costs about one pass. The tensors that later pieces need wait on disk.
"""

from collections import Counter
from collections.abc import Callable, Collection, Iterator
from typing import TypeVar

import numpy as np
import onnx_ir as ir

from bittrue._data.columns import Spool
from bittrue._data.samples import Samples
from bittrue._execution.session import Optimization
from bittrue._execution.taps import Taps
from bittrue._graph.access import all_nodes, name_of, rank_of, reads, subgraphs
from bittrue._graph.editing import Editor
from bittrue._graph.extract import ancestors, extract, places
from bittrue._graph.traits import is_op
from bittrue._support.arrays import Array
from bittrue._support.progress import Progress
from bittrue._support.threads import parallel_map

_Value = TypeVar("_Value")


class Frontier:
    """`model` may be edited between calls, wherever it has not run yet."""

    def __init__(self, model: ir.Model, samples: Samples, optimization: Optimization) -> None:
        self._model, self._optimization = model, optimization
        self._stored = {value: Spool() for value in model.graph.inputs}
        self._count = 0
        for feeds in samples.map(lambda batch: batch.feeds, Progress(), ""):
            self._count += 1
            for value, spool in self._stored.items():
                spool.append(feeds[name_of(value)])
        self._order, self._repeated = places(model.graph), _repeated_nodes(model.graph)
        self._needs = {node: set(self._kept_reads(node)) for node in model.graph if node not in self._repeated}
        self._readers = Counter(value for values in self._needs.values() for value in values)  # still to run
        self._owner = {inner: node for node in model.graph for body in subgraphs(node) for inner in all_nodes(body)}

    def __len__(self) -> int:
        return self._count

    def read(self, node: ir.Node, value: ir.Value, work: Callable[[int, list[Array]], _Value]) -> Iterator[_Value]:
        """Advance to just before `node`, and look at `value`, which may lie a little further on.

        `work` gets each sample's number, and an array for each time that the value was computed.
        """
        graph, top = self._model.graph, self._owner.get(node, node)
        done = [earlier for earlier in ancestors(self._order, reads(top), self._stored) if earlier in self._needs]
        for earlier in done:
            self._readers.subtract(self._needs.pop(earlier))
        fresh = {result: Spool() for earlier in done for result in earlier.outputs if self._readers[result]}
        outputs = [*fresh, *([value] if value.graph is graph else top.outputs)]
        piece = extract(self._model, ancestors(self._order, outputs, self._stored), list(dict.fromkeys(outputs)))
        turned = {name_of(one) for one in [*piece.graph.inputs, *piece.graph.outputs]}
        turned &= {
            name_of(one) for one in [*self._stored, *outputs] if self._optimization == "all" and _holds_image_codes(one)
        }
        spools = {name_of(stored): spool for stored, spool in self._stored.items()}
        given = {name_of(source): spools[name_of(source)] for source in piece.graph.inputs}
        for source in piece.graph.inputs:
            source.type = ir.TensorType(ir.DataType.from_numpy(given[name_of(source)][0].dtype))
        _turn_channels_last(piece, turned)
        taps = Taps(piece, map(name_of, [*fresh, value]), self._optimization)

        def run(index: int) -> tuple[list[Array], _Value]:
            tapped = taps.run({name: spool[index] for name, spool in given.items()})
            arrays = [array for array in tapped[name_of(value)] if array.size]
            arrays = [np.moveaxis(array, -1, 1) for array in arrays] if value.name in turned else arrays
            return [tapped[name_of(result)][0] for result in fresh], work(index, arrays)

        for arrays, result in parallel_map(run, range(self._count)):
            for spool, array in zip(fresh.values(), arrays, strict=True):
                spool.append(array)
            yield result
        self._stored = {stored: spool for stored, spool in (self._stored | fresh).items() if self._readers[stored]}

    def _kept_reads(self, node: ir.Node) -> Iterator[ir.Value]:
        for value in reads(node):
            producer = value.producer()
            if producer is None or producer not in self._repeated:
                yield value
            else:
                yield from self._kept_reads(producer)


def _repeated_nodes(graph: ir.Graph) -> set[ir.Node]:
    """Nodes that run again in each piece: the runtime must see them to fuse, or their results are no arrays."""
    constant: set[ir.Node] = set()
    for node in graph:
        if all(value.is_initializer() or value.producer() in constant for value in reads(node)):
            constant.add(node)
    return constant | {
        node
        for node in graph
        if is_op(node, "DequantizeLinear")
        or any(isinstance(value.type, ir.SequenceType | ir.OptionalType) for value in node.outputs)
    }


def _holds_image_codes(value: ir.Value) -> bool:
    node = value.producer()
    if node is None or not is_op(node, "QuantizeLinear", "Clip", "Min") or (source := node.inputs[0]) is None:
        return False
    return rank_of(source) == 4 if is_op(node, "QuantizeLinear") else _holds_image_codes(source)


def _turn_channels_last(piece: ir.Model, names: Collection[str]) -> None:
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
