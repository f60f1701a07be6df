"""Marks on the tensors that need 16 bits whatever the rest of the model has: variances, and an LSTM's cell state."""

from enum import StrEnum

import onnx_ir as ir

from bittrue._graph.core.annotations import Annotation


class _Wide(StrEnum):
    STORED = "stored"
    INSIDE_TABLE = "table"


_WIDE = Annotation("wide", _Wide)


def mark_wide(value: ir.Value) -> None:
    _WIDE.set(value, _Wide.STORED)


def is_wide(value: ir.Value) -> bool:
    return _WIDE.get(value) is not None


def mark_inside_table(value: ir.Value) -> None:
    """One lookup table will compute both its producer and its consumer. It is never rounded; 16 bits simulate that."""
    _WIDE.set(value, _Wide.INSIDE_TABLE)


def is_inside_table(value: ir.Value | None) -> bool:
    return value is not None and _WIDE.get(value) is _Wide.INSIDE_TABLE
