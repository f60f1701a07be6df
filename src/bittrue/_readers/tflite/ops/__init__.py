"""A file for each family of TFLite operators, with the functions that add their ONNX counterparts."""

from bittrue._readers.tflite.ops import (
    dilation,
    elementwise,
    indexing,
    linear,
    logic,
    movement,
    pooling,
    recurrent,
    resampling,
    state,
)
from bittrue._readers.tflite.ops.common import Converter

CONVERTERS: dict[str, Converter] = {
    **dilation.CONVERTERS,
    **elementwise.CONVERTERS,
    **indexing.CONVERTERS,
    **linear.CONVERTERS,
    **logic.CONVERTERS,
    **movement.CONVERTERS,
    **pooling.CONVERTERS,
    **recurrent.CONVERTERS,
    **resampling.CONVERTERS,
    **state.CONVERTERS,
}
# The inputs that hold values, where the others only hold sizes.
DATA_INPUTS = {**dict.fromkeys((*movement.RESHAPES, *resampling.RESIZES), slice(1)), "TRANSPOSE_CONV": slice(1, None)}
