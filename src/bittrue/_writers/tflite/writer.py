"""The context that an operation's TFLite writer gets, and the entry that registers it."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from bittrue._device.program.operation import Shape, Tensor
from bittrue._graph.patterns.windows import Window
from bittrue._writers.tflite.flatbuffer import FlatModel


@dataclass(frozen=True)
class Writer:
    flat: FlatModel
    activation: int = 0  # the ActivationFunctionType to fuse into the operator

    def window_options(self, window: Window) -> dict[str, Any]:
        padding = getattr(self.flat.schema.Padding, "SAME" if window.always_same else window.named_padding or "VALID")
        return {
            "padding": padding,
            "strideH": window.strides[0],
            "strideW": window.strides[1],
            "fusedActivationFunction": self.activation,
        }

    def padded(self, source: Tensor, window: Window, fill: int | None) -> Tensor:
        """Padding that is neither SAME nor VALID needs an operator of its own."""
        if window.named_padding is not None:
            return source
        sides = np.array([(0, 0), *zip(window.before, window.after, strict=True), (0, 0)])
        padded = variant(source, "padded", tuple((source.shape + sides.sum(axis=1)).tolist()))
        filler = [] if fill is None else [replace(variant(source, "filler", (1,)), codes=np.array([fill]))]
        self.flat.add("PADV2" if filler else "PAD", [source, self.flat.numbers(sides), *filler], padded)
        return padded


@dataclass(frozen=True)
class Entry:
    write: Callable[[Writer, Any], None]  # takes an operation of the class that the entry is registered for
    fuses_activation: bool = False


def variant(tensor: Tensor, what: str, shape: Shape | None = None) -> Tensor:
    """A new tensor with the same quantization parameters."""
    return Tensor(f"{tensor.name}_{what}", tensor.shape if shape is None else shape, tensor.qparams)
