"""What a device's back end settles before planning. It rides in the graph's metadata, and so through run files too."""

import dataclasses
import json
from dataclasses import dataclass, field
from typing import Self

import onnx_ir as ir

from bittrue._tflite.extras import OPTIONS_KEY

_FLOAT_KEY, _INTEGER_KEY, _EDGE_KEY = "bittrue.float", "bittrue.integer", "bittrue.edge"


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
    for_apps: bool = False  # for LiteRT itself, which has a subgraph for each signature, and more kernels
    other_sizes: list[OtherSizes] = field(default_factory=list)  # to try in this order
    class_names: list[str] = field(default_factory=list)  # for the header of the C
    file_format: str | None = None  # "c", "tflite" or "cc", if the run was told which it writes

    @classmethod
    def of(cls, model: ir.Model) -> Self:
        stored = json.loads(model.metadata_props.get(OPTIONS_KEY, "{}"))
        return cls(**stored | {"other_sizes": [OtherSizes(**one) for one in stored.get("other_sizes", ())]})

    def attach(self, model: ir.Model) -> None:
        model.metadata_props[OPTIONS_KEY] = json.dumps(dataclasses.asdict(self))


def keep_float(node: ir.Node, reason: str) -> None:
    node.metadata_props[_FLOAT_KEY] = reason


def float_reason(node: ir.Node) -> str | None:
    return node.metadata_props.get(_FLOAT_KEY)


def keep_integer(node: ir.Node) -> None:
    node.metadata_props[_INTEGER_KEY] = "1"


def stays_integer(node: ir.Node) -> bool:
    return _INTEGER_KEY in node.metadata_props


def mark_edge(node: ir.Node) -> None:
    """An edge node only undoes the caller's normalization of an input, so the device does not compute it."""
    node.metadata_props[_EDGE_KEY] = "1"


def is_edge(node: ir.Node | None) -> bool:
    return node is not None and _EDGE_KEY in node.metadata_props
