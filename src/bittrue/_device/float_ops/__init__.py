"""Float fallback: a file for each family of ONNX operators, which lowers them to TFLite's float kernels."""

from collections.abc import Callable
from functools import partial

import onnx_ir as ir

from bittrue._device.float_ops import (
    convolution,
    elementwise,
    linear,
    movement,
    pooling,
    recurrent,
    reductions,
    sampling,
    selection,
    spectral,
)
from bittrue._device.float_ops.branches import all_ops, lower_if
from bittrue._device.float_ops.builder import (
    Builtin,
    FloatBuilder,
    FloatLowering,
    NoKernelError,
    as_view,
    native,
    shape_of,
)
from bittrue._device.float_ops.dynamic import DynamicBuilder
from bittrue._device.float_ops.passthrough import Passthrough, lower_passthrough
from bittrue._device.program.arithmetic import Tflite
from bittrue._device.program.builder import ProgramBuilder
from bittrue._device.program.layout import View
from bittrue._device.program.operation import UNKNOWN
from bittrue._device.program.program import Program
from bittrue._graph.core.access import constant, is_static, reads
from bittrue._plan.plan import State
from bittrue._support.errors import InputError, listing
from bittrue._tflite.micro_operators import RESOLVER_METHODS
from bittrue._tflite.objects import code_kind, unpack
from bittrue._tflite.passthrough import is_passthrough

_TYPES_WITHOUT_KERNELS = {
    one
    for one in ir.DataType
    if one.name.startswith(("DOUBLE", "BFLOAT", "FLOAT8", "FLOAT4", "INT4", "UINT4", "INT2", "UINT2"))
}
_FOR_FIXED_SHAPES: dict[str, FloatLowering] = {
    **convolution.LOWERINGS,
    **elementwise.LOWERINGS,
    **linear.LOWERINGS,
    **movement.LOWERINGS,
    **pooling.LOWERINGS,
    **recurrent.LOWERINGS,
    **reductions.LOWERINGS,
    **sampling.LOWERINGS,
    **spectral.LOWERINGS,
}


def lower_float(builder: ProgramBuilder, node: ir.Node) -> None:
    try:
        _lower(builder, node)
    except NoKernelError as error:
        raise InputError(
            f"{node.name} cannot stay float, since TFLite has no kernel for {error}. Let it be quantized."
        ) from error


def float_refusals(model: ir.Model, nodes: list[ir.Node]) -> dict[ir.Node, str]:
    """The nodes that cannot be written in float, each with a phrase that follows "no kernel for"."""
    builder, found = ProgramBuilder(State(model), Tflite()), {}
    for node in nodes:
        try:
            _lower_alone(builder, node)
        except NoKernelError as error:
            found[node] = str(error)
    return found


def micro_refusals(model: ir.Model, nodes: list[ir.Node]) -> dict[ir.Node, str]:
    """Like `float_refusals`, for nodes whose float form uses operators that TFLite Micro lacks."""
    builder, found = ProgramBuilder(State(model), Tflite()), {}
    for node in nodes:
        first = len(builder.memory.ops)
        _lower_alone(builder, node)
        kinds = set[str]()
        for op in all_ops(Program((), (), tuple(builder.memory.ops[first:]))):
            if isinstance(op, Passthrough):
                kinds.update(map(code_kind, unpack(op.content).operatorCodes))
            elif isinstance(op, Builtin):
                kinds.add(op.kind)
        if missing := sorted(kinds - RESOLVER_METHODS.keys()):
            found[node] = listing(missing)
    return found


def _lower_alone(builder: ProgramBuilder, node: ir.Node) -> None:
    for value in reads(node):
        if constant(value) is None and value.dtype is not None and value.shape is not None:
            builder.views[value] = as_view(builder.memory.tensor("", shape_of(value), native(value)))
    _lower(builder, node)


def _lower(builder: ProgramBuilder, node: ir.Node) -> None:
    if not is_passthrough(node) and (node.domain or node.op_type not in FLOAT_OPS):
        raise NoKernelError(node.op_type)
    results = [value for value in node.outputs if value.name]
    values = [*reads(node), *results]
    for value in values:
        if value.dtype is None or not isinstance(value.type, ir.TensorType):
            raise NoKernelError(f"{node.op_type} on sequences, or on values of unknown type")
        if value.dtype in _TYPES_WITHOUT_KERNELS:
            raise NoKernelError(f"{node.op_type} on {value.dtype.name.lower()} values")
        shape_of(value)
    floats, views = _views(builder, node, all(constant(value) is not None or is_static(value) for value in values))
    for value, view in zip(results, views if isinstance(views, list) else [views], strict=True):
        result = floats.reshaped(floats.cast(view, native(value).format.dtype), shape_of(value))
        builder.views[value] = result if UNKNOWN not in result.shape else as_view(floats.plain(result), shape_of(value))


def _views(builder: ProgramBuilder, node: ir.Node, has_fixed_shapes: bool) -> tuple[FloatBuilder, View | list[View]]:
    lowering = lower_passthrough if is_passthrough(node) else _FOR_FIXED_SHAPES.get(node.op_type)
    if has_fixed_shapes and lowering is not None:
        return (floats := FloatBuilder(builder, node)), lowering(floats, node)
    if is_passthrough(node) or node.op_type not in _FOR_ANY_SIZE:
        raise NoKernelError(f"{node.op_type} on shapes that depend on the data")
    return (dynamic := DynamicBuilder(builder, node)), _FOR_ANY_SIZE[node.op_type](dynamic, node)


_FOR_ANY_SIZE: dict[str, Callable[[DynamicBuilder, ir.Node], View | list[View]]] = {
    **convolution.LOWERINGS,
    **elementwise.LOWERINGS,
    **reductions.FOR_ANY_SIZE,
    **selection.LOWERINGS,
    **{name: linear.LOWERINGS[name] for name in ("Gemm", "MatMul")},
    "If": partial(lower_if, _lower),
}
FLOAT_OPS = frozenset({*_FOR_FIXED_SHAPES, *_FOR_ANY_SIZE})
