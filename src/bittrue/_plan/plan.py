"""The plan, which says how each tensor is quantized, and the state: a graph with its plan, which steps pass on."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from enum import StrEnum
from typing import Self

import onnx_ir as ir

from bittrue._graph.core.access import name_of
from bittrue._graph.patterns.layers import Layer, all_layers
from bittrue._numerics.formats import Format, QParams
from bittrue._numerics.ranges import RangeMethod
from bittrue._numerics.statistics import Statistics
from bittrue._support.arrays import Array


class Role(StrEnum):
    ACTIVATION = "activation"
    WEIGHT = "weight"
    BIAS = "bias"
    CONSTANT = "constant"  # an operand of Add, Mul or Concat


class Origin(StrEnum):
    """Where a spec's quantization parameters come from."""

    OBSERVED = "observed"  # from the values of `sources`
    SHARED = "shared"  # those of the one tensor in `sources`
    DERIVED = "derived"  # the product of the scales of `sources`
    FIXED = "fixed"  # the model came with this quantizer, which stays in the graph
    GIVEN = "given"  # by the target's kernel, or by a quantizer that was taken out of the graph


@dataclass(frozen=True, eq=False)
class Spec:
    role: Role
    format: Format
    origin: Origin
    sources: tuple[str, ...] = ()
    method: RangeMethod = field(default_factory=RangeMethod)
    qparams: QParams | None = None  # None until the step that fits it has run
    codes: Array | None = None  # a weight's integers

    @property
    def fitted(self) -> QParams:
        assert self.qparams is not None, "this spec is used before it is fitted"
        return self.qparams


class Mode(StrEnum):
    INTEGER = "integer"
    DYNAMIC = "dynamic"  # computes in integer, with a range taken from each input as it comes
    WEIGHTS = "weights"  # stores integer weights, computes in float
    FLOAT = "float"
    RESIDUAL = "residual"  # a sum that reads the integers of an operand where a layer does, so that it can be fused
    PREQUANTIZED = "kept"  # the model came with its integer weights


@dataclass(frozen=True)
class Placement:
    mode: Mode
    reason: str = ""  # why it does not compute in integer
    fused: tuple[str, ...] = ()  # the clamps after it, which its output quantizer applies
    float_output: bool = False
    by_row: bool = False  # a dynamic layer takes a range for each row, such as a token
    padding: int = 0  # channels of zeros that its input and weights get, for the sake of a faster kernel


@dataclass(frozen=True)
class Fallback:
    """Why a tensor gets no static range. A layer is kept in float by a fallback on its weight.

    A dynamic one on a weight gives the layer one range at run time, and on its input one for each row.
    """

    reason: str  # for the summary
    dynamic: bool = False  # matrix products that read it take its range at run time; all else stays float
    wide: bool = False  # instead, it keeps a static range and gets 16 bits


@dataclass(frozen=True, eq=False)
class Plan:
    """Keys are canonical names, so they cover subgraphs. A node without a placement stays as it is."""

    nodes: Mapping[str, Placement] = field(default_factory=dict)
    specs: Mapping[str, Spec] = field(default_factory=dict)
    overrides: Mapping[tuple[str, str], Spec] = field(default_factory=dict)  # by tensor and reader
    corrections: Mapping[str, Array] = field(default_factory=dict)  # added to a bias when it is written
    fallbacks: Mapping[str, Fallback] = field(default_factory=dict)  # by tensor

    def mode(self, node: str) -> Mode:
        return self.nodes[node].mode if node in self.nodes else Mode.FLOAT

    def stores_integers(self, node: str) -> bool:
        return self.mode(node) in (Mode.INTEGER, Mode.DYNAMIC, Mode.WEIGHTS)

    def chooses_weights(self, layer: Layer) -> bool:
        spec = self.specs.get(name_of(layer.weight))
        return spec is not None and spec.origin is Origin.OBSERVED

    def owner(self, tensor: str) -> str:
        """The tensor whose spec sets this one's quantization parameters."""
        spec = self.specs[tensor]
        return spec.sources[0] if spec.origin is Origin.SHARED else tensor

    def reading(self, tensor: str, reader: str) -> Spec:
        return self.overrides.get((tensor, reader)) or self.specs[tensor]

    def with_specs(self, specs: Mapping[str, Spec]) -> Self:
        return replace(self, specs={**self.specs, **specs})


@dataclass(frozen=True, eq=False)
class State:
    """`model` always computes the user's float function, and nobody changes it in place."""

    model: ir.Model
    plan: Plan = field(default_factory=Plan)
    statistics: Statistics = field(default_factory=Statistics)

    def quantized_layers(self) -> list[Layer]:
        """The layers whose integer weights Bittrue chooses."""
        return [layer for layer in all_layers(self.model) if self.plan.chooses_weights(layer)]
