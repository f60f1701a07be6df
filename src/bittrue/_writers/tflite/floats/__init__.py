"""Float fallback: a file for each family of ONNX operators, which lowers them to TFLite's float kernels."""

import onnx_ir as ir

from bittrue._graph.access import constant, is_static, static_shape
from bittrue._graph.passthrough import is_passthrough
from bittrue._integer.arithmetic import Tflite
from bittrue._integer.builder import Builder
from bittrue._integer.layout import View, plain
from bittrue._plan.plan import State
from bittrue._support.errors import InputError
from bittrue._writers.tflite.floats import elementwise, linear, movement, recurrent, reductions, spectral, windows
from bittrue._writers.tflite.floats.builder import FloatBuilder, FloatLowering, NoKernelError, native
from bittrue._writers.tflite.floats.passthrough import lower_passthrough

FLOAT_LOWERINGS: dict[str, FloatLowering] = {
    **elementwise.LOWERINGS,
    **linear.LOWERINGS,
    **movement.LOWERINGS,
    **recurrent.LOWERINGS,
    **reductions.LOWERINGS,
    **spectral.LOWERINGS,
    **windows.LOWERINGS,
}


def lower_float(builder: Builder, node: ir.Node) -> None:
    try:
        _lower(builder, node)
    except NoKernelError as error:
        raise InputError(
            f"{node.name} cannot stay float, since TFLite has no kernel for {error}. Let it be quantized."
        ) from error


def float_refusals(model: ir.Model, nodes: list[ir.Node]) -> dict[ir.Node, str]:
    """Why some of these cannot be written in float, in words that follow "no kernel for"."""
    builder, found = Builder(State(model), Tflite()), {}
    for node in nodes:
        for value in node.inputs:
            if value is not None and constant(value) is None and value.dtype is not None and is_static(value):
                shape = static_shape(value)
                builder.views[value] = View(builder.memory.tensor("", shape, native(value)), shape, plain(len(shape)))
        try:
            _lower(builder, node)
        except NoKernelError as error:
            found[node] = str(error)
    return found


def _lower(builder: Builder, node: ir.Node) -> None:
    lowering = lower_passthrough if is_passthrough(node) else None if node.domain else FLOAT_LOWERINGS.get(node.op_type)
    if lowering is None:
        raise NoKernelError(node.op_type)
    results = [value for value in node.outputs if value.name]
    for value in (*filter(None, node.inputs), *results):
        if constant(value) is None and not (is_static(value) and value.dtype is not None):
            raise NoKernelError("operators whose shapes depend on the data")
        if value.dtype in (ir.DataType.DOUBLE, ir.DataType.BFLOAT16):
            raise NoKernelError(f"{node.op_type} on {value.dtype.name.lower()} values")
    floats = FloatBuilder(builder, node)
    views = lowering(floats, node)
    for value, view in zip(results, views if isinstance(views, list) else [views], strict=True):
        builder.views[value] = floats.reshaped(floats.cast(view, native(value).format.dtype), static_shape(value))
