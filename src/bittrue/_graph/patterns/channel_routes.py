"""Map the channels of a Concat, Split or Slice between its inputs and outputs."""

from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from bittrue._graph.core.access import attribute, constant, input_at, rank_of
from bittrue._graph.core.traits import Kind, Trait, has, kind_of
from bittrue._support.arrays import Array


class Route(NamedTuple):
    """`part` holds the same data as these channels of `whole`."""

    part: ir.Value
    whole: ir.Value
    channels: Array


def channel_routes(node: ir.Node, axis: int) -> list[Route]:
    """Empty unless the node joins or splits along `axis`, counted from the end, and all sizes on it are known."""
    joins = kind_of(node) is Kind.JOIN
    if not joins and not has(node, Trait.SPLITS | Trait.SLICES):
        return []
    whole = node.outputs[0] if joins else node.inputs[0]
    parts = [part for part in (node.inputs if joins else node.outputs) if part is not None]
    rank, total, sizes = rank_of(whole), size_along(whole, axis), [size_along(part, axis) or 0 for part in parts]
    if whole is None or not rank or not total or not all(sizes) or any(one.is_initializer() for one in (whole, *parts)):
        return []
    if has(node, Trait.SLICES):
        taken = _sliced(node, rank + axis, rank, total)
        return [] if taken is None or len(taken) != sizes[0] else [Route(parts[0], whole, taken)]
    if attribute(node, "axis", 0) % rank != rank + axis or sum(sizes) != total:
        return []
    runs = np.split(np.arange(total), np.cumsum(sizes)[:-1])
    return [Route(part, whole, run) for part, run in zip(parts, runs, strict=True)]


def _sliced(node: ir.Node, axis: int, rank: int, total: int) -> Array | None:
    starts, ends, axes, steps = (constant(input_at(node, index)) for index in range(1, 5))
    if starts is None or ends is None or axes is None or (steps is None and input_at(node, 4) is not None):
        return None
    step = 1 if steps is None else int(steps[0])
    if (axes % rank).tolist() != [axis] or step < 1:
        return None
    return np.arange(total)[int(starts[0]) : int(ends[0]) : step]


def size_along(value: ir.Value | None, axis: int) -> int | None:
    """The static size of `axis`, counted from the end. A missing axis has size 1, as in broadcasting."""
    if value is None or value.shape is None:
        return None
    size = value.shape[axis] if len(value.shape) >= -axis else 1
    return size if isinstance(size, int) else None
