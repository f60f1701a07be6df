"""A file for each family of operators: its operations, their exact arithmetic, and how ONNX nodes become them."""

from bittrue._integer.builder import Lowering
from bittrue._integer.ops import activations, elementwise, linear, movement, pooling, resampling, softmax

LOWERINGS: dict[str, Lowering] = {
    **activations.LOWERINGS,
    **elementwise.LOWERINGS,
    **linear.LOWERINGS,
    **movement.LOWERINGS,
    **pooling.LOWERINGS,
    **resampling.LOWERINGS,
    **softmax.LOWERINGS,
}
