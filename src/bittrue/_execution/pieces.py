"""Run a subgraph over many samples, with its inputs and outputs in temporary files."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import TypeVar

import numpy as np
import onnx_ir as ir

from bittrue._data.samples.samples import Samples
from bittrue._data.sources.columns import Spool
from bittrue._execution.session import Optimization, RuntimeRefusalError
from bittrue._execution.taps import Tapped, Taps
from bittrue._graph.core.access import name_of
from bittrue._graph.core.extract import extract
from bittrue._support.process.progress import Progress
from bittrue._support.process.threads import parallel_map

_Value = TypeVar("_Value")

Stored = dict[str, Spool]  # by tensor, an array for each sample


def store_feeds(model: ir.Model, samples: Samples) -> Stored:
    stored = {name_of(value): Spool() for value in model.graph.inputs}
    for feeds in samples.map(lambda batch: batch.feeds, Progress(), ""):
        for name, spool in stored.items():
            spool.append(feeds[name])
    return stored


def cut_piece(model: ir.Model, nodes: Sequence[ir.Node], outputs: Sequence[ir.Value], given: Stored) -> ir.Model:
    """Extract a subgraph. Its inputs get the types of the `given` arrays, which the graph may not know."""
    piece = extract(model, nodes, outputs)
    for value in piece.graph.inputs:
        value.type = ir.TensorType(ir.DataType.from_numpy(given[name_of(value)][0].dtype))
    return piece


class PieceRunner:
    def __init__(self, piece: ir.Model, optimization: Optimization, tapped: Collection[str] | None = None) -> None:
        """`tapped` are the tensors to compute; by default the piece's outputs."""
        self._inputs = [*map(name_of, piece.graph.inputs)]
        self._outputs = [*map(name_of, piece.graph.outputs)]
        self._taps = Taps(piece, self._outputs if tapped is None else tapped, optimization)

    def map(
        self,
        given: Stored,
        rows: Iterable[int],
        work: Callable[[int, Tapped], _Value],
        keep: Mapping[str, Spool] | None = None,
    ) -> Iterator[_Value]:
        """`work` gets each row's number and tensors, in parallel. Those named in `keep` are appended there."""
        spools = keep or {}

        def run(row: int) -> tuple[Tapped, _Value]:
            tapped = self._taps.run({name: given[name][row] for name in self._inputs})
            return {name: tapped[name] for name in spools}, work(row, tapped)

        for kept, result in parallel_map(run, rows):
            for name, arrays in kept.items():
                if len(arrays) != 1 or not isinstance(arrays[0], np.ndarray) or arrays[0].dtype.hasobject:
                    raise RuntimeRefusalError(f"{name} is no tensor of numbers")
                spools[name].append(arrays[0])
            yield result

    def store(self, given: Stored, rows: Iterable[int]) -> Stored:
        """The piece's outputs for these rows."""
        stored = {name: Spool() for name in self._outputs}
        for _ in self.map(given, rows, lambda row, tapped: None, stored):
            pass
        return stored
