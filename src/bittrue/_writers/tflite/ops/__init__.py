"""A file for each family of operations, which writes them as TFLite operators."""

from bittrue._integer.operation import Op
from bittrue._writers.tflite.ops import (
    activations,
    elementwise,
    floats,
    linear,
    movement,
    pooling,
    resampling,
    softmax,
    variables,
)
from bittrue._writers.tflite.writer import Entry

WRITERS: dict[type[Op], Entry] = {
    **activations.WRITERS,
    **elementwise.WRITERS,
    **floats.WRITERS,
    **linear.WRITERS,
    **movement.WRITERS,
    **pooling.WRITERS,
    **resampling.WRITERS,
    **softmax.WRITERS,
    **variables.WRITERS,
}
