"""Reductions, softmax, selection and normalization in float."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import onnx_ir as ir

from bittrue._device.float_ops.builder import Builtin, FloatBuilder, FloatLowering, NoKernelError, required, shape_of
from bittrue._device.float_ops.movement import taken
from bittrue._device.program.layout import View, permuted
from bittrue._device.program.operation import UNKNOWN
from bittrue._graph.core.access import attribute, constant, input_at, name_of

_Reduction = Callable[[FloatBuilder, View, Sequence[int]], View]


def _kernel(kind: str) -> _Reduction:
    return lambda floats, x, axes: floats.reduce(kind, x, axes)


def _squares(floats: FloatBuilder, x: View, axes: Sequence[int]) -> View:
    return floats.reduce("SUM", floats.mul(x, x), axes)


def _log_sum_exp(floats: FloatBuilder, x: View, axes: Sequence[int]) -> View:
    peak = floats.reduce("REDUCE_MAX", x, axes)
    return floats.add(floats.map("LOG", floats.reduce("SUM", floats.map("EXP", floats.sub(x, peak)), axes)), peak)


_REDUCTIONS: dict[str, _Reduction] = {
    "ReduceSum": _kernel("SUM"),
    "ReduceMean": _kernel("MEAN"),
    "ReduceMax": _kernel("REDUCE_MAX"),
    "ReduceMin": _kernel("REDUCE_MIN"),
    "ReduceProd": _kernel("REDUCE_PROD"),
    "ReduceSumSquare": _squares,
    "ReduceL1": lambda floats, x, axes: floats.reduce("SUM", floats.map("ABS", x), axes),
    "ReduceL2": lambda floats, x, axes: floats.map("SQRT", _squares(floats, x, axes)),
    "ReduceLogSum": lambda floats, x, axes: floats.map("LOG", floats.reduce("SUM", x, axes)),
    "ReduceLogSumExp": _log_sum_exp,
}


def _reduce(reduction: _Reduction, floats: FloatBuilder, node: ir.Node) -> View:
    x, axes = floats.read(node), [] if input_at(node, 1) is None else required(node, 1).ravel().tolist()
    return reduction(floats, x, axes or ([] if attribute(node, "noop_with_empty_axes") else range(len(x.shape))))


def _global_pool(kind: str, floats: FloatBuilder, node: ir.Node) -> View:
    x = floats.read(node)
    return floats.reduce(kind, x, range(2, len(x.shape)))


def _softmax(floats: FloatBuilder, node: ir.Node) -> View:
    x = floats.with_last(floats.read(node), attribute(node, "axis", -1))
    return replace(x, tensor=floats.emit("SOFTMAX", [x.tensor], x.tensor.shape, None, "Softmax", beta=1.0))


def _log_softmax(floats: FloatBuilder, node: ir.Node) -> View:
    x = floats.with_last(floats.read(node), attribute(node, "axis", -1))
    return replace(x, tensor=floats.emit("LOG_SOFTMAX", [x.tensor], x.tensor.shape))


def _position(kind: str, options: str, floats: FloatBuilder, node: ir.Node) -> View:
    x, axis = floats.read(node), attribute(node, "axis", 0)
    if not attribute(node, "select_last_index"):
        return first_position(kind, options, floats, x, axis)
    if UNKNOWN in x.shape:
        raise NoKernelError(f"{node.op_type} that selects the last index, on shapes that depend on the data")
    backwards = taken(floats, x, axis % len(x.shape), np.arange(x.shape[axis])[::-1])
    return floats.sub(x.shape[axis] - 1, first_position(kind, options, floats, backwards, axis))


def _hardmax(floats: FloatBuilder, node: ir.Node) -> View:
    x, axis = floats.read(node), attribute(node, "axis", -1)
    peaks = first_position("ARG_MAX", "ArgMax", floats, x, axis)
    return floats.map("EQUAL", peaks, np.indices(x.shape, sparse=True)[axis], dtype="bool")


def first_position(kind: str, options: str, floats: FloatBuilder, x: View, axis: int) -> View:
    x = floats.with_last(x, axis)
    inputs = [x.tensor, floats.sizes(len(x.shape) - 1)]
    found = floats.emit(kind, inputs, x.tensor.shape[:-1], "int64", options, outputType="INT64")
    return View(found, tuple(1 if axis == x.order[-1] else size for axis, size in enumerate(x.shape)), x.order)


def _top(floats: FloatBuilder, node: ir.Node) -> list[View]:
    def signed(view: View) -> View:
        return view if attribute(node, "largest", 1) else floats.map("NEG", view)

    x, shape = floats.with_last(signed(floats.read(node)), attribute(node, "axis", -1)), shape_of(node.outputs[0])
    values, places = (floats.result(permuted(shape, x.order), dtype) for dtype in (x.tensor.dtype, "int32"))
    inputs = (x.tensor, floats.plain(floats.reshaped(floats.cast(floats.read(node, 1), "int32"), ())))
    floats.memory.emit(Builtin(name_of(node), inputs, (values, places), "TOPK_V2", "", {}, 1))
    views = [signed(View(values, shape, x.order)), View(places, shape, x.order)]
    return [view for view, value in zip(views, node.outputs, strict=True) if value.name]


def _running_sum(floats: FloatBuilder, node: ir.Node) -> View:
    x = floats.read(node)
    source, axis = floats.memory.arranged(x, x.order), x.order.index(required(node, 1).item() % len(x.shape))
    flags = {name: bool(attribute(node, name)) for name in ("exclusive", "reverse")}
    return replace(x, tensor=floats.emit("CUMSUM", [source, floats.sizes(axis)], source.shape, None, "Cumsum", **flags))


def _normalized(
    floats: FloatBuilder, node: ir.Node, x: View, axes: Sequence[int], *, centre: bool = True
) -> list[View]:
    """The normalized value, the mean if it is subtracted, and the reciprocal standard deviation."""
    means = [floats.reduce("MEAN", x, axes)] if centre else []
    x = floats.sub(x, *means) if centre else x
    variance = floats.add(floats.reduce("MEAN", floats.mul(x, x), axes), attribute(node, "epsilon", 1e-5))
    return [floats.mul(x, inverse := floats.map("RSQRT", variance)), *means, inverse]


def _affine(floats: FloatBuilder, node: ir.Node, x: View, trailing: int) -> View:
    """Apply the gain and the bias, whose last axis is followed by so many of x's."""
    for at, apply in ((1, floats.mul), (2, floats.add)):
        if input_at(node, at) is not None:
            operand = floats.read(node, at)
            x = apply(x, floats.reshaped(operand, (*operand.shape, *[1] * trailing)))
    return x


