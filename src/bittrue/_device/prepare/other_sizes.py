"""Find how a device's fixed-shape graph depends on its input sizes, by preparing it again at other sizes."""

import math
from collections.abc import Callable, Mapping

import numpy as np
import onnx_ir as ir

from bittrue._device.prepare.static_shapes import fix_shapes
from bittrue._graph.core.access import constant, is_static, name_of, static_shape
from bittrue._graph.core.editing import set_constant
from bittrue._graph.core.serial import SMALL_CONSTANT_BYTES
from bittrue._graph.core.traits import Trait, has
from bittrue._plan.device.options import OtherSizes
from bittrue._support.errors import InputError
from bittrue._tflite.passthrough import is_passthrough

# Each dynamic axis grows by a factor of its own, so that a size tells which axis it follows. Odd factors keep an odd
# size odd, as models with strides need.
_FACTORS = (3, 5, 7, 11)
# The axes that grow, and what is added to their multiples. A batch of one needs fewer transposes than a larger one.
_PROBES = ((slice(None), 1), (slice(1, None), 1), (slice(None), 0), (slice(1, None), 0), (slice(1), 0))

Shapes = Mapping[str, tuple[int, ...]]


def probe_sizes(canonical: ir.Model, prepared: ir.Model, prepare: Callable[[Shapes], ir.Model]) -> list[OtherSizes]:
    """Prepare the graph at unrelated sizes, at multiples of its own, and with only another batch size.

    `prepare` makes the device's graph at given shapes.
    """
    if any(map(is_passthrough, canonical.graph)):
        return []
    own = {name_of(value): static_shape(value) for value in prepared.graph.inputs}
    found: list[OtherSizes] = []
    for axes, extra in _PROBES:
        shapes = _grown(canonical, own, extra, axes)
        sizes = {name: list(shape) for name, shape in shapes.items()}
        if shapes != own and all(sizes != earlier.inputs for earlier in found):
            try:
                found.append(OtherSizes(sizes, _changed_sizes(prepared, prepare(shapes))))
            except InputError:  # it grew past a limit
                found.append(OtherSizes(sizes, None))
    return found


def at_sizes(model: ir.Model, sizes: OtherSizes) -> ir.Model | None:
    """A copy of a device's graph for the input sizes of `sizes`, or None if it cannot take them."""
    if sizes.constants is None:
        return None
    model = model.clone()
    for name, numbers in sizes.constants.items():
        if (array := constant(value := model.graph.initializers.get(name))) is not None and value is not None:
            set_constant(value, np.array(numbers, array.dtype).reshape(array.shape))
    fix_shapes(model, {name: tuple(shape) for name, shape in sizes.inputs.items()})
    if not all(is_static(value) for node in model.graph for value in node.outputs if value.name):
        return None
    reshapes = [(node.inputs[0], node.outputs[0]) for node in model.graph if has(node, Trait.RESHAPES)]
    return model if all(math.prod(static_shape(old)) == math.prod(static_shape(new)) for old, new in reshapes) else None


def _grown(canonical: ir.Model, own: Shapes, extra: int, axes: slice) -> Shapes:
    factors, shapes = dict[object, int](), {}
    for value in canonical.graph.inputs:
        sizes = list(own[name_of(value)])
        for axis, declared in enumerate(value.shape or ()):
            if not isinstance(declared, int) or declared <= 0:
                key = axis if axis == 0 or isinstance(declared, int) else declared.value or axis
                grown = sizes[axis] * factors.setdefault(key, _FACTORS[len(factors) % len(_FACTORS)])
                sizes[axis] = grown + extra * (axis > 0) if axis in range(len(sizes))[axes] else sizes[axis]
        shapes[name_of(value)] = tuple(sizes)
    return shapes


def _changed_sizes(ours: ir.Model, theirs: ir.Model) -> dict[str, list[int]] | None:
    """The integer constants that differ in `theirs`, or None if the graphs differ in anything else."""
    changed = {}
    if [(node.name, node.op_type) for node in ours.graph] != [(node.name, node.op_type) for node in theirs.graph]:
        return None
    for node, other in zip(ours.graph, theirs.graph, strict=True):
        if list(map(str, node.attributes.values())) != list(map(str, other.attributes.values())):
            return None
        for value, twin in zip(node.inputs, other.inputs, strict=True):
            old, new = constant(value), constant(twin)
            if value is None or old is None or new is None or np.array_equal(old, new, equal_nan=old.dtype.kind == "f"):
                continue
            if old.shape != new.shape or old.dtype.kind != "i" or old.nbytes > SMALL_CONSTANT_BYTES:
                return None
            changed[name_of(value)] = new.ravel().tolist()
    return changed
