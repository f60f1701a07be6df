"""For bias correction, find where a layer's bias is measured: after its residual Add, clamps and MaxPool."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from bittrue._graph.core.access import name_of, sole_reader
from bittrue._graph.core.traits import Kind, Trait, has, kind_of
from bittrue._graph.patterns.clamps import clamp_limits, clamps_after
from bittrue._graph.patterns.layers import Layer
from bittrue._support.arrays import Array


class Effect(NamedTuple):
    """The tensor changes by the same amount as the bias, wherever it lies strictly between `low` and `high`."""

    tensor: str
    low: Array
    high: Array


def effects(layers: Sequence[Layer]) -> dict[str, Effect]:
    """The effect of each layer, by name. The sum of two layers is assigned to the later one."""
    position = {node: at for graph in {layer.node.graph for layer in layers} for at, node in enumerate(graph or ())}
    found = {}
    for layer in layers:
        value = layer.output
        adder = sole_reader(value)
        if adder is not None and has(adder, Trait.ADDS) and _is_last_operand(value, adder, position):
            value = adder.outputs[0] if clamps_after(adder.outputs[0]) else value
        low, high = np.asarray(-np.inf, np.float32), np.asarray(np.inf, np.float32)
        for clamp in clamps_after(value):
            limits = clamp_limits(clamp)
            assert limits is not None
            low, high, value = np.clip(low, *limits), np.clip(high, *limits), clamp.outputs[0]
        pool = sole_reader(value)
        if pool is not None and has(pool, Trait.POOLS) and kind_of(pool) is Kind.MOVE and layer.is_convolution:
            value = pool.outputs[0]
        found[layer.name] = Effect(name_of(value), low, high)
    return found


def _is_last_operand(value: ir.Value, adder: ir.Node, position: dict[ir.Node, int]) -> bool:
    def place(operand: ir.Value | None) -> int:
        producer = operand.producer() if operand is not None else None
        return position.get(producer, -1) if producer is not None else -1

    result = adder.outputs[0]
    same_channels = value.shape is not None and result.shape is not None and value.shape[1:] == result.shape[1:]
    return same_channels and place(value) == max(map(place, adder.inputs))
