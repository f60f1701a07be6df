"""Arithmetic with broadcasting, rectifiers and clamps."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from bittrue._device.program.arithmetic import Arithmetic, FixedPoint
from bittrue._device.program.builder import OpLowering, ProgramBuilder
from bittrue._device.program.layout import View, permuted, plain
from bittrue._device.program.operation import Computation, Op, OpHeader, Tensor
from bittrue._graph.core.access import attribute, name_of, static_shape
from bittrue._graph.core.traits import is_op
from bittrue._graph.patterns.clamps import clamp_limits
from bittrue._numerics.fixed_point import Scaling, split_factor, twice_rounding
from bittrue._support.arrays import Array

_TFLITE_ADD_HEADROOM = {1: 20, 2: 15}  # by bytes of a code: its kernel shifts both inputs left by this many bits
_MAX_ADD_SCALE_RATIO = 2**29  # of a fixed-point target, so that an input's multiplier fits in 30 bits


@dataclass(frozen=True, eq=False)
class Add(Computation):
    """Addition after both inputs are rescaled to a common scale. They have the output's rank, and broadcast."""

    operands: tuple[Scaling, Scaling]
    scaling: Scaling
    subtract: bool

    in_place = True

    @property
    def label(self) -> str:
        return "Sub" if self.subtract else "Add"

    def run(self, *codes: Array) -> Array:
        first, second = (self.operands[at].apply(self.inputs[at].centered(codes[at])) for at in (0, 1))
        return (
            self.scaling.apply(np.asarray(first - second if self.subtract else first + second)) + self.output.zero_point
        )


@dataclass(frozen=True, eq=False)
class Mul(Computation):
    scaling: Scaling

    in_place = True

    def run(self, *codes: Array) -> Array:
        first, second = map(Tensor.centered, self.inputs, codes)
        return self.scaling.apply(np.asarray(first * second)) + self.output.zero_point


@dataclass(frozen=True, eq=False)
class Rectify(Computation):
    """LeakyRelu or PRelu. Negative values are multiplied by the second input, if any, and rescaled separately."""

    scaling: Scaling
    negative: Scaling
    slope: float

    in_place = True

    @property
    def label(self) -> str:
        return "PRelu" if len(self.inputs) == 2 else "LeakyRelu"

    def run(self, *codes: Array) -> Array:
        values, *slopes = map(Tensor.centered, self.inputs, codes)
        leaked = self.negative.apply(values * slopes[0] if slopes else values)
        return np.where(values < 0, leaked, self.scaling.apply(values)) + self.output.zero_point


@dataclass(frozen=True, eq=False)
class Minimum(Op):
    """A per-channel upper limit, which is the constant second input."""

    in_place = True

    def run(self, *inputs: Array) -> Array:
        codes, caps = inputs
        return np.asarray(np.minimum(codes, caps))


def elementwise(make: Callable[[Arithmetic, ir.Node, OpHeader], Op]) -> Callable[[ProgramBuilder, ir.Node], View]:
    """A lowering that gives the operands one rank and one order of axes, and leaves the operation to `make`."""

    def lower(builder: ProgramBuilder, node: ir.Node) -> View:
        views, lead = builder.operands(node)
        inputs = tuple(builder.aligned(view, lead) for view in views)
        head = builder.head(node, inputs, permuted(lead.shape, lead.order))
        return replace(lead, tensor=builder.memory.emit(make(builder.arithmetic, node, head)))

    return lower


def _add(arithmetic: Arithmetic, node: ir.Node, head: OpHeader) -> Add:
    return addition(arithmetic, head, subtract=is_op(node, "Sub"))


def addition(arithmetic: Arithmetic, head: OpHeader, *, subtract: bool) -> Add:
    first, second, result = *(tensor.scale for tensor in head.inputs), head.output.scale
    if isinstance(arithmetic, FixedPoint):
        common = max(min(first, second), max(first, second) / _MAX_ADD_SCALE_RATIO)
        left, right = (arithmetic.scaling(scale / common) for scale in (first, second))
        scaling = arithmetic.scaling(common / result)
    else:
        headroom, common = _TFLITE_ADD_HEADROOM[head.output.dtype.itemsize], 2 * max(first, second)
        left, right = (twice_rounding(*split_factor(scale / common), headroom) for scale in (first, second))
        scaling = arithmetic.scaling(common / (2**headroom * result))
    return Add(*head, (left, right), scaling, subtract)


def _mul(arithmetic: Arithmetic, _: ir.Node, head: OpHeader) -> Mul:
    first, second = head.inputs
    return Mul(*head, arithmetic.scaling(first.scale * second.scale / head.output.scale))


def _rectify(arithmetic: Arithmetic, node: ir.Node, head: OpHeader) -> Rectify:
    source, *slopes = head.inputs
    slope = 0 if slopes else attribute(node, "alpha", 0.01)
    positive, negative = (
        arithmetic.scaling(source.scale * factor / head.output.scale)
        for factor in (1, slopes[0].scale if slopes else slope)
    )
    return Rectify(*head, positive, negative, slope)


def _lower_clamp(builder: ProgramBuilder, node: ir.Node) -> View:
    """Lower a clamp to a requantization, which applies its limits."""
    return builder.memory.reshaped(builder.read(node), static_shape(node.outputs[0]))


def _clamp_refusal(node: ir.Node, _: Arithmetic) -> str | None:
    return None if clamp_limits(node) else "without constant limits"


def cap_channels(builder: ProgramBuilder, node: ir.Node, value: ir.Value, view: View, caps: Array) -> View:
    """Apply an upper limit that differs by channel, which no other operation can fuse."""
    qparams, memory = builder.qparams(value), builder.memory
    limit = builder.aligned(View(Tensor("caps", caps.shape, qparams, caps), caps.shape, plain(caps.ndim)), view)
    source = memory.arranged(view, view.order)
    capped = memory.tensor(f"{value.name}_capped", source.shape, qparams)
    return replace(view, tensor=memory.emit(Minimum(name_of(node), (source, limit), (capped,))))


LOWERINGS = {
    **dict.fromkeys(("Add", "Sub"), OpLowering(elementwise(_add), (Add,))),
    "Mul": OpLowering(elementwise(_mul), (Mul,)),
    "LeakyRelu": OpLowering(elementwise(_rectify), (Rectify,)),
    "PRelu": OpLowering(elementwise(_rectify), (Rectify,), max_tflite_axes=4),
    **dict.fromkeys(
        ("Relu", "Clip", "Min"),
        OpLowering(_lower_clamp, (Minimum,), _clamp_refusal, keeps_scale=True, max_tflite_axes=None),
    ),
}
