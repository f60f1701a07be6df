"""One table of operator traits. Algorithms consult it instead of testing operator names."""

from dataclasses import dataclass
from enum import Enum, Flag, auto

import onnx_ir as ir

from bittrue._graph.core.access import attribute, constant, input_at

RUNTIME_DOMAIN = "com.microsoft"  # of ONNX Runtime's own operators


class Kind(Enum):
    LINEAR = auto()  # multiplies by weights and may add a bias
    RECURRENT = auto()
    MOVE = auto()  # copies or selects values, so its input's quantization parameters suit its output
    JOIN = auto()
    CLAMP = auto()  # fuses into the operator before it
    ARITHMETIC = auto()
    SHAPE = auto()  # reads only its input's shape
    CONTROL = auto()
    CONVERSION = auto()
    DECISION = auto()  # its output is discrete, or a step function of its input
    OTHER = auto()


class Trait(Flag):
    """Properties that distinguish operators of one kind. Test them with `has`."""

    NONE = 0
    CONVOLVES = auto()
    TRANSPOSED = auto()  # its window slides over its output, and its weights have the input channels first
    NO_BIAS_INPUT = auto()  # a constant that is added next serves as its bias
    LOOKS_UP = auto()  # takes entries of its first input by index, along the attribute `axis`
    LOOKS_UP_BY_TUPLES = auto()  # takes entries of its first input by an index for each of several axes
    RESHAPES = auto()  # keeps every value, in the same order
    TAKES_SHAPE = auto()  # its second input is its output's shape
    FLATTENS = auto()  # gives a matrix, whose columns start at the attribute `axis`
    SPLITS = auto()  # its outputs are consecutive parts of its input, along the attribute `axis`
    SLICES = auto()  # inputs 1 to 4 are starts, ends, axes and steps
    RESIZES = auto()  # can change the length of any axis, and interpolates by the attribute `mode`
    POOLS = auto()
    COPIES = auto()  # computes no new values, but is not a MOVE that algorithms may look through
    FILLS = auto()  # and adds values that equal its third input
    BLENDS = auto()  # gives the means of a sliding window
    CAPS = auto()  # a clamp whose upper limit is an input
    ADDS = auto()  # its two inputs, with broadcasting
    MULTIPLIES = auto()  # its two inputs, with broadcasting
    DIVIDES = auto()  # its first input by its second
    SUBTRACTS = auto()  # its second input from its first
    REDUCES = auto()  # sums or averages along some axes
    PICKS = auto()  # gives the places of some entries, and leaves the others out
    ROUNDS = auto()  # to a whole number
    COUNTS = auto()  # its inputs' values give its output's size
    TAKES_LOGITS = auto()  # and gives probabilities that sum to one
    ROTATES = auto()  # its constants are tables of sines and cosines, and no weights
    CASTS = auto()  # to the type in the attribute `to`
    QUANTIZES = auto()  # inputs 1 and 2 are the scale and the zero point
    DEQUANTIZES = auto()  # likewise
    BRANCHES = auto()  # runs only one of its bodies
    PASSES_SEQUENCES = auto()  # its bodies can return a sequence, which is how their tensors are observed


class Channelwise(Enum):
    """The axis on which an operator expects its channels."""

    ANYWHERE = auto()
    SECOND_AXIS = auto()
    LAST_AXIS = auto()


@dataclass(frozen=True)
class Traits:
    kind: Kind
    flags: Trait = Trait.NONE
    data_inputs: int | None = 1  # leading inputs that hold values rather than sizes or indices; None: all
    state_inputs: tuple[int, ...] = ()  # later inputs that hold values too: the state that it starts from
    gate: bool = False  # its output lies in [0, 1]
    channelwise: Channelwise | None = None  # f(s * x) = s * f(x) for a positive factor on each channel
    gain: Channelwise | None = None  # inputs 1 and 2 are a gain and a bias for each channel
    foldable: bool = True  # may be computed ahead of time when its inputs are constant
    # Inputs that are weights, each with its axis of channels, where the operator is no plain layer.
    weights: tuple[tuple[int, int], ...] = ()


def _all(names: str, traits: Traits) -> dict[str, Traits]:
    return dict.fromkeys(names.split(), traits)


_SECOND_AXIS, _ANYWHERE = Channelwise.SECOND_AXIS, Channelwise.ANYWHERE

