"""The operator versions that options and scales call for. Earlier releases may ignore those silently."""

from collections.abc import Mapping, Sequence
from typing import Any

from bittrue._support.extras import tflite_schema


def least_version(kind: str, tensors: Sequence[Any], fields: Mapping[str, Any]) -> int:
    """`tensors` are the operator's inputs and then its outputs, as the schema's objects."""
    types = tflite_schema().TensorType
    if kind == "CONV_2D" and tensors[0].shape[-1] != tensors[1].shape[-1]:
        return 6  # groups
    if kind == "DEPTHWISE_CONV_2D" and max(fields.get("dilationHFactor", 1), fields.get("dilationWFactor", 1)) > 1:
        return 2
    if kind.startswith("RESIZE") and (
        fields.get("halfPixelCenters") or ("NEAREST" in kind and fields.get("alignCorners"))
    ):
        return 3
    if kind == "MUL" and tensors[0].type == types.INT8:
        first, second, result = (tensor.quantization.scale[0] for tensor in tensors)
        return 3 if first * second >= result else 1
    return 3 if kind == "CAST" and types.INT8 in (tensors[0].type, tensors[1].type) else 1
