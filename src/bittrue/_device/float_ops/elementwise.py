"""Elementwise functions, arithmetic and logic in float."""

import math
from collections.abc import Callable
from functools import partial, reduce

import numpy as np
import onnx_ir as ir

from bittrue._device.float_ops.builder import FloatBuilder, FloatLowering, NoKernelError, Operand, native
from bittrue._device.program.layout import View
from bittrue._graph.core.access import attribute, constant, input_at

_SAME_NAME = ("Abs", "Neg", "Exp", "Log", "Sqrt", "Sin", "Cos", "Floor", "Ceil", "Round", "Relu", "Tanh")
_UNARY = {name: name.upper() for name in _SAME_NAME}
_UNARY |= {"Sigmoid": "LOGISTIC", "HardSwish": "HARD_SWISH", "Not": "LOGICAL_NOT"}
_CHAINED = {"Min": "MINIMUM", "Max": "MAXIMUM", "And": "LOGICAL_AND", "Or": "LOGICAL_OR"}
_COMPARISONS = {"Equal": "EQUAL", "Xor": "NOT_EQUAL", "Less": "LESS", "Greater": "GREATER"}
_COMPARISONS |= {"LessOrEqual": "LESS_EQUAL", "GreaterOrEqual": "GREATER_EQUAL"}
# Abramowitz and Stegun's formula 7.1.26, within 1.5e-7: the factor of x, then the polynomial from its highest power.
_ERF_FACTOR, _ERF_POLYNOMIAL = 0.3275911, (1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592)
_LARGE = 1e30  # multiplying by it twice takes the smallest float above one


def _operands(floats: FloatBuilder, node: ir.Node) -> list[View]:
    return [floats.read(node, at) for at in range(len(node.inputs))]


def _direct(kind: str, dtype: str | None, floats: FloatBuilder, node: ir.Node) -> View:
    return floats.map(kind, *_operands(floats, node), dtype=dtype)


def _chained(join: Callable[[FloatBuilder, View, View], View], floats: FloatBuilder, node: ir.Node) -> View:
    return reduce(partial(join, floats), _operands(floats, node))


def _join_by(kind: str) -> Callable[[FloatBuilder, View, View], View]:
    return lambda floats, first, second: floats.map(kind, first, second)


def _function(formula: Callable[[FloatBuilder, View, ir.Node], View]) -> FloatLowering:
    return lambda floats, node: formula(floats, floats.read(node), node)


def _clamped(floats: FloatBuilder, x: View, low: Operand | None, high: Operand | None) -> View:
    x = x if low is None else floats.map("MAXIMUM", x, low)
    return x if high is None else floats.map("MINIMUM", x, high)


def _clip(floats: FloatBuilder, node: ir.Node) -> View:
    if [constant(input_at(node, at)) for at in (1, 2)] == [0, 6] and floats.read(node).tensor.dtype.kind == "f":
        return floats.map("RELU6", floats.read(node))
    low, high = (None if input_at(node, at) is None else floats.read(node, at) for at in (1, 2))
    return _clamped(floats, floats.read(node), low, high)


def _divide(floats: FloatBuilder, node: ir.Node) -> View:
    first, second = _operands(floats, node)
    if first.tensor.dtype.kind == "f":
        return floats.div(first, second)
    return floats.div(floats.cast(first, "int32"), floats.cast(second, "int32"))  # there is no kernel for int64


def _remainder(floats: FloatBuilder, node: ir.Node) -> View:
    first, second = _operands(floats, node)
    if not attribute(node, "fmod"):
        return floats.map("FLOOR_MOD", first, second)
    first, second = floats.cast(first, "float32"), floats.cast(second, "float32")
    rest = floats.map("FLOOR_MOD", floats.map("ABS", first), floats.map("ABS", second))
    return floats.mul(_sign(floats, first), rest)


def _power(floats: FloatBuilder, node: ir.Node) -> View:
    base, exponent = (floats.cast(view, "float32") for view in _operands(floats, node))
    is_square = exponent.tensor.size == 1 and exponent.tensor.codes == 2
    return floats.mul(base, base) if is_square else raised(floats, base, exponent)


def raised(floats: FloatBuilder, base: View, exponent: View) -> View:
    """A power. TFLite Micro has no POW, so there it is exp(exponent * log |base|), with the sign restored."""
    if not floats.is_micro:
        return floats.map("POW", base, exponent)
    logarithm = floats.map("MAXIMUM", floats.map("LOG", floats.map("ABS", base)), -_LARGE)  # so that 0 ** 0 is 1
    size, known = floats.map("EXP", floats.mul(logarithm, exponent)), exponent.tensor.codes
    if known is not None and not np.any(known % 2 == 1):
        return size
    twice_if_odd = floats.sub(1, floats.map("COS", floats.mul(exponent, math.pi)))
    return floats.mul(size, floats.add(floats.mul(floats.map("MINIMUM", _sign(floats, base), 0), twice_if_odd), 1))


