"""What a device's back end decides before planning, as annotations of the model and its nodes."""

from dataclasses import dataclass, field

import onnx_ir as ir

from bittrue._graph.core.annotations import Annotation

_FLOAT_REASON = Annotation("float_reason", str)
_STAYS_INTEGER = Annotation("stays_integer", bool)
_EDGE = Annotation("edge", bool)


@dataclass(frozen=True)
class OtherSizes:
    """The same graph on inputs of other sizes, which shows the axes that are dynamic."""

    inputs: dict[str, list[int]]
    # The sizes in the graph that follow the inputs'; None if more than sizes would differ.
    constants: dict[str, list[int]] | None


@dataclass(frozen=True)
class DeviceOptions:
    float_fallback: bool = False  # whether operators may stay float
    types: dict[str, str] = field(default_factory=dict)  # of the inputs and outputs for which one is prescribed
    pixels: dict[str, tuple[float, int]] = field(default_factory=dict)  # scale and zero point of raw uint8 inputs
    packs_weights: bool = False  # whether a TFLite file stores 4-bit weights two to a byte
    other_sizes: list[OtherSizes] = field(default_factory=list)  # to try in this order
    class_names: list[str] = field(default_factory=list)  # for the header of the C
    accelerator: str | None = None  # the NPU that the file is compiled for
    max_ram: int | None = None  # which the C meets by running its first layers row by row
    library: bool = False  # whether the C comes with the files of a library
    fixed_inputs: list[str] = field(default_factory=list)  # whose dynamic shapes were fixed, for a warning

    @staticmethod
    def of(model: ir.Model) -> "DeviceOptions":
        return _OPTIONS.get(model) or DeviceOptions()

    def attach(self, model: ir.Model) -> None:
        _OPTIONS.set(model, self)


_OPTIONS = Annotation("device", DeviceOptions)


def keep_float(node: ir.Node, reason: str) -> None:
    _FLOAT_REASON.set(node, reason)


def float_reason(node: ir.Node) -> str | None:
    return _FLOAT_REASON.get(node)


def keep_integer(node: ir.Node) -> None:
    _STAYS_INTEGER.set(node, True)


def stays_integer(node: ir.Node) -> bool:
    return bool(_STAYS_INTEGER.get(node))


def mark_edge(node: ir.Node) -> None:
    """An edge node is not lowered. It undoes the caller's normalization, or is part of an input's conversion."""
    _EDGE.set(node, True)


def is_edge(node: ir.Node | None) -> bool:
    return node is not None and bool(_EDGE.get(node))
