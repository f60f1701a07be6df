"""What TensorRT refuses, from its guide and its ONNX parser's table of operators (release 10.15)."""

from collections import Counter
from collections.abc import Iterator

import onnx_ir as ir

from bittrue._backends.tensorrt.dialect import is_signed_symmetric
from bittrue._graph.core.access import all_nodes, attribute, constant, input_at
from bittrue._graph.core.traits import is_op

_NEWEST_OPSET = 24
_BLOCKS = (64, 128)
_MISSING = frozenset(
    """AffineGrid Bernoulli BitShift BitwiseAnd BitwiseNot BitwiseOr BitwiseXor CenterCropPad Col2Im Compress
    ConcatFromSequence ConvInteger DFT Det DynamicQuantizeLinear ImageDecoder MatMulInteger MaxRoiPool MaxUnpool
    MelWeightMatrix Multinomial NegativeLogLikelihoodLoss Optional OptionalGetElement OptionalHasElement QLinearConv
    QLinearMatMul RegexFullMatch SequenceAt SequenceConstruct SequenceEmpty SequenceErase SequenceInsert SequenceLength
    SequenceMap SoftmaxCrossEntropyLoss SplitToSequence StringNormalizer TfIdfVectorizer Unique""".split()  # noqa: SIM905
)
_QUANTIZED = (ir.DataType.INT8, ir.DataType.INT4, ir.DataType.UINT4)


def broken_rules(model: ir.Model) -> list[str]:
    """A phrase for each kind of fault in a written model, with how often it occurs."""
    found = Counter(fault for node in all_nodes(model.graph) for fault in _faults(node))
    if model.opset_imports[""] > _NEWEST_OPSET:
        found[f"an opset above {_NEWEST_OPSET}"] += 1
    return [fault if count == 1 else f"{fault} ({count} times)" for fault, count in found.items()]


def _faults(node: ir.Node) -> Iterator[str]:
    if node.domain or node.op_type in _MISSING:
        yield f"the operator {node.op_type}"
    elif is_op(node, "QuantizeLinear", "DequantizeLinear"):
        if not is_signed_symmetric(node):
            yield f"{node.op_type} that is not symmetric INT8, or INT4 in blocks"
        if (scale := constant(input_at(node, 1))) is None or not (scale > 0).all():
            yield f"{node.op_type} whose scale is not a positive constant"
        elif scale.size > 1:
            yield from _layout_faults(node)
    else:
        for value in filter(None, node.inputs):
            if is_op(value.producer(), "QuantizeLinear") or (value.is_initializer() and value.dtype in _QUANTIZED):
                yield f"{node.op_type} on quantized values"


def _layout_faults(node: ir.Node) -> Iterator[str]:
    """Of a quantizer with several scales, from the guide's chapter on explicit quantization."""
    source = node.inputs[0]
    if source is not None and (maker := source.producer()) is not None and is_op(maker, "QuantizeLinear"):
        source = maker.inputs[0]
    if (weights := constant(source)) is None:
        yield f"{node.op_type} with several scales for an activation"
        return
    axis = attribute(node, "axis", 1) % weights.ndim
    if size := attribute(node, "block_size"):
        if size not in _BLOCKS or axis < weights.ndim - 2 or weights.shape[axis] % size:
            yield f"{node.op_type} in other than whole blocks of 64 or 128, along one of the last two axes"
    elif any(
        _output_axis(reader, weights.ndim) not in (None, axis) for reader, at in node.outputs[0].uses() if at == 1
    ):
        yield f"{node.op_type} whose scales are not along the layer's output channels"


def _output_axis(layer: ir.Node, rank: int) -> int | None:
    axes = {"Conv": 0, "ConvTranspose": 1, "MatMul": rank - 1, "Gemm": 1 - attribute(layer, "transB", 0)}
    return axes.get(layer.op_type)
