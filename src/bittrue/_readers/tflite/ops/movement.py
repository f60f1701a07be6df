"""Operators that copy or rearrange values."""

from functools import partial
from typing import Any

import numpy as np

from bittrue._readers.tflite.builder import TO_FIRST, GraphBuilder, Operator
from bittrue._readers.tflite.ops.common import Converter, axis_in, finish, option, sizes, source_of
from bittrue._support.errors import InputError

RESHAPES = ("RESHAPE", "SQUEEZE", "EXPAND_DIMS")


def _by_axis(numbers: Any, first: bool) -> Any:
    return np.asarray(numbers)[list(TO_FIRST)] if first else np.asarray(numbers)


def _reshape(graph: GraphBuilder, op: Operator) -> None:
    source, (result,), shape = op.inputs[0], op.outputs, graph.shape(op.inputs[0])
    same_order = graph.is_first(source) and (shape[3] == 1 or shape[1:3] == (1, 1))
    graph.flattened[result] = graph.flattened.get(source, source)
    graph.define(
        result, graph.reshape(graph.value(source, first=same_order), graph.open_shape(result), result), first=False
    )


def _transpose(graph: GraphBuilder, op: Operator) -> None:
    source, first = source_of(graph, op)
    finish(graph, op, "Transpose", [source], False, perm=[axis_in(axis, first) for axis in graph.numbers(op, 1)])


def _concat(graph: GraphBuilder, op: Operator) -> None:
    first = any(map(graph.is_first, op.inputs))
    finish(
        graph,
        op,
        "Concat",
        [graph.value(index, first=first) for index in op.inputs],
        first,
        axis=axis_in(option(op, "axis"), first),
    )


def _pack(graph: GraphBuilder, op: Operator) -> None:
    axis = option(op, "axis")
    parts = [
        graph.node("Unsqueeze", [graph.value(index, first=False), sizes(graph, op, axis)], index) for index in op.inputs
    ]
    finish(graph, op, "Concat", parts, False, axis=axis)


def _split(graph: GraphBuilder, op: Operator) -> None:
    """Convert to Slice nodes, so that each part can have its own quantizer."""
    position = int(op.kind == "SPLIT")
    axis = option(op, "axis") if op.kind == "UNPACK" else graph.numbers(op, 0 if position else 2).item()
    first = graph.is_first(op.inputs[position]) and op.kind != "UNPACK"
    source, start = graph.value(op.inputs[position], first=first), 0
    for result in op.outputs:
        end = start + (1 if op.kind == "UNPACK" else graph.shape(result)[axis])
        part = graph.node(
            "Slice", [source, *(sizes(graph, op, number) for number in (start, end, axis_in(axis, first)))], result
        )
        graph.define(
            result, graph.reshape(part, graph.open_shape(result), result) if op.kind == "UNPACK" else part, first=first
        )
        start = end


def _slice(graph: GraphBuilder, op: Operator) -> None:
    shape, (result,) = graph.shape(op.inputs[0]), op.outputs
    if op.kind == "SLICE":
        cuts = [
            slice(start, None if size < 0 else start + size)
            for start, size in zip(graph.numbers(op, 1), graph.numbers(op, 2), strict=True)
        ]
    else:
        cuts = _strided_cuts(graph, op, len(shape))
    ranges = [range(size)[cut] for size, cut in zip(shape, cuts, strict=True)]
    same_axes = tuple(map(len, ranges)) == graph.shape(result)
    first = graph.is_first(op.inputs[0]) and same_axes
    columns = [
        (kept.start, kept.stop if kept.stop >= 0 else -size - 1, axis_in(axis, first), kept.step)
        for axis, (size, kept) in enumerate(zip(shape, ranges, strict=True))
        if kept != range(size)
    ]
    part = graph.value(op.inputs[0], first=first)
    if columns:
        part = graph.node("Slice", [part, *(sizes(graph, op, row) for row in zip(*columns, strict=True))], result)
    graph.define(result, part if same_axes else graph.reshape(part, graph.open_shape(result), result), first=first)


def _strided_cuts(graph: GraphBuilder, op: Operator, rank: int) -> list[slice]:
    begins, ends, steps = (graph.numbers(op, position).tolist() for position in (1, 2, 3))
    cuts: list[slice] = []
    for at, (begin, end, step) in enumerate(zip(begins, ends, steps, strict=True)):
        masks = {
            name
            for name in ("begin", "end", "ellipsis", "newAxis", "shrinkAxis")
            if option(op, f"{name}Mask") >> at & 1
        }
        if "ellipsis" in masks:
            later = sum(not option(op, "newAxisMask") >> other & 1 for other in range(at + 1, len(begins)))
            cuts += [slice(None)] * (rank - len(cuts) - later)
        elif "shrinkAxis" in masks:
            cuts.append(slice(begin, begin + 1 or None))
        elif "newAxis" not in masks:
            end += begin if option(op, "offset") else 0
            cuts.append(slice(None if "begin" in masks else begin, None if "end" in masks else end, step))
    return cuts + [slice(None)] * (rank - len(cuts))


def _gather(graph: GraphBuilder, op: Operator) -> None:
    if option(op, "batchDims"):
        raise InputError(f"GATHER at {graph.name(op.outputs[0])!r} has batch axes. Export the model to ONNX instead.")
    finish(
        graph, op, "Gather", [graph.value(index, first=False) for index in op.inputs], False, axis=option(op, "axis")
    )


def _pad(graph: GraphBuilder, op: Operator) -> None:
    source, first = source_of(graph, op)
    inputs = [source, sizes(graph, op, _by_axis(graph.numbers(op, 1), first).T)]
    if op.kind == "PADV2":
        inputs.append(graph.parameter(op.inputs[2], graph.numbers(op, 2).reshape(()), None, keep_integers=False))
    if op.kind == "MIRROR_PAD" and option(op, "mode") and graph.numbers(op, 1).max() > 1:
        raise InputError(
            f"MIRROR_PAD at {graph.name(op.outputs[0])!r} is symmetric, which ONNX lacks. Reflect instead."
        )
    mode = ("reflect", "edge")[option(op, "mode")] if op.kind == "MIRROR_PAD" else "constant"
    finish(graph, op, "Pad", inputs, first, mode=mode)


def _blocks(op_type: str, graph: GraphBuilder, op: Operator) -> None:
    finish(graph, op, op_type, [graph.value(op.inputs[0], first=True)], True, blocksize=op.options.blockSize)


CONVERTERS: dict[str, Converter] = {
    **dict.fromkeys(RESHAPES, _reshape),
    **dict.fromkeys(("SPLIT", "SPLIT_V", "UNPACK"), _split),
    **dict.fromkeys(("SLICE", "STRIDED_SLICE"), _slice),
    **dict.fromkeys(("PAD", "PADV2", "MIRROR_PAD"), _pad),
    "TRANSPOSE": _transpose,
    "CONCATENATION": _concat,
    "PACK": _pack,
    "GATHER": _gather,
    "DEPTH_TO_SPACE": partial(_blocks, "DepthToSpace"),
    "SPACE_TO_DEPTH": partial(_blocks, "SpaceToDepth"),
}
