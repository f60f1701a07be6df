"""Unary functions: the absolute value, the reciprocal square root, and any function as a lookup table."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from bittrue._device.ops.activations import Lookup, sampled_table
from bittrue._device.ops.elementwise import elementwise
from bittrue._device.prepare.normalizations import exponent_of, is_rsqrt
from bittrue._device.program.arithmetic import Arithmetic, FixedPoint
from bittrue._device.program.builder import OpLowering, ProgramBuilder
from bittrue._device.program.fixed_point_functions import BYTE_CODES, reciprocal_root
from bittrue._device.program.layout import View
from bittrue._device.program.operation import Computation, OpHeader
from bittrue._device.program.unquantized import is_quantized
from bittrue._graph.core.access import attribute, constant
from bittrue._numerics.fixed_point import Scaling, split_factor, twice_rounding
from bittrue._plan.device.wide_values import is_inside_table
from bittrue._support.arrays import Array

_ROOT_FRACTION_BITS = 20


@dataclass(frozen=True, eq=False)
class Abs(Computation):
    scaling: Scaling

    in_place = True

    def run(self, *inputs: Array) -> Array:
        (codes,) = inputs
        return self.scaling.apply(np.abs(self.inputs[0].centered(codes))) + self.output.zero_point


@dataclass(frozen=True, eq=False)
class Rsqrt(Computation):
    """The reciprocal square root.

    Zero gives the highest code, as do negative values, on which TFLite raises an error.
    """

    scaling: Scaling

    in_place = True

    def run(self, *inputs: Array) -> Array:
        values = self.inputs[0].centered(inputs[0])
        result = self.scaling.apply(reciprocal_root(values.clip(1))) + self.output.zero_point
        return np.where(values > 0, result, self.limits[1])


@dataclass(frozen=True, eq=False)
class FunctionTable(Lookup):
    native: bool  # whether the runtime has a kernel that makes this table itself


def _gelu(node: ir.Node, x: Array) -> Array:
    if attribute(node, "approximate") == "tanh":
        return np.asarray(x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2)
    return np.asarray(x * (1 + _erf(x / math.sqrt(2))) / 2)


def _erf(x: Array) -> Array:
    return np.array([math.erf(one) for one in x.tolist()])


def _elu(x: Array, alpha: float) -> Array:
    return np.where(x < 0, alpha * (np.exp(x) - 1), x)


_FUNCTIONS: dict[str, Callable[[ir.Node, Array], Array]] = {
    "Cos": lambda _, x: np.cos(x),
    "Elu": lambda node, x: _elu(x, attribute(node, "alpha", 1)),
    "Erf": lambda _, x: _erf(x),
    "Exp": lambda _, x: np.exp(x),
    "Gelu": _gelu,
    "Log": lambda _, x: np.log(x.clip(0)),
    "Mish": lambda _, x: x * np.tanh(np.logaddexp(x, 0)),
    "Pow": lambda node, x: x ** exponent_of(node),
    "Reciprocal": lambda _, x: 1 / x,
    "Selu": lambda node, x: attribute(node, "gamma", 1.050701) * _elu(x, attribute(node, "alpha", 1.673263)),
    "Sin": lambda _, x: np.sin(x),
    "Softplus": lambda _, x: np.logaddexp(x, 0),
    "Softsign": lambda _, x: x / (1 + np.abs(x)),
    "Sqrt": lambda _, x: np.sqrt(x.clip(0)),
}


_SPANNED: dict[str, Callable[..., Array]] = {
    "Add": np.add,
    "Sub": np.subtract,
    "Mul": np.multiply,
    "Sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "Tanh": np.tanh,
}


def is_table(node: ir.Node) -> bool:
    return node.op_type in _FUNCTIONS and not is_rsqrt(node)


def _abs(arithmetic: Arithmetic, _: ir.Node, head: OpHeader) -> Abs:
    return Abs(*head, arithmetic.scaling(head.inputs[0].scale / head.output.scale))


def _function(arithmetic: Arithmetic, node: ir.Node, head: OpHeader, before: Sequence[ir.Node] = ()) -> Computation:
    """`before` are the functions that the table applies first."""
    (source,), name = head.inputs, node.op_type

    def real(values: Array) -> Array:
        with np.errstate(all="ignore"):
            for step in before:
                operands = (values if (one := constant(value)) is None else one.item() for value in step.inputs)
                values = _SPANNED[step.op_type](*operands)
            return np.nan_to_num(_FUNCTIONS[name](node, values))

    if is_rsqrt(node) and max(source.dtype.itemsize, head.output.dtype.itemsize) <= 2:
        multiplier, exponent = split_factor(1 / (math.sqrt(source.scale) * head.output.scale))
        return Rsqrt(*head, twice_rounding(multiplier, np.maximum(exponent - _ROOT_FRACTION_BITS, -31)))
    if isinstance(arithmetic, FixedPoint):
        return sampled_table(name, real, head)
    native = name in arithmetic.more_functions or (name == "Elu" and attribute(node, "alpha", 1) == 1)
    label = "GeluTanh" if attribute(node, "approximate") == "tanh" else name
    if source.dtype.itemsize > 1:
        sampled = sampled_table(name, real, head)
        return FunctionTable(*head, label, sampled.table, sampled.shift, native)
    # In single precision and by the reciprocal of the scale, as TFLite's kernels make their tables.
    result = head.output.qparams
    with np.errstate(over="ignore"):
        steps = real(source.qparams.dequantize(BYTE_CODES)).astype(np.float32) * (np.float32(1) / result.scale)
    codes = np.sign(steps) * np.floor(np.abs(steps) + np.float64(0.5)) + result.zero_point
    return FunctionTable(*head, label, codes.clip(-128, 127).astype(np.int8), 0, native)


def _lower_reciprocal(builder: ProgramBuilder, node: ir.Node) -> View:
    value, before, view = node.inputs[0], list[ir.Node](), builder.read(node)
    while value is not None and is_inside_table(value) and (maker := value.producer()) is not None:
        value = next(one for one in maker.inputs if constant(one) is None)
        if value is None or not is_quantized(builder.views[value].tensor):
            break
        before, view = [maker, *before], builder.views[value]
    view = builder.requantized(view, builder.in_bytes(view.tensor.qparams), node)
    source = builder.memory.arranged(view, view.order)
    op = _function(builder.arithmetic, node, builder.head(node, (source,), source.shape), before)
    return View(builder.memory.emit(op), view.shape, view.order)


def _power_refusal(node: ir.Node, _: Arithmetic) -> str | None:
    return "without one constant exponent" if math.isnan(exponent_of(node)) else None


LOWERINGS = {
    "Abs": OpLowering(elementwise(_abs), (Abs,)),
    **dict.fromkeys(_FUNCTIONS, OpLowering(elementwise(_function), (Lookup, FunctionTable))),
    "Reciprocal": OpLowering(_lower_reciprocal, (Lookup, FunctionTable)),
    "Pow": OpLowering(elementwise(_function), (Lookup, FunctionTable, Rsqrt), _power_refusal),
}