_TRAITS = {
    "Conv": Traits(Kind.LINEAR, Trait.CONVOLVES),
    "ConvTranspose": Traits(Kind.LINEAR, Trait.CONVOLVES | Trait.TRANSPOSED),
    "Gemm": Traits(Kind.LINEAR),
    "MatMul": Traits(Kind.LINEAR, Trait.NO_BIAS_INPUT),
    "DeformConv": Traits(Kind.OTHER, weights=((1, 0),)),
    "Einsum": Traits(Kind.OTHER, weights=((0, -1), (1, -1), (2, -1))),
    **_all("LSTM GRU RNN", Traits(Kind.RECURRENT, state_inputs=(5, 6))),
    "Reshape": Traits(Kind.MOVE, Trait.RESHAPES | Trait.TAKES_SHAPE),
    "Flatten": Traits(Kind.MOVE, Trait.RESHAPES | Trait.FLATTENS),
    **_all("Squeeze Unsqueeze", Traits(Kind.MOVE, Trait.RESHAPES)),
    **_all("Transpose Identity Expand Tile DepthToSpace SpaceToDepth", Traits(Kind.MOVE)),
    "Split": Traits(Kind.MOVE, Trait.SPLITS),
    "Slice": Traits(Kind.MOVE, Trait.SLICES),
    "Gather": Traits(Kind.MOVE, Trait.LOOKS_UP),
    "GatherND": Traits(Kind.OTHER, Trait.LOOKS_UP_BY_TUPLES),
    "Div": Traits(Kind.OTHER, Trait.DIVIDES),
    "Resize": Traits(Kind.MOVE, Trait.RESIZES, channelwise=_SECOND_AXIS),
    "Pad": Traits(Kind.OTHER, Trait.COPIES | Trait.FILLS),
    "Concat": Traits(Kind.JOIN, data_inputs=None),
    "MaxPool": Traits(Kind.MOVE, Trait.POOLS, channelwise=_SECOND_AXIS),
    "AveragePool": Traits(Kind.ARITHMETIC, Trait.POOLS | Trait.BLENDS, channelwise=_SECOND_AXIS),
    "GlobalMaxPool": Traits(Kind.ARITHMETIC, Trait.POOLS | Trait.COPIES, channelwise=_SECOND_AXIS),
    "ReduceMax": Traits(Kind.OTHER, Trait.COPIES),
    "GlobalAveragePool": Traits(Kind.ARITHMETIC, Trait.POOLS, channelwise=_SECOND_AXIS),
    "Relu": Traits(Kind.CLAMP, channelwise=_ANYWHERE),
    **_all("Clip Min", Traits(Kind.CLAMP, Trait.CAPS)),
    "Add": Traits(Kind.ARITHMETIC, Trait.ADDS, data_inputs=2),
    "Sub": Traits(Kind.ARITHMETIC, Trait.SUBTRACTS, data_inputs=2),
    **_all("ReduceMean ReduceSum ReduceL1 ReduceL2 ReduceSumSquare", Traits(Kind.OTHER, Trait.REDUCES)),
    "Mul": Traits(Kind.ARITHMETIC, Trait.MULTIPLIES, data_inputs=2),
    "LeakyRelu": Traits(Kind.ARITHMETIC, channelwise=_ANYWHERE),
    "PRelu": Traits(Kind.ARITHMETIC, data_inputs=2, channelwise=_ANYWHERE),
    **_all("BatchNormalization InstanceNormalization", Traits(Kind.OTHER, gain=_SECOND_AXIS)),
    **_all(
        "LayerNormalization RMSNormalization SimplifiedLayerNormalization",
        Traits(Kind.OTHER, gain=Channelwise.LAST_AXIS),
    ),
    **_all("Sigmoid HardSigmoid", Traits(Kind.ARITHMETIC, gate=True)),
    "Softmax": Traits(Kind.OTHER, Trait.TAKES_LOGITS),
    "Cast": Traits(Kind.OTHER, Trait.CASTS),
    **_all("TopK NonMaxSuppression NonZero", Traits(Kind.DECISION, Trait.PICKS)),
    **_all("Round Floor Ceil", Traits(Kind.DECISION, Trait.ROUNDS)),
    **_all("Range ConstantOfShape", Traits(Kind.OTHER, Trait.COUNTS)),
    **_all("ArgMax ArgMin Hardmax Sign", Traits(Kind.DECISION)),
    **_all("Greater GreaterOrEqual Less LessOrEqual Equal", Traits(Kind.DECISION)),
    **_all("Shape Size", Traits(Kind.SHAPE)),
    "If": Traits(Kind.CONTROL, Trait.BRANCHES | Trait.PASSES_SEQUENCES, foldable=False),
    "Loop": Traits(Kind.CONTROL, Trait.PASSES_SEQUENCES, foldable=False),
    "Scan": Traits(Kind.CONTROL, foldable=False),
    "QuantizeLinear": Traits(Kind.CONVERSION, Trait.QUANTIZES),
    # Folding it would turn weights that are already quantized back into floats.
    "DequantizeLinear": Traits(Kind.CONVERSION, Trait.DEQUANTIZES, foldable=False),
    **_all("RandomNormal RandomNormalLike RandomUniform RandomUniformLike", Traits(Kind.OTHER, foldable=False)),
    **_all("Bernoulli Multinomial Dropout", Traits(Kind.OTHER, foldable=False)),
}
_UNLISTED = Traits(Kind.OTHER)
_OTHER_DOMAIN = Traits(Kind.OTHER, foldable=False)
# The weights of the ONNX Runtime contrib operators that `fused_operators.py` may leave in place.
_RUNTIME_TRAITS = {
    name: Traits(Kind.OTHER, foldable=False, weights=weights)
    for names, weights in {
        "Attention GemmFastGelu FusedMatMul": ((1, -1),),
        "NhwcConv CausalConvWithState": ((1, 0),),
        "ConvTransposeWithDynamicPads AttnLSTM": ((1, 1),),
        "EmbedLayerNormalization": ((2, 0), (3, 0), (4, 0)),
        "MoE": ((2, 1), (4, 1), (6, 1)),
    }.items()
    for name in names.split()
} | _all("GroupQueryAttention RotaryEmbedding", Traits(Kind.OTHER, Trait.ROTATES, foldable=False))