def _sign(floats: FloatBuilder, x: View) -> View:
    if not floats.is_micro:
        return floats.map("SIGN", x)
    return _clamped(floats, floats.mul(floats.mul(x, _LARGE), _LARGE) if x.tensor.dtype.kind == "f" else x, -1, 1)


def _scale_and_zero_point(floats: FloatBuilder, node: ir.Node) -> list[View]:
    """A quantizer's scale and zero point, as floats that broadcast against its first input."""
    x, *views = (floats.cast(floats.view(value), "float32") for value in node.inputs if value is not None)
    if attribute(node, "block_size"):
        raise NoKernelError(f"{node.op_type} in blocks")
    if views[0].tensor.size > 1:
        trailing = [1] * (len(x.shape) - 1 - attribute(node, "axis", 1) % len(x.shape))
        views = [floats.reshaped(view, (*view.shape, *trailing)) for view in views]
    return [*views, floats.literal(0, np.float32)][:2]


def _quantize(floats: FloatBuilder, x: View, node: ir.Node) -> View:
    (scale, zero_point), codes = _scale_and_zero_point(floats, node), np.iinfo(native(node.outputs[0]).format.dtype)
    return _clamped(floats, floats.add(floats.map("ROUND", floats.div(x, scale)), zero_point), codes.min, codes.max)


def _dequantize(floats: FloatBuilder, x: View, node: ir.Node) -> View:
    scale, zero_point = _scale_and_zero_point(floats, node)
    return floats.mul(floats.sub(floats.cast(x, "float32"), zero_point), scale)


def _leaky(floats: FloatBuilder, node: ir.Node) -> View:
    x, slope = _operands(floats, node)
    return floats.add(floats.map("RELU", x), floats.mul(slope, floats.map("MINIMUM", x, 0)))


def _elu(floats: FloatBuilder, x: View, alpha: float, inner: float = 1) -> View:
    if alpha == inner == 1:
        return floats.map("ELU", x)
    below = floats.map("ELU", floats.mul(floats.map("MINIMUM", x, 0), inner))
    return floats.add(floats.map("RELU", x), floats.mul(below, alpha))


def _softplus(floats: FloatBuilder, x: View) -> View:
    """Softplus, in the form that cannot overflow."""
    rest = floats.map("EXP", floats.map("NEG", floats.map("ABS", x)))
    return floats.add(floats.map("RELU", x), floats.map("LOG", floats.add(rest, 1)))


def _erf(floats: FloatBuilder, x: View, _: ir.Node) -> View:
    t = floats.div(1, floats.add(floats.mul(floats.map("ABS", x), _ERF_FACTOR), 1))
    total = floats.mul(t, _ERF_POLYNOMIAL[0])
    for coefficient in _ERF_POLYNOMIAL[1:]:
        total = floats.mul(floats.add(total, coefficient), t)
    tail = floats.mul(total, floats.map("EXP", floats.map("NEG", floats.mul(x, x))))
    return floats.mul(floats.sub(1, tail), _sign(floats, x))


def _hyperbolic(sign: int, floats: FloatBuilder, x: View, _: ir.Node) -> View:
    rising = floats.map("EXP", x)
    return floats.mul(floats.add(rising, floats.div(sign, rising)), 0.5)


def _other_side(floats: FloatBuilder, x: View) -> View:
    """sqrt(1 - x * x)."""
    return floats.map("SQRT", floats.mul(floats.sub(1, x), floats.add(x, 1)))


def _inverse_hyperbolic(sign: int, floats: FloatBuilder, x: View, _: ir.Node) -> View:
    size = floats.map("ABS", x)
    angle = floats.map("LOG", floats.add(size, floats.map("SQRT", floats.add(floats.mul(x, x), sign))))
    return floats.mul(angle, _sign(floats, x))


def _is_infinite(floats: FloatBuilder, x: View, node: ir.Node) -> View:
    below, above = (
        floats.map("EQUAL", x, value if attribute(node, f"detect_{side}", 1) else np.nan, dtype="bool")
        for side, value in (("negative", -np.inf), ("positive", np.inf))
    )
    return floats.map("LOGICAL_OR", below, above)


def _hard_sigmoid(floats: FloatBuilder, x: View, node: ir.Node) -> View:
    line = floats.add(floats.mul(x, attribute(node, "alpha", 0.2)), attribute(node, "beta", 0.5))
    return _clamped(floats, line, 0, 1)


