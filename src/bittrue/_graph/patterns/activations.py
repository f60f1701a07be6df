"""Recognize self-gated activations such as SiLU, and find the input range beyond which an activation saturates."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from bittrue._graph.core.access import attribute, constant, sole_reader
from bittrue._graph.core.traits import Kind, is_op, kind_of, traits_of
from bittrue._graph.patterns.clamps import clamp_limits, is_rectifier
from bittrue._support.arrays import Array

Interval = tuple[Array, Array]  # its ends broadcast against the tensor
BitsOf = Callable[[ir.Value], int | None]  # None for a tensor that stays float

_EVERYTHING = np.asarray(-np.inf), np.asarray(np.inf)
_LONGEST_CHAIN = 5  # operators in a gate; a decomposed, equalized hard sigmoid has this many


class Affine(NamedTuple):
    """source * slope + offset. The slope is positive, and both are scalars or vary along one axis."""

    source: ir.Value
    slope: Array
    offset: Array


@dataclass(frozen=True)
class SelfGate:
    """x * gate(x), such as SiLU or hard-swish. Scaling x by k scales the result by k if the gate reads x unscaled."""

    argument: ir.Value
    product: ir.Node
    gate: tuple[ir.Node, ...]  # in order; empty for a single operator such as HardSwish
    entry: tuple[ir.Node, int]  # where the gate reads the argument


def as_affine(node: ir.Node | None) -> Affine | None:
    if node is None or not is_op(node, "Add", "Mul", "Div"):
        return None
    for at in (1,) if is_op(node, "Div") else (1, 0):
        source, operand = node.inputs[1 - at], constant(node.inputs[at])
        if source is None or operand is None or operand.dtype != np.float32 or not _spans_one_axis(operand, source):
            continue
        numbers = operand.astype(np.float64)
        if np.isfinite(numbers).all() and is_op(node, "Add"):
            return Affine(source, np.ones(()), numbers)
        if np.isfinite(numbers).all() and (numbers > 0).all():
            return Affine(source, numbers if is_op(node, "Mul") else 1 / numbers, np.zeros(()))
    return None


def _spans_one_axis(operand: Array, source: ir.Value) -> bool:
    """Whether the operand varies along at most one axis, and cannot broadcast the source to a larger shape."""
    axes = [at - operand.ndim for at, size in enumerate(operand.shape) if size != 1]
    if source.shape is None or len(source.shape) < operand.ndim:
        return not axes and operand.ndim <= 1
    return len(axes) <= 1 and all(source.shape[axis] == operand.size for axis in axes)


def as_self_gate(node: ir.Node) -> SelfGate | None:
    if is_op(node, "HardSwish") and node.inputs[0] is not None:
        return SelfGate(node.inputs[0], node, (), (node, 0))
    for argument, value in (node.inputs, node.inputs[::-1]) if is_op(node, "Mul") else ():
        chain: list[ir.Node] = []
        while value is not None and value is not argument and len(chain) < _LONGEST_CHAIN:
            if sole_reader(value) is None or (link := value.producer()) is None:
                break
            if (affine := as_affine(link)) is None and not (traits_of(link).gate or is_rectifier(link)):
                break
            chain.insert(0, link)
            value = link.inputs[0] if affine is None else affine.source
        if argument is not None and value is argument and _closes(chain):
            return SelfGate(argument, node, tuple(chain), (chain[0], chain[0].inputs.index(argument)))
    return None


def feeds_smooth_rectifier(value: ir.Value) -> bool:
    """Whether it is the input of a SiLU, hard-swish, GELU or Mish, which pass little of a negative value."""
    gates = filter(None, map(as_self_gate, value.consumers()))
    return any(gated.argument is value for gated in gates) or is_op(sole_reader(value), "Gelu", "Mish")


def gate_factors(gated: SelfGate) -> Array | None:
    """The per-channel factors that equalization put at the start of the gate, if any."""
    affine = as_affine(gated.gate[0]) if gated.gate and is_op(gated.gate[0], "Mul") else None
    return affine.slope if affine is not None and affine.slope.size > 1 else None


def _closes(chain: list[ir.Node]) -> bool:
    """Whether the chain tends to zero for low inputs: it has one gate or rectifier, and no offset after that."""
    affines = [as_affine(link) for link in chain]
    if affines.count(None) != 1:
        return False
    return not any(affine is not None and affine.offset.any() for affine in affines[affines.index(None) :])


def distinguishable_range(value: ir.Value, bits_of: BitsOf) -> Interval:
    """The range outside which no consumer's output changes by half a quantization step, so clipping costs nothing."""
    return _Saturation(bits_of, bits_of(value) or 32).of(value, _LONGEST_CHAIN)


