"""The window geometry and image layout that float convolution and pooling share, for up to three spatial axes."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from bittrue._device.float_ops.builder import FloatBuilder, NoKernelError
from bittrue._device.program.layout import View, channels_last
from bittrue._device.program.operation import Shape, Tensor
from bittrue._graph.core.access import attribute, static_shape
from bittrue._graph.core.traits import Trait, has
from bittrue._support.arrays import Array


@dataclass(frozen=True)
class Geometry:
    """A `Window` of any rank. Each array has a number for each spatial axis."""

    area: Array
    stops: Array
    kernel: Array
    strides: Array
    dilations: Array
    before: Array
    span: Array

    @property
    def is_same(self) -> bool:
        """Whether its padding is what TFLite calls SAME."""
        covers = np.array_equal(self.stops, -(-self.area // self.strides))
        return covers and np.array_equal(self.before, np.maximum(self.span - self.area, 0) // 2)

    @property
    def sides(self) -> Array:
        after = np.maximum(self.span - self.before - self.area, 0)
        return np.pad(np.stack([self.before, after], axis=1), ((2, 0), (0, 0)))

    def along(self, axis: int) -> Array:
        """The padded input's index along one axis, as [output position, kernel position]."""
        starts = np.arange(self.stops[axis]) * self.strides[axis]
        return np.asarray(starts[:, None] + np.arange(self.kernel[axis]) * self.dilations[axis])

    @property
    def coordinates(self) -> Array:
        """`along` for all axes, as [axis, output position, kernel position]."""
        stops, taps = (np.indices(tuple(sizes)).reshape(len(sizes), -1) for sizes in (self.stops, self.kernel))
        return np.stack([self.along(axis)[np.ix_(stops[axis], taps[axis])] for axis in range(len(stops))])


def geometry_of(node: ir.Node) -> Geometry:
    area, stops = (np.array(static_shape(value)[2:]) for value in (node.inputs[0], node.outputs[0]))
    area, stops = (stops, area) if has(node, Trait.TRANSPOSED) else (area, stops)
    if len(area) > 3:
        raise NoKernelError(f"{node.op_type} on more than three spatial axes")
    kernel = np.array(static_shape(node.inputs[1])[2:] if len(node.inputs) > 1 else attribute(node, "kernel_shape"))
    strides, dilations = (np.array(attribute(node, name, [1] * len(area))) for name in ("strides", "dilations"))
    span, mode = (stops - 1) * strides + (kernel - 1) * dilations + 1, attribute(node, "auto_pad", "NOTSET")
    before = np.array(attribute(node, "pads", [0] * len(area))[: len(area)])
    if mode.startswith("SAME") or "output_shape" in node.attributes:
        before = (np.maximum(span - area, 0) + (mode != "SAME_UPPER")) // 2
    return Geometry(area, stops, kernel, strides, dilations, before, span)


def stored_shape(shape: Shape) -> Shape:
    """The shape with channels last. A 1-D signal becomes an image of one row."""
    return (shape[0], *[1] * (len(shape) == 3), *shape[2:], shape[1])


def channels_last_image(floats: FloatBuilder, x: View) -> Tensor:
    return floats.memory.shaped(floats.memory.arranged(x, channels_last(len(x.shape))), stored_shape(x.shape))


def axis_options(pattern: str, numbers: Array) -> dict[str, Any]:
    axes = "DHW" if len(numbers) == 3 else "HW"
    return dict(zip(map(pattern.format, axes), [1, *numbers.tolist()][-len(axes) :], strict=True))
