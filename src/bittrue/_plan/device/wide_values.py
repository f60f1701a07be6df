"""Marks on the tensors that need 16 bits whatever the rest of the model has: variances, and an LSTM's cell."""

import onnx_ir as ir

_KEY = "bittrue.wide"


def mark_wide(value: ir.Value) -> None:
    value.metadata_props[_KEY] = "stored"


def is_wide(value: ir.Value) -> bool:
    return _KEY in value.metadata_props


def mark_inside_table(value: ir.Value) -> None:
    """One table will span its writer and its reader. It is then not rounded at all, which 16 bits come close to."""
    value.metadata_props[_KEY] = "table"


def is_inside_table(value: ir.Value | None) -> bool:
    return value is not None and value.metadata_props.get(_KEY) == "table"