def _gelu(floats: FloatBuilder, x: View, node: ir.Node) -> View:
    approximate = attribute(node, "approximate") == "tanh"
    if not floats.is_micro:
        return floats.map("GELU", x, options="Gelu", approximate=approximate)
    if approximate:
        cubic = floats.mul(x, floats.add(floats.mul(floats.mul(x, x), 0.044715), 1))
        step = floats.map("TANH", floats.mul(cubic, math.sqrt(2 / math.pi)))
    else:
        step = _erf(floats, floats.mul(x, math.sqrt(0.5)), node)
    return floats.mul(floats.mul(x, 0.5), floats.add(step, 1))


def _selu(floats: FloatBuilder, x: View, node: ir.Node) -> View:
    return floats.mul(_elu(floats, x, attribute(node, "alpha", 1.6732632)), attribute(node, "gamma", 1.050701))


def _thresholded(floats: FloatBuilder, x: View, node: ir.Node) -> View:
    return floats.map("SELECT_V2", floats.map("GREATER", x, attribute(node, "alpha", 1), dtype="bool"), x, 0)


_FUNCTIONS: dict[str, Callable[[FloatBuilder, View, ir.Node], View]] = {
    "Cast": lambda floats, x, node: x,  # every result is cast to its declared type
    "Reciprocal": lambda floats, x, node: floats.div(1, x),
    "LeakyRelu": lambda floats, x, node: floats.map(
        "LEAKY_RELU", x, options="LeakyRelu", alpha=attribute(node, "alpha", 0.01)
    ),
    "Elu": lambda floats, x, node: _elu(floats, x, attribute(node, "alpha", 1)),
    "Celu": lambda floats, x, node: _elu(floats, x, attribute(node, "alpha", 1), 1 / attribute(node, "alpha", 1)),
    "Sign": lambda floats, x, node: _sign(floats, x),
    "Selu": _selu,
    "Gelu": _gelu,
    "Erf": _erf,
    "HardSigmoid": _hard_sigmoid,
    "ThresholdedRelu": _thresholded,
    "Softplus": lambda floats, x, node: _softplus(floats, x),
    "Softsign": lambda floats, x, node: floats.div(x, floats.add(floats.map("ABS", x), 1)),
    "Mish": lambda floats, x, node: floats.mul(x, floats.map("TANH", _softplus(floats, x))),
    "Swish": lambda floats, x, node: floats.mul(x, floats.map("LOGISTIC", floats.mul(x, attribute(node, "alpha", 1)))),
    "Tan": lambda floats, x, node: floats.div(floats.map("SIN", x), floats.map("COS", x)),
    "Atan": lambda floats, x, node: floats.map("ATAN2", x, floats.add(floats.mul(x, 0), 1)),  # it does not broadcast
    "Asin": lambda floats, x, node: floats.map("ATAN2", x, _other_side(floats, x)),
    "Acos": lambda floats, x, node: floats.map("ATAN2", _other_side(floats, x), x),
    "Asinh": partial(_inverse_hyperbolic, 1),
    "Acosh": partial(_inverse_hyperbolic, -1),
    "Atanh": lambda floats, x, node: floats.mul(floats.map("LOG", floats.div(floats.add(x, 1), floats.sub(1, x))), 0.5),
    "QuantizeLinear": _quantize,
    "DequantizeLinear": _dequantize,
    "IsInf": _is_infinite,
    "Sinh": partial(_hyperbolic, -1),
    "Cosh": partial(_hyperbolic, 1),
    "IsNaN": lambda floats, x, node: floats.map("NOT_EQUAL", x, x, dtype="bool"),
}

LOWERINGS: dict[str, FloatLowering] = {
    **{name: partial(_direct, kind, None) for name, kind in _UNARY.items()},
    **{name: partial(_direct, kind, "bool") for name, kind in _COMPARISONS.items()},
    **{name: partial(_chained, _join_by(kind)) for name, kind in _CHAINED.items()},
    **{name: _function(formula) for name, formula in _FUNCTIONS.items()},
    **dict.fromkeys(("Add", "Sum"), partial(_chained, FloatBuilder.add)),
    "Sub": partial(_chained, FloatBuilder.sub),
    "Mul": partial(_chained, FloatBuilder.mul),
    "Mean": lambda floats, node: floats.mul(_chained(FloatBuilder.add, floats, node), 1 / len(node.inputs)),
    "Where": partial(_direct, "SELECT_V2", None),
    "Div": _divide,
    "Mod": _remainder,
    "Pow": _power,
    "Clip": _clip,
    "PRelu": _leaky,
}