def _layer_norm(centre: bool, floats: FloatBuilder, node: ir.Node) -> list[View]:
    x = floats.read(node)
    axes = range(attribute(node, "axis", -1) % len(x.shape), len(x.shape))
    x, *statistics = _normalized(floats, node, x, axes, centre=centre)
    views = zip((_affine(floats, node, x, 0), *statistics), node.outputs, strict=False)
    return [view for view, value in views if value.name]


def _instance_norm(floats: FloatBuilder, node: ir.Node) -> View:
    x = floats.read(node)
    return _affine(floats, node, _normalized(floats, node, x, range(2, len(x.shape)))[0], len(x.shape) - 2)


def _group_norm(floats: FloatBuilder, node: ir.Node) -> View:
    x, groups = floats.read(node), attribute(node, "num_groups")
    grouped = floats.reshaped(x, (x.shape[0], groups, x.shape[1] // groups, int(np.prod(x.shape[2:]))))
    return _affine(
        floats, node, floats.reshaped(_normalized(floats, node, grouped, (2, 3))[0], x.shape), len(x.shape) - 2
    )


def _unit_length(floats: FloatBuilder, node: ir.Node) -> View:
    x, norm = floats.read(node), _REDUCTIONS[f"ReduceL{attribute(node, 'p', 2)}"]
    length = norm(floats, x, [attribute(node, "axis", -1)])
    return floats.div(x, floats.map("MAXIMUM", length, float(np.finfo(np.float32).tiny)))


def _local_response(floats: FloatBuilder, node: ir.Node) -> View:
    x, size = floats.read(node), attribute(node, "size")
    if size % 2 == 0 or len(x.shape) != 4:
        raise NoKernelError("LRN of even size, or on other than two spatial axes")
    x, fields = floats.with_last(x, 1), {"radius": size // 2, "alpha": attribute(node, "alpha", 1e-4) / size}
    fields |= {"bias": attribute(node, "bias", 1.0), "beta": attribute(node, "beta", 0.75)}
    kind, options = "LOCAL_RESPONSE_NORMALIZATION", "LocalResponseNormalization"
    return replace(x, tensor=floats.emit(kind, [x.tensor], x.tensor.shape, None, options, **fields))


def _triangle(floats: FloatBuilder, node: ir.Node) -> View:
    x, shift = floats.read(node), 0 if input_at(node, 1) is None else constant(node.inputs[1])
    if shift is None:
        raise NoKernelError("Trilu with a computed diagonal")
    keep = (np.triu if attribute(node, "upper", 1) else np.tril)(np.ones(x.shape[-2:], bool), int(shift))
    return floats.map("SELECT_V2", floats.literal(keep), x, 0)


# These need no length of an axis.
FOR_ANY_SIZE: dict[str, FloatLowering] = {
    **{name: partial(_reduce, reduction) for name, reduction in _REDUCTIONS.items()},
    "GlobalAveragePool": partial(_global_pool, "MEAN"),
    "GlobalMaxPool": partial(_global_pool, "REDUCE_MAX"),
    "Softmax": _softmax,
    "LogSoftmax": _log_softmax,
    "ArgMax": partial(_position, "ARG_MAX", "ArgMax"),
    "ArgMin": partial(_position, "ARG_MIN", "ArgMin"),
    "TopK": _top,
    "CumSum": _running_sum,
    "LayerNormalization": partial(_layer_norm, True),
    **dict.fromkeys(("RMSNormalization", "SimplifiedLayerNormalization"), partial(_layer_norm, False)),
    "LpNormalization": _unit_length,
}
LOWERINGS = FOR_ANY_SIZE | {
    "InstanceNormalization": _instance_norm,
    "GroupNormalization": _group_norm,
    "Hardmax": _hardmax,
    "LRN": _local_response,
    "Trilu": _triangle,
}
