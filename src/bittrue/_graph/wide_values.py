"""Marks on the tensors that need 16 bits whatever the rest of the model has: variances, and an LSTM's cell."""

import onnx_ir as ir

_KEY = "bittrue.wide"


def mark_wide(value: ir.Value) -> None:
    value.metadata_props[_KEY] = "1"


def is_wide(value: ir.Value) -> bool:
    return _KEY in value.metadata_props