RESHAPES = tuple(name for name, traits in _TRAITS.items() if Trait.RESHAPES in traits.flags)


def traits_named(op_type: str) -> Traits:
    return _TRAITS.get(op_type, _UNLISTED)


def traits_of(node: ir.Node) -> Traits:
    if node.domain == RUNTIME_DOMAIN:
        return _RUNTIME_TRAITS.get(node.op_type, _OTHER_DOMAIN)
    return traits_named(node.op_type) if node.domain == "" else _OTHER_DOMAIN


def kind_of(node: ir.Node) -> Kind:
    return traits_of(node).kind


def has(node: ir.Node | None, wanted: Trait) -> bool:
    """Whether it has any of these traits."""
    return node is not None and bool(traits_of(node).flags & wanted)


def copies_values(node: ir.Node) -> bool:
    return kind_of(node) in (Kind.MOVE, Kind.JOIN) or has(node, Trait.COPIES)


def fills_beyond_zero(node: ir.Node) -> bool:
    fill = constant(input_at(node, 2)) if has(node, Trait.FILLS) else None
    return fill is not None and bool(fill.any())


def blends_neighbours(node: ir.Node) -> bool:
    """Whether each result is a weighted mean of nearby values, and so lies within their range."""
    return has(node, Trait.BLENDS) or (has(node, Trait.RESIZES) and attribute(node, "mode") == "linear")


def is_op(node: ir.Node | None, *op_types: str) -> bool:
    """Test an operator's type. Algorithms use traits instead; `tests/graph/test_traits.py` lists the exceptions."""
    return node is not None and node.domain == "" and node.op_type in op_types


def data_inputs(node: ir.Node) -> list[ir.Value]:
    return list(data_inputs_by_position(node).values())


def data_inputs_by_position(node: ir.Node) -> dict[int, ir.Value]:
    traits = traits_of(node)
    multiplies_activations = has(node, Trait.NO_BIAS_INPUT) and constant(node.inputs[1]) is None
    count = len(node.inputs) if traits.data_inputs is None or multiplies_activations else traits.data_inputs
    return {
        at: value
        for at, value in enumerate(node.inputs)
        if value is not None and (at < count or at in traits.state_inputs)
    }
