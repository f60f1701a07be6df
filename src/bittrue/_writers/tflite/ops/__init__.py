"""A file for each family of operations, which writes them as TFLite operators."""

from bittrue._device.program.operation import Op
from bittrue._writers.tflite.ops import (
    activations,
    elementwise,
    floats,
    functions,
    indexing,
    linear,
    movement,
    padding,
    pooling,
    products,
    recurrent,
    reductions,
    resampling,
    softmax,
    variables,
)
from bittrue._writers.tflite.writer import Entry

WRITERS: dict[type[Op], Entry] = {
    **activations.WRITERS,
    **elementwise.WRITERS,
    **floats.WRITERS,
    **functions.WRITERS,
    **indexing.WRITERS,
    **linear.WRITERS,
    **movement.WRITERS,
    **padding.WRITERS,
    **pooling.WRITERS,
    **products.WRITERS,
    **recurrent.WRITERS,
    **reductions.WRITERS,
    **resampling.WRITERS,
    **softmax.WRITERS,
    **variables.WRITERS,
}
