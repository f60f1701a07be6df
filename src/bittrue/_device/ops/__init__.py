"""Integer operators, a file for each family: their exact arithmetic, and their lowering from ONNX nodes."""

from bittrue._device.ops import (
    activations,
    elementwise,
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
)
from bittrue._device.program.builder import OpLowering

LOWERINGS: dict[str, OpLowering] = {
    **activations.LOWERINGS,
    **elementwise.LOWERINGS,
    **functions.LOWERINGS,
    **indexing.LOWERINGS,
    **linear.LOWERINGS,
    **movement.LOWERINGS,
    **padding.LOWERINGS,
    **pooling.LOWERINGS,
    **products.LOWERINGS,
    **recurrent.LOWERINGS,
    **reductions.LOWERINGS,
    **resampling.LOWERINGS,
    **softmax.LOWERINGS,
}
