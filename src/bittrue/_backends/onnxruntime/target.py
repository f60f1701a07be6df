"""What ONNX Runtime has integer kernels for."""

from dataclasses import replace

from bittrue._backends.onnx_common.target import OnnxCpuTarget
from bittrue._backends.onnxruntime.releases import ALL_FORMATS
from bittrue._execution.session import runtime_release
from bittrue._graph.core.access import sole_reader
from bittrue._graph.core.traits import RESHAPES
from bittrue._graph.patterns.clamps import past_clamps
from bittrue._graph.patterns.layers import Layer, as_layer
from bittrue._numerics.formats import Format
from bittrue._numerics.pairs import PAIR_LIMIT
from bittrue._numerics.rounding import Rounding
from bittrue._plan.plan import Mode, Placement
from bittrue._plan.recipe import Activations, Weights

# On smaller pictures the Pad costs what the kernel gains. Tried on MNIST CNN and the ImageNet classifiers.
_SMALLEST_PADDED_SIDE = 32
# The smallest layer that is padded; the first layers of ResNet and MobileNetV2 qualify.
_FEWEST_PADDED_INPUTS, _FEWEST_PADDED_OUTPUTS = 3, 16
_NARROW_INPUTS, _LARGE_SIDE = 4, 64  # as in SINet's first and last layers


class _OnnxRuntime(OnnxCpuTarget):
    def weight_layout(self, form: Format, layer: Layer, placement: Placement, block: int) -> Format:
        has_kernel = not layer.is_convolution and form.symmetric and form.bits in (4, 8)
        if block and has_kernel and form.axis is not None and placement.mode is not Mode.INTEGER:
            return replace(form, axis=1 - form.axis, block=block, narrow=False, pair_limit=None)
        return replace(form, pairs_by_position=placement.padding > 0 and form.pair_limit is not None)

    def is_faster_in_float(self, layer: Layer) -> bool:
        """With few channels on a large picture, im2col takes two to four times as long as the float convolution."""
        area = [size for size in (layer.output.shape or ())[2:] if isinstance(size, int)]
        is_narrow = layer.input_channels <= _NARROW_INPUTS and layer.output_channels % 8 > 0
        return is_narrow and layer.groups == 1 and len(area) == 2 and min(area) >= _LARGE_SIDE

    def has_dynamic_kernel(self, layer: Layer) -> bool:
        return not layer.is_convolution or runtime_release() >= ALL_FORMATS

    def channel_padding(self, layer: Layer, weights: Weights, activations: Activations) -> int:
        """The direct kernel needs multiples of 4 input and 8 output channels. The fallback, im2col, is slower."""
        shape, area = layer.weights.shape, (layer.input.shape or ())[2:]
        fused = max(weights.bits or 0, activations.bits or 0) <= self.kernel_bits and weights.symmetric
        small = all(isinstance(size, int) and size < _SMALLEST_PADDED_SIDE for size in area)
        if not fused or layer.is_transposed or len(shape) != 4 or layer.groups > 1 or small:
            return 0
        wide = (shape[0] >= _FEWEST_PADDED_OUTPUTS or _feeds_depthwise(layer)) and shape[1] >= _FEWEST_PADDED_INPUTS
        pays = wide and shape[0] % 8 == 0 and shape[2] * shape[3] > 1
        return int(-shape[1] % 4) if pays else 0


def _feeds_depthwise(layer: Layer) -> bool:
    """Whether a depthwise convolution follows, in which case the outputs are padded to its kernel's width."""
    return (reader := as_layer(sole_reader(past_clamps(layer.output)))) is not None and reader.is_depthwise


TARGET = _OnnxRuntime(
    name="onnxruntime",
    description="ONNX Runtime on a CPU: unsigned activations and pair-bounded weights, in QDQ form",
    suffixes=(".onnx",),
    integer_ops=frozenset(
        {"Conv", "Gemm", "MatMul", "Add", "Mul", "Concat", "Sigmoid", "HardSigmoid", "LeakyRelu"}
        | {"AveragePool", "GlobalAveragePool", "MaxPool", "Resize", "DepthToSpace", "SpaceToDepth"}
        | {*RESHAPES, "Transpose", "Expand", "Tile", "Slice", "Split", "Gather"}
    ),
    modes=frozenset({Mode.INTEGER, Mode.DYNAMIC, Mode.WEIGHTS, Mode.FLOAT}),
    widest_bits=16,
    widest_weight_bits=16,
    kernel_bits=8,
    demands={"activations.rounding": Rounding.HALF_EVEN},
    signed_activations=False,  # signed ones leave many convolutions on float kernels
    pair_limit=PAIR_LIMIT,
    float_output_ops=frozenset({"Gemm", "MatMul"}),
)
