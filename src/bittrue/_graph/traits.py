"""One table of operator traits. Algorithms consult it instead of testing operator names."""

from dataclasses import dataclass
from enum import Enum, auto

import onnx_ir as ir


class Kind(Enum):
    LINEAR = auto()  # multiplies by weights and may add a bias
    RECURRENT = auto()
    MOVE = auto()  # copies or selects values, so its output fits its input's grid
    JOIN = auto()
    CLAMP = auto()  # fuses into the operator before it
    ARITHMETIC = auto()
    SHAPE = auto()  # reads only its input's shape
    CONTROL = auto()
    CONVERSION = auto()
    DECISION = auto()  # its output jumps between a few values
    OTHER = auto()


class Channelwise(Enum):
    """Where an operator takes its channels to be."""

    ANYWHERE = auto()
    SECOND_AXIS = auto()
    LAST_AXIS = auto()


@dataclass(frozen=True)
class Traits:
    kind: Kind
    data_inputs: int | None = 1  # leading inputs that hold values rather than sizes or indices; None: all
    gate: bool = False  # its output lies in [0, 1]
    channelwise: Channelwise | None = None  # f(s * x) = s * f(x) for a positive factor on each channel
    gain: Channelwise | None = None  # inputs 1 and 2 are a gain and a bias for each channel
    foldable: bool = True  # may be computed ahead of time when its inputs are constant


def _all(names: str, traits: Traits) -> dict[str, Traits]:
    return dict.fromkeys(names.split(), traits)


RESHAPES = ("Reshape", "Flatten", "Squeeze", "Unsqueeze")

_TRAITS = {
    **_all("Conv ConvTranspose Gemm MatMul", Traits(Kind.LINEAR)),
    **_all("LSTM GRU RNN", Traits(Kind.RECURRENT)),
    **_all("Reshape Flatten Squeeze Unsqueeze Transpose Identity Expand Tile", Traits(Kind.MOVE)),
    **_all("Slice Split Gather DepthToSpace SpaceToDepth", Traits(Kind.MOVE)),
    **_all("MaxPool Resize", Traits(Kind.MOVE, channelwise=Channelwise.SECOND_AXIS)),
    "Concat": Traits(Kind.JOIN, data_inputs=None),
    "Relu": Traits(Kind.CLAMP, channelwise=Channelwise.ANYWHERE),
    **_all("Clip Min", Traits(Kind.CLAMP)),
    **_all("Add Sub Mul", Traits(Kind.ARITHMETIC, data_inputs=2)),
    **_all("AveragePool GlobalAveragePool GlobalMaxPool", Traits(Kind.ARITHMETIC, channelwise=Channelwise.SECOND_AXIS)),
    "LeakyRelu": Traits(Kind.ARITHMETIC, channelwise=Channelwise.ANYWHERE),
    "PRelu": Traits(Kind.ARITHMETIC, data_inputs=2, channelwise=Channelwise.ANYWHERE),
    **_all("BatchNormalization InstanceNormalization", Traits(Kind.OTHER, gain=Channelwise.SECOND_AXIS)),
    **_all("LayerNormalization RMSNormalization", Traits(Kind.OTHER, gain=Channelwise.LAST_AXIS)),
    **_all("Sigmoid HardSigmoid", Traits(Kind.ARITHMETIC, gate=True)),
    **_all("ArgMax ArgMin TopK NonMaxSuppression NonZero Hardmax Round Floor Ceil Sign", Traits(Kind.DECISION)),
    **_all("Greater GreaterOrEqual Less LessOrEqual Equal", Traits(Kind.DECISION)),
    **_all("Shape Size", Traits(Kind.SHAPE)),
    **_all("If Loop Scan", Traits(Kind.CONTROL, foldable=False)),
    "QuantizeLinear": Traits(Kind.CONVERSION),
    # Folding it would turn weights that are already quantized back into floats.
    "DequantizeLinear": Traits(Kind.CONVERSION, foldable=False),
    **_all("RandomNormal RandomNormalLike RandomUniform RandomUniformLike", Traits(Kind.OTHER, foldable=False)),
    **_all("Bernoulli Multinomial Dropout", Traits(Kind.OTHER, foldable=False)),
}
_UNLISTED = Traits(Kind.OTHER)
_OTHER_DOMAIN = Traits(Kind.OTHER, foldable=False)


def traits_of(node: ir.Node) -> Traits:
    return _TRAITS.get(node.op_type, _UNLISTED) if node.domain == "" else _OTHER_DOMAIN


def kind_of(node: ir.Node) -> Kind:
    return traits_of(node).kind


def is_op(node: ir.Node | None, *op_types: str) -> bool:
    return node is not None and node.domain == "" and node.op_type in op_types


def data_inputs(node: ir.Node) -> list[ir.Value]:
    return [value for value in node.inputs[: traits_of(node).data_inputs] if value is not None]