@dataclass(frozen=True)
class _Saturation:
    bits_of: BitsOf
    bits: int

    def of(self, value: ir.Value, depth: int) -> Interval:
        readers = [reader for reader in value.consumers() if kind_of(reader) is not Kind.SHAPE]
        if value.is_graph_output() or not readers or not depth:
            return _EVERYTHING
        lows, highs = zip(*(self._read_by(reader, value, depth) for reader in readers), strict=True)
        return reduce(np.minimum, lows), reduce(np.maximum, highs)

    def _read_by(self, node: ir.Node, value: ir.Value, depth: int) -> Interval:
        if (gated := as_self_gate(node)) is not None and gated.gate and gated.argument is value:
            return self._read_by(gated.gate[0], value, depth)[0], _EVERYTHING[1]
        if (affine := as_affine(node)) is not None:
            low, high = self.of(node.outputs[0], depth - 1)
            return (low - affine.offset) / affine.slope, (high - affine.offset) / affine.slope
        if (limits := clamp_limits(node)) is not None:
            return np.asarray(limits[0].min()), np.asarray(limits[1].max())
        bottom, top = self._ends(node)
        return np.asarray(bottom), np.asarray(top)

    def _ends(self, node: ir.Node) -> tuple[float, float]:
        if is_op(node, "HardSwish"):
            return -3.0, np.inf
        if is_op(node, "HardSigmoid") and (slope := attribute(node, "alpha", 0.2)) > 0:
            offset = attribute(node, "beta", 0.5)
            return -offset / slope, (1 - offset) / slope
        if not is_op(node, "Sigmoid", "Tanh", "Mish", "Gelu"):
            return -np.inf, np.inf
        written = self.bits_of(node.outputs[0])
        # Where an exponential tail has fallen to a quarter of a step.
        tail = math.log(2) * (max(self.bits, written or 0) + 2)
        if is_op(node, "Mish", "Gelu"):
            return -tail if is_op(node, "Mish") else -math.sqrt(2 * tail), np.inf
        if written is None and not _gates_own_input(node):  # small probabilities matter to a logarithm or a ranking
            return -np.inf, np.inf
        return (-tail, tail) if is_op(node, "Sigmoid") else (-tail / 2, tail / 2)


def _gates_own_input(node: ir.Node) -> bool:
    product = sole_reader(node.outputs[0])
    return product is not None and (gated := as_self_gate(product)) is not None and node in gated.gate


def feeds_exponential(value: ir.Value, layers: int) -> bool:
    """Whether the value reaches an Exp through data movement, clamps, affine maps and at most `layers` layers."""
    waiting, seen = [(reader, layers) for reader in value.consumers()], set[tuple[ir.Node, int]]()
    while waiting:
        seen.add(place := waiting.pop())
        node, left = place
        if is_op(node, "Exp"):
            return True
        left -= kind_of(node) is Kind.LINEAR
        if left >= 0 and (kind_of(node) in (Kind.MOVE, Kind.JOIN, Kind.CLAMP, Kind.LINEAR) or as_affine(node)):
            waiting += {(reader, left) for result in node.outputs for reader in result.consumers()} - seen
    return False
