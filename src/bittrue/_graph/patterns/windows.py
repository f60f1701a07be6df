"""The geometry of convolution and pooling on static shapes. A 1-D operator counts as 2-D with one row."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
import onnx_ir as ir

from bittrue._graph.core.access import attribute, static_shape
from bittrue._graph.core.traits import Trait, has
from bittrue._support.arrays import Array

Pair = tuple[int, ...]


@dataclass(frozen=True)
class Window:
    """A kernel slides over an input of size `area` and gives `stops` outputs.

    A transposed convolution swaps the two.
    """

    area: Pair
    stops: Pair
    kernel: Pair
    strides: Pair = (1, 1)
    dilations: Pair = (1, 1)
    before: Pair = (0, 0)
    always_same: bool = False  # its padding is SAME at any size, even if this size needs none

    @property
    def reach(self) -> Pair:
        """The kernel's size with dilation."""
        return tuple((size - 1) * step + 1 for size, step in zip(self.kernel, self.dilations, strict=True))

    @property
    def span(self) -> Pair:
        """The size of the padded input that the kernel covers, from its first position to its last."""
        return tuple((self.stops[axis] - 1) * self.strides[axis] + self.reach[axis] for axis in (0, 1))

    @property
    def after(self) -> Pair:
        return tuple(max(0, self.span[axis] - self.before[axis] - self.area[axis]) for axis in (0, 1))

    @property
    def named_padding(self) -> Literal["VALID", "SAME"] | None:
        """The padding as ONNX's `auto_pad` VALID or SAME_UPPER, if it is either."""
        if not any(self.before + self.after):
            return "VALID"
        covers = self.stops == tuple(-(-size // step) for size, step in zip(self.area, self.strides, strict=True))
        return "SAME" if covers and self.before == self.centred() else None

    def centred(self) -> Pair:
        return tuple(max(0, span - size) // 2 for span, size in zip(self.span, self.area, strict=True))


def stated_padding(node: ir.Node, reached: Array) -> Array:
    """The node's padding as [(before, after), axis].

    `reached` is the windows' overhang, which ceil_mode can enlarge.
    """
    if attribute(node, "auto_pad", "NOTSET").startswith("SAME"):
        return reached
    return np.reshape(attribute(node, "pads", [0] * reached.size), reached.shape)


def window_of(node: ir.Node) -> Window:
    area, stops = static_shape(node.inputs[0])[2:], static_shape(node.outputs[0])[2:]
    if has(node, Trait.TRANSPOSED):
        area, stops = stops, area
    rank = len(area)
    kernel = static_shape(node.inputs[1])[2:] if len(node.inputs) > 1 else attribute(node, "kernel_shape", area)

    def pair(values: Pair | None, default: int = 1) -> Pair:
        return (default, default, *map(int, (values or ())[:rank]))[-2:]

    shape = pair(area), pair(stops), pair(kernel), pair(attribute(node, "strides")), pair(attribute(node, "dilations"))
    mode, window = attribute(node, "auto_pad", "NOTSET"), Window(*shape)
    if mode == "SAME_UPPER":
        return Window(*shape, window.centred(), always_same=True)
    if mode == "SAME_LOWER" or "output_shape" in node.attributes:
        return Window(*shape, tuple((max(0, window.span[axis] - window.area[axis]) + 1) // 2 for axis in (0, 1)))
    return Window(*shape, pair(attribute(node, "pads"), 0))
