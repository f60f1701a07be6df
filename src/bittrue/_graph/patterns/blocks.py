"""Split a graph into consecutive blocks of a few layers for reconstruction, where its branches have joined."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

import onnx_ir as ir

from bittrue._graph.core.access import reads, sole_reader
from bittrue._graph.patterns.clamps import clamps_after
from bittrue._graph.patterns.layers import as_layer

_LONGEST_BLOCK = 3  # times the wanted number of layers; it bounds the cost of a block whose branches do not rejoin


@dataclass(frozen=True)
class Block:
    nodes: list[ir.Node]
    inputs: list[ir.Value]
    outputs: list[ir.Value]


def cut_blocks(graph: ir.Graph, layers: int, is_supported: Callable[[ir.Node], bool]) -> list[Block]:
    """Blocks of about `layers` layers. An unsupported node ends a block and forms one of its own."""
    nodes, readers = list(graph), Counter(value for node in graph for value in reads(node))
    readers.update(graph.outputs)
    blocks, current, live, count = list[Block](), list[ir.Node](), dict[ir.Value, None](), 0
    unfinished: set[ir.Node | None] = set()  # a layer's bias and clamps stay with it
    for node, following in zip(nodes, [*nodes[1:], None], strict=True):
        current.append(node)
        readers.subtract(reads(node))
        live = {value: None for value in (*live, *node.outputs) if readers[value]}
        count += (layer := as_layer(node)) is not None
        unfinished.discard(node)
        if is_supported(node) and len(node.outputs) == 1:
            unfinished.update(clamps_after(node.outputs[0])[:1])
            unfinished.update([sole_reader(node.outputs[0])] if layer and layer.output is not node.outputs[0] else [])
        waiting = {value for value in live if value.dtype == ir.DataType.FLOAT}
        rejoined = len(waiting) == 1 and not any(
            readers[value] for value in _inputs(current) if value.dtype == ir.DataType.FLOAT
        )
        full = not unfinished and count >= (layers if rejoined else _LONGEST_BLOCK * layers)
        if following is None or full or not is_supported(node) or not is_supported(following):
            blocks.append(Block(current, _inputs(current), list(live)))
            current, live, count = [], {}, 0
    return blocks


def _inputs(nodes: list[ir.Node]) -> list[ir.Value]:
    inside = {value for node in nodes for value in node.outputs}
    read = dict.fromkeys(value for node in nodes for value in reads(node))
    return [value for value in read if value not in inside and not value.is_initializer()]
